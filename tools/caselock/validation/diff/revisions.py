"""The base and head of a change. The head is read in full; of the base, only the cases that differ."""

from collections.abc import Collection, Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import filterfalse

from caselock.dataset.case_index import CaseIndex
from caselock.dataset.config import Config, load_config
from caselock.dataset.label_reader import LabelReader
from caselock.dataset.loading import Dataset, read_dataset
from caselock.domain.case_record import CaseRecord, digest_cases
from caselock.domain.errors import CaselockError, Finding, InvalidFilesError
from caselock.storage import history
from caselock.storage.project import CASES_DIRECTORY, Project
from caselock.storage.trees import RevisionTree, ScannedFile, Tree, WorkingTree

#: Up to this many unchanged cases, reading only their labels would save too little to omit the digests.
MAX_FULLY_READ_CASES = 10_000


@dataclass
class RevisionPair:
    #: Every case.
    head: Dataset
    #: Only the cases in `changed_case_paths`, though its tree reads any file.
    base: Dataset
    base_tree: _BaseRevision
    #: The case files that may differ, themselves or through a file that they name.
    changed_case_paths: set[str]
    #: If false, the texts and digests of `unchanged_cases` cannot be accessed.
    has_content: bool

    @property
    def base_commit(self) -> str:
        return self.base_tree.commit

    @property
    def changed_files(self) -> set[str]:
        """Every tracked file that differs."""
        return self.base_tree.changed_files

    @cached_property
    def changed_cases(self) -> list[CaseRecord]:
        """The cases of `head` that may differ."""
        return [case for case in self.head.cases if case.path in self.changed_case_paths]

    @cached_property
    def unchanged_cases(self) -> list[CaseRecord]:
        return [case for case in self.head.cases if case.path not in self.changed_case_paths]

    @cached_property
    def full_base(self) -> Dataset:
        """`base` with every case."""
        files = copy(self.base.files)
        files.contents = self.head.files.contents | self.base.files.contents
        cases = sorted([*self.unchanged_cases, *self.base.cases], key=lambda case: case.id)
        return replace(self.base, cases=cases, files=files)

    @property
    def base_digest(self) -> str:
        return digest_cases([*self.unchanged_cases, *self.base.cases])

    def is_file_changed(self, path: str) -> bool:
        if self.base_tree.get_unchanged_blob_id(path):
            return False
        return _read_normalized_file(self.base.tree, path) != _read_normalized_file(self.head.tree, path)


def read_revision_pair(
    project: Project, base: str, head: str | None = None, *, needs_content: bool = True
) -> RevisionPair:
    """Read `head`, by default the working tree, and its merge base with `base`.

    Without `needs_content`, the unchanged cases of a large dataset may have only their labels.
    """
    commit = history.find_merge_base(project, base, head or "HEAD")
    head_commit = history.resolve_revision(project, head) if head else None
    base_tree = _BaseRevision(project, commit)
    with ThreadPoolExecutor() as executor:
        changed_files = executor.submit(history.list_changed_files, project, commit, head_commit)
        base_paths = base_tree.list_case_paths()
    base_tree.changed_files = changed_files.result()
    unchanged_keys = {path: key for path in base_paths if (key := base_tree.get_unchanged_blob_id(path))}
    has_content = needs_content or len(unchanged_keys) <= MAX_FULLY_READ_CASES
    index = CaseIndex(project) if has_content else LabelReader(project, unchanged_keys)
    head_tree = (
        RevisionTree(project, head_commit) if head_commit else _IndexedWorkingTree(project, unchanged_keys)
    )
    dataset = read_dataset_leniently(head_tree, index)
    pair = RevisionPair(
        dataset, Dataset(base_tree, Config(), [], dataset.files, []), base_tree, set(), has_content
    )
    head_paths = {case.path for case in dataset.cases}
    pair.changed_case_paths = (head_paths ^ unchanged_keys.keys()).union(
        filterfalse(unchanged_keys.__contains__, base_paths)
    )
    if dataset.files.workspace_digests or any(map(pair.is_file_changed, dataset.files.digests)):
        pair.changed_case_paths.update(case.path for case in dataset.cases if case.has_file_references)
    base_tree.included_paths = pair.changed_case_paths.intersection(base_paths)
    pair.base = read_dataset_leniently(base_tree, index)
    # The base was loaded without its unchanged cases, whose oracle files no agent's pin may include.
    pair.base.files.oracle_paths |= dataset.files.oracle_paths
    return pair


def read_dataset_leniently(tree: Tree, index: CaseIndex | None = None) -> Dataset:
    """Read a dataset, reporting an invalid configuration in its findings instead of raising."""
    config_errors: list[Finding] = []
    try:
        config = load_config(tree)
    except InvalidFilesError as error:
        config, config_errors = Config(), error.findings
    dataset = read_dataset(tree, config, index)
    if config_errors:
        # Without the configuration, it is unknown which suites have a grader.
        dataset.findings = [
            *config_errors,
            *(finding for finding in dataset.findings if finding.code != "ungraded"),
        ]
    return dataset


def _read_normalized_file(tree: Tree, path: str) -> bytes | None:
    try:
        return tree.read_file(path).replace(b"\r\n", b"\n")
    except CaselockError:
        return None


class _BaseRevision(RevisionTree):
    """A commit whose cases directory lists only `included_paths`."""

    def __init__(self, project: Project, commit: str) -> None:
        super().__init__(project, commit)
        self.changed_files: set[str] = set()
        self.included_paths: Collection[str] = ()

    def get_unchanged_blob_id(self, path: str) -> str | None:
        """None unless git proves `path` equal in the head. A symlink's target could differ."""
        return None if path in self.changed_files else self._get_regular_blob_id(self._git_prefix + path)

    def list_case_paths(self) -> list[str]:
        return super().list_files(CASES_DIRECTORY)

    def list_files(self, directory: str) -> list[str]:
        return sorted(self.included_paths) if directory == CASES_DIRECTORY else super().list_files(directory)


class _IndexedWorkingTree(WorkingTree):
    """A working tree that does not open case files which are unchanged in git and cached."""

    def __init__(self, project: Project, unchanged_keys: dict[str, str]) -> None:
        super().__init__(project)
        self._unchanged_keys = unchanged_keys

    def scan_files(self, paths: Iterable[str], cached_ids: Container[str]) -> Iterator[ScannedFile]:
        for path in paths:
            key = self._unchanged_keys.get(path)
            yield (path, key, None) if key and key in cached_ids else self._scan_file(path)
