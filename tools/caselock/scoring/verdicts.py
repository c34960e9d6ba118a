"""Applies the checks and graders to a trial, and decides its verdict from their results. Runs in a worker."""

import os
from collections.abc import Callable, Mapping
from itertools import zip_longest
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from caselock.checks.context import (
    CheckOutcome,
    CommandOutcome,
    JudgeCriteria,
    NotRecordedError,
    StoredTrialView,
    WorldInterface,
)
from caselock.checks.registry import load_check_class, parse_check
from caselock.domain.constants import Status
from caselock.domain.errors import CaselockError
from caselock.domain.media import MediaFile, find_media
from caselock.domain.state import wrap_copy_on_write
from caselock.domain.trial import UNMEASURED_ENDINGS, CheckResult, Trial, Usage, Verdict
from caselock.domain.user_interface import Blocked
from caselock.privacy.secrets import SecretScanner
from caselock.privacy.trial_redaction import encode_redacted_verdict, restore_trial
from caselock.scoring.grader_results import convert_grader_results, get_check_status
from caselock.scoring.judge import Judge, JudgeError, JudgeSettings
from caselock.worker import user_code
from caselock.worker.event_loop import resolve_awaitable
from caselock.worker.media import has_pinned_media
from caselock.worker.observations import get_job_context, record_environment_reads, record_variables
from caselock.worker.protocol import WorkerSetup
from caselock.worker.recording.context import start_recording
from caselock.worker.recording.imports import ImportRecorder
from caselock.worker.recording.recorder import Recorder, RecorderSettings
from caselock.worker.recording.replay import NO_RECORDED_JOB, ReplaySettings, decode_recorded_job
from caselock.worker.values import HandlerResources, SerializationError, serialize_json

GRADING_HANDLER = "caselock.scoring.verdicts:GradingHandler"


class GradingJob(Struct, omit_defaults=True, gc=False):
    task: Raw
    oracle: Raw
    trial: Raw
    #: The case is marked `uncertain`.
    is_uncertain: bool = False
    suite: str = ""
    #: The judge's replies about this trial in earlier scorings, by question digest.
    replies: dict[str, str] | None = None
    #: The trial's `usage` with costs, which only the parent process can compute.
    priced_usage: tuple[Usage, ...] = ()
    #: The JSON of a `RecordedJob`.
    recorded: Raw = NO_RECORDED_JOB
    #: From `CaseRecord.encode_graded_reference`.
    reference: Raw = Raw()


_decode_grading_job = msgspec.json.Decoder(GradingJob).decode
_decode_trial = msgspec.json.Decoder(Trial).decode


def build_verdict(trial: Trial, checks: list[CheckResult], is_uncertain: bool, grader: str | None) -> Verdict:
    status, reason = _determine_status(trial, checks)
    if is_uncertain and status != "blocked":
        status, reason = "uncertain", f"the case is marked uncertain; its checks say {status}"
    if trial.note:
        reason = f"{reason}; {trial.note}".removeprefix("; ")
    return Verdict(trial.case, trial.repeat, status, reason, checks, grader)


def _determine_status(trial: Trial, checks: list[CheckResult]) -> tuple[Status, str]:
    """A trial that did not succeed has the first status that applies, in the documented order."""
    if trial.ending in UNMEASURED_ENDINGS:
        return "blocked", trial.error or ""
    checks_by_status: dict[str, list[CheckResult]] = {}
    for check in checks:
        status = "critical" if check.critical and check.status == "fail" else check.status
        checks_by_status.setdefault(status, []).append(check)
    if "critical" in checks_by_status:
        return "critical", _join_reasons(checks_by_status["critical"])
    if "error" in checks_by_status:
        return "grader_error", _join_reasons(checks_by_status["error"])
    if trial.ending != "done":
        return "fail", trial.error or trial.ending
    if "fail" in checks_by_status:
        return "fail", _join_reasons(checks_by_status["fail"])
    if "uncertain" in checks_by_status:
        return "uncertain", _join_reasons(checks_by_status["uncertain"])
    if not checks:
        return "grader_error", "nothing graded this trial: the case has no checks, and no grader returned one"
    return "pass" if "pass" in checks_by_status else "scored", ""


def _join_reasons(checks: list[CheckResult]) -> str:
    return "; ".join([f"{check.name}: {check.reason or check.status}" for check in checks])


def encode_error_verdict(job: GradingJob, reason: str, grader: str) -> bytes:
    """The verdict when grading itself did not finish."""
    failure = CheckResult("grader", "error", "outcome", reason)
    return serialize_json(build_verdict(_decode_trial(job.trial), [failure], job.is_uncertain, grader))


class GradingHandler:
    def __init__(self, setup: WorkerSetup) -> None:
        self.setup, self.timeout, self.resources = setup, setup.timeout, HandlerResources(setup)
        self.grader_digest = setup.settings["digest"]
        judge_settings = msgspec.convert(setup.settings["judging"], JudgeSettings)
        self.judge = Judge(judge_settings, setup.timeout)
        self.can_call_models = bool(setup.settings["entries"] or judge_settings.pinned_settings)
        self.worlds = msgspec.convert(setup.settings["worlds"], dict[str, WorldInterface])
        self.graders: list[tuple[str, Any]] = []
        self.load_errors: list[CheckResult] = []
        record_variables(setup.settings["passed_variables"])
        replay = msgspec.convert(setup.settings["replay"], ReplaySettings | None)
        self.recorder_settings = RecorderSettings(self.resources.secrets, replay)
        self.import_recorder = ImportRecorder(self.recorder_settings)
        if setup.settings["entries"]:
            self.import_recorder.start()
            record_environment_reads(setup.code)
        for entry in setup.settings["entries"]:
            name = entry.rpartition(":")[2]
            try:
                self.graders.append((name, user_code.load_entry_point(entry)))
            except BaseException as error:
                reason = f"cannot be loaded: {user_code.describe_error(error)}"
                self.load_errors.append(CheckResult(name, "error", "outcome", reason))
        self.import_recorder.finish()

    def run_sandboxed_command(self, *arguments: Any) -> CommandOutcome:
        from caselock.scoring.sandboxed_commands import run_sandboxed_command

        return run_sandboxed_command(self.setup, *arguments)

    def __call__(self, job: bytes) -> "_GradingWork":
        return _GradingWork(self, _decode_grading_job(job))


class _GradingWork:
    def __init__(self, handler: GradingHandler, job: GradingJob) -> None:
        self._handler, self._job = handler, job

    def run_job(self) -> bytes:
        handler, job = self._handler, self._job
        trial = _decode_trial(job.trial)
        if job.priced_usage:
            trial.usage = list(job.priced_usage)
        recorder, context = self._start_recording() if handler.can_call_models else None, get_job_context()
        checks = [] if trial.ending in UNMEASURED_ENDINGS else self._grade_trial(trial)
        if recorder:
            recorder.close()
        if reason := context.block_reason or (recorder and recorder.stop and recorder.stop[1]):
            return encode_error_verdict(job, reason, handler.grader_digest)
        verdict = build_verdict(trial, checks, job.is_uncertain, handler.grader_digest)
        if recorder:
            verdict.model_calls = [exchange.call for exchange in recorder.exchanges]
            handler.import_recorder.move_calls(verdict)
        verdict.variables, verdict.libraries = context.variables.copy(), context.libraries.copy()
        try:
            return encode_redacted_verdict(verdict, handler.resources.secrets, serialize_json)
        except SerializationError as error:
            return encode_error_verdict(job, f"its result holds {error}", handler.grader_digest)

    def _start_recording(self) -> Recorder:
        recorded_calls = decode_recorded_job(self._job.recorded).model_calls
        start_recording(recorder := Recorder(self._handler.recorder_settings, recorded_calls), "grader")
        return recorder

    def _grade_trial(self, trial: Trial) -> list[CheckResult]:
        """Statuses come from the trial with its secrets restored, and all text from the redacted trial.

        A reason about the restored trial could quote a secret in a form that redaction does not recognize.
        """
        outcomes: dict[JudgeCriteria, CheckOutcome] = {}
        stored_replies = self._job.replies or {}

        def ask_judge(criteria: JudgeCriteria) -> CheckOutcome:
            if not trial.redacted or criteria not in outcomes:
                judge, input_media = self._handler.judge, self._list_input_media()
                outcomes[criteria] = judge.evaluate_trial(criteria, trial, stored_replies, input_media)
            return outcomes[criteria]

        checks = self._run_checks(trial, ask_judge)
        if not trial.redacted:
            return checks
        restored_trial = restore_trial(trial, SecretScanner(os.environ, trial.redacted))
        exact_checks = self._run_checks(restored_trial, ask_judge)
        reason = f"depends on the value of {', '.join(trial.redacted)}, which is redacted in the transcript"
        return [
            check
            if check and _get_conclusion(check) == _get_conclusion(exact)
            else replace(exact, reason=reason, evidence=None)
            for exact, check in zip_longest(exact_checks, checks[: len(exact_checks)])
        ]

    def _list_input_media(self) -> list[MediaFile]:
        task = self._handler.resources.expand_files(self._job.task) if has_pinned_media() else {}
        return list(find_media(task.get("input")).values())

    def _run_checks(self, trial: Trial, judge: Callable[[JudgeCriteria], CheckOutcome]) -> list[CheckResult]:
        handler = self._handler
        expand_files, reference = handler.resources.expand_files, self._job.reference
        task, oracle = expand_files(self._job.task), expand_files(self._job.oracle)
        patches = expand_files(reference)["patches"] if reference else ()
        world, run_command = handler.worlds.get(self._job.suite), handler.run_sandboxed_command
        view = StoredTrialView(trial, task, judge, run_command, world, handler.judge.is_configured, patches)
        checks = [apply_check(document, view) for document in oracle.get("checks", ())]
        for name, grader in handler.graders:
            view = StoredTrialView(trial, task, judge, run_command)
            for result in apply_grader(name, grader, view, wrap_copy_on_write(oracle)):
                checks.append(_reject_duplicate_metric(result, checks) if result.metrics else result)
        return checks + handler.load_errors

    def handle_timeout(self) -> bytes:
        reason = f"took over {self._handler.timeout:g} seconds"
        return encode_error_verdict(self._job, reason, self._handler.grader_digest)


_get_conclusion = attrgetter("name", "status", "critical", "metrics")


def _reject_duplicate_metric(result: CheckResult, earlier_results: list[CheckResult]) -> CheckResult:
    if not any(result.name in earlier.metrics for earlier in earlier_results):
        return result
    reason = "two metrics have this name; return a dict with a different name for each"
    return replace(result, status="error", reason=reason)


def apply_check(document: Mapping[str, Any], trial: StoredTrialView) -> CheckResult:
    """`document` is an item of `oracle.checks`. It may not parse if a `$file` had the wrong type."""
    name = document.get("name") or ("not " if document.get("negate") else "") + document["type"]
    kind = load_check_class(document["type"]).kind
    try:
        check = parse_check(document)
        outcome = check.evaluate(trial)
    except NotRecordedError as error:
        return CheckResult(name, "uncertain", kind, str(error), metrics=check.list_metrics())
    except JudgeError as error:
        return CheckResult(
            name, "error", kind, str(error), judgement=error.judgment, metrics=check.list_metrics()
        )
    except (CaselockError, Blocked) as error:
        return CheckResult(name, "error", kind, str(error))
    except Exception as error:
        return CheckResult(name, "error", kind, user_code.describe_error(error))
    passed = None if outcome.is_satisfied is None else outcome.is_satisfied != check.negate
    if passed and not outcome.is_readable:
        passed = None
    return CheckResult(
        name,
        "scored" if passed and check.is_metric_only else get_check_status(passed),
        kind,
        outcome.reason,
        check.critical,
        outcome.evidence,
        outcome.judgment,
        dict(outcome.metrics),
    )


def apply_grader(
    name: str, grader: Callable[..., Any], trial: StoredTrialView, oracle: dict[str, Any]
) -> list[CheckResult]:
    try:
        return list(convert_grader_results(name, resolve_awaitable(grader(trial, oracle))))
    except NotRecordedError as error:
        return [CheckResult(name, "uncertain", "outcome", str(error))]
    except BaseException as error:
        return [CheckResult(name, "error", "outcome", user_code.describe_error(error))]
