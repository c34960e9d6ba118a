"""`caselock import-run`: store outputs that another tool recorded as a run."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from caselock.dataset.loading import Dataset, reload_cases
from caselock.dataset.selection import is_runnable
from caselock.dataset.writing import open_transaction, require_encodable
from caselock.domain.case_record import CaseRecord
from caselock.domain.constants import Selectors
from caselock.domain.digests import digest_bytes, shorten_digest
from caselock.domain.errors import CaselockError, InvalidFilesError, format_count, format_names
from caselock.domain.trial import CheckResult, Trial, format_trial_key
from caselock.formats.chat_messages import get_opening_messages
from caselock.formats.converted import (
    PARTIAL_CREDIT_REASON,
    ConvertedTrial,
    ImportOptions,
    RunConversion,
    read_unconverted_reasons,
)
from caselock.formats.registry import convert_run_file
from caselock.importing.matching import SuiteIndex, match_trials_to_cases
from caselock.importing.media_paths import link_media_paths
from caselock.importing.planning import (
    classify_cases,
    declare_cases,
    describe_personal_data,
    get_declared_kind,
    list_recordable_ids,
    plan_cases,
    serialize_planned_cases,
)
from caselock.importing.records import SuiteImportRecords
from caselock.locking.locks import write_locks
from caselock.locking.snapshot import Snapshot
from caselock.operations.import_cases import ImportResult, load_import_dataset, summarize_import
from caselock.privacy.secrets import SecretScanner
from caselock.privacy.trial_redaction import encode_redacted_verdict
from caselock.processes.garbage_collection import pause_garbage_collection
from caselock.processes.parallel_map import call_in_parallel
from caselock.reporting.summary import RunReport, build_run_report, summarize_scoring
from caselock.runner.run_and_retry import ProgressCallback
from caselock.runner.run_records import record_trials, start_run
from caselock.scoring.criteria import Criteria, load_pinned_criteria
from caselock.scoring.scorer import Scorer
from caselock.scoring.selection import get_report_scoring
from caselock.scoring.verdicts import build_verdict
from caselock.storage.project import PathLike
from caselock.storage.runs import StoredRun, list_stored_runs
from caselock.validation.personal_data import PersonalDataScanner, RecordedContent, extract_trial_content

_NO_VERDICT = CheckResult("imported", "error", "outcome", "the file has no verdict on it")


class ImportRunResult(Struct):
    #: None in a dry run, as is `report`.
    run: str | None
    agent: str
    trials: int
    #: The cases that had to be created, and how the file was read.
    cases: ImportResult
    report: RunReport | None = None


def import_run(
    file: PathLike,
    suite: str,
    options: ImportOptions | None = None,
    *,
    agent: str | None = None,
    progress: ProgressCallback | None = None,
    root: PathLike = ".",
) -> ImportRunResult:
    """Store a file's outputs as a run whose agent is unknown, creating the cases that the suite lacks.

    Verdicts in the file become its first scoring. Without any, the suite's checks and graders make that.
    """
    options, path = options or ImportOptions(), Path(file)
    with open_transaction(root, options.dry_run) as tree, pause_garbage_collection():
        dataset = load_import_dataset(tree, suite)
        conversion = convert_run_file(path, suite, options, tree.project.git.root)
        link_media_paths(tree.project, path, conversion.iter_rows())
        scanner = PersonalDataScanner(dataset)
        records = SuiteImportRecords(dataset, suite, path, options.restore)
        index = SuiteIndex(scanner, suite, records.is_deleted)
        existing_cases, new_rows = match_trials_to_cases(index, conversion)
        planned = plan_cases(index, new_rows, "file")
        classify_cases(scanner, conversion, planned, options)
        files = serialize_planned_cases(dataset, suite, planned)
        if options.source:
            files = declare_cases(dataset, existing_cases, options.source) | files
        summary = summarize_import(dataset, suite, conversion, planned, options.dry_run)
        case_ids = _select_planned_case_ids(dataset, conversion, existing_cases, summary)
        agent = agent or conversion.agent or path.stem
        result = ImportRunResult(None, agent, len(conversion.trials), summary)
        if options.dry_run:
            require_encodable(files.values())
            return result
        declared_kind = get_declared_kind(conversion, options)
        new_paths = files.keys() - {case.path for case in dataset.cases} if files else ()
        record_files = records.serialize_record(list_recordable_ids(scanner, planned))
        previous_records = {
            name: tree.read_file(name) if tree.is_file(name) else None for name in record_files
        }
        tree.write(files | record_files)
        try:
            dataset = reload_cases(dataset, files) if files else dataset
            if dataset.findings:
                raise InvalidFilesError(dataset.findings)
            repeats = _number_trials(dataset, conversion)
            # Locking uses one core, and the scan takes the others.
            outcomes: list[Any] = call_in_parallel(
                lambda: (
                    _lock_imported_run(dataset, suite, agent, repeats, case_ids),
                    _identify_source(path.name, conversion.trials),
                ),
                lambda: {} if declared_kind else _scan_trials(dataset, conversion.trials),
            )
        except CaselockError:
            tree.write(dict.fromkeys(new_paths) | previous_records)
            raise
    (snapshot, source), pii_by_case = outcomes
    privacy = {"source": declared_kind, "personal_data": sorted(pii_by_case)}
    result.report = _store_imported_run(dataset, snapshot, conversion.trials, source, progress, privacy)
    if pii_by_case:
        subject = f"the outputs for {format_count(len(pii_by_case), 'case')}"
        result.report.notes.append(describe_personal_data(subject, set().union(*pii_by_case.values())))
    result.run = result.report.run
    return result


def _select_planned_case_ids(
    dataset: Dataset, run: RunConversion, existing_cases: list[CaseRecord], summary: ImportResult
) -> set[str]:
    """Return the ids of the cases in the run's denominator, and drop the trials of other cases."""
    run.trials = [converted for converted in run.trials if not converted.case.is_deleted]
    if not run.trials:
        raise CaselockError(
            "Every case that the file answers was deleted. Add --restore to create them again."
        )
    case_ids = {case.id for case in existing_cases if is_runnable(case)}
    if inactive_ids := {case.id for case in existing_cases} - case_ids:
        run.trials = [converted for converted in run.trials if converted.case.case_id not in inactive_ids]
        summary.notes.append(
            f"Left out the outputs for draft and retired cases: {format_names(sorted(inactive_ids))}."
        )
    if not run.trials:
        raise CaselockError('Every case that the file answers is a draft or retired. Set "status": "active".')
    case_ids.update(summary.added, summary.updated)
    other_cases = [case for case in dataset.cases if case.suite == summary.suite and case.id not in case_ids]
    # For rows with ids and no inputs the suite is the plan, so that a missing output counts.
    if run.mapping and not any(field.startswith("input") for field in run.mapping):
        splits = {case.split for case in existing_cases}
        case_ids.update(case.id for case in other_cases if case.split in splits and is_runnable(case))
    summary.absent = [case.id for case in other_cases if case.id not in case_ids and is_runnable(case)]
    return case_ids


def _number_trials(dataset: Dataset, run: RunConversion) -> int:
    """Set each trial's case, repeat and opening messages, and return the number of repeats that holds all."""
    trials_by_case: dict[str, list[ConvertedTrial]] = defaultdict(list)
    for converted in run.trials:
        trials_by_case[converted.case.case_id].append(converted)
    for case_id, trials in trials_by_case.items():
        if len(trials) > 1:
            trials.sort(key=lambda converted: converted.source_repeat or 0)
        for repeat, converted in enumerate(trials):
            trial = converted.trial
            trial.case, trial.repeat, trial.unrecorded = case_id, repeat, ["state", *trial.unrecorded]
            if not trial.opening and not (case := dataset.cases_by_id[case_id]).has_file_references:
                opening = get_opening_messages(msgspec.json.decode(case.task)["input"])
                trial.messages, trial.opening = opening + trial.messages, len(opening)
    return max(run.repeats, *map(len, trials_by_case.values()))


def _lock_imported_run(
    dataset: Dataset, suite: str, agent: str, repeats: int, case_ids: set[str]
) -> Snapshot:
    settings = dataset.config.run.apply_overrides({"repeats": repeats})
    cases = [case for case in dataset.cases if case.id in case_ids]
    return write_locks(dataset, {agent: None}, cases, Selectors(suite=(suite,), split=("all",)), settings)[0]


def _identify_source(file_name: str, trials: list[ConvertedTrial]) -> str:
    content = msgspec.json.encode([(converted.trial, converted.verdict) for converted in trials])
    return f"{file_name}#{shorten_digest(digest_bytes(content))}"


def _scan_trials(dataset: Dataset, trials: list[ConvertedTrial]) -> dict[str, set[str]]:
    def read_content(converted: ConvertedTrial) -> RecordedContent:
        trial, verdict = converted.trial, converted.verdict
        content = [extract_trial_content(trial), verdict and [verdict.reason, verdict.evidence]]
        return dataset.cases_by_id[trial.case], content

    return PersonalDataScanner(dataset).scan_outputs(trials, read_content)


def _store_imported_run(
    dataset: Dataset,
    snapshot: Snapshot,
    trials: list[ConvertedTrial],
    source: str,
    progress: ProgressCallback | None,
    privacy: dict[str, Any],
) -> RunReport:
    run = find_or_start_imported_run(snapshot, source, privacy)
    if run.is_scored():
        report = build_run_report(run, get_report_scoring(run))
        report.notes.append("These outputs were imported before, so no run was added.")
        return report
    with run.hold_write_lock():
        record_missing_trials(run, snapshot, (converted.trial for converted in trials))
        scorer = Scorer(run, load_pinned_criteria(snapshot), progress=progress)
        if not any(converted.verdict for converted in trials):
            return summarize_scoring(run, scorer.grade_run(dataset.config.run))
        scorer.criteria = get_recorded_criteria(snapshot)
        secrets = SecretScanner(run.project.load_environment())
        verdicts = _encode_imported_verdicts(trials, scorer.criteria, secrets)
        report = summarize_scoring(run, scorer.write_scoring("imported", lambda _: verdicts))
    reasons = (converted.verdict.reason for converted in trials if converted.verdict)
    if partial_count := sum(reason.startswith(PARTIAL_CREDIT_REASON) for reason in reasons):
        report.notes.append(
            f"Only full marks pass, so partial credit fails {format_count(partial_count, 'trial')}."
        )
    return report


def find_or_start_imported_run(
    snapshot: Snapshot, imported_from: str | None, privacy: dict[str, Any], excluded_ids: Container[str] = ()
) -> StoredRun:
    """Prefer a scored run of the same import, and then an interrupted one with equal `privacy` fields."""
    runs = [
        run
        for run in list_stored_runs(snapshot.project)
        if (run.record.lock, run.record.imported_from) == (snapshot.lock.digest, imported_from)
        and not (run.is_purged or run.id in excluded_ids)
    ]
    interrupted_runs = (
        run for run in runs if all(getattr(run.record, name) == value for name, value in privacy.items())
    )
    run = next(chain(filter(StoredRun.is_scored, runs), interrupted_runs), None)
    return run or start_run(snapshot, imported_from=imported_from, **privacy)


def record_missing_trials(run: StoredRun, snapshot: Snapshot, trials: Iterable[Trial]) -> None:
    recorded_keys = run.load_outputs().count_attempts()
    missing = (trial for trial in trials if format_trial_key(trial.case, trial.repeat) not in recorded_keys)
    record_trials(run, snapshot, missing)


def get_recorded_criteria(snapshot: Snapshot) -> Criteria:
    """Return the criteria of a scoring whose verdicts were imported."""
    criteria = load_pinned_criteria(snapshot)
    for case_id, case in criteria.cases.items():
        # The other tool applied the criteria that could not be converted, so its verdicts count.
        if case.status == "uncertain" and read_unconverted_reasons(case.decode_document()):
            criteria.cases[case_id] = replace(case, status="active")
    return criteria


def _encode_imported_verdicts(
    trials: list[ConvertedTrial], criteria: Criteria, secrets: SecretScanner
) -> Iterator[bytes]:
    for converted in trials:
        is_uncertain = criteria.cases[converted.trial.case].status == "uncertain"
        is_graded = converted.verdict or converted.trial.ending == "done"
        checks = [converted.verdict or _NO_VERDICT] if is_graded else []
        verdict = build_verdict(converted.trial, checks, is_uncertain, None)
        yield encode_redacted_verdict(verdict, secrets, msgspec.json.encode)
