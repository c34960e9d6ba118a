"""Findings about checks whose subject does not exist, and oracle keys that no grader reads."""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

import msgspec

from caselock.checks.base import BuiltinCheck
from caselock.checks.context import extract_source_keys
from caselock.checks.registry import load_check_classes, parse_checks
from caselock.checks.state import UNKNOWN_KEY
from caselock.dataset.loading import Dataset
from caselock.domain.case_record import FILE_KEY, CaseRecord
from caselock.domain.errors import CaselockError, Finding, suggest_name
from caselock.domain.lockfile import GraderPin
from caselock.domain.trial import Verdict
from caselock.locking.code import PinBundle
from caselock.locking.suites import pin_grader
from caselock.validation.findings import Severity, WaiverSet, build_finding, format_case_ids

_CODE = "unread-oracle-key"
_UNREAD_KEY_HINT = "Add a check or grader for it, or move it to `metadata`"
_TYPO_SIMILARITY = 0.8
_decode_keys = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class StateKeyCollector:
    """Collects the unknown keys that `state` checks report on the reference and the probe agents."""

    def __init__(self) -> None:
        self._verdict_counts: dict[str, int] = defaultdict(int)
        #: By case id and check index: the status and the message of each report.
        self._reports: dict[str, dict[int, list[tuple[str, str]]]] = defaultdict(lambda: defaultdict(list))

    def collect(self, verdicts: Iterable[Verdict]) -> Iterator[Verdict]:
        for verdict in verdicts:
            self._verdict_counts[verdict.case] += 1
            for index, result in enumerate(verdict.checks):
                if isinstance(result.evidence, dict) and result.evidence.keys() == {UNKNOWN_KEY}:
                    self._reports[verdict.case][index].append((result.status, result.evidence[UNKNOWN_KEY]))
            yield verdict

    def build_findings(self, case: CaseRecord) -> Iterator[Finding]:
        """An error if the key keeps a check from passing; a warning if no script generated the key."""
        for index, reports in sorted(self._reports.get(case.id, {}).items()):
            messages = sorted(message for status, message in reports if status == "uncertain")
            severity: Severity = "error" if messages else "warning"
            if messages or len(reports) == self._verdict_counts[case.id]:
                message = f"{(messages or [min(reports)[1]])[0]} Correct the key, or add it to `initial`"
                field = ("oracle", "checks", index)
                yield build_finding([case], field, severity, "unknown-state-key", message)


def find_unknown_parameters(case: CaseRecord, tools: list[dict[str, Any]]) -> Iterator[Finding]:
    parameters = {tool["name"]: tool["parameters"]["properties"] for tool in tools}
    for index, check in enumerate(parse_checks(case.oracle)):
        for tool, names in check.get_tool_arguments().items():
            for name in sorted({*names} - {FILE_KEY, *parameters[tool]}) if tool in parameters else ():
                message = f"the tool {tool} has no parameter {name!r}. {suggest_name(name, parameters[tool])}"
                field = ("oracle", "checks", index, "args")
                yield build_finding([case], field, "error", "unknown-tool", message)


def find_unobservable_checks(
    cases: Sequence[CaseRecord], case_ids_with_tools: Collection[str], has_state: bool, waivers: WaiverSet
) -> Iterator[Finding]:
    """Warnings, because these checks may be meant for imported runs. `cases` belong to one suite."""
    requirements = {"workspace": "a `workspace`", "tools": "a `world` with tools"}
    if not has_state:
        requirements["state"] = "a `world`"
    check_types = sorted({check_type for case in cases for check_type in case.check_types})
    for check_type, check_class in load_check_classes(check_types).items():
        if not (requirement := requirements.get(check_class.requires or "")):
            continue
        affected_cases = [
            case
            for case in cases
            if check_type in case.check_types
            and not (check_class.requires == "workspace" and case.has_workspace)
            and not (check_class.requires == "tools" and case.id in case_ids_with_tools)
        ]
        for group in waivers.partition_cases("unobservable", affected_cases):
            case_ids = format_case_ids(group)
            message = f"without {requirement}, the `{check_type}` check observes nothing in {case_ids}"
            yield build_finding(group, ("oracle",), "warning", "unobservable", message)


def find_unread_keys(dataset: Dataset, cases: Sequence[CaseRecord], waivers: WaiverSet) -> Iterator[Finding]:
    """A key that resembles one which is read is an error; any other may be an annotation, and warns."""
    cases_by_key: dict[str, dict[str, list[CaseRecord]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        for key in _decode_keys(case.oracle).keys() - {"checks", FILE_KEY}:
            cases_by_key[case.suite][key].append(case)
    for suite, suite_cases in cases_by_key.items():
        try:
            grader = pin_grader(dataset, suite)
        except CaselockError:
            # The probes report a grader that cannot be pinned.
            continue
        if _reads_computed_keys(grader):
            continue
        read_keys = extract_source_keys(grader.files) | {"checks"}
        for key in sorted(suite_cases.keys() - read_keys):
            literals = f"'{key}'".encode(), f'"{key}"'.encode()
            if any(literal in source for source in grader.files.values() for literal in literals):
                continue
            matches = get_close_matches(key, read_keys, n=1, cutoff=_TYPO_SIMILARITY)
            fix = f"Did you mean {matches[0]!r}?" if matches else _UNREAD_KEY_HINT
            for group in waivers.partition_cases(_CODE, suite_cases[key]):
                message = f"no grader of the suite {suite} reads this key, in {format_case_ids(group)}. {fix}"
                yield build_finding(group, ("oracle", key), "error" if matches else "warning", _CODE, message)


def _reads_computed_keys(grader: PinBundle[GraderPin]) -> bool:
    """Whether a grader may read keys that its source code does not spell out."""
    names = [entry.rpartition(":")[2] for entry in grader.pin.settings.entries]
    functions: dict[str, list[ast.FunctionDef | ast.AsyncFunctionDef]] = defaultdict(list)
    for path, source in grader.files.items():
        with suppress(SyntaxError, ValueError):
            for node in ast.walk(ast.parse(source)) if path.endswith(".py") else ():
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                    functions[node.name].append(node)
    # Each item is a function's name, and the index of the parameter that receives the oracle.
    pending, visited = {(name, 1) for name in names}, set[tuple[str, int]]()
    while pending:
        visited.add(item := pending.pop())
        name, index = item
        if not functions[name]:
            return True
        for function in functions[name]:
            parameters = [*function.args.posonlyargs, *function.args.args]
            if index >= len(parameters):
                return True
            for parent, child in _find_uses(function, parameters[index].arg):
                if (
                    isinstance(parent, ast.Call)
                    and isinstance(parent.func, ast.Name)
                    and child in parent.args
                ):
                    pending |= {(parent.func.id, parent.args.index(child))} - visited
                elif not _is_literal_lookup(function, parent):
                    return True
    return False


def _find_uses(function: ast.AST, name: str) -> Iterator[tuple[ast.AST, ast.Name]]:
    for parent in ast.walk(function):
        for child in ast.iter_child_nodes(parent):
            if isinstance(child, ast.Name) and child.id == name:
                yield parent, child


def _is_literal_lookup(function: ast.AST, node: ast.AST) -> bool:
    """Whether `node` is `oracle["key"]`, `"key" in oracle` or the method in `oracle.get("key")`."""
    match node:
        case ast.Subscript(slice=ast.Constant()) | ast.Compare(left=ast.Constant()):
            return True
        case ast.Attribute(attr="get" | "pop"):
            calls = (call for call in ast.walk(function) if isinstance(call, ast.Call) and call.func is node)
            return any(call.args and isinstance(call.args[0], ast.Constant) for call in calls)
    return False


def find_misspelled_schema_keywords(cases: Sequence[CaseRecord]) -> Iterator[Finding]:
    check_classes = load_check_classes({check_type for case in cases for check_type in case.check_types})
    check_types = {
        name for name, item in check_classes.items() if item.find_typos is not BuiltinCheck.find_typos
    }
    for case in cases:
        if check_types.isdisjoint(case.check_types):
            continue
        for index, check in enumerate(parse_checks(case.oracle)):
            for option, message in check.find_typos():
                yield build_finding([case], ("oracle", "checks", index, option), "error", _CODE, message)
