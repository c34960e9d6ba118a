import io
import json
import os
import shutil
from unittest.mock import ANY

import openpyxl
import pytest

from caselock import api

SHEET = "编号,问题,标准答案\n007,退多少钱？,299\n1234567890123456789,客服在哪个城市？,杭州\n"


def get_answers(documents):
    return {case["input"]["message"]: case["oracle"]["checks"][0]["value"] for case in documents.values()}


def read_files(repo):
    return {path: path.read_bytes() for path in (repo.root / "cases").rglob("*") if path.is_file()}


def build_workbook(text):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    for line in text.splitlines():
        book.active.append(line.split(","))
    book.save(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", SHEET.encode()),
        ("a.csv", SHEET.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", SHEET.encode("gb18030")),
        ("a.txt", SHEET.replace(",", "\t").encode("utf-16")),
        ("a.csv", ("售后用例;;\n;;\n" + SHEET.replace(",", ";") + ";;\n").encode()),
        ("a.csv", SHEET.replace("编号,问题,标准答案", " Case ID , QUESTION ,Expected Answer").encode()),
        ("a.xlsx", build_workbook(SHEET)),
    ],
    ids=["clean", "bom-crlf", "gb18030", "utf16-tabs", "title-semicolons", "header-case", "xlsx"],
)
def test_encoding_and_separator_do_not_change_the_cases(import_file, read_cases, name, data):
    import_file(name, data)
    assert list(read_cases()) == ["007", "1234567890123456789"]
    assert get_answers(read_cases()) == {"退多少钱？": 299, "客服在哪个城市？": ["杭州"]}


def test_detected_mapping_and_unused_columns_are_printed(repo):
    repo.write_file("a.csv", "question,answer,owner\nWhy?,42,li\n")
    output = repo.run_cli("import", "a.csv", "--suite", "s").output
    assert "answer=answer  input.message=question" in output
    assert "Columns left out: owner" in output


def test_map_reaches_nested_values_and_any_field(import_file, read_cases):
    row = {"q": {"text": "退掉 A1"}, "who": "u-1", "paid": 299, "kind": "refund"}
    pairs = ["input.message=q.text", "input.actor=who", "oracle.refund=paid", "family_id=kind"]
    result = import_file("a.jsonl", [row], *(f"--map={pair}" for pair in pairs))
    [case] = read_cases().values()
    assert case["input"] == {"actor": "u-1", "message": "退掉 A1"}
    assert (case["oracle"], case["family_id"], "status" in case) == ({"refund": 299}, "refund", False)
    assert "graders = " in result["notes"][-1]


def test_import_is_idempotent_and_independent_of_row_order(repo, import_file):
    rows = ["Capital of Peru?,Lima", "Name a colour,red", "Name a colour,blue", "Name a colour,blue"]
    assert len(import_file("a.csv", "\n".join(["question,answer", *rows]))["added"]) == 4
    before = read_files(repo)
    assert import_file("a.csv", "\n".join(["question,answer", *reversed(rows)]))["unchanged"] == 4
    assert read_files(repo) == before


def test_an_edited_row_updates_only_what_it_maps(repo, import_file, read_cases):
    import_file("a.csv", "question,answer\nHow many?,3\nWho?,Ada\n")
    case = next(case for case in read_cases().values() if case["input"]["message"] == "How many?")
    case["oracle"]["checks"][0]["critical"] = True
    case["oracle"]["checks"].append({"type": "contains", "value": "apples"})
    case |= {"split": "test", "tags": ["mine"], "initial": {"stock": 3}}
    path = repo.write_file(f"cases/s/{case['id']}.json", json.dumps(case, indent=4))
    result = import_file("a.csv", "question,answer\nHow many?,4\n")
    assert (result["added"], result["updated"], len(result["absent"])) == ([], [case["id"]], 1)
    case["oracle"]["checks"][0]["value"] = 4
    assert read_cases()[case["id"]] == case | {"$import_base": ANY}
    assert '"tags": [\n        "mine"\n    ]' in path.read_text()


def test_a_second_file_completes_cases_by_id(import_file, read_cases):
    first = import_file("a.csv", "id,question\nq1,How many?\n")
    assert (read_cases()["q1"]["status"], first["not_converted"][0]["case"]) == ("uncertain", "q1")
    import_file("b.csv", "id,answer\nq1,3\n")
    assert get_answers(read_cases()) == {"How many?": 3}
    assert not {"status", "metadata"} & set(read_cases()["q1"])


def test_bad_rows_are_all_named_and_nothing_is_written(repo, import_file):
    message = import_file("a.csv", "id,question,answer\na,Fine?,1\nb,,2\nc,Broken?,#REF!\n", code=2)
    assert "a.csv:3: has no input" in message
    assert "a.csv:4: column answer: #REF! is a formula's error" in message
    assert not read_files(repo)


@pytest.mark.parametrize(
    ("sheet", "options", "expected_message"),
    [
        ("id,question,answer\nA,One?,1\na,Two?,2\n", (), "a.csv:3: the id 'a' is also at a.csv:2"),
        ("id,question,answer\n1.23457E+18,One?,1\n", (), "Format the column as Text"),
        ("question,answer,weight\nOne?,1,lots\n", (), "a.csv:2: weight: must be a number"),
        ("foo,bar,baz\nx,y,z\n", (), "Its columns are: foo, bar, baz"),
        ("question,answer,split\nOne?,1,tset\n", (), "'tset' is not one of dev, validation, test"),
        ("question,answer\nOne?,one\n", ("--check", "number"), "'one' is not a number"),
        ("question,answer\nOne?,1\n", ("--map", "answer=anser"), "Did you mean 'answer'?"),
        ("question,answer\nOne?,1\n", ("--map", "question=input"), "'question' is not a field"),
        ("question,answer\nOne?,1\n", ("--map", "answer"), "FIELD=COLUMN"),
        ("question,answer\nOne?,1\n", ("--from", "tau2"), "is not laid out as tau2 files are"),
    ],
)
def test_bad_input_names_its_cause(import_file, sheet, options, expected_message):
    assert expected_message in import_file("a.csv", sheet, *options, code=2)


def test_a_dry_run_reports_and_writes_nothing(repo, import_file):
    assert import_file("a.csv", SHEET, "--dry-run")["added"] == ["007", "1234567890123456789"]
    assert not read_files(repo)


def test_an_unreadable_case_file_stops_the_import(repo, import_file):
    repo.write_file("cases/s/007.json", "{")
    assert "cases/s/007.json" in import_file("a.csv", SHEET, code=2)
    assert repo.read_file("cases/s/007.json") == "{"


def test_id_collision_across_suites_adds_a_permanent_prefix(repo, import_file, read_cases):
    other = repo.write_case("007", suite="other")
    assert "s-007" in import_file("a.csv", SHEET)["added"]
    other.unlink()
    assert import_file("a.csv", SHEET)["unchanged"] == 2


def test_twins_share_a_family_and_its_split(repo, import_file, read_cases):
    repo.write_case("old", family_id="refund", split="test", input={"message": "Refund order A1"})
    sheet = "id,question,answer\na,Refund order B22,1\nb,退掉 A1042,1\nc,退掉 B7,1\nd,Where is it?,1\n"
    assert import_file("a.csv", sheet)["families"] == 3
    assignments = {name: (case["family_id"], case.get("split")) for name, case in read_cases().items()}
    assert assignments == {
        "old": ("refund", "test"),
        "a": ("refund", "test"),
        "b": ("b", None),
        "c": ("b", None),
        "d": ("d", None),
    }


def test_prose_answer_needs_a_judge_and_prints_a_hint(repo, import_file, read_cases):
    sheet = "id,问题,标准答案\na,运费谁出？,质量问题核实后由商家承担\n"
    assert "[tool.caselock.judge]" in import_file("a.csv", sheet)["notes"][0]
    [check] = read_cases()["a"]["oracle"]["checks"]
    assert (check["type"], check["judge"]) == ("facts", True)
    repo.append_config('[tool.caselock.judge]\nmodel = "openai/judge"')
    assert import_file("a.csv", sheet)["notes"] == []


def test_a_row_cannot_name_a_file_outside_the_repository(import_file):
    row = {"input": {"message": "hi", "text": {"$file": "../../outside.txt"}}, "answer": 1}
    assert "outside" in import_file("a.jsonl", [row], code=2)


@pytest.mark.parametrize("command", ["import", "import-run"])
@pytest.mark.parametrize("has_ids", [True, False])
def test_a_non_finite_number_is_reported_with_its_row(import_file, command, has_ids):
    rows = [{"input": "hi", "answer": answer, "output": "1"} for answer in (1, {"mean": float("nan")})]
    rows = [row | {"id": f"c{index}"} for index, row in enumerate(rows)] if has_ids else rows
    output = import_file("a.jsonl", rows, command=command, code=2)
    assert "a.jsonl:2" in output and "NaN or Infinity" in output


@pytest.mark.parametrize("command", ["import", "import-run"])
@pytest.mark.parametrize("options", [(), ("--dry-run",)])
def test_an_oversized_row_stops_the_whole_import(repo, import_file, command, options):
    rows = [{"input": text, "answer": 1, "output": "1"} for text in ("hi", "x" * (5 << 20))]
    assert "a.jsonl:2: over the limit" in import_file("a.jsonl", rows, *options, command=command, code=2)
    assert not any(path.suffix == ".json" for path in read_files(repo))


def test_forked_processes_give_the_same_import_and_export(repo, import_file, request):
    rows = [
        {"id": f"c{index}", "input": f"Call 139{index:08}" if index % 100 == 0 else f"{index:x} {index % 7}"}
        for index in range(1100)
    ]

    def import_and_export():
        reports = [
            import_file("a.jsonl", [row | {"answer": answer} for row in rows[:count]])
            for answer, count in (("yes", 1000), ("no", 1100))
        ]
        error = import_file("b.jsonl", [row | {"weight": -1} for row in rows], code=2)
        return reports, error, read_files(repo), api.export_cases(root=repo.root).text

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "process_cpu_count", lambda: 1)
        expected = import_and_export()
    shutil.rmtree(repo.root / "cases" / "s")
    request.getfixturevalue("always_fork")
    assert import_and_export() == expected
