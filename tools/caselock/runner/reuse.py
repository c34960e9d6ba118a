"""Copying an earlier run's trials whose agent, world, task, limits, seed and environment are identical."""

import re
from collections import defaultdict
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from caselock.agents.registry import decode_agent_settings
from caselock.domain.errors import format_names
from caselock.domain.lockfile import Lock, find_version_changes
from caselock.domain.trial import UNMEASURED_ENDINGS, format_trial_key
from caselock.locking.snapshot import Snapshot
from caselock.privacy.secrets import Variables, find_changed_variables
from caselock.runner.observed_libraries import find_changed_libraries
from caselock.storage.outputs import decode_trial, decode_trial_header
from caselock.storage.runs import StoredRun

_ENVIRONMENT_ACCESS = re.compile(rb"environ|getenv|BaseSettings")


def read_variables(run: StoredRun) -> Variables:
    """The environment variables that a run's measured trials depended on."""
    if (scoring := run.find_scoring()) and run.is_scored():
        return scoring.record.totals.variables
    variables: Variables = {}
    for header in map(decode_trial_header, run.load_outputs().iter_final_attempts()):
        if header.variables and header.ending not in UNMEASURED_ENDINGS:
            variables |= header.variables
    return variables


def find_reuse_blocker(source: StoredRun, target: Lock) -> str | None:
    """The reason that no trial of `source` can be reused, if there is one."""
    lock = source.lock
    if lock.agent is None or target.agent is None or lock.agent.digest != target.agent.digest:
        changed_names = (
            list(find_version_changes(lock.agent, target.agent)) if lock.agent and target.agent else []
        )
        return (
            f"the libraries differ in {format_names(changed_names)}" if changed_names else "the agent differs"
        )
    if lock.limits != target.limits:
        return "the limits differ"
    if lock.seed != target.seed:
        return "the seed differs"
    if source.record.format == 1 and _has_unrecorded_inputs(source):
        return "it has format 1, which recorded neither environment variables nor all of a harness's input"
    if changed_names := find_changed_variables(read_variables(source), source.project.load_environment()):
        return f"the environment differs in {format_names(changed_names)}"
    if changed_names := find_changed_libraries(source):
        return f"the libraries differ in {format_names(changed_names)}"
    return None


def _has_unrecorded_inputs(run: StoredRun) -> bool:
    snapshot = Snapshot(run.project, run.lock)
    if run.lock.agent and decode_agent_settings(run.lock.agent.raw_settings).is_harness:
        return True
    return any(
        any(_ENVIRONMENT_ACCESS.search(data) for path, data in bundle.files.items() if path.endswith(".py"))
        for bundle in filter(None, (snapshot.agent, *snapshot.worlds.values()))
    )


def _build_reuse_keys(snapshot: Snapshot) -> dict[str, tuple[str | None, str]]:
    world_digests = {suite: pin.digest for suite, pin in snapshot.lock.worlds.items()}
    return {case.id: (world_digests.get(case.suite), case.task_digest) for case in snapshot.cases}


def _match_cases(source: Snapshot, target: Snapshot) -> dict[str, str]:
    """Map source case ids to target case ids with the same world and task: by id, then renamed cases."""
    source_keys, target_keys = _build_reuse_keys(source), _build_reuse_keys(target)
    target_ids = {case_id: case_id for case_id, key in target_keys.items() if source_keys.get(case_id) == key}
    unmatched_ids = defaultdict(list)
    for case_id in sorted(target_keys.keys() - target_ids, reverse=True):
        unmatched_ids[target_keys[case_id]].append(case_id)
    for case_id in sorted(source_keys.keys() - target_ids):
        if candidate_ids := unmatched_ids.get(source_keys[case_id]):
            target_ids[case_id] = candidate_ids.pop()
    return target_ids


def iter_reusable_trials(source: StoredRun, target: Snapshot, completed_keys: set[str]) -> Iterator[bytes]:
    """Yield copies with `reused_from` set, adding their keys to `completed_keys`. Each is used once."""
    known_cases = {case.id: case for case in target.cases}
    target_ids = _match_cases(Snapshot(source.project, source.lock, known_cases), target)
    for trial in map(decode_trial, source.load_outputs().iter_final_attempts()):
        target_id = target_ids.get(trial.case)
        if not target_id or trial.repeat >= target.lock.repeats or trial.ending in UNMEASURED_ENDINGS:
            continue
        if (key := format_trial_key(target_id, trial.repeat)) not in completed_keys:
            completed_keys.add(key)
            origin = trial.reused_from or source.id
            yield msgspec.json.encode(replace(trial, case=target_id, reused_from=origin))
