"""Probes of oracles: a case's reference must pass, and a trivial agent must not."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from caselock.checks.registry import parse_check
from caselock.dataset.config import build_config_finding
from caselock.dataset.loading import Dataset
from caselock.domain.agent_config import FixtureConfig
from caselock.domain.case_record import CaseRecord, expand_file_references
from caselock.domain.errors import CaselockError, Finding, format_count, suggest_name
from caselock.domain.lockfile import WorldPin
from caselock.domain.tool_declarations import (
    extract_schema,
    get_case_declarations,
    merge_schemas,
    validate_declarations,
)
from caselock.domain.trial import Verdict
from caselock.locking.code import PinBundle
from caselock.locking.suites import pin_world
from caselock.providers.wire_formats import extract_text
from caselock.storage.project import CONFIG_FILE
from caselock.validation.families import group_cases
from caselock.validation.findings import WaiverSet, build_finding, format_case_ids
from caselock.validation.metric_probes import MetricProbeCollector
from caselock.validation.oracle_checks import (
    StateKeyCollector,
    find_unknown_parameters,
    find_unobservable_checks,
)
from caselock.validation.probe_cache import ProbeCache
from caselock.worker.opening_messages import build_opening_messages, build_text_messages, convert_to_text
lazy from caselock.runner.execution_config import Script
lazy from caselock.scoring.grading import grade_scripts
lazy from caselock.worker.sandbox import SandboxUnavailableError

ToolSchemas = list[dict[str, Any]]

_REFERENCE_PROBE, _IDLE_PROBE, _ECHO_PROBE, _ALL_TOOLS_PROBE = range(4)
_PROBE_DESCRIPTIONS = {
    _IDLE_PROBE: "does and says nothing",
    _ECHO_PROBE: "only repeats the request",
    _ALL_TOOLS_PROBE: "calls every tool with placeholder arguments",
}
#: `caselock.tool` as a call, not a decorator. Only a trial's instance of such a world has all its tools.
_TOOL_ASSIGNMENT = re.compile(rb"(?<![@\w.])(?:caselock\.)?tool\(")
_PATCH_CHECK_TYPES = {"tests", "paths"}
_PLACEHOLDER_VALUES = {"string": "x", "integer": 1, "number": 1, "boolean": False, "array": [], "object": {}}


class _SuiteProbes:
    def __init__(self, dataset: Dataset, suite: str, cases: Sequence[CaseRecord]) -> None:
        self.world = pin_world(dataset, suite)
        self.tools_by_case = {case.id: _list_tools(dataset, case, self.world) for case in cases}
        self.cache = ProbeCache(dataset, suite, cases, self.world)


def _run_pending_probes(dataset: Dataset, suites: Sequence[_SuiteProbes]) -> None:
    scripts = [
        script
        for suite in suites
        for case in suite.cache.pending_cases
        for script in _build_scripts(dataset, case, suite.tools_by_case[case.id])
    ]
    verdicts_by_id: dict[str, list[Verdict]] = defaultdict(list)
    for verdict in grade_scripts(dataset, scripts) if scripts else ():
        verdicts_by_id[verdict.case].append(verdict)
    for suite in suites:
        suite.cache.add_verdicts(verdicts_by_id, _is_expected)


def _probe_similar_suites(
    dataset: Dataset, cases_by_suite: Mapping[str, list[CaseRecord]]
) -> dict[str, _SuiteProbes]:
    """Start workers once for all suites with the same world and grader.

    An error leaves suites absent or with pending cases, so that probing each one alone attributes it.
    """
    suites, groups = {}, defaultdict(list)
    for name, cases in cases_by_suite.items() if len(cases_by_suite) > 1 else ():
        with suppress(CaselockError):
            suites[name] = _SuiteProbes(dataset, name, cases)
            groups[suites[name].cache.inputs_digest].append(suites[name])
    for group in groups.values():
        if len(group) > 1:
            with suppress(CaselockError):
                _run_pending_probes(dataset, group)
    return suites


def run_probes(dataset: Dataset, cases: Sequence[CaseRecord], waivers: WaiverSet) -> Iterator[Finding]:
    echo_passing_cases: list[CaseRecord] = []
    cases_by_suite = group_cases(cases, lambda case: case.suite)
    probes_by_suite = _probe_similar_suites(dataset, cases_by_suite)
    for suite, suite_cases in cases_by_suite.items():
        try:
            probes = probes_by_suite.pop(suite, None) or _SuiteProbes(dataset, suite, suite_cases)
            _run_pending_probes(dataset, [probes])
        except SandboxUnavailableError as error:
            yield Finding("warning", "no-sandbox", f"the suite {suite} was not probed. {error}", CONFIG_FILE)
            continue
        except CaselockError as error:
            yield build_config_finding(dataset.tree, ("suites", suite), str(error))
            continue
        world, tools_by_case, state_keys = probes.world, probes.tools_by_case, StateKeyCollector()
        metrics = MetricProbeCollector(_REFERENCE_PROBE, _PROBE_DESCRIPTIONS)
        verdicts = _collect_unexpected_verdicts(metrics.collect(state_keys.collect(probes.cache.verdicts)))
        has_assigned_tools = bool(world and any(map(_TOOL_ASSIGNMENT.search, world.files.values())))
        for case in suite_cases:
            unexpected, tools = verdicts.get(case.id, {}), tools_by_case[case.id]
            if tools and not has_assigned_tools:
                yield from _check_tool_names(case, {tool["name"] for tool in tools})
                yield from find_unknown_parameters(case, tools)
            yield from state_keys.build_findings(case)
            if failure := unexpected.get(_REFERENCE_PROBE):
                message = f"the reference gets `{failure.status}` ({failure.reason}); "
                message += "correct it, or the oracle"
                yield build_finding([case], ("reference",), "error", "reference-fails", message)
            passing_probes = [probe for probe in sorted(unexpected) if unexpected[probe].status == "pass"]
            if passing_probes == [_ECHO_PROBE] and not tools and not case.has_workspace:
                echo_passing_cases.append(case)
            elif passing_probes:
                yield _build_trivial_pass_finding(case, passing_probes[0])
        yield from metrics.build_findings(suite_cases, waivers)
        yield from _check_probe_crashes(suite_cases, verdicts)
        has_app = _has_app(dataset, suite)
        case_ids_with_tools = {
            case_id for case_id, tools in tools_by_case.items() if tools or has_assigned_tools or has_app
        }
        has_state = _has_state(dataset, suite)
        yield from find_unobservable_checks(suite_cases, case_ids_with_tools, has_state, waivers)
    for group in waivers.partition_cases("echo-pass", echo_passing_cases):
        message = (
            f"an agent that only repeats the request passes {format_count(len(group), 'case')}: "
            f"{format_case_ids(group)}. If that is more than coincidence, ask for an exact answer, "
            "or add `extract`"
        )
        yield build_finding(group, ("oracle",), "warning", "echo-pass", message)


def _list_tools(dataset: Dataset, case: CaseRecord, world: PinBundle[WorldPin] | None) -> ToolSchemas:
    tools = world.pin.settings.tools if world else []
    if b'"tools":' not in case.task and not case.has_file_references:
        return tools
    case_input = msgspec.json.encode(msgspec.json.decode(case.task).get("input", {}))
    declarations = get_case_declarations(expand_file_references(case_input, dataset.files.get_value))
    try:
        validate_declarations(declarations)
    except ValueError as error:
        raise CaselockError(f"In the case {case.id}, input.tools is invalid: {error}.") from None
    return merge_schemas(tools, map(extract_schema, declarations))


def _has_app(dataset: Dataset, suite: str) -> bool:
    """Whether the suite has an agent whose own tool calls can be read from its model calls."""
    agents = (agent for agent in dataset.config.agents.values() if suite in (agent.suites or [suite]))
    return any(agent.list_entry_points() or agent.get_program() for agent in agents)


def _has_state(dataset: Dataset, suite: str) -> bool:
    """Whether the suite's world, or an agent that is run on the suite, reports a final state."""
    config, agents = dataset.config.get_suite(suite), dataset.config.agents.values()
    return bool(config.world or config.mcp) or any(
        isinstance(agent, FixtureConfig) and (agent.database or agent.teardown)
        for agent in agents
        if suite in (agent.suites or [suite])
    )


def _is_expected(verdict: Verdict) -> bool:
    statuses = ("pass",) if verdict.repeat == _REFERENCE_PROBE else ("fail", "critical")
    return verdict.status in (*statuses, "scored")


def _collect_unexpected_verdicts(verdicts: Iterator[Verdict]) -> dict[str, dict[int, Verdict]]:
    """By case id and probe, which a script carries as its repeat number."""
    unexpected: dict[str, dict[int, Verdict]] = defaultdict(dict)
    for verdict in verdicts:
        # A judge check is uncertain, since `check` calls no model.
        if not _is_expected(verdict) and verdict.status != "uncertain":
            unexpected[verdict.case][verdict.repeat] = verdict
    return unexpected


def _build_scripts(dataset: Dataset, case: CaseRecord, tools: ToolSchemas) -> Iterator[Script]:
    def expand_files(value: Any) -> Any:
        if not case.has_file_references:
            return value
        return expand_file_references(msgspec.json.encode(value), dataset.files.get_value)

    if case.has_reference:
        yield Script(case, _REFERENCE_PROBE, expand_files(msgspec.json.decode(case.rest)["reference"]))
    task = msgspec.json.decode(case.task)
    build_messages = build_opening_messages if case.has_file_references else build_text_messages
    messages = build_messages(expand_files(task.get("input", {})))
    request = convert_to_text(extract_text(messages[-1].get("content")))
    turns = task["user"] if isinstance(task.get("user"), list) else []
    later_texts = [turn if isinstance(turn, str) else turn["say"] for turn in turns]
    yield Script(case, _IDLE_PROBE, [])
    if _can_grade_text(dataset, case):
        yield Script(case, _ECHO_PROBE, [{"say": text} for text in (request, *later_texts)])
    if tools:
        yield Script(case, _ALL_TOOLS_PROBE, [_build_placeholder_call(tool) for tool in tools])


def _can_grade_text(dataset: Dataset, case: CaseRecord) -> bool:
    """Otherwise the echo probe would only repeat the idle probe's test commands."""
    return not _PATCH_CHECK_TYPES.issuperset(case.check_types) or bool(
        dataset.config.get_suite(case.suite).graders
    )


def _build_placeholder_call(tool: dict[str, Any]) -> dict[str, Any]:
    arguments = {}
    for name in tool["parameters"].get("required", ()):
        schema = tool["parameters"]["properties"].get(name)
        schema = schema if isinstance(schema, dict) else {}
        arguments[name] = next(iter(schema.get("enum", ())), _PLACEHOLDER_VALUES.get(str(schema.get("type"))))
    return {"call": tool["name"], "args": arguments}


def _check_tool_names(case: CaseRecord, tools: set[str]) -> Iterator[Finding]:
    """A fault or a forbidden call that names a misspelled tool would have no effect."""
    document = case.decode_document()
    mentions = [("faults", fault["tool"]) for fault in document.get("faults", ())]
    mentions += [("reference", step["call"]) for step in document.get("reference", ()) if "call" in step]
    for check in map(parse_check, document["oracle"].get("checks", ())):
        mentions += [("oracle", name) for name in check.get_tool_arguments()]
    for field, name in dict.fromkeys(mentions):
        if name not in tools:
            message = f"the suite's world has no tool {name!r}. {suggest_name(name, tools)}"
            yield build_finding([case], (field,), "error", "unknown-tool", message)


def _build_trivial_pass_finding(case: CaseRecord, probe: int) -> Finding:
    message = (
        f"an agent that {_PROBE_DESCRIPTIONS[probe]} passes; add a check that only real work passes. "
        "Where doing nothing is right, check what is said"
    )
    return build_finding([case], ("oracle",), "error", "trivial-pass", message)


def _check_probe_crashes(
    cases: Sequence[CaseRecord], verdicts: dict[str, dict[int, Verdict]]
) -> Iterator[Finding]:
    """A world or grader that crashes on a trivial agent turns failures into missing results."""
    by_reason: dict[str, list[CaseRecord]] = defaultdict(list)
    for case in cases:
        for probe, verdict in sorted(verdicts.get(case.id, {}).items()):
            if probe != _REFERENCE_PROBE and verdict.status != "pass":
                reason = f"{_PROBE_DESCRIPTIONS[probe]} gets `{verdict.status}` ({verdict.reason})"
                by_reason[reason].append(case)
                break
    for reason, group in by_reason.items():
        message = f"an agent that {reason}, where it should simply fail: {format_case_ids(group)}"
        yield build_finding(group, ("oracle",), "warning", "probe-crash", message)
