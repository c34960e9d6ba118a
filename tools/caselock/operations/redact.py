"""`caselock redact`: replace the personal data that imports brought in, in cases and in imported runs."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from caselock.dataset.config import load_config
from caselock.dataset.loading import read_dataset
from caselock.dataset.parsing import parse_case
from caselock.dataset.writing import open_transaction
from caselock.domain.base import Model
from caselock.domain.case_record import BASE_KEY, CaseRecord
from caselock.domain.digests import digest_bytes
from caselock.domain.errors import CaselockError, InvalidFilesError
from caselock.domain.json_text import parse_json, set_json_key
from caselock.domain.lockfile import PinnedCases
from caselock.domain.trial import Trial
from caselock.importing.merging import truncate_checksums
from caselock.locking.snapshot import Snapshot
from caselock.operations.import_run import (
    find_or_start_imported_run,
    get_recorded_criteria,
    record_missing_trials,
)
from caselock.operations.purge import purge
from caselock.processes.garbage_collection import pause_garbage_collection
from caselock.processes.parallel_map import map_in_batches
from caselock.reporting.summary import summarize_scoring
from caselock.scoring.criteria import load_pinned_criteria
from caselock.scoring.scorer import Scorer
from caselock.storage import dvc, snapshots
from caselock.storage.case_records import build_record
from caselock.storage.files import TEMPORARY_SUFFIX
from caselock.storage.lockfiles import list_lock_paths, read_lock, write_lock
from caselock.storage.outputs import decode_trial, decode_trial_header
from caselock.storage.project import PathLike, Project
from caselock.storage.runs import RUN_RECORD_FILE, StoredRun, list_stored_runs
from caselock.validation.personal_data import PersonalDataScanner, extract_trial_content

#: Other files refer to these fields, or they are checksums, so they are never replaced.
_IDENTITY_KEYS = ("$schema", "id", "family_id", BASE_KEY)
_CHECK_TEXT_KEYS = ("reason", "evidence", "judgement")
_REMOVAL_SUFFIX = f".removal{TEMPORARY_SUFFIX}"


class RedactResult(Struct):
    #: The ids of the cases whose files changed.
    cases: list[str]
    #: The id of each replaced run's redacted copy; None in a dry run.
    runs: dict[str, str | None]
    #: How many distinct values of each kind were replaced.
    replaced: dict[str, int]
    #: Cases and runs that still hold personal data: it is in an id, or the case names a file.
    unresolved: list[str]
    #: Replaced content that a commit or the remote still holds.
    published: list[str]
    dry_run: bool


class _Removal(Model):
    """What to delete of a replaced run. It is stored first, so that the next `redact` can complete it."""

    run: str
    is_published: bool
    lockfile: str
    pinned_cases: list[PinnedCases]


@dataclass
class _RunCopy:
    """An imported run as JSON values that redaction edits in place."""

    run: StoredRun
    snapshot: Snapshot
    documents: dict[str, dict[str, Any]]
    trials: list[dict[str, Any]]
    verdicts: list[dict[str, Any]]

    def compute_digest(self) -> str:
        return digest_bytes(msgspec.json.encode([self.documents, self.trials, self.verdicts]))


class _Batch:
    """The JSON objects of each case. They are redacted together, so a value has one placeholder in all."""

    def __init__(self) -> None:
        self.cases: dict[str, CaseRecord] = {}
        self._parts: dict[str, list[tuple[dict[str, Any], list[str]]]] = defaultdict(list)

    def add_object(self, case_id: str, target: dict[str, Any], keys: Iterable[str]) -> None:
        self._parts[case_id].append((target, [key for key in keys if key in target]))

    def add_case(self, case: CaseRecord, document: dict[str, Any]) -> None:
        self.cases.setdefault(case.id, case)
        self.add_object(case.id, document, (key for key in document if key not in _IDENTITY_KEYS))

    def redact_in_place(self, scanner: PersonalDataScanner) -> Counter[str]:
        def redact_case(case_id: str) -> tuple[list[dict[str, Any]], dict[str, int]] | None:
            case = self.cases[case_id]
            # A redacted case would no longer match a file that it references, which other cases share.
            if scanner.is_declared(case) or (case.has_file_references and scanner.may_be_personal(case)):
                return None
            values = [{key: part[key] for key in keys} for part, keys in self._parts[case_id]]
            redacted = scanner.get_output_redactor(case).redact_value(values, keep_placeholders=True)
            return redacted if redacted[0] is not values else None

        counts: Counter[str] = Counter()
        for parts, result in zip(
            self._parts.values(), map_in_batches(redact_case, list(self._parts)), strict=True
        ):
            if result:
                counts.update(result[1])
                for (target, _), redacted in zip(parts, result[0], strict=True):
                    target.update(redacted)
        return counts


@pause_garbage_collection()
def redact(*, dry_run: bool = False, root: PathLike = ".") -> RedactResult:
    """Put placeholders in the cases that `check` flags, and replace each flagged imported run by a copy."""
    with open_transaction(root, dry_run) as tree:
        if not dry_run:
            _complete_removals(tree.project)
        dataset = read_dataset(tree, load_config(tree))
        scanner, batch, project = PersonalDataScanner(dataset), _Batch(), tree.project
        cases = list(filter(scanner.requires_redaction, dataset.cases))
        documents = {case.id: parse_json(tree.read_file(case.path)) for case in cases}
        for case in cases:
            batch.add_case(case, documents[case.id])
        copies = [_load_run(run, batch) for run in list_stored_runs(project) if _is_flagged(run, scanner)]
        digests = {copy.run.id: copy.compute_digest() for copy in copies}
        counts = batch.redact_in_place(scanner)
        unchanged_ids = [copy.run.id for copy in copies if copy.compute_digest() == digests[copy.run.id]]
        copies = [copy for copy in copies if copy.run.id not in unchanged_ids]
        files = {}
        for case in cases:
            data = tree.read_file(case.path)
            for key, value in parse_json(data).items():
                if documents[case.id][key] != value:
                    if base := parse_json(data).get(BASE_KEY):
                        data = set_json_key(data, BASE_KEY, truncate_checksums(base, key))
                    files[case.path] = data = set_json_key(data, key, documents[case.id][key])
        commit = project.git.find_commit()
        committed_paths = project.git.read_tree_entries(commit) if commit else {}
        published = [path for path in files if tree.get_git_path(path) in committed_paths]
        for run in (copy.run for copy in copies):
            is_pushed = any(dvc.get_pointer_path(path).exists() for path in run.list_segments())
            if is_pushed or tree.get_git_path(f"runs/{run.id}/run.json") in committed_paths:
                published.append(run.id)
        changed_ids = [case.id for case in cases if case.path in files]
        run_ids: dict[str, str | None] = {copy.run.id: None for copy in copies}
        result = RedactResult(changed_ids, run_ids, dict(sorted(counts.items())), [], published, dry_run)
        if dry_run:
            return result
        # Until the transaction commits, a repeated command computes the same copies and finds them stored.
        for copy in copies:
            run_ids[copy.run.id] = _store_run(copy, run_ids).id
            removal = _plan_removal(copy.run, is_published=copy.run.id in published)
            files[f"runs/.{copy.run.id}{_REMOVAL_SUFFIX}"] = removal.model_dump_json().encode()
        tree.write(files)
        _complete_removals(project)
    cases = list(_parse_redacted_cases(cases, files))
    scan_case = partial(scanner.scan_case, files=dataset.files.contents)
    remaining_kinds = map_in_batches(scan_case, cases)
    result.unresolved = [case.id for case, kinds in zip(cases, remaining_kinds, strict=True) if kinds]
    result.unresolved += unchanged_ids
    return result


def _parse_redacted_cases(cases: list[CaseRecord], files: Mapping[str, bytes]) -> Iterator[CaseRecord]:
    """Yield `cases` as they are after `files` were written. A redacted case references no file."""
    for case in cases:
        if case.path in files:
            with suppress(InvalidFilesError):
                yield replace(parse_case(case.path, files[case.path]), suite=case.suite, path=case.path)
        else:
            yield case


def _is_flagged(run: StoredRun, scanner: PersonalDataScanner) -> bool:
    if not run.record.imported_from or run.is_purged:
        return False
    snapshot = Snapshot(run.project, run.lock)
    has_flagged_case = any(scanner.scan_case(case, snapshot.files) for case in snapshot.cases)
    return has_flagged_case or bool(scanner.scan_run(run, snapshot.cases))


def _load_run(run: StoredRun, batch: _Batch) -> _RunCopy:
    snapshot = Snapshot(run.project, run.lock)
    copy = _RunCopy(run, snapshot, {case.id: case.decode_document() for case in snapshot.cases}, [], [])
    for case in snapshot.cases:
        batch.add_case(case, copy.documents[case.id])
    for line in run.load_outputs().iter_final_attempts():
        copy.trials.append(trial := msgspec.json.decode(line))
        batch.add_object(trial["case"], trial, extract_trial_content(decode_trial(line)))
    # Only the first scoring is by the pinned criteria; `rescore` makes the later ones again.
    for scoring in run.list_scorings()[:1]:
        for _, line in scoring.evidence:
            copy.verdicts.append(verdict := msgspec.json.decode(line))
            batch.add_object(verdict["case"], verdict, ["reason"])
            for check in verdict.get("checks", ()):
                batch.add_object(verdict["case"], check, _CHECK_TEXT_KEYS)
    return copy


def _store_run(copy: _RunCopy, replaced_ids: Container[str]) -> StoredRun:
    """The copy keeps the original's verdicts, so redaction changes no status."""
    project, original = copy.run.project, copy.snapshot
    cases = [build_record(copy.documents[case.id], case.suite) for case in original.cases]
    lock = original.lock.model_copy(update={"cases": snapshots.save_cases(project, cases, original.files)})
    write_lock(project, lock)
    snapshot, record = Snapshot(project, lock), copy.run.record
    run = find_or_start_imported_run(snapshot, record.imported_from, {"source": record.source}, replaced_ids)
    if run.is_scored():
        return run
    verdicts = {(verdict["case"], verdict["repeat"]): verdict for verdict in copy.verdicts}

    def iter_verdicts(trials: Iterator[bytes]) -> Iterator[bytes]:
        for header in map(decode_trial_header, trials):
            yield msgspec.json.encode(verdicts[header.case, header.repeat])

    with run.hold_write_lock():
        record_missing_trials(run, snapshot, (msgspec.convert(trial, Trial) for trial in copy.trials))
        for scoring in copy.run.list_scorings()[:1]:
            origin = scoring.record.origin
            criteria = (get_recorded_criteria if origin == "imported" else load_pinned_criteria)(snapshot)
            summarize_scoring(run, Scorer(run, criteria).write_scoring(origin, iter_verdicts))
    return run


def _plan_removal(run: StoredRun, *, is_published: bool) -> _Removal:
    pinned_cases = [
        run.lock.cases,
        *filter(None, (scoring.record.oracles for scoring in run.list_scorings())),
    ]
    lockfile = run.project.get_relative_path(run.lockfile)
    return _Removal(run=run.id, is_published=is_published, lockfile=lockfile, pinned_cases=pinned_cases)


def _complete_removals(project: Project) -> None:
    for path in sorted(project.runs_directory.glob(f".*{_REMOVAL_SUFFIX}")):
        _remove_run(project, _Removal.model_validate_json(path.read_bytes()))
        path.unlink()


def _remove_run(project: Project, removal: _Removal) -> None:
    """A published run keeps its tombstone. Any other is deleted, with the cases that only it pinned."""
    if removal.is_published:
        purge(removal.run, reason="replaced by a redacted copy", root=project.root)
        return
    if (run := StoredRun(project, removal.run)).directory.exists():
        with run.hold_write_lock():
            # First, so that no command lists a partly deleted run.
            (run.directory / RUN_RECORD_FILE).unlink(missing_ok=True)
            shutil.rmtree(run.directory)
    other_runs, lockfile = list_stored_runs(project), project.root / removal.lockfile
    if all(other.lockfile != lockfile for other in other_runs):
        lockfile.unlink(missing_ok=True)
    used_cases = [read_lock(path).cases for path in list_lock_paths(project)]
    scorings = (scoring for other in other_runs for scoring in other.list_scorings())
    used_cases += filter(None, (scoring.record.oracles for scoring in scorings))
    for cases in removal.pinned_cases:
        if all(used.digest != cases.digest for used in used_cases):
            # An interrupted removal may have deleted the pack.
            with suppress(CaselockError):
                snapshots.list_snapshot_packs(project, cases)[0].unlink(missing_ok=True)
