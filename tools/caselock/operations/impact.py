"""What other criteria do to stored runs: the part that `rescore` and `diff --run` share."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from caselock.dataset.loading import Dataset
from caselock.domain.errors import CaselockError, InternalError
from caselock.domain.run_record import StatusCounts
from caselock.labeling.regrade_agreement import LabelAgreement, compare_label_agreement
from caselock.reporting.conclusions import ChangedConclusion, ScoringChange, find_changed_comparisons
from caselock.reporting.flips import Flip, attribute_flip_causes, find_flips
from caselock.reporting.groups import summarize_groups
from caselock.scoring.judge_replies import JudgeUsage
from caselock.storage import dvc
from caselock.storage.outputs import PurgedError, require_not_purged
from caselock.storage.runs import StoredRun
from caselock.storage.scorings import StoredScoring
lazy from caselock.operations.gate.past_results import find_changed_gates
lazy from caselock.scoring.criteria import Criteria
lazy from caselock.scoring.regrading import Regrade, Regrader


class RateChange(Struct):
    group: str
    before: float
    after: float
    #: Set if `before` and `after` are the means of a metric.
    metric: str | None = None


class RunImpact(Struct):
    run: str
    agent: str
    #: None if the run had no scoring.
    before: StatusCounts | None
    after: StatusCounts
    flips: list[Flip] = []
    #: Only the rates that change. Set by `ImpactCollector.summarize_impact`.
    rates: list[RateChange] = []
    #: Cases whose task is no longer the one that was run. They keep their pinned oracle.
    outdated: list[str] = []
    #: The number of trials that were graded again.
    regraded: int = 0
    #: Those among them that count as unchanged, because only the judge can decide them.
    unjudged: int = 0


class SkippedRun(Struct):
    run: str
    reason: str
    #: False if there is nothing to repair, as with a purged run.
    is_error: bool = True


class NotRegradableError(CaselockError):
    """The run is intact, but the current criteria cannot grade it."""


class Impact(Struct):
    #: Oldest first.
    runs: list[RunImpact]
    skipped: list[SkippedRun]
    #: The number of flips by cause.
    causes: dict[str, int]
    #: Reversals first.
    conclusions: list[ChangedConclusion]
    labels: LabelAgreement | None
    judge: JudgeUsage | None


class ImpactCollector:
    def __init__(self, regrader: Regrader, *, can_skip_runs: bool) -> None:
        """Without `can_skip_runs`, an error in one run is raised."""
        self._regrader, self._can_skip_runs = regrader, can_skip_runs
        self._changes: list[ScoringChange] = []
        self.runs: list[RunImpact] = []
        self._start_times: dict[str, str] = {}
        self._skipped: list[SkippedRun] = []

    def process_runs(
        self, runs: Iterable[StoredRun], process_run: Callable[[StoredRun], object]
    ) -> list[StoredRun]:
        """Call `process_run` on each run, and return those that were not skipped."""
        processed_runs = []
        for run in runs:
            try:
                process_run(run)
                processed_runs.append(run)
            except CaselockError as error:
                if isinstance(error, InternalError) or not self._can_skip_runs:
                    raise
                is_error = not isinstance(error, PurgedError | NotRegradableError)
                self._skipped.append(SkippedRun(run.id, str(error), is_error))
        return processed_runs

    def pull_runs(
        self, runs: Sequence[StoredRun], list_packs: Callable[[StoredRun], list[Path]]
    ) -> list[StoredRun]:
        """Pull the packs of all `runs` together, and return the runs that have theirs."""
        missing_paths: dict[str, list[Path]] = {}

        def find_missing_packs(run: StoredRun) -> None:
            require_not_purged(run.directory)
            missing_paths[run.id] = dvc.find_pullable_files(run.project, list_packs(run))

        runs = self.process_runs(runs, find_missing_packs)
        try:
            if paths := [path for paths in missing_paths.values() for path in paths]:
                dvc.pull_files(runs[0].project, paths)
        except CaselockError as error:
            pull_error = error

            def require_packs(run: StoredRun) -> None:
                if not all(path.exists() for path in missing_paths[run.id]):
                    raise pull_error

            return self.process_runs(runs, require_packs)
        return runs

    def add_unchanged_run(self, run: StoredRun, scoring: StoredScoring) -> None:
        self._add_impact(
            run, RunImpact(run.id, run.record.agent, scoring.record.counts, scoring.record.counts)
        )
        self._changes.append(ScoringChange(run, scoring, scoring, _list_earlier_scorings(run, scoring)))

    def add_regraded_run(
        self,
        run: StoredRun,
        before: StoredScoring | None,
        regrade: Regrade,
        criteria: Criteria,
        load_previous_criteria: Callable[[], Criteria],
    ) -> None:
        after = regrade.scoring
        impact = RunImpact(
            run=run.id,
            agent=run.record.agent,
            before=before.record.counts if before else None,
            after=after.record.counts,
            outdated=criteria.outdated_ids,
            regraded=regrade.graded_count,
            unjudged=regrade.unjudged_count,
        )
        if before:
            impact.flips = find_flips(before, after)
            attribute_flip_causes(impact.flips, run, load_previous_criteria, criteria, self._regrader)
            self._changes.append(ScoringChange(run, before, after, _list_earlier_scorings(run, before)))
        self._add_impact(run, impact)

    def _add_impact(self, run: StoredRun, impact: RunImpact) -> None:
        self.runs.append(impact)
        self._start_times[run.id] = run.record.started

    def summarize_impact(self, dataset: Dataset) -> Impact:
        """`dataset` supplies the gate's rules and the prices."""
        changes = sorted(self._changes, key=lambda change: change.run.record.started)
        rates = {change.run.id: _compare_rates(change.before, change.after) for change in changes}
        for impact in self.runs:
            impact.rates = rates.get(impact.run, [])
        conclusions = [*find_changed_comparisons(changes), *find_changed_gates(dataset, changes)]
        return Impact(
            runs=sorted(self.runs, key=lambda impact: self._start_times[impact.run]),
            skipped=self._skipped,
            causes=dict(Counter(flip.cause for impact in self.runs for flip in impact.flips).most_common()),
            conclusions=sorted(conclusions, key=lambda conclusion: not conclusion.reversed),
            labels=compare_label_agreement(dataset, changes),
            judge=self._regrader.replies.summarize_usage(
                dataset.config, is_estimate=not self._regrader.is_persistent
            ),
        )


def _list_earlier_scorings(run: StoredRun, scoring: StoredScoring) -> list[StoredScoring]:
    """Newest first. A temporary `scoring` has none."""
    scorings = run.list_graded_scorings()
    index = next((index for index, other in enumerate(scorings) if other.directory == scoring.directory), 0)
    return scorings[:index][::-1]


def _compare_rates(before: StoredScoring, after: StoredScoring) -> list[RateChange]:
    if before.record.statuses == after.record.statuses:
        return []
    old_values, new_values = (dict(_iter_rates(scoring)) for scoring in (before, after))
    return [
        RateChange(group, old_value, new_value, metric)
        for (group, metric), new_value in new_values.items()
        if new_value is not None and (old_value := old_values.get((group, metric))) not in (None, new_value)
    ]


def _iter_rates(scoring: StoredScoring) -> Iterator[tuple[tuple[str, str | None], float | None]]:
    for group in summarize_groups(scoring.read_results()):
        yield (group.name, None), group.rate
        yield from (((group.name, name), metric.mean) for name, metric in group.metrics.items())
