"""Measure a run's graders against the resolved labels, and store those labels as a scoring."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct

from caselock.domain.constants import Status
from caselock.domain.errors import CaselockError, format_count
from caselock.domain.trial import CaseResult, CheckResult
from caselock.labeling.resolution import LabelResolution
from caselock.labeling.run_labels import LabeledTrial, list_labeled_trials
from caselock.labeling.versions import CurrentVersions
from caselock.locking.snapshot import Snapshot
from caselock.reporting import statistics
from caselock.reporting.summary import RunReport, summarize_scoring
from caselock.scoring.criteria import build_current_oracles
from caselock.scoring.scorer import Scorer
from caselock.scoring.selection import get_report_scoring
from caselock.scoring.verdicts import build_verdict
from caselock.storage.outputs import decode_trial
from caselock.storage.project import PathLike, Project
from caselock.storage.runs import find_run
from caselock.storage.trees import WorkingTree

_FAILING_STATUSES = ("fail", "critical")


class ErrorRate(Struct):
    errors: int
    #: The denominator: outputs on which this error was possible.
    of: int
    rate: float | None
    interval: statistics.Interval
    cases: list[str]


class ScoringAccuracy(Struct):
    scoring: str
    #: Passed although labeled a failure, and failed although labeled a pass.
    false_pass: ErrorRate
    false_fail: ErrorRate
    #: Neither passed nor failed.
    undecided: int


class CalibrationResult(Struct):
    run: str
    #: Distinct outputs, by resolution state. The rates exclude disputed, uncertain and outdated ones.
    outputs: dict[str, int]
    model_labelled: int
    #: Oldest first.
    scorings: list[ScoringAccuracy]
    #: The change in accuracy from the first of `scorings` to the last.
    change: statistics.PairedDifference | None


class _GroundTruth(NamedTuple):
    case: CaseResult
    repeat: int
    is_pass: bool

    def matches_status(self, status: Status) -> bool:
        return status == "pass" if self.is_pass else status in _FAILING_STATUSES


def calibrate(
    run: str = "latest", *, scorings: Sequence[str] = (), include_outdated: bool = False, root: PathLike = "."
) -> CalibrationResult:
    """Count each scoring's errors. The default, the two newest, shows the effect of a grader change.

    `include_outdated` asserts that an edit to the guideline or the criteria did not change their meaning.
    """
    stored_run = find_run(Project.from_path(root), run)
    newest, versions = get_report_scoring(stored_run), CurrentVersions(WorkingTree(stored_run.project))
    selected = [get_report_scoring(stored_run, scoring_id) for scoring_id in scorings]
    if not selected:
        graded = [scoring for scoring in stored_run.list_scorings() if scoring.record.origin != "labels"]
        selected = graded[-2:] or [newest]
    trials = list_labeled_trials(versions, stored_run, newest, include_outdated=include_outdated)
    truths, state_counts, model_label_count = [], Counter[str](), 0
    for _, result, repeat, resolution in {trial.target: trial for trial in trials}.values():
        label = resolution.settled
        state_counts["uncertain" if label and label.label == "uncertain" else resolution.state] += 1
        model_label_count += bool(label and label.by == "model")
        if label and label.label != "uncertain":
            truths.append(_GroundTruth(result, repeat, label.label == "pass"))
    if not truths:
        raise _build_no_labels_error(stored_run.id, trials)
    statuses, accuracies = [], []
    for scoring in selected:
        statuses_by_case = {result.id: result.statuses for result in scoring.read_results()}
        statuses.append([statuses_by_case[truth.case.id][truth.repeat] for truth in truths])
        accuracies.append(_compute_accuracy(scoring.id, truths, statuses[-1]))
    change = None
    if len(selected) > 1:
        gains = [
            (truth, truth.matches_status(new) - truth.matches_status(old))
            for truth, old, new in zip(truths, statuses[0], statuses[-1], strict=True)
        ]
        change = statistics.compute_paired_difference(_group_values_by_family(gains))
    return CalibrationResult(stored_run.id, dict(state_counts), model_label_count, accuracies, change)


def _build_no_labels_error(run_id: str, trials: Sequence[LabeledTrial]) -> CaselockError:
    message = f"No output of {run_id} has a resolved label."
    if count := len({trial.target for trial in trials if trial.resolution.state == "outdated"}):
        message += f" The labels on {format_count(count, 'output')} are for an earlier guideline or criteria."
    return CaselockError(f"{message} Add labels with `caselock review {run_id}`.")


def _group_values_by_family(values: Iterable[tuple[_GroundTruth, float]]) -> list[list[float]]:
    families = defaultdict(list)
    for truth, value in values:
        families[truth.case.family_id].append(value)
    return list(families.values())


def _compute_accuracy(
    scoring_id: str, truths: Sequence[_GroundTruth], statuses: Sequence[Status]
) -> ScoringAccuracy:
    pairs = list(zip(truths, statuses, strict=True))
    false_passes = [(truth, status == "pass") for truth, status in pairs if not truth.is_pass]
    false_fails = [(truth, status in _FAILING_STATUSES) for truth, status in pairs if truth.is_pass]
    undecided = sum(status not in ("pass", *_FAILING_STATUSES) for status in statuses)
    return ScoringAccuracy(scoring_id, _compute_rate(false_passes), _compute_rate(false_fails), undecided)


def _compute_rate(outcomes: Sequence[tuple[_GroundTruth, bool]]) -> ErrorRate:
    case_ids = [truth.case.id for truth, is_error in outcomes if is_error]
    rate = len(case_ids) / len(outcomes) if outcomes else None
    interval = statistics.compute_rate_interval(_group_values_by_family(outcomes))
    return ErrorRate(len(case_ids), len(outcomes), rate, interval, sorted(set(case_ids)))


def apply_labels(run: str = "latest", *, root: PathLike = ".") -> RunReport:
    """Add a scoring made of the resolved labels. A trial without one is uncertain, and is in no rate."""
    stored_run = find_run(Project.from_path(root), run)
    versions = CurrentVersions(WorkingTree(stored_run.project))
    trials = list_labeled_trials(versions, stored_run, get_report_scoring(stored_run))
    resolutions = {(trial.result.id, trial.repeat): trial.resolution for trial in trials}
    if not (labeled_trials := {key for key, resolution in resolutions.items() if resolution.settled}):
        raise _build_no_labels_error(stored_run.id, trials)
    snapshot = Snapshot(stored_run.project, stored_run.lock, versions.dataset.cases_by_id)
    criteria = build_current_oracles(snapshot, versions.dataset)

    def iter_verdicts(lines: Iterator[bytes]) -> Iterator[bytes]:
        for trial in map(decode_trial, lines):
            check = _build_label_check(resolutions.get((trial.case, trial.repeat)))
            is_uncertain = criteria.cases[trial.case].status == "uncertain"
            yield msgspec.json.encode(build_verdict(trial, [check], is_uncertain, None))

    with stored_run.hold_write_lock():
        scoring = Scorer(stored_run, criteria).write_scoring("labels", iter_verdicts, labeled_trials)
    report = summarize_scoring(stored_run, scoring)
    state_counts = Counter(trial.resolution.state for trial in trials)
    report.notes += (
        f"Left out: {format_count(state_counts[state], 'trial')} with {state} labels."
        for state in ("disputed", "outdated")
        if state_counts[state]
    )
    report.notes.append(f"Other reports use these verdicts only with --scoring {scoring.id}.")
    return report


def _build_label_check(resolution: LabelResolution | None) -> CheckResult:
    # These reasons are stored in the scoring, so their spelling is fixed.
    if resolution is None or (label := resolution.settled) is None:
        return CheckResult(
            "label", "uncertain", "outcome", resolution.state if resolution else "not labelled"
        )
    source = f"{resolution.state}, {format_count(len(resolution.labels), 'label')}"
    reason = f"{label.reason or label.label} ({source}{', model-labelled' if label.by == 'model' else ''})"
    if label.label in _FAILING_STATUSES:
        return CheckResult("label", "fail", "outcome", reason, label.label == "critical")
    return CheckResult("label", "pass" if label.label == "pass" else "uncertain", "outcome", reason)
