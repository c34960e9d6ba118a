"""`caselock run` with Python agents: statuses, limits, resume and reuse."""

import json
import subprocess
import sys

import pytest

FAULTY_AGENT = """
import asyncio, os, sys, caselock

async def return_async(value):
    await asyncio.sleep(0)
    return value

def agent(input, chat):
    name = input.pop("message").split()[1]
    print("noise"), print("noise", file=sys.stderr), chat.messages.clear()
    if name == "raises": raise KeyError("oops")
    if name == "exits": sys.exit(0)
    if name == "dies": os._exit(0)
    while name == "hangs": pass
    while name == "loops":
        try: chat.call("absent")
        except Exception: pass
    if name == "blocks": raise caselock.Blocked("no license")
    if name == "outage": raise RuntimeError("wrapped") from ConnectionResetError()
    if name == "imports": import absent_library
    if name == "reads": open("absent.txt")
    if name == "async": return return_async(name)
    return {"huge": "x" * 2**25, "object": object(), "surrogate": "\\ud800"}.get(name, name)
"""


def test_a_faulty_agent_affects_only_its_own_trial(repo):
    expected = dict.fromkeys(
        ["raises", "exits", "dies", "hangs", "loops", "huge", "object", "surrogate", "reads"], "fail"
    )
    expected |= dict.fromkeys(["blocks", "outage", "imports"], "blocked") | {
        "fine": "pass",
        "async": "pass",
    }
    for name in expected:
        repo.write_case(name)
    repo.write_case("doubted", status="uncertain")
    repo.write_case("draft", status="draft")
    repo.write_agent("faulty", FAULTY_AGENT)
    report = repo.run_json("run", "faulty", "--timeout", 3, code=3)
    assert repo.get_statuses() == expected | {"doubted": "uncertain"}
    assert report["groups"][0]["rate"] == 2 / len(expected)
    reasons = repo.get_reasons()
    assert "KeyError: 'oops' (tools/faulty_agent.py:" in reasons["raises"]
    assert "absent.txt" in reasons["reads"] and "files =" not in reasons["reads"]


def test_a_world_error_blocks_and_an_invalid_argument_fails(repo):
    repo.add_bank_world()
    repo.write_payment_case("broken", initial={})
    repo.write_payment_case("wrong", input={"message": "five"})
    repo.write_agent(
        "payer",
        "def agent(input, chat): return chat.call('pay', amount=5 if 'say' in input['message'] else 'five')",
    )
    repo.run_cli("run", "payer", code=3)
    assert repo.get_statuses() == {"broken": "blocked", "wrong": "fail"}


def test_the_example_agents_run_and_reproduce(example):
    careful, hasty = example.run_json("run", "careful", "hasty", "--split", "all")
    assert careful["counts"]["pass"] == careful["counts"]["planned"] >= 40
    assert hasty["counts"]["fail"] and hasty["counts"]["critical"]
    failure = hasty["failures"][0]
    output = example.run_cli("show", hasty["run"][:6], "--case", failure["case"]).stdout
    assert "critical" in output and "call" in output and "outcome" in output
    assert example.run_json("reproduce", hasty["lockfile"])["identical"] == hasty["counts"]["planned"]
    assert "Holdout wear: 2 agent versions" in example.run_cli("show", careful["run"]).stdout


@pytest.fixture
def blocked_run(repo, tmp_path):
    """A run that was blocked on case `b`, and the file to which its agent logs later calls."""
    call_log, ready_file = tmp_path / "calls", tmp_path / "ready"
    repo.write_agent(
        "counted",
        f"""
        import os, caselock
        def agent(input, chat):
            with open({str(call_log)!r}, "a") as file: file.write(input["message"][-1])
            if input["message"] == "say b" and not os.path.exists({str(ready_file)!r}):
                raise caselock.Blocked("down")
            return input["message"]
        """,
    )
    for name in "abc":
        repo.write_case(name)
    run = repo.run_json("run", "counted", code=3)["run"]
    ready_file.touch()
    call_log.unlink()
    return run, call_log


def test_resume_retries_a_blocked_trial_from_the_snapshot_and_keeps_both_attempts(repo, blocked_run):
    run, call_log = blocked_run
    repo.write_agent("counted", "def agent(input, chat): return 'edited'")
    repo.write_case("b", input={"message": "edited"})
    report = repo.run_json("run", "--resume", run)
    assert (report["counts"]["pass"], call_log.read_text()) == (3, "b")
    assert "has changed (dataset, agent)" in report["notes"][0]
    assert (report["totals"]["attempts"], report["totals"]["retried"]) == (4, 1)
    assert [attempt.get("ending", "done") for attempt in repo.get_trial("b")["attempts"]] == [
        "blocked",
        "done",
    ]


def test_reuse_copies_only_trials_of_identical_tasks_and_rescores_them(repo, blocked_run):
    run, call_log = blocked_run
    repo.write_case("a", oracle={"checks": [{"type": "contains", "value": "new"}]})
    repo.write_case("c", input={"message": "now say c"})
    report = repo.run_json("run", "counted", "--reuse", run)
    assert (sorted(call_log.read_text()), report["totals"]["reused"]) == (["b", "c"], 1)
    assert repo.get_statuses() == {"a": "fail", "b": "pass", "c": "pass"}
    assert "the seed differs" in repo.run_cli("run", "counted", "--reuse", run, "--seed", 1).stdout


def test_the_oracle_is_not_reachable_from_an_agent(repo, stub):
    marker = "MARKER" + "-7f3a"
    repo.add_bank_world()
    repo.write_file("hidden/answer.txt", marker)
    repo.write_payment_case(
        oracle={"checks": [{"type": "contains", "value": marker}], "more": {"$file": "hidden/answer.txt"}},
        reference=[{"say": marker}],
    )
    repo.write_file("tools/prompt.md", "You serve {{ input }}.")
    repo.append_config(stub.build_config() + 'prompt = "tools/prompt.md"')
    repo.write_agent(
        "snoop",
        """
        import gc, os, pathlib, sys
        def agent(input, chat):
            held = [part for holder in gc.get_objects() for part in gc.get_referents(holder)]
            seen = [str(part) for part in held if isinstance(part, (str, bytes))]
            seen += [str(path.read_bytes()) for path in pathlib.Path("..").rglob("*") if path.is_file()]
            seen += [str(chat.call("history")), str(vars(chat)), str(os.environ), str(sys.argv)]
            halves = ("MARKER", "-7f3a"), ("say", " pay")
            return str([any(word + tail in text for text in seen) for word, tail in halves])
        """,
    )
    repo.run_cli("run", "model", "snoop")
    assert stub.requests and not any(marker in request.text for request in stub.requests)
    runs = {row["agent"]: row["run"] for row in repo.run_json("list")["runs"]}
    assert repo.get_trial("pay", runs["snoop"])["attempts"][0]["output"] == "[False, True]"


@pytest.mark.parametrize(("when", "expected_payments"), [("before", [5]), ("after", [5, 5])])
def test_retrying_a_tool_call_pays_twice_only_if_the_fault_follows_the_write(repo, when, expected_payments):
    repo.add_bank_world()
    repo.write_payment_case(faults=[{"tool": "pay", "call": 1, "error": "timeout", "when": when}])
    repo.write_agent(
        "blind",
        """
        import caselock
        def agent(input, chat):
            try: chat.call("pay", amount=5)
            except caselock.ToolError: chat.call("pay", amount=5)
            return f"paid {chat.call('history')}"
        """,
    )
    repo.run_cli("run", "blind")
    assert repo.get_trial("pay")["attempts"][0]["output"] == f"paid {expected_payments}"
    assert repo.get_statuses() == {"pay": "pass" if when == "before" else "fail"}


def test_a_shared_fixture_is_stored_once_and_never_changed_by_a_trial(repo):
    repo.add_bank_world()
    fixture = {
        "paid": [],
        "rows": {str(index): {"hash": f"{hash(str(index)):x}" * 4} for index in range(20_000)},
    }
    size = repo.write_file("fixtures/bank.json", json.dumps(fixture).encode()).stat().st_size
    for number in range(20):
        repo.write_payment_case(f"pay-{number}", initial={"$file": "fixtures/bank.json", "rows": {"0": None}})
    repo.write_agent("payer", "def agent(input, chat): return chat.call('pay', amount=5) and 'paid'")
    first_report = repo.run_json("run", "payer", "--repeats", 5)
    assert first_report["counts"]["pass"] == 100
    assert len(repo.read_stored_bytes()) < 1.5 * size
    repo.write_file("fixtures/bank.json", fixture | {"paid": [1]})
    assert repo.run_json("run", "payer", "--reuse", first_report["run"])["totals"]["reused"] == 0


def test_a_world_that_was_never_called_is_reported(repo):
    repo.add_bank_world()
    repo.write_payment_case()
    repo.write_agent()
    assert "received no call" in repo.run_cli("run", "echo").stdout


def test_an_async_agent_that_blocks_the_event_loop_affects_only_its_own_trial(repo):
    source = """
        import asyncio, time
        async def agent(input, chat):
            await asyncio.sleep(0.1)
            time.sleep(60 * ("stuck" in input["message"]))
            await asyncio.sleep(0.1)
            return input["message"]
    """
    repo.write_agent("blocker", source)
    for name in ("stuck", "a", "b", "c"):
        repo.write_case(name)
    repo.run_cli("run", "blocker", "--timeout", 2)
    assert repo.get_statuses() == {"stuck": "fail", "a": "pass", "b": "pass", "c": "pass"}


def test_the_first_worker_continues_if_a_second_cannot_start(repo, tmp_path):
    source = f"""
        import os, time
        try: os.mkdir({str(tmp_path / "loaded")!r})
        except FileExistsError: time.sleep(0.3), os._exit(1)
        def agent(input, chat): return time.sleep(0.2) or input["message"]
    """
    repo.write_agent("large", source)
    for number in range(8):
        repo.write_case(f"c{number}")
    assert repo.run_process("run", "large", "--concurrency", 2).stdout.count("8 pass") == 1


def test_a_fixture_that_dvc_tracks_is_pinned_and_pulled(repo, tmp_path):
    repo.add_bank_world()
    repo.write_file("fixtures/bank.json", {"paid": []})
    repo.write_payment_case(initial={"$file": "fixtures/bank.json"})
    repo.write_agent("payer", "def agent(input, chat): return chat.call('pay', amount=5) and 'paid'")
    for line in ("add fixtures/bank.json", "push fixtures/bank.json.dvc"):
        subprocess.run([sys.executable, "-m", "dvc", *line.split()], cwd=repo.root, check=True)
    repo.commit()
    assert repo.clone(tmp_path / "clone").run_json("run", "payer")["counts"]["pass"] == 1


def test_an_on_request_suite_runs_only_if_selected(repo):
    repo.write_agent()
    repo.write_case("usual")
    repo.write_case("costly", suite="extra")
    repo.append_config("[tool.caselock.suites.extra]\non_request = true")
    plans = [repo.run_json("run", "echo", "--dry-run", *options) for options in ([], ["--suite", "extra"])]
    assert [[part["suite"] for part in plan["parts"]] for plan in plans] == [["s"], ["extra"]]


def test_an_error_is_attributed_while_another_trial_holds_the_interpreter(repo):
    source = """
import threading

def spin():
    while True: pass

def agent(input, chat):
    threading.Thread(target=spin, daemon=True).start()
    import absent_library
"""
    repo.write_agent("spins", source)
    repo.write_case("a")
    repo.run_cli("run", "spins", "--timeout", 0.5, code=3)
    assert "absent_library" in repo.get_reasons()["a"]
