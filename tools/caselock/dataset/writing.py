"""Writing case files: their paths and layout, and transactions that never overwrite an edit."""

import os
import re
import shutil
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any
lazy import logging

import msgspec
from msgspec import Struct
lazy from filelock import FileLock, Timeout

from caselock.dataset.loading import Dataset
from caselock.dataset.schemas import CASE_SCHEMA_FILE
from caselock.domain.digests import normalize_newlines
from caselock.domain.errors import CaselockError, format_names
from caselock.domain.names import make_slug, normalize_id
from caselock.processes.parallel_map import map_in_batches
from caselock.storage.files import TEMPORARY_SUFFIX, encode_pretty_json, write_atomically
from caselock.storage.project import CASES_DIRECTORY, SCHEMAS_DIRECTORY, PathLike, Project
from caselock.storage.trees import WorkingTree, compute_blob_id

DEFAULT_SUITE = "main"
_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_BINARY", 0)

#: A function is called when its file is staged, perhaps in a fork, where its side effects are lost.
FileContent = bytes | Callable[[], bytes]


class CasePathAllocator:
    """Allocates unused file names for new cases, unique on a case-insensitive file system too."""

    def __init__(self, used_paths: Iterable[str]) -> None:
        self._used_paths = {path.casefold() for path in used_paths}

    def allocate_path(self, suite: str, case_id: str) -> str:
        stem = f"{CASES_DIRECTORY}/{require_suite_name(suite)}/{make_slug(case_id)}"
        path, number = f"{stem}.json", 1
        while path.casefold() in self._used_paths:
            path = f"{stem}-{(number := number + 1)}.json"
        self._used_paths.add(path.casefold())
        return path


@cache
def require_suite_name(suite: str) -> str:
    if not re.fullmatch(r"[\w-][\w.-]*", suite):
        raise CaselockError(f"{suite!r} cannot name a suite's directory. Use letters, digits, - and _.")
    return suite


def encode_case_file(path: str, document: Mapping[str, Any]) -> bytes:
    """The content of a case file, with a `$schema` key for editors."""
    schema = "../" * path.count("/") + f"{SCHEMAS_DIRECTORY}/{CASE_SCHEMA_FILE}"
    fields = {"$schema": None, **document}
    fields["$schema"] = schema
    return encode_pretty_json(fields)


def allocate_case_id(dataset: Dataset, requested_id: str | None, stem: str) -> str:
    used_ids = {normalize_id(case.id): case.path for case in dataset.cases}
    for finding in dataset.findings:
        used_ids |= dict.fromkeys(map(normalize_id, finding.cases), str(finding.path))
    if requested_id is None:
        return next(name for number in count(1) if normalize_id(name := f"{stem}-{number}") not in used_ids)
    if path := used_ids.get(normalize_id(requested_id)):
        raise CaselockError(f"{path} has the id {requested_id!r} (ids ignore case). Choose another.")
    return requested_id


def get_default_suite(dataset: Dataset) -> str:
    suites = sorted({*dataset.config.suites, *(case.suite for case in dataset.cases)})
    if len(suites) > 1:
        raise CaselockError(f"Choose a suite with --suite: {format_names(suites, 25)}, or a new name.")
    return suites[0] if suites else DEFAULT_SUITE


class _Change(Struct, array_like=True):
    """One journal entry. A checksum of None means that the file does not exist."""

    path: str
    old_checksum: str | None
    new_checksum: str | None


class _Batch(Struct):
    """The changes to the files of one directory, by file name."""

    directory: Path
    staging_directory: str
    changes: dict[str, _Change]

    def is_new_directory(self) -> bool:
        """If so, one rename creates all of its files."""
        has_old_files = any(change.old_checksum for change in self.changes.values())
        return not (has_old_files or os.path.lexists(self.directory))


class Transaction(WorkingTree):
    """A working tree that records the checksum of each file when it is first read."""

    def __init__(self, project: Project) -> None:
        super().__init__(project)
        self._checksums: dict[str, str | None] = {}
        self._staging = project.root / CASES_DIRECTORY / f".transaction{TEMPORARY_SUFFIX}"
        self._journal = self._staging / "journal"

    def read_file(self, path: str) -> bytes:
        # Resolving a path costs ten times as much as reading it, and this one has been resolved before.
        if self._checksums.get(path):
            return self.read_listed_file(path)
        data = super().read_file(path)
        self.record_blob_id(path, _compute_checksum(data))
        return data

    def record_blob_id(self, path: str, blob_id: str) -> None:
        self._checksums.setdefault(path, blob_id)

    def write(self, files: Mapping[str, FileContent | None]) -> None:
        """Write files by path from the dataset's root; None deletes. A path that was not read must be new.

        All content is staged first, so a full disk changes nothing and no file is ever half-written.
        """
        if not files:
            return
        changes = [_Change(path, self._checksums.get(path), None) for path in files]
        self._staging.mkdir(parents=True)
        try:
            batches = self._group_by_directory(changes)
            _stage_files(batches, files)
            existing_batches = (batch for batch in batches if not batch.is_new_directory())
            checked_changes = (change for batch in existing_batches for change in batch.changes.values())
            if stale_paths := [change.path for change in checked_changes if not self._is_applicable(change)]:
                raise _build_conflict_error(stale_paths, "Nothing was written")
            write_atomically(self._journal, msgspec.json.encode(changes))
        except BaseException:
            shutil.rmtree(self._staging)
            raise
        stale_paths = self._apply_batches(batches)
        self._checksums |= {change.path: change.new_checksum for change in changes}
        if stale_paths:
            raise _build_conflict_error(stale_paths, "Only the other files were written")

    def recover(self) -> None:
        """Complete an interrupted write, unless what it wrote has been undone, as by `git restore`."""
        if self._journal.exists():
            changes = msgspec.json.decode(self._journal.read_bytes(), type=list[_Change])
            changes_with_effect = (change for change in changes if change.old_checksum != change.new_checksum)
            if any(self._read_checksum(change.path) == change.new_checksum for change in changes_with_effect):
                self._apply_batches(self._group_by_directory(changes))
        if self._staging.exists():
            shutil.rmtree(self._staging)

    def _group_by_directory(self, changes: list[_Change]) -> list[_Batch]:
        changes_by_directory: dict[str, dict[str, _Change]] = defaultdict(dict)
        for change in changes:
            directory, _, name = change.path.rpartition("/")
            changes_by_directory[directory][name] = change
        return [
            _Batch(self.project.root / directory, f"{self._staging}/{index}", directory_changes)
            for index, (directory, directory_changes) in enumerate(changes_by_directory.items())
        ]

    def _apply_batches(self, batches: list[_Batch]) -> list[str]:
        """Return the paths that were skipped because their content is not the expected one."""
        stale_paths = [path for batch in batches for path in self._apply_batch(batch)]
        shutil.rmtree(self._staging)
        return stale_paths

    def _apply_batch(self, batch: _Batch) -> Iterator[str]:
        if batch.is_new_directory():
            # The rename fails if the parent is missing, or if another program has put a file there since.
            with suppress(OSError):
                os.rename(batch.staging_directory, batch.directory)
                return
        batch.directory.mkdir(parents=True, exist_ok=True)
        for name, change in batch.changes.items():
            source, target = f"{batch.staging_directory}/{name}", self._prefix + change.path
            is_pending = change.new_checksum is None or os.path.exists(source)
            if not (is_pending and self._is_applicable(change)):
                yield change.path
            elif change.new_checksum is None:
                os.unlink(target)
            else:
                os.replace(source, target)

    def _is_applicable(self, change: _Change) -> bool:
        return self._read_checksum(change.path) == change.old_checksum

    def _read_checksum(self, path: str) -> str | None:
        try:
            return _compute_checksum(self.read_listed_file(path))
        except FileNotFoundError:
            return None


def require_encodable(contents: Iterable[FileContent]) -> None:
    """For a dry run: raise what staging `contents` would raise."""
    deque(map(_resolve_content, contents), maxlen=0)


def _resolve_content(content: FileContent) -> bytes:
    return content if isinstance(content, bytes) else content()


def _stage_files(batches: list[_Batch], files: Mapping[str, FileContent | None]) -> None:
    """Create the staged files, and set the `new_checksum` of each change that has content."""
    owner_pid, changes, staged_files = os.getpid(), [], []
    for batch in batches:
        os.mkdir(batch.staging_directory)
        for name, change in batch.changes.items():
            if (content := files[change.path]) is not None:
                changes.append(change)
                staged_files.append((f"{batch.staging_directory}/{name}", content))

    def stage_file(file: tuple[str, FileContent]) -> str:
        data = _resolve_content(file[1])
        # The lock ends with its owner, and the staging directory then belongs to the next command.
        if os.getpid() != owner_pid != os.getppid():
            raise ProcessLookupError(owner_pid)
        _write_file(file[0], data)
        return _compute_checksum(data)

    with closing(map_in_batches(stage_file, staged_files)) as checksums:
        for change, checksum in zip(changes, checksums, strict=True):
            change.new_checksum = checksum


def _write_file(path: str, data: bytes) -> None:
    # Three system calls for a small file. It exists if a fork failed while writing it.
    descriptor = os.open(path, _WRITE_FLAGS, 0o666)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)


def _build_conflict_error(paths: list[str], outcome: str) -> CaselockError:
    message = f"Another program changed {format_names(paths)} while this command ran."
    return CaselockError(f"{message} {outcome}; run the command again.")


def _compute_checksum(data: bytes) -> str:
    return compute_blob_id(normalize_newlines(data))


@contextmanager
def open_transaction(root: PathLike, dry_run: bool = False) -> Iterator[Transaction]:
    """Lock the dataset that contains `root`. With `dry_run` there is no lock, so do not write."""
    transaction = Transaction(Project.from_path(root))
    if dry_run:
        yield transaction
        return
    lock = FileLock(transaction.project.cache_directory / "cases.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        logging.getLogger("caselock").warning("Waiting for another caselock command that changes cases.")
        lock.acquire()
    try:
        transaction.recover()
        yield transaction
    finally:
        lock.release()
