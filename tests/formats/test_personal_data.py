"""Personal data in imported cases and outputs passes neither `check` nor `push` until it is dealt with."""

import json

import pytest

from caselock import api

PHONE, ID_NUMBER = "13812345678", "11010519491231002X"
SHEET = f"id,question,answer\nphone,我的手机号是{PHONE}，请回电,{PHONE}\nplain,退货期限是几天？,7\n"


def list_flagged_paths(repo):
    findings = repo.run_json("check", code=None)["findings"]
    return sorted({finding["path"] for finding in findings if finding["code"] == "personal-data"})


def write_chat_log(repo):
    chats = {
        "refund": (f"我的手机号是{PHONE}", f"已登记 {PHONE}，身份证 {ID_NUMBER}", "pass"),
        "lookup": ("查一下联系方式", f"联系方式是 {PHONE}", "fail"),
        "plain": ("退货期限是几天？", "7 天", "pass"),
    }
    rows = [
        {
            "id": case_id,
            "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}],
            "verdict": verdict,
        }
        for case_id, (question, answer, verdict) in chats.items()
    ]
    repo.write_file("../chats.jsonl", "\n".join(map(json.dumps, rows)))
    return ("import-run", "../chats.jsonl", "--suite", "s")


def test_imported_case_is_flagged_until_it_is_redacted(repo):
    repo.write_file("../faq.csv", SHEET)
    repo.write_agent()
    assert "caselock redact" in repo.run_cli("import", "../faq.csv", "--suite", "s").stdout
    assert "source" not in json.loads(repo.read_file("cases/s/plain.json"))
    repo.write_case(
        "variant", input={"message": f"打 {PHONE}"}, source={"kind": "synthetic", "parent": "phone"}
    )
    assert list_flagged_paths(repo) == ["cases/s/phone.json", "cases/s/variant.json"]
    unredacted_run = repo.run_json("run", "echo")["run"]
    statuses = repo.get_statuses()
    assert "personal data" in repo.run_cli("push", code=2).output

    assert api.redact(dry_run=True, root=repo.root).cases == ["phone", "variant"]
    assert PHONE in repo.read_file("cases/s/phone.json")
    assert repo.run_json("redact")["replaced"] == {"phone": 2}
    assert repo.run_json("import", "../faq.csv", "--suite", "s")["updated"] == []
    assert PHONE not in repo.read_file("cases/s/phone.json")
    assert list_flagged_paths(repo) == [] and repo.run_json("redact")["cases"] == []
    repo.run_cli("push", "--dry-run", code=2)
    repo.run_cli("purge", unredacted_run)
    redacted_run = repo.run_json("run", "echo")["run"]
    assert repo.get_statuses() == statuses
    assert repo.run_json("push", "--dry-run")["pushed"] == [redacted_run]


def test_imported_run_is_replaced_by_a_redacted_copy(repo):
    run_id = repo.run_json(*write_chat_log(repo))["run"]
    statuses = repo.get_statuses()
    assert list_flagged_paths(repo) == ["cases/s/refund.json", f"runs/{run_id}"]
    repo.run_cli("push", code=2)
    assert not (repo.root / ".dvc-store").exists()

    new_id = repo.run_json("redact")["runs"][run_id]
    assert [run["run"] for run in repo.run_json("list")["runs"]] == [new_id]
    assert repo.get_statuses() == statuses and list_flagged_paths(repo) == []
    stored = repo.read_stored_bytes().decode()
    assert PHONE not in stored and ID_NUMBER not in stored
    placeholder = json.loads(repo.read_file("cases/s/refund.json"))["input"]["message"][-11:]
    assert placeholder in repo.get_trial("refund")["attempts"][0]["output"]
    assert repo.run_json("push")["pushed"] == [new_id]
    repo.run_cli("verify")


def test_forked_processes_flag_and_redact_every_output(repo, import_file, always_fork):
    rows = [
        {
            "id": f"c{index}",
            "input": f"question {index:x}",
            "output": f"Call 139{index:08}" if index % 200 == 0 else "7",
            "verdict": "pass",
        }
        for index in range(1100)
    ]
    run_id = import_file("../chats.jsonl", rows, command="import-run")["run"]
    flagged_ids = json.loads(repo.read_file(f"runs/{run_id}/run.json"))["personal_data"]
    assert flagged_ids == sorted(row["id"] for row in rows[::200])
    result = repo.run_json("redact")
    assert (list(result["runs"]), result["replaced"], result["unresolved"]) == ([run_id], {"phone": 6}, [])
    assert not any(row["output"].encode() in repo.read_stored_bytes() for row in rows[::200])


def test_redact_keeps_placeholders_and_cases_with_file_references(repo):
    source = {"kind": "imported"}
    repo.write_case("mixed", input={"message": f"13815557001, {PHONE}"}, source=source)
    repo.write_file("cases/s/phones.txt", PHONE)
    repo.write_case(
        "shared", input={"message": PHONE}, initial={"phones": {"$file": "cases/s/phones.txt"}}, source=source
    )
    assert repo.run_json("redact", code=1)["unresolved"] == ["shared"]
    assert "13815557001, 13815557002" in repo.read_file("cases/s/mixed.json")
    assert PHONE in repo.read_file("cases/s/shared.json")


def test_committed_run_is_purged_by_redact(repo):
    run_id = repo.run_json(*write_chat_log(repo))["run"]
    repo.commit()
    result = repo.run_json("redact")
    assert result["published"] == ["cases/s/refund.json", run_id]
    assert (repo.root / "runs" / run_id / "purged.json").is_file()
    assert repo.run_json("push", "--dry-run")["pushed"] == [result["runs"][run_id]]


def test_declaration_clears_an_earlier_import(repo):
    arguments = write_chat_log(repo)
    repo.run_cli(*arguments)
    repo.run_cli(*arguments, "--source", "invented")
    repo.write_file("../faq.csv", SHEET)
    repo.run_cli("import", "../faq.csv", "--suite", "t", "--source", "public")
    assert list_flagged_paths(repo) == []
    assert PHONE in repo.read_file("cases/s/refund.json") and PHONE in repo.read_file("cases/t/phone.json")
    assert len(repo.run_json("push", "--dry-run")["pushed"]) == 2


@pytest.mark.parametrize(("phone", "exit_code"), [(PHONE, 0), ("13998761234", 2)])
def test_output_may_repeat_the_invented_data_of_its_case(repo, phone, exit_code):
    repo.write_case("a", input={"message": f"call {PHONE}"})
    repo.write_file("../outputs.csv", f"id,output\na,a call to {phone}\n")
    repo.run_cli("import-run", "../outputs.csv", "--suite", "s")
    assert bool(list_flagged_paths(repo)) == bool(exit_code)
    repo.run_cli("push", "--dry-run", code=exit_code)
    assert repo.run_json("redact")["cases"] == []
    assert repo.get_statuses() == {"a": "pass"} and b"13998761234" not in repo.read_stored_bytes()


def test_benchmark_format_is_public(repo, shared_data):
    repo.run_cli("import-run", shared_data / "tau-bench" / "gpt-4o-airline.json", "--suite", "s")
    assert b"@example.com" in repo.read_stored_bytes()
    assert list_flagged_paths(repo) == []
    repo.run_cli("push", "--dry-run")
