"""The job handler that runs one trial in a worker, and records how it ended."""

import os
import random
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from caselock.agents.base import AgentCallable, AgentSettings, RunnerContext
from caselock.agents.registry import build_scripted_agent, decode_agent_settings
from caselock.agents.users import iter_scripted_turns, iter_simulated_turns
from caselock.domain.errors import CaselockError, TrialStopped
from caselock.domain.pin_settings import WorldSettings
from caselock.domain.trial import Patch, Trial
from caselock.domain.user_interface import Blocked
from caselock.domain.variables import resolve_static_variables
from caselock.privacy.trial_redaction import encode_redacted_trial
from caselock.providers.client import Credentials, ModelClient
from caselock.worker import outages, user_code
from caselock.worker.conversation import Conversation, TrialEnvironment
from caselock.worker.event_loop import resolve_awaitable
from caselock.worker.observations import (
    get_job_context,
    record_environment_reads,
    record_variables,
    set_pinned_variables,
)
from caselock.worker.protocol import WorkerSetup
from caselock.worker.recording.child_processes import fork_monitor
from caselock.worker.recording.client import RecordingModelClient
from caselock.worker.recording.context import start_recording
from caselock.worker.recording.imports import ImportRecorder
from caselock.worker.recording.recorder import RecorderSettings
from caselock.worker.recording.replay import NO_RECORDED_JOB, ReplaySettings, decode_recorded_job
from caselock.worker.recording.trials import apply_recording
from caselock.worker.values import HandlerResources, SerializationError, serialize_json
from caselock.worker.world_loading import load_world

TRIAL_HANDLER = "caselock.runner.trial_handler:TrialHandler"
_ATTRIBUTION_GRACE_SECONDS = 2
_ATTRIBUTION_SWITCH_SECONDS = 1e-5
#: How long the clean-up of a trial that timed out may take.
_CLEANUP_GRACE_SECONDS = 1.5


class TrialSettings(Struct):
    #: The settings of the pins. Without an agent, each job has scripted `steps`.
    agent: dict[str, Any] | None
    world: WorldSettings
    max_steps: int
    credentials: Credentials | None
    user_credentials: Credentials | None
    key_names: list[str]
    #: The environment variables that commands or a service's headers are given.
    passed_variables: list[str]
    #: By case id, the secret variables whose values occur in the case.
    pinned_secrets: dict[str, list[str]] = {}
    replay: ReplaySettings | None = None


class TrialJob(Struct, omit_defaults=True, gc=False):
    case: str
    repeat: int
    task: Raw
    seed: int = 0
    steps: list[dict[str, Any]] | None = None
    #: The JSON of a `RecordedJob`.
    recorded: Raw = NO_RECORDED_JOB


_decode_trial_job = msgspec.json.Decoder(TrialJob).decode


class TrialHandler:
    def __init__(self, setup: WorkerSetup) -> None:
        self.setup, self.resources = setup, HandlerResources(setup)
        self.settings = settings = msgspec.convert(setup.settings, TrialSettings)
        agent = decode_agent_settings(settings.agent) if settings.agent else None
        agent_values = agent.settings if agent else {}
        recorder_settings = RecorderSettings(self.resources.secrets, settings.replay)
        self.environment = TrialEnvironment(
            None, settings.max_steps, setup.timeout, recorder_settings, agent_values
        )
        self.is_agent_in_process = bool(agent and agent.is_in_process)
        self.is_agent_sandboxed = bool(agent and agent.sandbox)
        self.can_call_tools = not agent or agent.can_call_tools
        self.instruction_paths = agent.instructions if agent else ()
        self.agent: AgentCallable | None = None
        #: For trial ids. `os.urandom` would release the GIL in every trial.
        self.id_generator = random.Random()
        self.user_client: ModelClient | None = None
        #: Why no trial can run in this worker.
        self.load_error: str | None = None
        #: What importing a Python agent raised. Each trial ends as if the agent had raised it.
        self.import_error: BaseException | None = None
        record_variables(settings.passed_variables)
        self.shared_databases = get_job_context().shared_databases
        # With `setup` or `teardown`, the user resets the state.
        if agent and agent.is_in_process and not (agent.fixture and agent.fixture.entry_points):
            self.shared_databases.start(setup.code.values())
        self.import_recorder = ImportRecorder(recorder_settings)
        if settings.world.entry or self.is_agent_in_process:
            self.import_recorder.start()
            record_environment_reads(setup.code)
        try:
            if settings.world.user and (credentials := settings.user_credentials):
                self.user_client = RecordingModelClient(settings.world.user, credentials, setup.timeout)
            # The agent's `env` is not meant for the simulated user, but the world may import the app.
            set_pinned_variables(resolve_static_variables(agent.env if agent else [], os.environ))
            if settings.world.entry or settings.world.tools:
                self.environment = replace(self.environment, world=load_world(settings.world, setup))
            if agent:
                self._load_agent(agent)
        except BaseException as error:
            self.load_error = f"the code cannot be loaded: {user_code.describe_error(error)}"
        self.import_recorder.finish()
        self.shared_databases.reset_baseline()

    def _load_agent(self, agent: AgentSettings) -> None:
        context = RunnerContext(self.setup, self.environment, self.settings.credentials)
        try:
            self.agent = agent.load_runner(context)
        except BaseException as error:
            if not self.is_agent_in_process:
                raise
            self.import_error = error

    def __call__(self, job: bytes) -> "_TrialWork":
        return _TrialWork(self, _decode_trial_job(job))


class _TrialWork:
    def __init__(self, handler: TrialHandler, job: TrialJob) -> None:
        self._handler, self._job = handler, job
        self._task = handler.resources.expand_files(job.task)
        # Not the case's id, which often reveals the answer ("refund-not-approved").
        trial_id = f"{handler.id_generator.getrandbits(64):016x}"
        self._recorded = decode_recorded_job(job.recorded)
        recorded_calls = self._recorded.model_calls
        self._chat = chat = Conversation(handler.environment, self._task, trial_id, job.seed, recorded_calls)
        chat.recorder.is_for_app = handler.is_agent_in_process or handler.is_agent_sandboxed
        self._start_time = time.time()
        self._has_fatal_error = self._is_agent_turn = self._has_raised = False
        #: How many model calls were recorded before the current turn.
        self._earlier_call_count = 0
        self._patch: Patch | None = None

    def run_job(self) -> bytes:
        chat = self._chat
        start_recording(chat.recorder, "agent")
        self._run_catching_errors(self._run_conversation)
        self._run_cleanups()
        if chat.workspace_copy and "workspace" in self._task:
            self._run_catching_errors(self._capture_patch)
        if chat.sandbox_paths:
            chat.sandbox_paths.remove_directories()
        chat.record_ending("done")
        result = self._encode_trial()
        chat.recorder.release_trial()
        return result

    def _run_cleanups(self) -> None:
        self._is_agent_turn = False
        while self._chat.cleanups:
            try:
                cleanup = self._chat.cleanups.pop()
            except IndexError:
                # After a timeout, two threads run this loop.
                return
            with self._chat.track_preparation("the tear-down"):
                self._run_catching_errors(cleanup)

    def _run_catching_errors(self, action: Callable[[], None]) -> None:
        chat = self._chat
        try:
            action()
        except TrialStopped:
            pass
        except SerializationError as error:
            chat.record_ending("crashed", f"the agent gave {error}")
        except BaseException as error:
            self._end_with_error(error)

    def _end_with_error(self, error: BaseException, prefix: str = "") -> None:
        chat, self._has_raised = self._chat, True
        if isinstance(error, Blocked) or type(error) is CaselockError:
            is_blocked = isinstance(error, Blocked)
            reason = str(error) or type(error).__name__
        elif self._handler.is_agent_in_process and (self._is_agent_turn or self._handler.import_error):
            from caselock.worker.attribution import FailureContext, is_exception_blocked

            variable_names = list(get_job_context().variables)
            context = FailureContext(self._handler.setup, os.environ, variable_names, chat.list_tool_errors())
            is_blocked, reason = is_exception_blocked(error, context), user_code.describe_error(error)
            if not is_blocked:
                reason = reason.removesuffix(f"; {user_code.get_missing_dependency_hint(error)}")
        elif isinstance(error, OSError):
            is_blocked, reason = True, user_code.describe_error(error)
        else:
            # No agent code was running, so this is a bug in caselock.
            raise error
        if is_blocked and self._handler.is_agent_in_process and len(chat.usage) > self._earlier_call_count:
            # This agent records each call as it returns, and the one that failed was not billed.
            chat.has_unreported_usage = False
        chat.record_ending("blocked" if is_blocked else "crashed", prefix + reason)
        self._has_fatal_error |= outages.is_fatal_error(error)

    def _run_conversation(self) -> None:
        chat, handler = self._chat, self._handler
        if reason := get_job_context().block_reason or handler.load_error or self._recorded.block_reason:
            chat.abort_trial("blocked", reason)
        if handler.import_error:
            self._end_with_error(handler.import_error, "the agent cannot be imported: ")
            return
        agent = handler.agent or build_scripted_agent(self._job.steps or [])
        world = handler.settings.world
        workspace = self._task.get("workspace", {} if world.mcp else None)
        if handler.is_agent_sandboxed or workspace is not None:
            from caselock.worker.workspaces import prepare_trial_directory

            prepare_trial_directory(
                chat,
                workspace,
                handler.instruction_paths,
                world,
                handler.setup,
                is_used_on_host=handler.is_agent_in_process,
            )
        chat.open_world()
        # An app may send declared tools to its model, and handle the calls without `chat`.
        if chat.recorder.is_for_app and not (chat.toolbox.instance and chat.toolbox.schemas):
            chat.recorder.max_steps = handler.settings.max_steps
        if not chat.is_user_first:
            self._run_turn(agent)
        for text in self._iter_user_turns():
            chat.add_user_message(text)
            self._run_turn(agent)

    def _run_turn(self, agent: AgentCallable) -> None:
        # An agent may report its usage only at the end of its turn.
        self._is_agent_turn = self._chat.has_unreported_usage = True
        self._earlier_call_count = len(self._chat.usage)
        answer = resolve_awaitable(agent(self._chat))
        self._chat.has_unreported_usage = False
        self._chat.record_answer(answer)
        self._is_agent_turn = False

    def _iter_user_turns(self) -> Iterable[str]:
        if not (user := self._task.get("user")):
            return ()
        if isinstance(user, list):
            return iter_scripted_turns(self._chat, user)
        if self._handler.user_client:
            return iter_simulated_turns(self._chat, user, self._handler.user_client)
        # Scripted steps run to their end without the simulated user's model.
        later_turn_count = sum("say" in step for step in (self._job.steps or [])[:-1])
        return ["(the simulated user)"] * (self._chat.is_user_first + later_turn_count)

    def _capture_patch(self) -> None:
        assert self._chat.workspace_copy
        # Instruction files belong to the agent, and the workspace that tests run in lacks them.
        instructions = self._handler.instruction_paths
        self._patch = self._chat.workspace_copy.create_patch(map(os.path.basename, instructions))

    def handle_timeout(self) -> bytes:
        # The time that caselock takes to attribute an error, or to kill a command, is not the agent's.
        grace_seconds = _ATTRIBUTION_GRACE_SECONDS * (self._has_raised or self._handler.is_agent_sandboxed)
        deadline = time.monotonic() + grace_seconds
        if self._has_raised:
            # Beside a thread that never blocks, each file that attribution reads waits this long for the GIL.
            sys.setswitchinterval(_ATTRIBUTION_SWITCH_SECONDS)
        while self._chat.ending is None and time.monotonic() < deadline:
            time.sleep(0.01)
        if self._has_raised:
            self._chat.record_ending("blocked", "the cause of its exception was not found within the timeout")
        self._chat.record_timeout()
        if self._chat.cleanups:
            cleanup_thread = threading.Thread(target=self._run_cleanups, daemon=True)
            cleanup_thread.start()
            cleanup_thread.join(_CLEANUP_GRACE_SECONDS)
        return self._encode_trial()

    def handle_interruption(self) -> bytes:
        """The model calls made so far, which are paid for although the trial is restarted."""
        chat, job = self._chat, self._job
        trial = Trial(job.case, job.repeat, "interrupted", usage=list(chat.usage))
        if get_job_context().has_unattributed_call:
            # The agent's requests are intercepted, so a trial without any has used no tokens.
            trial.usage_complete = True
        apply_recording(trial, chat.recorder, self._handler.setup.timeout)
        self._handler.import_recorder.move_calls(trial)
        trial.stops_run = False
        return self._serialize_trial(trial, self._handler.settings.pinned_secrets.get(job.case, ()))

    def _encode_trial(self) -> bytes:
        chat = self._chat
        trial = Trial(
            self._job.case,
            self._job.repeat,
            chat.ending or "done",
            chat.error,
            chat.output,
            chat.transcript,
            chat.opening_count,
            chat.calls,
            patch=self._patch,
            usage=chat.usage,
            started=round(self._start_time, 3),
            seconds=round(time.perf_counter() - chat.start_time - chat.preparation_seconds, 4),
            note="; ".join(chat.notes) or None,
            added_tools=chat.toolbox.added_tools if self._handler.can_call_tools else {},
            has_captured_state=chat.toolbox.has_captured_state,
            stops_run=self._has_fatal_error,
            usage_complete=None if chat.ending == "done" else not chat.has_unreported_usage,
            variables=get_job_context().variables.copy(),
            libraries=get_job_context().libraries.copy(),
        )
        if self._handler.settings.world.mcp and not trial.has_captured_state:
            trial.unrecorded = ["state"]
        self._apply_recording(trial)
        try:
            trial.setup_changes, trial.changes = chat.toolbox.compute_changes()
        except Exception as error:
            trial.ending, trial.error = "blocked", f"the world's state holds {error}"
        if reason := self._handler.shared_databases.describe_modification():
            trial.ending, trial.error, trial.stops_run = "blocked", reason, True
        if reason := get_job_context().block_reason:
            trial.ending, trial.error = "blocked", reason
        trial.attachments = dict(chat.attachments)
        pinned_names = self._handler.settings.pinned_secrets.get(trial.case, ())
        return self._serialize_trial(trial, pinned_names)

    def _apply_recording(self, trial: Trial) -> None:
        handler, recorder, recorded = self._handler, self._chat.recorder, self._recorded
        if fork_monitor.has_unrecorded_request:
            recorder.unrecorded_traffic = "a request from a forked process"
        if recorder.exchanges or recorder.unrecorded_traffic:
            apply_recording(trial, recorder, handler.setup.timeout)
        else:
            recorder.close(is_aborted=trial.ending != "done")
        handler.import_recorder.move_calls(trial)
        if recorded.seconds is not None:
            trial.seconds = recorded.seconds
        if recorded.timeout_error:
            trial.ending, trial.error = "time_limit", recorded.timeout_error

    def _serialize_trial(self, trial: Trial, pinned_names: Collection[str]) -> bytes:
        try:
            return encode_redacted_trial(trial, self._handler.resources.secrets, serialize_json, pinned_names)
        except SerializationError as error:
            if trial.model_calls:
                # The size of the record is not the agent's fault.
                description = "a record of model calls over the size limit of a trial"
                smaller_trial = replace(trial, model_calls=[], sent={}, unrecorded_traffic=description)
                return self._serialize_trial(smaller_trial, pinned_names)
            reason = f"the transcript holds {error}"
            return serialize_json(Trial(trial.case, trial.repeat, "crashed", reason, usage=trial.usage))
