"""Regrades stored runs in one worker pool, keeping the verdicts whose criteria have not changed."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from caselock.checks.registry import can_use_judge
from caselock.domain.config import RunDefaults
from caselock.domain.digests import shorten_digest
from caselock.domain.errors import CaselockError
from caselock.domain.trial import CaseResult, format_trial_key
from caselock.locking.suites import is_equivalent_grader
from caselock.pool.shared_pool import SharedPool
from caselock.runner.run_and_retry import ProgressCallback
from caselock.scoring.criteria import Criteria
from caselock.scoring.grading import JudgeOptions, grade_trials, load_judge_replies
from caselock.scoring.judge_replies import SharedReplies, digest_transcript
from caselock.scoring.scorer import Scorer, decode_verdict_header
from caselock.storage.outputs import decode_trial, decode_trial_header
from caselock.storage.runs import StoredRun
from caselock.storage.scorings import StoredScoring, decode_verdict


class Regrade(NamedTuple):
    scoring: StoredScoring
    graded_count: int
    #: Trials that keep their previous verdict, because the judge would have to be called.
    unjudged_count: int
    #: See `Scorer.results`.
    results: Sequence[CaseResult] = ()


def find_reusable_keys(previous: StoredScoring, criteria: Criteria) -> set[str]:
    """The trials to which `previous` applied `criteria` without an error."""
    graders, keys = previous.record.graders, set[str]()
    suites = {
        suite
        for suite, grader in criteria.graders.items()
        if is_equivalent_grader(graders.get(suite), grader.pin)
    }
    for result in previous.read_results() if suites else ():
        case = criteria.cases[result.id]
        is_same_case = (result.oracle, result.status) == (shorten_digest(case.oracle_digest, 16), case.status)
        if is_same_case and result.suite in suites:
            repeats = (index for index, status in enumerate(result.statuses) if status != "grader_error")
            keys.update(format_trial_key(result.id, repeat) for repeat in repeats)
    return keys


def _list_judged_ids(criteria: Criteria) -> set[str]:
    """The cases whose trials may be shown to a judge."""
    suites = {suite for suite, grader in criteria.graders.items() if grader.pin.settings.judge}
    is_judged = cache(can_use_judge)
    return {
        case.id for case in criteria.cases.values() if case.suite in suites and is_judged(case.check_types)
    }


class Regrader:
    """Without `is_persistent`, scorings are temporary and the judge is not called. Call `close` last."""

    def __init__(self, settings: RunDefaults, *, is_persistent: bool) -> None:
        self.settings, self.is_persistent = settings, is_persistent
        self.replies = SharedReplies()
        self._pool = SharedPool()

    def close(self) -> None:
        self._pool.close()

    def grade_trials(
        self, run: StoredRun, criteria: Criteria, trials: Iterable[bytes], *, can_call_judge: bool = False
    ) -> Iterator[bytes]:
        """Like `grading.grade_trials`, but the judge is asked each question once."""
        replies = dict(load_judge_replies(run, criteria))
        options = JudgeOptions(replies, can_call_judge)
        judged_ids = _list_judged_ids(criteria)
        sent_questions: set[tuple[str, str]] = set()
        duplicates: list[bytes] = []

        def attach_replies(lines: Iterable[bytes], *, defer_duplicates: bool) -> Iterator[bytes]:
            for line in lines:
                if decode_trial_header(line).case in judged_ids:
                    transcript_digest = digest_transcript(trial := decode_trial(line))
                    question = transcript_digest, criteria.cases[trial.case].oracle_digest
                    if defer_duplicates and question in sent_questions:
                        duplicates.append(line)
                        continue
                    sent_questions.add(question)
                    # The trial's own reply takes precedence, so that its verdict stays the same.
                    key = format_trial_key(trial.case, trial.repeat)
                    replies[key] = self.replies.get_replies(transcript_digest) | replies.get(key, {})
                yield line

        for lines in (trials, duplicates):
            jobs = attach_replies(lines, defer_duplicates=lines is trials) if judged_ids else lines
            if lines is trials or duplicates:
                yield from grade_trials(run.project, criteria, jobs, self.settings, options, self._pool)

    def regrade_run(
        self,
        run: StoredRun,
        criteria: Criteria,
        previous: StoredScoring | None = None,
        reusable_keys: Collection[str] = (),
        *,
        reject_errors: bool = False,
        is_counted: bool = True,
        progress: ProgressCallback | None = None,
    ) -> Regrade:
        """Write a scoring that copies the verdicts of `reusable_keys` from `previous`, and grades the others.

        With `reject_errors`, raise instead if the result would only replace verdicts with grader errors.
        Without `is_counted`, unanswered questions are left out of the judge's estimated usage.
        """
        status_counts, unjudged_lines = Counter[str](), dict[str, bytes]()
        judged_ids = _list_judged_ids(criteria)

        def is_stale(line: bytes) -> bool:
            header = decode_trial_header(line)
            return format_trial_key(header.case, header.repeat) not in reusable_keys

        def iter_verdicts(trials: Iterator[bytes]) -> Iterator[bytes]:
            stale_trials, error_reason = filter(is_stale, trials) if reusable_keys else trials, ""
            for line in self.grade_trials(run, criteria, stale_trials, can_call_judge=self.is_persistent):
                header = decode_verdict_header(line)
                status_counts[header.status] += 1
                error_reason = header.reason if header.status == "grader_error" else error_reason
                if is_counted and header.case in judged_ids:
                    verdict = decode_verdict(line)
                    judge = criteria.graders[criteria.cases[verdict.case].suite].pin.settings.judge
                    is_unjudged = self.replies.add_verdict(verdict, judge)
                    if is_unjudged and verdict.status == "uncertain" and not self.is_persistent:
                        unjudged_lines[format_trial_key(verdict.case, verdict.repeat)] = line
                        continue
                yield line
            if reject_errors and status_counts.keys() - {"blocked"} == {"grader_error"}:
                raise CaselockError(
                    f"The grader failed on every regraded trial, so nothing was stored: {error_reason}"
                )
            missing_lines = unjudged_lines.copy()
            if previous and (reusable_keys or unjudged_lines):
                for key, line in previous.evidence:
                    if key in reusable_keys or missing_lines.pop(key, b""):
                        yield line
            yield from missing_lines.values()

        scorer = Scorer(run, criteria, self.is_persistent, progress)
        scoring = scorer.write_scoring("graders", iter_verdicts)
        return Regrade(scoring, status_counts.total(), len(unjudged_lines), scorer.results)
