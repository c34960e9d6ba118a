import pytest

from caselock import api
from caselock.domain.errors import CaselockError
from caselock.validation import probes
from validation.reports import run_check

PAYS = [{"call": "pay", "args": {"amount": 5}}, {"say": "paid"}]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, []),
        ({"reference": [{"say": "paid"}]}, ["reference-fails"]),
        ({"reference": [{"call": "transfer"}, *PAYS]}, ["unknown-tool"]),
        ({"faults": [{"tool": "Pay", "error": "timeout"}]}, ["unknown-tool"]),
        ({"reference": [], "oracle": {"checks": [{"type": "state", "unchanged": True}]}}, ["trivial-pass"]),
        ({"oracle": {"checks": [{"type": "called", "value": "pay"}]}}, ["trivial-pass"]),
        ({"oracle": {"checks": [{"type": "regex", "value": "pa"}]}}, ["trivial-pass"]),
        ({"reference": [], "initial": {}}, ["probe-crash"]),
    ],
)
def test_a_case_in_a_world(repo, fields, expected):
    repo.add_bank_world()
    repo.write_payment_case(**{"reference": PAYS} | fields)
    assert [code for _, code, *_ in run_check(repo)] == expected


def test_any_output_passing_is_an_error_and_echoes_are_one_warning(repo):
    repo.write_case("anything", oracle={"checks": [{"type": "contains", "value": "sorry", "negate": True}]})
    for name, text in (
        ("a", "Tom has 9 and eats 5, so he has 4. Confirm it."),
        ("b", "Write the square of two in base ten, as in **4**"),
    ):
        repo.write_case(name, input={"message": text}, oracle={"checks": [{"type": "number", "value": 4}]})
    assert run_check(repo) == [("error", "trivial-pass", "anything"), ("warning", "echo-pass", "a", "b")]
    assert repo.run_json("check", code=1)["unproven"] == 3


def test_a_changed_world_is_probed_although_no_case_changed(repo):
    repo.add_bank_world()
    repo.write_payment_case(reference=PAYS)
    repo.commit()
    assert repo.run_json("check", "--base", "HEAD")["examined"] == 0
    repo.replace_text("tools/bank.py", "append(amount)", "append(amount * 100)")
    assert run_check(repo, "--base", "HEAD") == [("error", "reference-fails", "pay")]
    repo.write_file("tools/bank.py", "import absent_library\nclass Bank: ...")
    assert "absent_library" in repo.run_cli("check", code=1).stdout


def test_a_case_without_findings_is_probed_again_only_after_a_change(repo, monkeypatch):
    probed_ids, grade_scripts = [], probes.grade_scripts

    def record_scripts(dataset, scripts):
        probed_ids.extend(sorted({script.case.id for script in scripts}))
        return grade_scripts(dataset, scripts)

    def list_probed_ids():
        probed_ids.clear()
        assert ("error", "reference-fails", "broken") in run_check(repo)
        return probed_ids

    monkeypatch.setattr(probes, "grade_scripts", record_scripts)
    repo.add_bank_world()
    repo.write_file("tools/state.json", {"paid": []})
    repo.write_payment_case("broken", reference=[{"say": "paid"}])
    repo.write_payment_case(reference=PAYS, initial={"$file": "tools/state.json"})
    assert list_probed_ids() == ["broken", "pay"]
    assert list_probed_ids() == ["broken"]
    for apply_change in (
        lambda: repo.write_file("tools/state.json", {"paid": [], "currency": "CNY"}),
        lambda: repo.replace_text("tools/bank.py", '"payments"', '"count"'),
        lambda: repo.write_file(".env", "REGION=east"),
        lambda: repo.append_config("[tool.caselock.run]\nmax_steps = 9"),
    ):
        apply_change()
        assert list_probed_ids() == ["broken", "pay"]


def test_suites_with_the_same_world_and_grader_are_probed_together(repo, monkeypatch):
    probed_suites, grade_scripts = [], probes.grade_scripts

    def record_suites(dataset, scripts):
        probed_suites.append(suites := "".join(sorted({script.case.suite for script in scripts})))
        if "e" in suites:
            raise CaselockError("the suite cannot be probed")
        return grade_scripts(dataset, scripts)

    monkeypatch.setattr(probes, "grade_scripts", record_suites)
    for suite, check_type in zip("abcde", ["equals"] * 3 + ["contains"] * 2, strict=True):
        oracle = {"checks": [{"type": check_type, "value": "done"}]}
        reference = [{"say": "wrong" if suite in "bd" else "done"}]
        repo.write_case(suite, suite, input={"message": suite * 9}, oracle=oracle, reference=reference)
    findings = api.check(root=repo.root).findings
    assert probed_suites == ["abc", "de", "d", "e"]
    assert [(finding.code, finding.cases) for finding in findings] == [
        ("reference-fails", ("b",)),
        ("reference-fails", ("d",)),
        ("invalid-config", ()),
    ]


def test_a_truncated_quote_of_a_reference_holds_no_part_of_a_secret(repo, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", secret := "Zq8xW3vLm9Tt2Rr7YyAb5Cd6Ef7Gh8Jk9")
    oracle = {"checks": [{"type": "equals", "value": "ok"}]}
    repo.write_case("a", oracle=oracle, reference=[{"say": f"{'w' * 90} {secret} {'v' * 20}"}])
    output = repo.run_cli("check", code=1).output
    assert "www [SHOP_API_KEY] vvv" in output
    assert secret[:8] not in output
