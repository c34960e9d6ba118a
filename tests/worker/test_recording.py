import itertools
import json
import shutil
from pathlib import Path

import pytest

from stub_model import StubError, StubReply

KEY = "sk-test-0123456789abcdefghijklmn"
CLIENTS = [
    "sdk",
    "stream",
    "thread",
    "executor",
    "httpx",
    "requests",
    "urllib",
    "aiohttp",
    "aiohttp-lines",
    "responses",
    "messages",
]
PRICES = '[tool.caselock.prices]\n"stub-1" = { input = 1000, output = 2000 }\n'
#: Starts faster than an SDK.
ASK = """
import json, os, urllib.request

def post(path, **body):
    url = os.environ["OPENAI_BASE_URL"] + path
    request = urllib.request.Request(url, json.dumps({"model": "small", **body}).encode())
    with urllib.request.urlopen(request) as response:
        return json.load(response)

def ask(text, **body):
    reply = post("/chat/completions", messages=[{"role": "user", "content": text}], **body)
    return reply["choices"][0]["message"]["content"]
"""


@pytest.fixture
def stub(stub, monkeypatch):
    """Gives a new answer to every request, as a model at a high temperature would."""
    counter = itertools.count()
    stub.answer = lambda request: f"answer {next(counter)}"
    monkeypatch.setenv("OPENAI_BASE_URL", stub.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    return stub


def write_app(repo, source, *case_ids):
    repo.write_file("tools/ask.py", ASK)
    repo.write_agent("app", source)
    for case_id in case_ids:
        oracle = {"checks": [{"type": "contains", "value": "answer"}]}
        repo.write_case(case_id, input={"message": case_id}, oracle=oracle)


def get_attempt(repo, case_id, run="latest"):
    return repo.get_trial(case_id, run)["attempts"][-1]


def test_an_unmodified_app_is_recorded_through_every_client_and_reproduces_offline(repo, stub, monkeypatch):
    counter = itertools.count()

    def answer(request):
        [client] = [name for name in CLIENTS if f'"content": "{name}"' in request.text]
        if request.results:
            return f"已发货 {next(counter)}"
        return StubReply(calls=[("get_order", {"order_id": client})])

    stub.answer = answer
    monkeypatch.setenv("APP_URL", stub.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    repo.write_agent("app", Path(__file__).with_name("recorded_app.py").read_text("utf-8"))
    repo.append_config(PRICES)
    for client in CLIENTS:
        checks = [
            {
                "type": "called",
                "value": "get_order",
                "args": {"order_id": client},
                "succeeded": True,
                "max": 1,
            },
            {"type": "called", "value": "refund", "negate": True},
            {"type": "cost", "max": 0.25},
        ]
        repo.write_case(client, input={"message": client}, oracle={"checks": checks})
    report = repo.run_json("run", "app", "--concurrency", "4")
    assert report["counts"]["pass"] == len(CLIENTS), repo.get_reasons()
    totals = report["totals"]
    assert (totals["attempts"], totals["input_tokens"]) == (len(CLIENTS), 200 * len(CLIENTS))
    assert totals["cost"] == pytest.approx(0.24 * len(CLIENTS))
    for client in ("stream", "responses", "messages"):
        attempt = get_attempt(repo, client)
        assert attempt["calls"][0]["result"] == {"order_id": client, "status": "已发货"}
        assert [message["role"] for message in attempt["messages"]] == [
            "user",
            "assistant",
            "tool",
            "assistant",
        ]
        assert json.dumps(attempt["model_calls"]).count("shop assistant") == 1
    assert KEY.encode() not in repo.read_stored_bytes()
    sent = {item["kind"]: item["content"] for item in repo.run_json("show", "latest")["sent"]}
    assert (sent["model"], sent["prompt"]) == ("small", "You are a shop assistant.\nBe brief.")

    stub.close()
    for name in ("APP_URL", "OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(name)
    result = repo.run_json("reproduce", "latest", "--offline")
    assert (result["identical"], result["flips"]) == (len(CLIENTS), [])
    assert result["report"]["totals"]["saved_calls"] == 2 * len(CLIENTS)


def test_reuse_pays_only_for_changed_requests_and_compare_shows_them(repo, stub):
    source = """
        import os
        from ask import post
        def agent(input, chat):
            system = "Be brief.\\nBe kind." if input["message"] == "a" else "Be brief."
            messages = [{"role": "system", "content": system}, {"role": "user", "content": input["message"]}]
            reply = post("/chat/completions", messages=messages, model=os.getenv("MODEL", "small"))
            chat.record(reply["usage"], reply["model"])
            return reply["choices"][0]["message"]["content"]
    """
    write_app(repo, source, "a", "b", "c")
    first = repo.run_json("run", "app", "--repeats", "2")
    assert first["totals"]["input_tokens"] == 600

    repo.replace_text("tools/app_agent.py", "Be kind.", "Be firm.")
    second = repo.run_json("run", "app", "--repeats", "3", "--reuse", first["run"])
    assert (second["totals"]["saved_calls"], len(stub.requests)) == (4, 6 + 5)
    old_outputs, new_outputs = (
        [
            trial["attempts"][0]["output"]
            for trial in repo.run_json("show", run, "--case", "b")["cases"][0]["trials"]
        ]
        for run in (first["run"], second["run"])
    )
    assert new_outputs[:2] == old_outputs and len(set(new_outputs)) == 3
    comparison = repo.run_cli("compare", first["run"], second["run"]).stdout
    assert "-Be kind." in comparison and "+Be firm." in comparison and "More than one" not in comparison

    blocked = repo.run_json("run", "app", "--reuse", first["run"], "--offline", code=3)
    assert (blocked["counts"]["pass"], len(stub.requests)) == (2, 11)
    expected = 'messages.0.content was "Be brief.\\nBe kind." and is "Be brief.\\nBe firm."'
    assert expected in repo.get_reasons()["a"]
    repo.run_cli("run", "--resume", "latest", code=3)
    assert len(stub.requests) == 11

    repo.write_file(".env", "MODEL=large\n")
    stub.served = "stub-2"
    third = repo.run_json("run", "app", "--reuse", second["run"])
    [difference] = repo.run_json("compare", second["run"], third["run"])["differences"]
    assert difference["what"] == "model" and difference["detail"].startswith("small -> large")
    assert third["totals"]["saved_calls"] == 0


def test_the_record_decides_outages_limits_and_unseen_traffic(repo, stub):
    def answer(request):
        text = request.body["messages"][0]["content"]
        if text == "hidden" or request.body["model"] == "primary":
            return StubError(503, "overloaded")
        return StubReply(calls=[("search", {})]) if text == "loop" else "answer"

    stub.answer = answer
    source = """
        import http.client, os
        from ask import ask
        def agent(input, chat):
            text = input["message"]
            while text == "loop":
                ask(text, tools=[{"type": "function", "function": {"name": "search"}}])
            if text == "direct":
                connection = http.client.HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
                body = '{"model": "small", "messages": [{"content": ""}]}'
                connection.request("POST", "/v1/chat/completions", body)
                connection.getresponse()
            try:
                return ask(f"{text} {chat.trial_id} {os.getcwd()}" if text == "ids" else text,
                           model="primary" if text == "fallback" else "small")
            except OSError:
                return ask(text) if text == "fallback" else "Sorry, no answer."
    """
    write_app(repo, source, "hidden", "fallback", "loop", "direct", "ids")
    result = repo.run_cli("run", "app", "--max-steps", "3", code=3)
    expected = {"hidden": "blocked", "fallback": "pass", "loop": "fail", "direct": "pass", "ids": "pass"}
    assert repo.get_statuses() == expected
    assert "overloaded" in repo.get_reasons()["hidden"] and "limit of 3" in repo.get_reasons()["loop"]
    assert "http.client" in result.stdout and "at least" in result.stdout

    request_count = len(stub.requests)
    repo.run_cli("reproduce", "latest", "--offline", code=3)
    assert (repo.get_statuses(), len(stub.requests)) == (expected | {"direct": "blocked"}, request_count)


def test_calls_of_imports_shared_threads_and_graders_are_attributed_and_replayed(repo, stub):
    def answer(request):
        if request.path.endswith("/embeddings"):
            return {"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 7}}
        return f"answer to {request.body['messages'][0]['content']}"

    stub.answer = answer
    source = """
        import queue, threading
        from ask import ask, post
        INDEX = post("/embeddings", input=["the manual"])
        jobs = queue.Queue()
        def serve():
            while job := jobs.get():
                job[1].put(ask(job[0]))
        threading.Thread(target=serve, daemon=True).start()
        def agent(input, chat):
            jobs.put((input["message"], results := queue.Queue()))
            return results.get()
    """
    write_app(repo, source, "a", "b", "c")
    repo.write_file(
        "tools/grading.py", "from ask import ask\ndef grade(trial, oracle): return 'ok' in ask('ok')"
    )
    repo.append_config('[tool.caselock.suites.s]\ngraders = ["tools/grading.py:grade"]')
    assert repo.run_json("run", "app", "--concurrency", "2")["counts"]["pass"] == 3
    for case_id in "abc":
        calls = [call for call in get_attempt(repo, case_id)["model_calls"] if "caller" not in call]
        assert [call["request"]["messages"][0]["content"] for call in calls] == [case_id]
    stub.close()
    assert repo.run_json("reproduce", "latest", "--offline")["report"]["counts"]["pass"] == 3


NODE_PROGRAM = """
import { readFileSync } from "node:fs";
const text = readFileSync(0, "utf8");
if (process.env.OPENAI_API_KEY.startsWith("sk-")) throw new Error("the key is visible");
async function post(path, body) {
  const headers = { authorization: `Bearer ${process.env.OPENAI_API_KEY}` };
  return fetch(process.env.OPENAI_BASE_URL + path, { method: "POST", headers, body: JSON.stringify(body) });
}
if ((await post("/files", {})).status !== 404) throw new Error("the account's files are reachable");
const messages = [{ role: "user", content: text }];
const tools = [{ type: "function", function: { name: "bash" } }];
for (;;) {
  const reply = await (await post("/chat/completions", { model: "small", messages, tools })).json();
  if (!reply.choices) process.exit(1);
  const { message } = reply.choices[0];
  if (text === "crash") throw new Error("HTTP 429 Too Many Requests");
  if (!message.tool_calls?.length) { console.log(message.content); break; }
  messages.push(message, { role: "tool", tool_call_id: message.tool_calls[0].id, content: process.cwd() });
}
"""


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_a_sandboxed_command_needs_neither_the_network_nor_the_key(repo, stub, sandbox, monkeypatch):
    def answer(request):
        if (text := request.body["messages"][0]["content"]) == "outage":
            return StubError(503)
        return "answer" if request.results and text != "loop" else StubReply(calls=[("bash", {"cmd": "pwd"})])

    stub.answer = answer
    repo.write_file("tools/cli.mjs", NODE_PROGRAM)
    repo.append_config('[tool.caselock.agents.cli]\ncommand = ["node", "tools/cli.mjs"]\n' + PRICES)
    for case_id in ("good", "outage", "crash", "loop"):
        checks = [{"type": "called", "value": "bash", "args": {"cmd": "pwd"}}]
        repo.write_case(case_id, input={"message": case_id}, oracle={"checks": checks})
    report = repo.run_json("run", "cli", "--max-steps", "2", code=3)
    expected = {"good": "pass", "outage": "blocked", "crash": "fail", "loop": "fail"}
    assert repo.get_statuses() == expected, repo.get_reasons()
    assert report["totals"]["cost"] == pytest.approx(0.12 * 6)
    assert {request.headers["authorization"] for request in stub.requests} == {f"Bearer {KEY}"}
    stub.close()
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.delenv("OPENAI_BASE_URL")
    repo.run_cli("reproduce", "latest", "--offline", code=3)
    assert repo.get_statuses() == expected, repo.get_reasons()


def test_the_built_in_loop_the_simulated_user_and_the_judge_reproduce_offline(repo, stub, monkeypatch):
    counter = itertools.count()
    verdict = json.dumps({"verdict": "pass"})
    stub.answer = lambda request: verdict if "You grade" in request.text else f"answer {next(counter)}"
    repo.append_config("".join(map(stub.build_config, ("agents.model", "judge", "suites.s.user"))))
    oracle = {"checks": [{"type": "rubric", "value": "It answers."}]}
    repo.write_case("a", user={"brief": "Ask twice.", "max_turns": 1}, oracle=oracle)
    repo.run_cli("run", "model")
    trial = repo.get_trial("a")
    assert [call.get("caller") for call in trial["attempts"][0]["model_calls"]] == [None, "user", None]
    assert [call["caller"] for call in trial["verdict"]["model_calls"]] == ["grader"]
    stub.close()
    monkeypatch.delenv("OPENAI_API_KEY")
    result = repo.run_json("reproduce", "latest", "--offline")
    assert (result["identical"], result["report"]["counts"]["pass"]) == (1, 1)


def test_personal_data_that_an_app_reads_stays_out_of_git(repo, stub):
    source = """
        from ask import ask
        def agent(question):
            record = "".join(["138", "1234", "5678"]) if question == "real" else ""
            return ask(f"Write to help@shop.example.com. Customer: {record}")
    """
    write_app(repo, source, "real", "invented")
    repo.run_cli("run", "app")
    assert (
        "In real, the agent sent its model personal data (phone)"
        in repo.run_cli("push", "--dry-run", code=2).output
    )


def test_a_prompt_that_only_one_test_family_produced_is_not_shown(repo, stub):
    source = """
from ask import post

def agent(input, chat):
    messages = [{"role": "system", "content": input["prompt"]}, {"role": "user", "content": "hello"}]
    return post("/chat/completions", messages=messages)["choices"][0]["message"]["content"]
"""
    write_app(repo, source)
    cases = [
        ("first", {"split": "test"}, "of two variants"),
        ("first", {"split": "test"}, "of two variants"),
        ("first", {}, "of an unassigned variant"),
        ("first", {"split": "test"}, "of two families"),
        ("second", {"split": "test"}, "of two families"),
        ("third", {"split": "dev"}, "of a dev case"),
    ]
    for index, (family, split, prompt) in enumerate(cases):
        repo.write_case(f"case-{index}", family_id=family, input={"prompt": prompt}, **split)
    repo.run_cli("run", "app", "--split", "all")
    prompts = [item["content"] for item in repo.run_json("show")["sent"] if item["kind"] == "prompt"]
    assert prompts == ["of a dev case", None, None, "of two families"]
