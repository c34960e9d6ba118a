"""Findings about leakage: cases that repeat or contradict others, and answers that the agent can read."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import msgspec

from caselock.checks.registry import parse_check
from caselock.dataset.loading import Dataset
from caselock.dataset.selection import UNASSIGNED, is_runnable
from caselock.dataset.twins import fold_text
from caselock.domain.case_record import CaseRecord, expand_file_references
from caselock.domain.errors import CaselockError, Finding, format_count, format_names
from caselock.processes.parallel_map import map_in_batches
from caselock.validation.families import group_cases
from caselock.validation.findings import WaiverSet, build_finding, format_case_ids
lazy from caselock.validation.leaks.index import list_input_texts
lazy from caselock.validation.leaks.search import find_dataset_matches

_MATCH_DESCRIPTIONS = {
    "duplicate": "have the same task",
    "twin": "differ only in ids, amounts or spelling",
    "look-alike": "look like one problem in other words",
}
_MAX_FAMILIES_PER_COMMAND = 5

_CHOICE_KEYS = frozenset({"choices", "options", "labels", "candidates", "选项"})
_MAX_CLASS_LABELS = 200
# A short value occurs by chance, so it counts only after a prefix such as "answer:".
_DISTINCTIVE_VALUE_PATTERN = re.compile(
    r"(?=.*[^\d.,-])(?:.{4,}|.*[\u3400-\u9fff].|.+[\u3400-\u9fff])|-?[\d.]{3,}[1-9]0{0,2}", re.S
)
_ANSWER_PREFIX_PATTERN = re.compile(
    r"(?:answer|expected|solution|result|答案|结果|####)(?: is| should be|是|为)?[\s:=\"'(]*$"
)
# After folding: "a." or "(b)" or "3、" in front, or an "or" on either side.
_OPTION_PREFIX_PATTERN = re.compile(
    r"(?:(?<![a-z\d])[a-h][.):、]|(?:^|\n)\s*(?:\d+[.)、]|[-*•])|\bor|还是|或者?|[/|])[\s\"'“「]*$"
)
_OPTION_SUFFIX_PATTERN = re.compile(
    r"[\"'”」]*(?:\s*[,、][^,、.。?\n]{1,30}){0,8}?[\s,]*(?:or\b|还是|或|[/|])"
)
_DECIMAL_SEPARATOR_PATTERN = re.compile(r"[.,]\d")
_MATCH_CONTEXT_CHARS = 30


def check_leaks(dataset: Dataset, focus: Collection[str] | None) -> Iterator[Finding]:
    """Matches across splits come first; then the closest look-alikes, or the largest groups."""
    matches = find_dataset_matches(dataset, focus)
    matches.sort(key=lambda match: (not match.is_cross_split, -match.score, -len(match.cases)))
    for match in matches:
        # The finding is attached to a file that the pull request changes.
        cases = sorted(match.cases, key=lambda case: focus is None or case.id not in focus)
        names = format_names([f"{case.id} ({case.split or UNASSIGNED})" for case in cases])
        is_large = len(match.family_ids) > _MAX_FAMILIES_PER_COMMAND
        arguments = f"--matching {match.kind}" if is_large else shlex.join(match.family_ids)
        scope = "across splits" if match.is_cross_split else "in different families"
        message = (
            f"{names} {_MATCH_DESCRIPTIONS[match.kind]}, {scope}; "
            f"if they are one, run `caselock merge-families {arguments}`"
        )
        is_leak = match.is_cross_split and match.kind != "look-alike"
        yield build_finding(cases, ("input",), "error" if is_leak else "warning", match.kind, message)


def check_contradictions(dataset: Dataset, focus: Collection[str] | None) -> Iterator[Finding]:
    """An error if no answer can pass both oracles of one task, and a warning if one might."""
    candidates = dataset.cases
    if focus is not None:
        # A size is in memory, but a digest must be read.
        sizes = {dataset.cases_by_id[case_id].task_size for case_id in focus}
        tasks = {dataset.cases_by_id[case_id].task_digest for case_id in focus}
        candidates = [case for case in candidates if case.task_size in sizes and case.task_digest in tasks]
    groups = group_cases(filter(is_runnable, candidates), lambda case: (case.suite, case.task_digest))
    for cases in groups.values():
        if len(cases) > 1 and len({case.oracle_digest for case in cases}) > 1:
            cases.sort(key=lambda case: focus is None or case.id not in focus)
            field = _find_conflicting_field([case for case in cases if case.status == "active"])
            problem = f"expect different values of {field}" if field else "have different oracles"
            message = f"{format_case_ids(cases)} have the same task but {problem}; "
            message += "correct one, or make the tasks differ"
            yield build_finding(cases, ("oracle",), "error" if field else "warning", "contradiction", message)


def _find_conflicting_field(cases: list[CaseRecord]) -> str | None:
    expected: dict[str, Any] = {}
    for case in cases:
        for name, value in _extract_exact_values(msgspec.json.decode(case.oracle)).items():
            if expected.setdefault(name, value) != value:
                return name
    return None


def _extract_exact_values(oracle: dict[str, Any]) -> dict[str, Any]:
    """The subjects that `oracle` requires to equal exactly one value."""
    values = {f"oracle.{key}": value for key, value in oracle.items() if not isinstance(value, (list, dict))}
    for check in map(parse_check, oracle.get("checks", [])):
        values |= {} if check.negate else check.get_exact_values()
    return values


def check_exposed_answers(
    dataset: Dataset, cases: Sequence[CaseRecord], waivers: WaiverSet
) -> Iterator[Finding]:
    """For each suite, one warning for its inputs and one for each prompt."""
    prompts = {path: fold_text(text) for path, text in read_agent_prompts(dataset).items()}
    get_class_labels = cache(partial(_collect_class_labels, dataset))

    def find_exposures(case: CaseRecord) -> list[tuple[str, str]]:
        """The location and the value of each exposure."""
        if not (expected_values := _extract_expected_values(case)):
            return []
        case_input = expand_file_references(case.task, dataset.files.get_value)["input"]
        texts = {"the input": fold_text("\n".join(list_input_texts(_strip_choices(case_input)))), **prompts}
        return [
            (location, value)
            for location, text in texts.items()
            for value in expected_values
            if _is_exposed_in(value, text)
            and not _is_among_choices(value, text, case_input, get_class_labels(case.suite))
        ]

    exposed_values: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for case, exposures in zip(cases, map_in_batches(find_exposures, cases), strict=True):
        for location, value in exposures:
            exposed_values[case.suite, location].setdefault(case.id, value)
    for (_, location), values in exposed_values.items():
        for group in waivers.partition_cases("answer-exposed", map(dataset.cases_by_id.__getitem__, values)):
            examples = format_names([f"{case.id} ({values[case.id][:40]})" for case in group])
            message = f"{location} holds the expected value of {format_count(len(group), 'case')}: {examples}"
            message += "; an agent could copy it"
            yield build_finding(group, ("oracle",), "warning", "answer-exposed", message)


def read_agent_prompts(dataset: Dataset) -> dict[str, str]:
    """The text of each prompt, by path. Missing files are skipped, since `lock` reports them."""
    prompts = {}
    for path in sorted({getattr(agent, "prompt", None) or "" for agent in dataset.config.agents.values()}):
        with suppress(CaselockError):
            prompts[path] = dataset.tree.read_file(path).decode("utf-8", "replace")
    return prompts


def _extract_expected_values(case: CaseRecord) -> list[str]:
    oracle = msgspec.json.decode(case.oracle)
    values = [value for key, value in oracle.items() if key != "checks"]
    for check in map(parse_check, oracle.get("checks", [])):
        values += () if check.negate else check.list_expected_answers()
    return [
        text
        for value in values
        if type(value) in (str, int, float) and (text := fold_text(str(value)).strip())
    ]


def _strip_choices(case_input: Any) -> Any:
    if not isinstance(case_input, dict) or _CHOICE_KEYS.isdisjoint(case_input):
        return case_input
    return {key: value for key, value in case_input.items() if key not in _CHOICE_KEYS}


def _find_match_contexts(value: str, text: str) -> Iterator[tuple[str, str]]:
    """The text before and after each occurrence of `value` as a whole word or number."""
    start = text.find(value)
    while start >= 0:
        before = text[max(0, start - _MATCH_CONTEXT_CHARS) : start]
        after = text[start + len(value) :][: 10 * _MATCH_CONTEXT_CHARS]
        if not (_is_inside_token(before[-2:][::-1], value[0]) or _is_inside_token(after[:2], value[-1])):
            yield before, after
        start = text.find(value, start + 1)


def _is_inside_token(adjacent_chars: str, edge_char: str) -> bool:
    """`adjacent_chars` are ordered by distance from `edge_char`, the first or last character of a match."""
    if edge_char.isdigit() and _DECIMAL_SEPARATOR_PATTERN.match(adjacent_chars):
        return True
    return bool(adjacent_chars) and (pair := adjacent_chars[0] + edge_char).isascii() and pair.isalnum()


def _is_exposed_in(value: str, text: str) -> bool:
    if value not in text:
        return False
    contexts = list(_find_match_contexts(value, text))
    prefixes = [before for before, after in contexts if not _OPTION_SUFFIX_PATTERN.match(after)]
    is_option = len(prefixes) < len(contexts) or any(map(_OPTION_PREFIX_PATTERN.search, prefixes))
    if contexts and not is_option and _DISTINCTIVE_VALUE_PATTERN.fullmatch(value):
        return True
    return any(map(_ANSWER_PREFIX_PATTERN.search, prefixes))


def _is_among_choices(value: str, text: str, case_input: Any, labels: set[str]) -> bool:
    """Whether the value is merely one of several that the text or the input's `choices` offers."""
    choices = [case_input[key] for key in _CHOICE_KEYS.intersection(case_input)]
    is_offered = (choices and value in map(fold_text, list_input_texts(choices))) or (
        value in labels and any(any(_find_match_contexts(other, text)) for other in labels - {value})
    )
    return bool(is_offered) and not any(
        _ANSWER_PREFIX_PATTERN.search(before) and not _OPTION_SUFFIX_PATTERN.match(after)
        for before, after in _find_match_contexts(value, text)
    )


def _collect_class_labels(dataset: Dataset, suite: str) -> set[str]:
    """The expected values of a classification suite, which has few distinct oracles; otherwise empty."""
    cases = dataset.cases_by_suite.get(suite, [])
    oracles, max_count = {}, min(_MAX_CLASS_LABELS, len(cases) / 2)
    for case in cases:
        oracles[case.oracle_digest] = case
        if len(oracles) > max_count:
            return set()
    return {value for case in oracles.values() for value in _extract_expected_values(case)}
