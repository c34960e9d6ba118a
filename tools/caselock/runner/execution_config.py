"""Worker setups and jobs built from a lock, the checks that precede a run, and executing scripted steps."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache
from itertools import chain
from typing import Any, NamedTuple
from zlib import crc32

import msgspec

from caselock.agents.base import AgentSettings
from caselock.agents.registry import decode_agent_settings
from caselock.dataset.config import Config
from caselock.domain.case_record import CaseRecord, expand_file_references
from caselock.domain.errors import CaselockError
from caselock.domain.lockfile import Limits, Lock, WorldPin
from caselock.domain.pin_settings import WorldSettings
from caselock.domain.trial import Ending, Message, Trial
from caselock.domain.variables import list_inherited_names
from caselock.locking.agents import list_passed_variables, require_sandbox
from caselock.locking.code import PinBundle, build_worker_setup, select_referenced_files
from caselock.locking.snapshot import Snapshot
from caselock.pool.dispatch_and_retry import Job, JobFailure, PoolOptions, execute_jobs
from caselock.privacy.secrets import SecretScanner
from caselock.privacy.trial_redaction import find_pinned_secrets
from caselock.providers.client import Credentials
from caselock.providers.media_parts import normalize_media_content
from caselock.runner.credentials import build_offline_credentials, resolve_endpoint
from caselock.runner.media_preflight import require_accepted_media
from caselock.runner.recordings import RunRecordings
from caselock.runner.trial_handler import TRIAL_HANDLER, TrialJob, TrialSettings
from caselock.storage.project import Project
from caselock.worker.opening_messages import build_text_messages
from caselock.worker.protocol import HTTP_MODULE, WorkerSetup
from caselock.worker.recording.replay import NO_RECORDED_JOB

_ENDINGS_BY_FAILURE_KIND: dict[str, Ending] = {
    "interrupted": "interrupted",
    "hung": "time_limit",
    "died": "crashed",
    "unstarted": "blocked",
    "internal": "blocked",
}

_encode_trial_json = msgspec.json.Encoder().encode


class _MessageShape(msgspec.Struct):
    role: str
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[dict[str, Any]] | None = None


class ExecutionConfig(msgspec.Struct):
    """The agent, worlds, limits and credentials with which trials are executed."""

    project: Project
    #: None when each job contains scripted steps.
    agent: PinBundle | None
    worlds: Mapping[str, PinBundle[WorldPin]]
    limits: Limits
    #: The files that cases name, by digest.
    files: Mapping[str, bytes]
    credentials: Credentials | None = None
    #: For the simulated users, by suite.
    user_credentials: Mapping[str, Credentials] = {}
    #: Earlier runs' model calls, which answer equal requests.
    recordings: RunRecordings | None = None

    def build_setups(self, cases: Iterable[CaseRecord]) -> dict[str, WorkerSetup]:
        """By suite. Suites with the same world, or with none, share workers."""
        cases_by_world: dict[str | None, list[CaseRecord]] = {}
        for case in cases:
            world = self.worlds.get(case.suite)
            cases_by_world.setdefault(world.pin.digest if world else None, []).append(case)
        setups: dict[str, WorkerSetup] = {}
        for world_cases in cases_by_world.values():
            setups |= dict.fromkeys((case.suite for case in world_cases), self._build_setup(world_cases))
        return setups

    def _build_setup(self, cases: list[CaseRecord]) -> WorkerSetup:
        world, user = self.worlds.get(cases[-1].suite), self.user_credentials.get(cases[-1].suite)
        world_settings = world.pin.settings if world else WorldSettings()
        require_sandbox(world_settings.sandbox)
        bundles = [bundle for bundle in (self.agent, world) if bundle]
        setup = build_worker_setup(self.project, TRIAL_HANDLER, bundles, self.limits.timeout)
        setup.files = select_referenced_files((case.task for case in cases), self.files)
        raw_agent_settings = self.agent.pin.raw_settings if self.agent else None
        agent = decode_agent_settings(raw_agent_settings) if raw_agent_settings else AgentSettings()
        setup.isolated = agent.needs_own_process
        setup.preloaded_modules = [HTTP_MODULE] if self.credentials or user else []
        sandboxes = (agent.sandbox, world_settings.sandbox)
        passed_variables = [name for sandbox in sandboxes for name in list_passed_variables(sandbox)]
        passed_variables += list_inherited_names(agent.env)
        if self.credentials and self.credentials.headers:
            passed_variables += self.credentials.key_names
        key_names = [name for entry in (self.credentials, user) if entry for name in entry.key_names]
        settings = TrialSettings(
            raw_agent_settings,
            world_settings,
            self.limits.max_steps,
            self.credentials,
            user,
            key_names,
            passed_variables,
        )
        secrets = SecretScanner(self.project.load_environment(), key_names)
        settings.pinned_secrets = find_pinned_secrets(cases, self.files, secrets)
        if self.recordings and self.recordings.trials:
            settings.replay = self.recordings.trials.settings
        setup.settings = msgspec.to_builtins(settings)
        return setup


def encode_trial_job(
    case: CaseRecord,
    repeat: int,
    seed: int,
    steps: list[dict[str, object]] | None = None,
    recorded: msgspec.Raw = NO_RECORDED_JOB,
) -> bytes:
    trial_seed = crc32(f"{seed} {case.task_digest} {repeat}".encode()) >> 1
    return _encode_trial_json(TrialJob(case.id, repeat, msgspec.Raw(case.task), trial_seed, steps, recorded))


def encode_attempt(case: CaseRecord, repeat: int, result: bytes | JobFailure) -> bytes:
    """The JSON of the `Trial`, built here if the worker sent no result."""
    if isinstance(result, bytes):
        return result
    trial = (
        msgspec.json.decode(data, type=Trial) if (data := result.partial_result) else Trial(case.id, repeat)
    )
    trial.ending, trial.error = _ENDINGS_BY_FAILURE_KIND[result.kind], result.reason
    return _encode_trial_json(trial)


def require_known_agent(lock: Lock) -> None:
    if lock.agent is None:
        raise CaselockError(
            "These outputs were imported, so the lock does not know the agent and it cannot be run again. "
            "`caselock rescore` can still grade them."
        )


def build_execution_config(
    snapshot: Snapshot, config: Config, url: str | None = None, *, is_offline: bool = False
) -> ExecutionConfig:
    """`url` overrides the configured URL of the lock's agent. With `is_offline`, no key is needed."""
    lock, environment = snapshot.lock, snapshot.project.load_environment()
    require_known_agent(lock)
    assert lock.agent
    agent = decode_agent_settings(lock.agent.raw_settings)
    worlds = {suite: pin.settings for suite, pin in lock.worlds.items()}
    for sandbox in (agent.sandbox, *(world.sandbox for world in worlds.values())):
        require_sandbox(sandbox)
    for grader in (pin.settings for pin in lock.graders.values()):
        require_sandbox(grader.sandbox)
        if grader.judge and not is_offline:
            # Report a missing key before any trial is paid for.
            resolve_endpoint(grader.judge, config.judge, config, environment)
    user_credentials = {
        suite: build_offline_credentials(world.user)
        if is_offline
        else resolve_endpoint(world.user, config.get_suite(suite).user, config, environment)
        for suite, world in worlds.items()
        if world.user
    }
    _require_deliverable_input(snapshot, agent)
    require_accepted_media(snapshot, agent)
    credentials = None
    if agent.address and is_offline:
        credentials = build_offline_credentials(agent)
    elif agent.address:
        target = config.agents.get(lock.agent_name)
        credentials = resolve_endpoint(agent, target, config, environment, url, is_complete=lock.format > 1)
    return ExecutionConfig(
        snapshot.project,
        snapshot.agent,
        snapshot.worlds,
        lock.limits,
        snapshot.files,
        credentials,
        user_credentials,
    )


def _require_deliverable_input(snapshot: Snapshot, agent: AgentSettings) -> None:
    """Raise if the agent would be run on a case without receiving all of its input."""
    assert snapshot.agent
    if (channels := agent.find_input_channels(snapshot.agent.files.values())) is None:
        return
    load_file = cache(lambda digest: msgspec.json.decode(snapshot.files[digest]))
    for case in snapshot.cases:
        task = expand_file_references(case.task, load_file)
        try:
            history = msgspec.convert(task.get("input", {}).get("messages", []), list[Message])
            msgspec.convert(list(map(normalize_media_content, history)), list[_MessageShape])
        except msgspec.ValidationError as error:
            raise CaselockError(
                f"In the case {case.id}, input.messages is not in the Chat Completions shape: {error}."
            ) from None
        if problem := channels.find_undeliverable_input(task):
            raise CaselockError(
                f"In the case {case.id}, the agent {snapshot.lock.agent_name} would not receive {problem} "
                f"to its `{agent.template_key}` in pyproject.toml."
            )


class Script(NamedTuple):
    """Steps to execute in a suite's world, for a reference, a probe or a replay. Nothing is stored."""

    case: CaseRecord
    #: Becomes the trial's `repeat`, which distinguishes the scripts of one case.
    repeat: int
    #: In the format of a case's `reference`.
    steps: list[dict[str, Any]]


def _build_answer_trial(case: CaseRecord, repeat: int, steps: list[dict[str, Any]]) -> Trial | None:
    """Outside a world, one answer to a task with only text needs no worker. None for any other script."""
    if case.has_file_references or steps[1:] or (steps and "say" not in steps[0]):
        return None
    task = msgspec.json.decode(case.task)
    if len(task) > 1 or "tools" in task["input"]:
        return None
    messages, output = build_text_messages(task["input"]), str(steps[0]["say"]) if steps else ""
    messages.append({"role": "assistant", "content": output})
    return Trial(case.id, repeat, output=output, messages=messages, opening=len(messages) - 1, seconds=0.0)


def execute_steps(config: ExecutionConfig, scripts: Sequence[Script], concurrency: int) -> Iterator[bytes]:
    """Yield the JSON of one `Trial` per script, in completion order. `config.agent` must be None."""
    environment, worker_scripts = config.project.load_environment(), []
    secrets = SecretScanner(environment)
    for script in scripts:
        trial = None if script.case.suite in config.worlds else _build_answer_trial(*script)
        # A worker redacts secrets, before a check can quote a truncated one.
        if trial and not secrets.find_names(line := _encode_trial_json(trial)):
            yield line
        else:
            worker_scripts.append(script)
    setups = config.build_setups(script.case for script in worker_scripts)
    jobs = (
        Job(setups[case.suite], encode_trial_job(case, repeat, 0, steps), (case, repeat))
        for case, repeat, steps in worker_scripts
    )
    with closing(execute_jobs(jobs, PoolOptions(concurrency, environment))) as batches:
        for (case, repeat), result in chain.from_iterable(batches):
            if not (isinstance(result, JobFailure) and result.kind == "interrupted"):
                yield encode_attempt(case, repeat, result)
