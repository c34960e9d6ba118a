"""Match imported rows and trials to a suite's cases, by id or by task, never by row position."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import chain, count, filterfalse, takewhile
from typing import Any

import msgspec
from rfc8785 import FloatDomainError

from caselock.domain.case_record import BASE_KEY, CaseRecord
from caselock.domain.digests import compute_digest, encode_canonical_json, is_json_equal, shorten_digest
from caselock.domain.errors import CaselockError, Finding, InvalidFilesError, format_names, suggest_name
from caselock.domain.json_text import parse_json
from caselock.domain.names import normalize_id
from caselock.formats.chat_messages import get_opening_messages
from caselock.formats.converted import (
    CheckDocument,
    ConvertedCase,
    RunConversion,
    apply_row,
    extract_task,
    is_imported_check,
    read_unconverted_reasons,
)
from caselock.importing.merging import build_merge_base, flatten_fields, matches_checksum
from caselock.processes.parallel_map import map_in_batches
from caselock.validation.personal_data import PersonalDataScanner

NO_TASK_REASON = "the log does not hold its task"
NON_FINITE_PROBLEM = "holds NaN or Infinity, which JSON does not allow; write it as text"
#: `SUITE-DIGEST`, which is the stem, and a number for the second and later cases with that stem.
_DERIVED_ID_PATTERN = re.compile(r"(.+-[0-9a-f]{8,})(?:-[0-9]{1,7})?")


class SuiteIndex:
    """Looks up a suite's cases by id or by task. `is_deleted` takes a case id."""

    def __init__(self, scanner: PersonalDataScanner, suite: str, is_deleted: Callable[[str], bool]) -> None:
        self.dataset, self.suite, self.is_deleted, self._scanner = scanner.dataset, suite, is_deleted, scanner
        cases = self.dataset.cases
        self.cases_by_id = {normalize_id(case.id): case for case in cases if case.suite == suite}
        self._other_suite_ids = {normalize_id(case.id) for case in cases if case.suite != suite}

    @cached_property
    def _cases_by_task(self) -> dict[str, list[CaseRecord]]:
        cases = defaultdict(list)
        for case in self.cases_by_id.values():
            cases[case.task_digest].append(case)
        return cases

    @cached_property
    def _cases_by_id_stem(self) -> dict[str, list[CaseRecord]]:
        cases = defaultdict(list)
        for name, case in self.cases_by_id.items():
            if match := _DERIVED_ID_PATTERN.fullmatch(name):
                cases[match[1]].append(case)
        return cases

    def resolve_id(self, row_id: str, reserved_ids: set[str]) -> str:
        """Return the case id for `row_id`. A prefix added for a collision is permanent."""
        if case := self.cases_by_id.get(name := normalize_id(row_id)):
            return case.id
        if (prefixed_name := normalize_id(prefixed_id := f"{self.suite}-{row_id}")) not in reserved_ids:
            if case := self.cases_by_id.get(prefixed_name):
                return case.id
            if self.is_deleted(prefixed_id):
                return prefixed_id
        if name not in self._other_suite_ids or self.is_deleted(row_id):
            return row_id
        while prefixed_name in self._other_suite_ids or prefixed_name in reserved_ids:
            prefixed_name = normalize_id(prefixed_id := f"{self.suite}-{prefixed_id}")
        return prefixed_id

    def find_by_task(self, row: ConvertedCase, task_digest: str) -> list[CaseRecord]:
        """Return the cases that have the task of `row`, or had it when they were imported."""
        cases = self._cases_by_task.get(task_digest, []) + self._find_by_id_stem(
            self._format_stem(task_digest)
        )
        if not cases and self._cases_by_id_stem and (stem := self._derive_redacted_stem(row)):
            # Rows that differ only in personal data share the stem, and the merge base tells them apart.
            cases = [case for case in self._find_by_id_stem(stem) if self._was_imported_from(case, row)]
        return list({case.id: case for case in cases}.values())

    def scan_new_tasks(self, rows_by_task: dict[str, ConvertedCase]) -> None:
        """Scan in parallel the rows that `iter_unused_ids` would scan one at a time."""
        scan_rows(
            self._scanner, (row for digest, row in rows_by_task.items() if digest not in self._cases_by_task)
        )

    def iter_unused_ids(self, row: ConvertedCase, task_digest: str) -> Iterator[str]:
        """Yield ids for a new case, including those of deleted ones. No id is derived from personal data."""
        stem = self._format_stem(task_digest)
        if redacted_stem := self._derive_redacted_stem(row):
            # A case has the unredacted stem if its personal data was not detected at its import.
            yield from takewhile(self.is_deleted, _iter_numbered_ids(stem))
        for name in _iter_numbered_ids(redacted_stem or stem):
            is_used = normalize_id(name) in self.cases_by_id or normalize_id(name) in self._other_suite_ids
            if self.is_deleted(name) or not is_used:
                yield name

    def _format_stem(self, task_digest: str) -> str:
        return f"{self.suite}-{shorten_digest(task_digest)}"

    def _find_by_id_stem(self, stem: str) -> list[CaseRecord]:
        return sorted(self._cases_by_id_stem.get(normalize_id(stem), ()), key=lambda case: len(case.id))

    def _derive_redacted_stem(self, row: ConvertedCase) -> str | None:
        """Return None if the task of `row` holds no personal data."""
        if not has_personal_data(self._scanner, row):
            return None
        # Other fields can label a name that the task mentions. The task is first, to keep its numbering.
        task = extract_task(row)
        redacted = self._scanner.redactor.redact_value([task, apply_row({}, row)], keep_placeholders=True)[0]
        return None if redacted[0] == task else self._format_stem(compute_digest(redacted[0]))

    def _was_imported_from(self, case: CaseRecord, row: ConvertedCase) -> bool:
        base = parse_json(self.dataset.tree.read_file(case.path)).get(BASE_KEY, {})
        checksums = build_merge_base(flatten_fields(extract_task(row)))
        return all(matches_checksum(base.get(path), checksum) for path, checksum in checksums.items())


def _iter_numbered_ids(stem: str) -> Iterator[str]:
    return chain([stem], (f"{stem}-{number}" for number in count(2)))


def has_personal_data(scanner: PersonalDataScanner, row: ConvertedCase) -> bool:
    if row.has_personal_data is None:
        row.has_personal_data = bool(scanner.redactor.find_pii([row.id, apply_row({}, row)]))
    return row.has_personal_data


def scan_rows(scanner: PersonalDataScanner, rows: Iterable[ConvertedCase]) -> None:
    """Set the `has_personal_data` of each row."""
    unscanned_rows = [row for row in rows if row.has_personal_data is None]
    results = map_in_batches(partial(has_personal_data, scanner), unscanned_rows)
    for row, result in zip(unscanned_rows, results, strict=True):
        row.has_personal_data = result


def compute_task_digest(row: ConvertedCase) -> str:
    try:
        return compute_digest(extract_task(row))
    except ValueError as error:
        raise CaselockError(f"{row.location}: {error}.") from None


def assign_ids(index: SuiteIndex, rows: list[ConvertedCase]) -> dict[str, ConvertedCase]:
    """Set each row's `case_id` and `is_deleted`, and return the other rows by id, in file order."""
    rows_by_task: dict[str, list[ConvertedCase]] = defaultdict(list)
    rows_by_id: dict[str, ConvertedCase] = {}
    findings = []
    for row in rows:
        if row.id is None:
            rows_by_task[compute_task_digest(row)].append(row)
        elif (first := rows_by_id.setdefault(normalize_id(row.id), row)) is not row:
            message = f"the id {row.id!r} is also at {first.location} (ids ignore case); change one of them"
            findings.append(Finding("error", "duplicate-id", message, row.location))
    if findings:
        raise InvalidFilesError(findings)
    reserved_ids = set(rows_by_id)
    for row in rows_by_id.values():
        row.case_id = index.resolve_id(row.id or "", reserved_ids)
    assigned_ids = {row.case_id for row in rows_by_id.values()}
    index.scan_new_tasks({digest: task_rows[0] for digest, task_rows in rows_by_task.items()})
    for task_digest, task_rows in rows_by_task.items():
        candidates = [
            case for case in index.find_by_task(task_rows[0], task_digest) if case.id not in assigned_ids
        ]
        unmatched_ids = iter(_pair_by_answer(task_rows, candidates))
        unused_ids = filterfalse(assigned_ids.__contains__, index.iter_unused_ids(task_rows[0], task_digest))
        for row in task_rows:
            row.case_id = row.case_id or next(unmatched_ids, None) or next(unused_ids)
            assigned_ids.add(row.case_id)
    for row in rows:
        row.is_deleted = index.is_deleted(row.case_id)
    return {row.case_id: row for row in rows if not row.is_deleted}


def _pair_by_answer(rows: list[ConvertedCase], cases: list[CaseRecord]) -> list[str]:
    """Match rows with the same task to `cases` by answer, and return the unmatched case ids."""
    if len(rows) > 1 or len(cases) > 1:
        ids_by_answer: dict[bytes, list[str]] = defaultdict(list)
        for case in reversed(cases):
            ids_by_answer[compute_answer_key(case)].append(case.id)
        for row in rows:
            if ids := ids_by_answer.get(compute_answer_key(row)):
                row.case_id = ids.pop()
    assigned_ids = {row.case_id for row in rows}
    return [case.id for case in cases if case.id not in assigned_ids]


def compute_answer_key(case: CaseRecord | ConvertedCase) -> bytes:
    """Return a key that is equal for a row and the case imported from it."""
    if isinstance(case, CaseRecord):
        return _encode_answers(msgspec.json.decode(case.oracle).get("checks"))
    try:
        return _encode_answers(case.checks)
    except FloatDomainError:
        raise CaselockError(f"{case.location}: {NON_FINITE_PROBLEM}.") from None


def _encode_answers(checks: list[CheckDocument] | None) -> bytes:
    return encode_canonical_json([check.get("value") for check in checks or () if is_imported_check(check)])


def match_trials_to_cases(
    index: SuiteIndex, run: RunConversion
) -> tuple[list[CaseRecord], list[ConvertedCase]]:
    """Return the existing cases that `run` refers to, and the rows of the cases to create.

    Afterward each trial's `case` either has a `case_id` or is one of those rows.
    """
    matcher = _CaseMatcher(index)
    unmatched_rows = []
    for row in run.cases:
        if not row.fields and not matcher.find_by_id(row):
            # A trial that was planned and never ran stays in the denominator, so it needs a case.
            row.fields, row.checks, row.unconverted = {"input": {"id": row.id}}, [], [NO_TASK_REASON]
        matcher.match_row(row)
    for converted in run.trials if not run.cases else ():
        if matcher.find_by_id(converted.case) or extract_task(converted.case):
            converted.case = matcher.match_row(converted.case)
        elif index.is_deleted(case_id := index.resolve_id(converted.case.id or "", set())):
            converted.case.case_id, converted.case.is_deleted = case_id, True
        else:
            unmatched_rows.append(converted.case)
    if unmatched_rows:
        ids = list(dict.fromkeys(row.id or "(empty)" for row in unmatched_rows))
        raise CaselockError(
            f"{unmatched_rows[0].location}: the suite {index.suite} has no case {format_names(ids)}. "
            f"{suggest_name(ids[0], (case.id for case in matcher.index.cases_by_id.values()))} "
            "Import the cases first, or name their input with --map input.message=COLUMN."
        )
    return list(matcher.existing_cases.values()), list(matcher.new_cases.values())


class _CaseMatcher:
    def __init__(self, index: SuiteIndex) -> None:
        self.index = index
        self.existing_cases: dict[str, CaseRecord] = {}
        self.new_cases: dict[Any, ConvertedCase] = {}
        self._match_counts: Counter[str] = Counter()

    def find_by_id(self, row: ConvertedCase) -> CaseRecord | None:
        if row.id is None:
            return None
        get_case = self.index.cases_by_id.get
        return get_case(normalize_id(row.id)) or get_case(normalize_id(self.index.resolve_id(row.id, set())))

    def match_row(self, row: ConvertedCase) -> ConvertedCase:
        """Return `row`, or an earlier row that will create the same case."""
        task = extract_task(row)
        case = self.find_by_id(row)
        if case and task and _is_placeholder_case(case):
            case = None
        elif not (case and _is_task_compatible(task, case)):
            # Inspect numbers samples by position, so the same task may be here under another id.
            if (task_match := self._find_by_task(row, task)) is None and case:
                raise CaselockError(
                    f"{row.location}: its task is not that of {case.path}, which has the same id. "
                    "Import the run into another suite, or update the cases with `caselock import`."
                )
            case = task_match
        if case:
            self.existing_cases[case.id], row.case_id = case, case.id
            self._match_counts[case.id] += 1
            return row
        key = (compute_task_digest(row), compute_answer_key(row)) if row.id is None else normalize_id(row.id)
        first = self.new_cases.setdefault(key, row)
        if first is not row and _normalize_opening_text(task) != _normalize_opening_text(extract_task(first)):
            raise CaselockError(f"{row.location}: the id {row.id!r} has another input at {first.location}.")
        return first

    def _find_by_task(self, row: ConvertedCase, task: dict[str, Any]) -> CaseRecord | None:
        if not self.index.cases_by_id:
            return None
        matches = self.index.find_by_task(row, compute_task_digest(row))
        if not matches and row.id is None and (text := _normalize_opening_text(task)):
            candidates = self._cases_by_opening.get(text, ())
            matches = [case for case in candidates if _is_task_compatible(task, case)]
            if len({case.task_digest for case in matches}) > 1:
                raise CaselockError(
                    f"{row.location}: it could answer {format_names([case.id for case in matches])}, "
                    "which open with the same words. Say which with an id column."
                )
        if row.id is not None:
            matches = [case for case in matches if case.id not in self.existing_cases]
        if len(matches) > 1:
            answer_key = compute_answer_key(row)
            matches = [case for case in matches if compute_answer_key(case) == answer_key] or matches
        return min(matches, key=lambda case: self._match_counts[case.id], default=None)

    @cached_property
    def _cases_by_opening(self) -> dict[str, list[CaseRecord]]:
        cases = defaultdict(list)
        for case in self.index.cases_by_id.values():
            cases[_normalize_opening_text(msgspec.json.decode(case.task))].append(case)
        return cases


def _is_placeholder_case(case: CaseRecord) -> bool:
    return case.status == "uncertain" and NO_TASK_REASON in read_unconverted_reasons(case.decode_document())


def _normalize_opening_text(task: dict[str, Any]) -> str:
    """Return the opening messages' text, without the system prompt, which belongs to the agent."""
    messages = get_opening_messages(task.get("input", {}))
    text = " ".join(str(message["content"]) for message in messages if message["role"] != "system")
    return unicodedata.normalize("NFKC", " ".join(text.split()))


def _is_task_compatible(task: dict[str, Any], case: CaseRecord) -> bool:
    """Whether `task` is consistent with the task of `case`. Its prompt may contain the case's question."""
    if not task or case.has_file_references:
        return True
    case_task = msgspec.json.decode(case.task)
    row_fields, case_fields = task | task.get("input", {}), case_task | case_task["input"]
    shared_keys = (row_fields.keys() & case_fields.keys()) - {"input", "message", "messages"}
    # The later user turns of a transcript are specific to that trial.
    shared_keys -= {"user"} if isinstance(row_fields.get("user"), list) else set()
    if (text := _normalize_opening_text(task)) and _normalize_opening_text(case_task) not in text:
        return False
    return all(is_json_equal(row_fields[key], case_fields[key]) for key in shared_keys)
