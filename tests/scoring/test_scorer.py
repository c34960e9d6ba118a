from caselock.dataset.loading import load_dataset
from caselock.domain.case_record import CaseLabels
from caselock.storage.project import Project
from caselock.storage.runs import find_run
from caselock.storage.trees import WorkingTree

LABELS = {
    "family_id": "family",
    "split": "validation",
    "purpose": "hard",
    "tier": "smoke",
    "status": "uncertain",
    "regression": True,
    "tags": ["tag"],
    "weight": 2,
    "covers": {"axis": "value"},
    "policy_version": "2",
}


def test_a_result_has_every_label_of_its_case(repo):
    repo.write_agent()
    repo.write_case("a", **LABELS)
    repo.run_cli("run", "echo", "--split", "all")
    project = Project(repo.root)
    [case], defaults = load_dataset(WorkingTree(project)).cases, CaseLabels(id="", family_id="")
    [result] = find_run(project, "latest").find_scoring().read_results()
    for name in CaseLabels.__struct_fields__:
        assert getattr(result, name) == getattr(case, name) != getattr(defaults, name), name
