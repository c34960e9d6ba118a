"""However the cache stores the cases and whichever process parses them, they equal the parsed files."""

import json
import random
import shutil

import pytest

from caselock.dataset import case_index
from caselock.dataset.case_index import CaseIndex
from caselock.dataset.loading import load_dataset
from caselock.dataset.parsing import parse_case, parse_cases
from caselock.domain.case_record import digest_cases
from caselock.domain.digests import compute_digest
from caselock.domain.errors import InvalidFilesError
from caselock.storage import cache, spill_file
from caselock.storage.case_records import build_record
from caselock.storage.project import Project
from caselock.storage.trees import RevisionTree, WorkingTree


@pytest.fixture
def on_disk(monkeypatch):
    monkeypatch.setattr(cache, "MAX_IN_MEMORY_BYTES", 0)


@pytest.fixture
def parsed_paths(monkeypatch):
    paths = []

    def record_paths(files):
        paths.extend(path for path, _ in files)
        return parse_cases(files)

    monkeypatch.setattr(case_index, "parse_cases", record_paths)
    return paths


def generate_case(generator):
    if generator.random() < 0.1:
        return generator.choice([b"{", b'{"id": 1}'])
    number = generator.randrange(200)
    document = {
        "id": f"退款-{number}",
        "family_id": f"family-{number % 7}",
        "input": {"message": generator.choice(["refund ", "退款"]) * generator.choice([1, 30, 9000])},
        "initial": generator.choice([{}, {"$file": "data/state.json"}]),
        "tags": generator.sample(["a", "b", "c"], generator.randrange(3)),
        "covers": generator.choice([{}, {"stage": "paid"}, {"stage": ["paid"]}]),
        "weight": generator.choice([1, 0.5]),
    }
    return json.dumps(document, ensure_ascii=False).encode()


def describe_case(case):
    return case, case.read_content(), case.check_types, case.has_file_references


def assert_equals_parsed_files(index, tree):
    paths, expected_cases, expected_findings = tree.list_files("cases"), {}, set()
    for path in paths:
        try:
            case = parse_case(path, tree.read_file(path))
        except InvalidFilesError as error:
            expected_findings.update(error.findings)
        else:
            case.suite, case.path = path.split("/")[1], path
            expected_cases[path] = describe_case(case)
    cases, findings = index.read_cases(tree, paths)
    assert {case.path: describe_case(case) for case in cases} == expected_cases
    assert set(findings) == expected_findings


@pytest.mark.parametrize("seed", range(4))
def test_cached_cases_equal_the_parsed_files(repo, monkeypatch, always_fork, seed):
    generator, project = random.Random(seed), Project(repo.root)
    monkeypatch.setattr(cache, "MAX_IN_MEMORY_BYTES", [0, 100_000][seed % 2])
    monkeypatch.setattr(case_index, "_REWRITE_RATIO", [100, 2][seed // 2])
    monkeypatch.setattr(case_index, "BATCH_SIZE", 2)
    monkeypatch.setattr(case_index, "_MAX_UNUSED_ENTRIES", 1)
    commits = []
    for _ in range(6):
        for _ in range(generator.choice([3, 80])):
            path = f"cases/{generator.choice('st')}/{generator.randrange(60)}.json"
            file = repo.write_file(path, generate_case(generator))
            if generator.random() < 0.2:
                file.rename(file.with_name(f"{generator.randrange(60)}.json"))
        commits.append(repo.commit())
        for file in project.cache_directory.glob(f"cases-{generator.randrange(16):x}"):
            file.write_bytes(file.read_bytes()[: generator.randrange(500)])
        index = CaseIndex(project)
        for tree in generator.sample(
            [WorkingTree(project), RevisionTree(project, generator.choice(commits))], 2
        ):
            assert_equals_parsed_files(index, tree)


def test_only_changed_files_are_parsed_again(repo, on_disk, parsed_paths):
    for number in range(40):
        repo.write_case(f"case-{number}")
    project, commit = Project(repo.root), repo.commit()
    load_dataset(WorkingTree(project))
    repo.write_case("case-3", tags=["new"])
    parsed_paths.clear()
    for tree in (WorkingTree(project), RevisionTree(project, commit), WorkingTree(project)):
        load_dataset(tree)
    assert parsed_paths == ["cases/s/case-3.json"]


def test_a_partial_listing_does_not_evict_the_other_cases(repo, monkeypatch, parsed_paths):
    monkeypatch.setattr(case_index, "_MAX_UNUSED_ENTRIES", 0)
    for number in range(60):
        repo.write_case(f"case-{number}")
    project, commit = Project(repo.root), repo.commit()
    repo.write_case("case-3", tags=["new"])
    load_dataset(WorkingTree(project), index := CaseIndex(project))
    index.read_cases(RevisionTree(project, commit), ["cases/s/case-3.json"])
    parsed_paths.clear()
    assert len(load_dataset(WorkingTree(project)).cases) == 60
    assert not parsed_paths


def test_loaded_cases_outlive_their_cache_files(repo, on_disk):
    repo.write_case("a", description="first")
    project = Project(repo.root)
    [case] = load_dataset(WorkingTree(project)).cases
    assert not isinstance(case.storage, bytes)
    repo.write_case("a", description="second")
    load_dataset(WorkingTree(project))
    shutil.rmtree(project.cache_directory)
    assert case.decode_document()["description"] == "first"


def test_pinned_cases_beyond_the_memory_limit_are_read_from_a_file(repo, monkeypatch):
    repo.write_file("data/state.json", {"balance": 1.5})
    reference = {"$file": "data/state.json"}
    for number, field in enumerate(["initial", "metadata", "input"] * 3):
        repo.write_case(f"case-{number}", description="x" * 4**number, weight=1e21, **{field: reference})
    tree = WorkingTree(Project(repo.root))
    expected_cases = load_dataset(tree).cases
    monkeypatch.setattr(spill_file, "MAX_IN_MEMORY_BYTES", 1000)
    cases = load_dataset(tree).cases
    assert isinstance(cases[0].storage, bytes) and not isinstance(cases[-1].storage, bytes)
    assert list(map(describe_case, cases)) == list(map(describe_case, expected_cases))
    assert [build_record(case.decode_document()).digest for case in cases] == [case.digest for case in cases]


def test_cases_load_if_the_cache_cannot_be_written(repo, on_disk):
    repo.write_case("a", description="first")
    project = Project(repo.root)
    for shard in range(16):
        (project.cache_directory / f"cases-{shard:x}").mkdir()
    [case] = load_dataset(WorkingTree(project)).cases
    assert case.decode_document()["description"] == "first"


@pytest.mark.parametrize("count", [0, 1, 2000, 4001])
def test_the_dataset_digest_is_that_of_the_sorted_pairs(count):
    documents = ({"id": str(number), "family_id": "a", "input": {}} for number in range(count))
    cases = [parse_case("", json.dumps(document).encode()) for document in documents]
    pairs = [(case.suite, case.digest) for case in sorted(cases, key=lambda case: case.id)]
    assert digest_cases(cases) == compute_digest(pairs)
