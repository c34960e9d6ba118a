"""Loading the cases of a tree, and the files that they reference."""

import posixpath
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from operator import attrgetter
from pathlib import PurePosixPath
from typing import Any

import msgspec

from caselock.dataset.case_index import CaseIndex
from caselock.dataset.config import Config, load_config
from caselock.dataset.media_files import MediaSources
from caselock.dataset.parsing import FieldProblem, locate_problems
from caselock.dataset.selection import group_by_suite
from caselock.domain.case_record import (
    FILE_KEY,
    FILE_KEY_BYTES,
    CaseRecord,
    digest_cases,
    find_case_file_digests,
    list_file_references,
    map_file_references,
)
from caselock.domain.config import RunDefaults
from caselock.domain.digests import digest_bytes, encode_canonical_json
from caselock.domain.errors import CaselockError, Finding, InvalidFilesError, suggest_name
from caselock.domain.json_paths import FieldPath
from caselock.domain.json_text import JsonError, decode_text, parse_json
from caselock.domain.media import MediaFile, select_media_files
from caselock.domain.names import normalize_id, normalize_name
from caselock.storage import history
from caselock.storage.dvc import DIRECTORY_REMOTE
from caselock.storage.media import save_media
from caselock.storage.project import CASES_DIRECTORY
from caselock.storage.spill_file import SpillFile
from caselock.storage.trees import MAX_FILE_BYTES, RevisionTree, Tree

#: The directories that contain oracles, or transcripts that passed them.
ORACLE_DIRECTORIES = (CASES_DIRECTORY, "runs", "lockfiles", DIRECTORY_REMOTE)


def encode_workspace(tree: Tree, revision: str | None, directory: str) -> bytes:
    """Canonical JSON of each `WorkspaceFile` by its path."""
    project, configured_directory = tree.project, directory
    if revision:
        tree = RevisionTree(project, revision)
        directory = posixpath.relpath("/" + directory, "/" + project.subdirectory)
    oracle_prefixes = tuple(f"{tree.get_git_path(name)}/" for name in ORACLE_DIRECTORIES)
    directory = tree.resolve_links(directory)
    files = {
        path: file
        for path, file in tree.read_workspace_files(directory).items()
        if not tree.get_git_path(f"{directory}/{path}").startswith(oracle_prefixes)
    }
    if not files:
        raise CaselockError(
            f"The workspace {configured_directory} holds no file that git would commit. "
            f"Keep it outside {CASES_DIRECTORY}/, for example under tools/."
        )
    content = encode_canonical_json(msgspec.to_builtins(files))
    if len(content) > MAX_FILE_BYTES:
        raise CaselockError(
            f"The workspace is over the limit of {MAX_FILE_BYTES >> 20} MB. Name a smaller directory."
        )
    return content


class ReferencedFiles:
    """The files that cases reference with `{"$file": PATH}` or `workspace`, each read once.

    The value of a `.json` file, the reference of a media file, or the text of any other, is stored as
    canonical JSON.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._resolve_links = cache(tree.resolve_links)
        self._normalize_path = cache(tree.normalize_path)
        self._decoded_values: dict[str, Any] = {}
        #: Content by digest, and digest by path.
        self.contents: dict[str, bytes] = {}
        self.digests: dict[str, str] = {}
        self.media = MediaSources(tree)
        #: The files that cases name outside their tasks, with symlinks resolved. No agent may read them.
        self.oracle_paths: set[str] = set()
        #: The digest of each workspace, by revision and directory.
        self.workspace_digests: dict[tuple[str | None, str], str] = {}
        #: `workspace.revision` by case id, and the cases for which git lacks that commit.
        self.revisions: dict[str, str] = {}
        self.unavailable_case_ids: set[str] = set()
        self._ensure_commit = cache(partial(history.ensure_commit, tree.project))

    def get_value(self, digest: str) -> Any:
        """The decoded value of a file. It is shared between callers, so it must not be mutated."""
        if digest not in self._decoded_values:
            self._decoded_values[digest] = msgspec.json.decode(self.contents[digest])
        return self._decoded_values[digest]

    def pin_case(self, case: CaseRecord) -> CaseRecord:
        """The case with a digest in place of each path, so that its digests cover the files' content."""
        # Only the parts that can change are decoded and encoded again.
        parts = {"rest": case.rest, "task": case.task, "oracle": case.oracle}
        unpinned_values = {
            name: msgspec.json.decode(part)
            for name, part in parts.items()
            if name == "task" or FILE_KEY_BYTES in part
        }
        values = {
            name: map_file_references(value, self._pin_file_reference)
            for name, value in unpinned_values.items()
        }
        del unpinned_values["task"]
        oracle_paths = list(map(self._resolve_links, list_file_references(unpinned_values)))
        self.oracle_paths.update(oracle_paths)
        workspace = values["task"].get("workspace", {})
        if "revision" in workspace:
            self.revisions[case.id] = workspace["revision"]
        if "revision" in workspace and not self._ensure_commit(workspace["revision"]):
            # The workspace stays unpinned, which blocks this case's trials and no others.
            self.unavailable_case_ids.add(case.id)
        elif workspace.keys() & {"folder", "revision"}:
            revision, directory = workspace.pop("revision", None), workspace.pop("folder", ".")
            workspace["tree"] = {FILE_KEY: self._pin_workspace(revision, directory)}
            if revision is None:
                self._require_outside_workspace(self._resolve_links(directory), oracle_paths)
        parts |= {name: encode_canonical_json(value) for name, value in values.items()}
        pinned = copy(case)
        pinned.set_content(**parts)
        return pinned

    def list_media(self, cases: Iterable[CaseRecord]) -> list[MediaFile]:
        """The tree's media files that `cases` name."""
        digests = find_case_file_digests(cases, self.media.paths) & self.contents.keys()
        files = select_media_files(self.contents[digest] for digest in digests)
        return [file for file in files if file in self.media.paths]

    def store_media(self, cases: Iterable[CaseRecord]) -> None:
        """Copy the media that `cases` name into the store, from which workers read it."""
        save_media(self._tree.project, self.list_media(cases), self.media.read_file)

    def _add_content(self, content: bytes) -> str:
        self.contents[digest := digest_bytes(content)] = content
        return digest

    def _pin_workspace(self, revision: str | None, directory: str) -> str:
        if (revision, directory) not in self.workspace_digests:
            content = encode_workspace(self._tree, revision, directory)
            self.workspace_digests[revision, directory] = self._add_content(content)
        return self.workspace_digests[revision, directory]

    def _require_outside_workspace(self, directory: str, paths: list[str]) -> None:
        get_git_path = self._tree.get_git_path
        for path in paths:
            if PurePosixPath(get_git_path(path)).is_relative_to(get_git_path(directory)):
                raise CaselockError(f"{path} is inside the workspace, where the agent can read it. Move it.")

    def _pin_file_reference(self, node: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(node[FILE_KEY], str):
            raise CaselockError(f"{FILE_KEY} must be a path, in double quotes.")
        path = self._normalize_path(node[FILE_KEY])
        if path not in self.digests:
            self.digests[path] = self._add_content(encode_canonical_json(self._read_value(path)))
        if len(node) > 1 and not self.contents[self.digests[path]].startswith(b"{"):
            raise CaselockError(
                f"{path} is not a JSON object, so it cannot be merged with the keys beside {FILE_KEY}."
            )
        return node | {FILE_KEY: self.digests[path]}

    def _read_value(self, path: str) -> Any:
        is_json = path.lower().endswith(".json")
        if not is_json and (media_file := self.media.identify_file(path)):
            return media_file.reference
        data = self._tree.read_file(path)
        try:
            if is_json:
                return parse_json(data)
            return decode_text(data).replace("\r\n", "\n")
        except JsonError as error:
            raise CaselockError(f"{path}:{error.line}: {error}") from None


@dataclass
class Dataset:
    tree: Tree
    config: Config
    #: The cases that could be read, sorted by id.
    cases: list[CaseRecord]
    files: ReferencedFiles
    #: Structural errors. Commands that measure refuse a dataset that has any.
    findings: list[Finding]

    @cached_property
    def digest(self) -> str:
        return digest_cases(self.cases)

    @cached_property
    def cases_by_id(self) -> dict[str, CaseRecord]:
        return {case.id: case for case in self.cases}

    @cached_property
    def cases_by_suite(self) -> dict[str, list[CaseRecord]]:
        return group_by_suite(self.cases)

    def override_settings(self, overrides: Mapping[str, Any]) -> RunDefaults:
        """Replace the run settings that are not None in `overrides`, so that pins are made with them."""
        self.config = self.config.model_copy(update={"run": self.config.run.apply_overrides(overrides)})
        return self.config.run

    def get_case(self, case_id: str) -> CaseRecord:
        equivalents = (case for case in self.cases if normalize_name(case.id) == normalize_name(case_id))
        if case := self.cases_by_id.get(case_id) or next(equivalents, None):
            return case
        raise CaselockError(f"No case has the id {case_id!r}. {suggest_name(case_id, self.cases_by_id)}")

    def build_field_error(self, case: CaseRecord, field: FieldPath, code: str, message: str) -> Finding:
        """An error on the line of one of a case's fields."""
        problems = [FieldProblem(field, code, message)]
        return locate_problems(problems, case.path, self.tree.read_file(case.path), case.id)[0]


def load_dataset(tree: Tree, index: CaseIndex | None = None) -> Dataset:
    """Load a dataset, raising `InvalidFilesError` with every structural error if it has any."""
    dataset = read_dataset(tree, load_config(tree), index)
    if dataset.findings:
        raise InvalidFilesError(dataset.findings)
    return dataset


def read_dataset(
    tree: Tree, config: Config, index: CaseIndex | None = None, only_paths: Container[str] | None = None
) -> Dataset:
    """Load what can be loaded, and collect the errors. Pass one `index` when reading several trees."""
    paths = [path for path in tree.list_files(CASES_DIRECTORY) if path[-5:].lower() == ".json"]
    if only_paths is not None:
        paths = [path for path in paths if path in only_paths]
    suite_paths = [path for path in paths if path.count("/") > 1]
    cases, findings = (index or CaseIndex(tree.project)).read_cases(tree, suite_paths)
    message = f"move it into a suite's directory, {CASES_DIRECTORY}/SUITE/"
    findings += [Finding("error", "no-suite", message, path) for path in paths if path.count("/") == 1]
    return _add_cases(Dataset(tree, config, [], ReferencedFiles(tree), []), cases, findings)


def reload_cases(dataset: Dataset, paths: Collection[str]) -> Dataset:
    """`dataset`, whose case files were all readable, after those at `paths` were written."""
    unchanged_cases = [case for case in dataset.cases if case.path not in paths]
    index = CaseIndex(dataset.tree.project, len(unchanged_cases))
    cases, findings = index.read_cases(dataset.tree, list(paths))
    return _add_cases(replace(dataset, cases=unchanged_cases), cases, findings)


def _add_cases(dataset: Dataset, cases: list[CaseRecord], findings: list[Finding]) -> Dataset:
    """Pin `cases` into `dataset`, and replace its findings."""
    suite_names = {normalize_name(name): name for name in dataset.config.suites}
    # A file system may spell the directory in another normal form than the configuration does.
    get_suite_name = cache(lambda directory: suite_names.get(normalize_name(directory)))
    cases.sort(key=attrgetter("path"))
    spill_file = SpillFile(dataset.tree.project)
    for case in cases:
        case.suite = get_suite_name(case.suite) or case.suite
        try:
            dataset.cases.append(
                spill_file.move_content(dataset.files.pin_case(case)) if case.has_file_references else case
            )
        except CaselockError as error:
            findings.append(Finding("error", "bad-file", str(error), case.path, (case.id,)))
    dataset.files.media.save_cache()
    findings.sort(key=attrgetter("path"))
    # A JSON file that a case names is a fixture, even if it is under cases/.
    dataset.findings = [finding for finding in findings if finding.path not in dataset.files.digests]
    dataset.cases.sort(key=attrgetter("id"))
    dataset.findings += [*_find_duplicate_ids(dataset), *_find_ungraded_cases(dataset)]
    return dataset


def _find_duplicate_ids(dataset: Dataset) -> Iterator[Finding]:
    first_by_id: dict[str, CaseRecord] = {}
    for case in dataset.cases:
        if (other := first_by_id.setdefault(normalize_id(case.id), case)) is not case:
            message = f"{other.path} has the id {other.id!r} too (ids ignore case); change one of them"
            yield dataset.build_field_error(case, ("id",), "duplicate-id", message)


def _find_ungraded_cases(dataset: Dataset) -> Iterator[Finding]:
    graded_suites = {name for name, suite in dataset.config.suites.items() if suite.graders}
    for case in dataset.cases:
        if case.status == "active" and not case.check_types and case.suite not in graded_suites:
            message = (
                "nothing would grade this case; add `checks`, give "
                f'[tool.caselock.suites.{case.suite}] a grader, or set "status": "draft"'
            )
            yield dataset.build_field_error(case, ("oracle",), "ungraded", message)
