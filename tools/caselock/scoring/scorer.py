"""Writes a scoring; used for a first scoring, a rescore, imported verdicts and labels."""

import shutil
import tempfile
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from math import ceil, fsum
from pathlib import Path
from typing import Literal

import msgspec

from caselock.dataset.holdout import Holdout
from caselock.domain.case_record import CaseRecord
from caselock.domain.config import RunDefaults
from caselock.domain.constants import FORMAT_VERSION, Status
from caselock.domain.digests import shorten_digest
from caselock.domain.run_record import ScoringRecord, Totals, count_statuses
from caselock.domain.trial import (
    RESULT_DIGEST_DIGITS,
    UNMEASURED_ENDINGS,
    CaseResult,
    MetricSeries,
    TrialHeader,
    format_trial_key,
    is_usage_complete,
)
from caselock.locking.suites import is_equivalent_grader
from caselock.privacy.secrets import SecretScanner, Variables
from caselock.providers.prices import PriceTable
from caselock.runner.recordings import RunRecordings
from caselock.runner.run_and_retry import ProgressCallback
from caselock.runner.usage_totals import UsageTotals, build_usage_fields, load_price_table
from caselock.scoring.criteria import Criteria
from caselock.scoring.grading import JudgeOptions, grade_trials, load_judge_replies
from caselock.scoring.metric_collector import CheckHeader, MetricCollector
from caselock.scoring.model_traffic import TrafficAccumulator
from caselock.storage import snapshots
from caselock.storage.files import get_utc_timestamp
from caselock.storage.outputs import decode_trial_header
from caselock.storage.runs import StoredRun
from caselock.storage.scorings import StoredScoring, open_scoring_writer

_MAX_PROBLEMS = 5
_MAX_PROBLEM_CHARS = 400
_PROGRESS_INTERVAL_TRIALS = 20


class TotalsAccumulator:
    def __init__(self, prices: PriceTable, holdout: Holdout) -> None:
        self._prices = prices
        self._attempt_count = self._retried_count = self._reused_count = 0
        self._agent_usage, self._user_usage = UsageTotals(), UsageTotals()
        self._durations = array("d")
        self._measured_suites: set[str] = set()
        self._suites_with_calls: set[str] = set()
        self._problem_counts: Counter[str] = Counter()
        self._variables: Variables = {}
        self.grader_variables: Variables = {}
        self._libraries: dict[str, str] = {}
        self.grader_libraries: dict[str, str] = {}
        self.traffic = TrafficAccumulator(holdout)

    def add_attempt(self, attempt: TrialHeader, case: CaseRecord, is_final: bool) -> None:
        self._attempt_count += 1
        self._retried_count += not is_final
        self._reused_count += attempt.reused_from is not None
        if attempt.usage or attempt.user_usage or attempt.import_usage:
            self._prices.price_attempt(attempt)
            self.traffic.add_calls(attempt)
            self._agent_usage.add_usage(attempt.usage + attempt.import_usage)
            self._user_usage.add_usage(attempt.user_usage)
        self._agent_usage.incomplete_count += not is_usage_complete(attempt)
        self.traffic.add_requests(attempt, case, is_final)
        if attempt.seconds is not None:
            self._durations.append(attempt.seconds)
        if attempt.ending not in UNMEASURED_ENDINGS:
            self._measured_suites.add(case.suite)
            if attempt.variables:
                self._variables |= attempt.variables
            if attempt.libraries:
                self._libraries |= attempt.libraries
        if attempt.calls:
            self._suites_with_calls.add(case.suite)

    def add_problem(self, reason: str) -> None:
        """Why a trial is blocked or could not be graded."""
        self._problem_counts[reason[:_MAX_PROBLEM_CHARS]] += 1

    def compute_totals(self, suites_with_tools: Iterable[str]) -> Totals:
        problems = sorted(self._problem_counts.items(), key=lambda item: (-item[1], item[0]))
        seconds = {}
        if durations := sorted(self._durations):
            median, p95 = (durations[ceil(quantile * len(durations)) - 1] for quantile in (0.5, 0.95))
            seconds = {"median": median, "p95": p95, "total": round(fsum(durations), 4)}
        idle_suites = self._measured_suites.intersection(suites_with_tools) - self._suites_with_calls
        return Totals(
            attempts=self._attempt_count,
            retried=self._retried_count,
            reused=self._reused_count,
            **self.traffic.compute_totals(),
            **build_usage_fields(self._agent_usage, self._user_usage),
            seconds=seconds,
            idle_worlds=sorted(idle_suites),
            problems=dict(problems[:_MAX_PROBLEMS]),
            variables=dict(sorted(self._variables.items())),
            grader_variables=dict(sorted(self.grader_variables.items())),
            libraries=dict(sorted(self._libraries.items())),
            grader_libraries=dict(sorted(self.grader_libraries.items())),
        )


class VerdictHeader(msgspec.Struct, gc=False):
    case: str
    repeat: int
    status: Status
    reason: str = ""
    checks: tuple[CheckHeader, ...] = ()
    variables: Variables | None = None
    libraries: dict[str, str] | None = None
    model_calls: tuple[msgspec.Raw, ...] = ()


decode_verdict_header = msgspec.json.Decoder(VerdictHeader).decode


@dataclass
class Scorer:
    """If `is_persistent`, the caller must hold the run's lock."""

    run: StoredRun
    criteria: Criteria
    #: If False, the scoring is in a temporary directory, which is deleted with the returned object.
    is_persistent: bool = True
    progress: ProgressCallback | None = None
    #: Those of the last scoring that was written. They take half the memory of results that are read back.
    results: Sequence[CaseResult] = ()

    def grade_run(self, settings: RunDefaults, recordings: RunRecordings | None = None) -> StoredScoring:
        """Apply the criteria to the last attempt of every recorded trial.

        The judge is called only if its replies will be stored.
        """
        replies = load_judge_replies(self.run, self.criteria, *recordings.sources if recordings else ())
        can_call_judge = self.is_persistent and not (recordings and recordings.is_offline)
        judge_options = JudgeOptions(replies, can_call_judge, recordings.verdicts if recordings else None)
        return self.write_scoring(
            "graders",
            lambda trials: grade_trials(self.run.project, self.criteria, trials, settings, judge_options),
        )

    def write_scoring(
        self,
        origin: Literal["graders", "imported", "labels"],
        get_verdicts: Callable[[Iterator[bytes]], Iterable[bytes]],
        labeled_trials: Container[tuple[str, int]] = (),
    ) -> StoredScoring:
        """`get_verdicts` maps the JSON of each trial's final attempt to that of its `Verdict`.

        For the origin `labels`, `labeled_trials` has the case id and repeat of each resolved label.
        """
        run, criteria = self.run, self.criteria
        accumulator = TotalsAccumulator(load_price_table(run.project), Holdout(criteria.cases.values()))
        outputs, trial_count = run.load_outputs(), len(criteria.cases) * run.lock.repeats
        statuses: dict[str, list[Status]] = {name: ["not_run"] * run.lock.repeats for name in criteria.cases}
        metrics = MetricCollector(criteria.cases)

        # scoring.json is committed, and a reason may come from outputs that were stored unredacted.
        redact_message = cache(SecretScanner(run.project.load_environment()).redact_message)

        def iter_final_attempts() -> Iterator[bytes]:
            for line, is_final in outputs.iter_flagged_attempts():
                attempt = decode_trial_header(line)
                accumulator.add_attempt(attempt, criteria.cases[attempt.case], is_final)
                if is_final:
                    if attempt.ending != "done" and attempt.ending not in UNMEASURED_ENDINGS:
                        metrics.add_unfinished_trial(attempt.case, attempt.repeat)
                    yield line

        def iter_verdicts() -> Iterator[tuple[str, bytes]]:
            for index, line in enumerate(get_verdicts(iter_final_attempts())):
                header = decode_verdict_header(line)
                statuses[header.case][header.repeat] = header.status
                metrics.add_checks(header.case, header.repeat, header.checks)
                if header.status in ("blocked", "grader_error"):
                    accumulator.add_problem(redact_message(header.reason))
                if header.model_calls:
                    accumulator.traffic.grader_call_count += 1
                if header.variables:
                    accumulator.grader_variables |= header.variables
                if header.libraries:
                    accumulator.grader_libraries |= header.libraries
                if self.progress and index % _PROGRESS_INTERVAL_TRIALS == 0:
                    self.progress("Grading", index, trial_count)
                yield format_trial_key(header.case, header.repeat), line

        directory = (
            run.scorings_directory if self.is_persistent else Path(tempfile.mkdtemp(prefix="caselock-"))
        )
        suites_with_tools = [suite for suite, pin in run.lock.worlds.items() if pin.settings.tools]
        with open_scoring_writer(run.project, directory) as writer:
            evidence = writer.write_evidence(iter_verdicts())
            self.results = results = self._build_results(statuses, is_graded=origin == "graders")
            if origin == "graders":
                metrics.update_results(results)
            for result in results if origin == "labels" else ():
                repeats = range(run.lock.repeats)
                result.unlabeled = tuple(
                    index for index in repeats if (result.id, index) not in labeled_trials
                )
            graders = criteria.graders if origin == "graders" else {}
            oracles = None
            if self.is_persistent and criteria.replaced_cases:
                oracles = snapshots.save_cases(run.project, criteria.replaced_cases, criteria.files)
            for grader in graders.values() if self.is_persistent else ():
                grader.save_files(run.project)
            record = ScoringRecord(
                format=FORMAT_VERSION,
                id=writer.id,
                created=get_utc_timestamp(),
                origin=origin,
                counts=count_statuses(results),
                totals=accumulator.compute_totals(suites_with_tools),
                graders={suite: grader.pin for suite, grader in graders.items()},
                oracles=oracles,
                outputs=[segment.path.name for segment in outputs.segments],
                evidence=evidence,
                statuses=writer.write_results(results),
            )
            scoring = writer.publish_scoring(record)
        if not self.is_persistent:
            weakref.finalize(scoring, shutil.rmtree, directory, ignore_errors=True)
        return scoring

    def _build_results(self, statuses: dict[str, list[Status]], *, is_graded: bool) -> list[CaseResult]:
        """Empties `statuses`."""
        criteria = self.criteria
        regraded_suites = {
            suite
            for suite, grader in criteria.graders.items()
            if not is_equivalent_grader(grader.pin, self.run.lock.graders[suite])
        }
        changed_ids = criteria.policy_changed_ids | {case.id for case in criteria.replaced_cases}
        # No reader mutates these, and a copy of both would add 130 bytes to each result.
        share_statuses, no_metrics = cache(lambda *values: list(values)), dict[str, MetricSeries]()
        return [
            CaseResult(
                id=case.id,
                family_id=case.family_id,
                split=case.split,
                purpose=case.purpose,
                tier=case.tier,
                status=case.status,
                regression=case.regression,
                tags=case.tags,
                weight=case.weight,
                covers=case.covers,
                policy_version=case.policy_version,
                suite=case.suite,
                task=shorten_digest(case.task_digest, RESULT_DIGEST_DIGITS),
                oracle=shorten_digest(case.oracle_digest, RESULT_DIGEST_DIGITS),
                statuses=share_statuses(*statuses.pop(case.id)),
                metrics=no_metrics,
                criteria_changed=is_graded and (case.id in changed_ids or case.suite in regraded_suites),
                context="long" if case.has_history else "fresh",
            )
            for case in criteria.cases.values()
        ]
