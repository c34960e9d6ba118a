"""The interface of a format, the cases and trials that it converts to, and their case documents."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from caselock.checks.base import ANSWER_CHECK_NAME
from caselock.domain.constants import TASK_FIELDS
from caselock.domain.trial import CheckResult, Trial
from caselock.formats.cells import (
    BOOLEAN_ALIASES,
    CellError,
    format_as_text,
    normalize_keyword,
    parse_typed_cell,
)
from caselock.tables.rows import RowSet, get_nested_value
lazy from caselock.dataset.case import Oracle

CheckDocument = dict[str, Any]
Side = Literal["file", "cases"]

#: Imported checks carry these names, so that a later import replaces them and leaves all others alone.
IMPORTED_CHECK_PREFIX = "imported: "
#: The fields of criteria columns. Each names its checks, and a later import replaces only those.
CRITERION_FIELDS = ("must_contain", "must_not_contain", "expected_tools", "forbidden_tools")

#: Checks that read only the output and the input, unless their `judge` option is set.
_OUTPUT_CHECK_TYPES = (
    *("equals", "contains", "contains_any", "contains_all", "regex", "json_schema"),
    *("number", "choice", "yes_no", "facts", "inspect", "promptfoo"),
)
_VERDICT_ALIASES = {
    **BOOLEAN_ALIASES,
    **dict.fromkeys(("c", "correct", "pass", "passed", "success", "通过", "正确", "成功"), True),
    **dict.fromkeys(("i", "incorrect", "fail", "failed", "wrong", "不通过", "未通过", "错误", "失败"), False),
}
PARTIAL_CREDIT_REASON = "partial credit"
NO_CRITERION_REASON = "the file gives nothing to grade by"
#: The key under `metadata` that lists why the import made the case uncertain.
NOT_CONVERTED_KEY = "not_converted"
OBJECT_FIELDS = ("input", "initial", "oracle", "covers", "source", "metadata", "workspace")
#: An empty cell does not clear these: every case needs a family, and must not leave its split.
_UNCLEARABLE_FIELDS = ("family_id", "split")


@dataclass(frozen=True)
class ImportOptions:
    """How to read a file. All optional: known formats and common column names are detected."""

    #: One of `CASE_FORMATS` or `RUN_FORMATS`.
    format: str | None = None
    #: From a dotted case path, `answer`, a criterion, `output` and so on to a column; "" leaves it out.
    mapping: dict[str, str] = field(default_factory=dict)
    #: The type of the check that an answer becomes. By default it follows from each answer.
    check: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    #: Which of an Inspect log's scorers gives the verdicts. By default its first.
    scorer: str | None = None
    dry_run: bool = False
    #: Which value to keep where both the file and a case changed a field. By default that is an error.
    prefer: Side | None = None
    #: `invented` or `public`: what looks like personal data in the file may be published.
    source: str | None = None
    #: By field, the cell values to replace, as in {"tier": {"P0": "smoke"}}.
    value_mapping: dict[str, dict[str, str]] = field(default_factory=dict)
    #: Ignore and discard the options that an earlier import of the file stored.
    forget: bool = False
    #: Create the cases that were deleted since an earlier import.
    restore: bool = False


class ConvertedCase(Struct):
    """One row, test or task of a file."""

    location: str
    id: str | None = None
    #: By dotted case path, outer paths first. None stands for an empty cell.
    fields: dict[str, Any] = {}
    #: None when the file has no field for checks, so that those of an earlier import stay.
    checks: list[CheckDocument] | None = None
    #: The criteria that could not be converted. A case with any is imported as `uncertain`.
    unconverted: list[str] = []
    #: The id of its case in the suite, set by case matching.
    case_id: str = ""
    #: The merge base that `export` wrote into the row.
    base: dict[str, list[str]] | None = None
    #: The checks of each of `CRITERION_FIELDS` that the file has a column for.
    criteria: dict[str, list[CheckDocument]] = {}
    #: Set by case matching if its case was imported earlier and has been deleted.
    is_deleted: bool = False
    #: The cached result of the scan for personal data.
    has_personal_data: bool | None = None


class ConvertedTrial(Struct):
    """One trial of another tool's run. `trial.case` and `trial.repeat` are set after case matching."""

    case: ConvertedCase
    trial: Trial
    verdict: CheckResult | None = None
    #: The file's repeat number, used only for ordering: some tools count from 0, and some from 1.
    source_repeat: int | None = None


@dataclass
class CaseConversion:
    cases: list[ConvertedCase] = field(default_factory=list)
    mapping: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    #: A published benchmark, whose apparent personal data is invented.
    is_public: bool = False
    #: Set by the registry.
    format: str = ""
    columns: list[str] = field(default_factory=list)

    def iter_rows(self) -> Iterator[ConvertedCase]:
        return iter(self.cases)


@dataclass
class RunConversion(CaseConversion):
    """`cases` holds the tasks that a log planned. It is empty for rows, which refer to a suite's cases."""

    trials: list[ConvertedTrial] = field(default_factory=list)
    agent: str | None = None
    repeats: int = 1

    def iter_rows(self) -> Iterator[ConvertedCase]:
        return chain(self.cases, (converted.case for converted in self.trials))


def name_answer_check(check: CheckDocument) -> CheckDocument:
    return {"type": check["type"], "name": ANSWER_CHECK_NAME, **check}


def name_imported_check(label: str, check: CheckDocument) -> CheckDocument:
    return {"type": check["type"], "name": IMPORTED_CHECK_PREFIX + label, **check}


def is_imported_check(check: Any) -> bool:
    name = (check.get("name") or "") if isinstance(check, dict) else ""
    return name == ANSWER_CHECK_NAME or name.startswith(IMPORTED_CHECK_PREFIX)


def get_criterion_field(check: Any) -> str | None:
    name = check.get("name") if isinstance(check, dict) else None
    return name if name in CRITERION_FIELDS else None


def is_output_check(check: CheckDocument) -> bool:
    return check["type"] in _OUTPUT_CHECK_TYPES and not check.get("judge")


def is_valid_check(check: Any) -> bool:
    try:
        Oracle.model_validate({"checks": [check]})
    except ValueError:
        return False
    return True


@dataclass(slots=True)
class ExportCase:
    """A case to export. A writer appends to `unconverted` whatever its format cannot represent."""

    suite: str
    document: dict[str, Any]
    has_grader: bool
    unconverted: list[str] = field(default_factory=list)

    @property
    def checks(self) -> list[CheckDocument]:
        return list(self.document.get("oracle", {}).get("checks", ()))

    def list_unportable_features(self) -> list[str]:
        """List the features that need caselock's runner or the suite's own code."""
        features = [key for key in TASK_FIELDS if key != "input" and self.document.get(key)]
        if self.document.get("status") == "uncertain" and read_unconverted_reasons(self.document):
            features.append("the criteria that its import could not convert")
        return features + (["the suite's graders"] if self.has_grader else [])


@dataclass(frozen=True)
class ImportFile:
    rows: RowSet
    options: ImportOptions
    suite: str
    git_root: Path


@dataclass(frozen=True)
class Reader[Result: CaseConversion]:
    convert: Callable[[ImportFile], Result]
    detect: Callable[[RowSet], bool] = lambda rows: False
    #: Whether `--map` and `--check` apply.
    accepts_mapping: bool = False
    accepts_scorer: bool = False


@dataclass(frozen=True)
class Writer:
    #: Takes the cases and a list to append notes to, and returns the file's text.
    serialize: Callable[[list[ExportCase], list[str]], str]
    suffixes: tuple[str, ...] = ()
    #: Whether the file holds whole cases, which `caselock import` reads back without loss.
    is_lossless: bool = False


@dataclass(frozen=True)
class Format:
    """What a format's module defines, and `registry` names."""

    case_reader: Reader[CaseConversion] | None = None
    run_reader: Reader[RunConversion] | None = None
    writer: Writer | None = None
    #: Column names that identify a table's header row.
    header_names: tuple[str, ...] = ()
    #: Keys of a JSON object that is one document, even if it also contains a list of rows.
    document_keys: tuple[str, ...] = ()
    #: The suffix of a binary run log. `run_reader` gets no rows for it, and opens `rows.path` itself.
    archive_suffix: str | None = None


def convert_score(name: str, score: Any, explanation: str = "") -> CheckResult:
    """Convert a verdict keyword or a score from 0 to 1. Only a score of 1 passes."""
    keyword = normalize_keyword(score)
    number = 0.5 if keyword == "p" else _VERDICT_ALIASES.get(keyword, parse_typed_cell(score))
    if not (isinstance(number, (int, float)) and 0 <= number <= 1):
        raise CellError(
            f"{name} {format_as_text(score)!r} is not a verdict, such as pass, fail or a score from 0 to 1"
        )
    passed = number > 1 - 1e-6
    summary = f"{PARTIAL_CREDIT_REASON if number and not passed else 'recorded'}: {format_as_text(score)}"
    reason = f"{summary}; {explanation}" if explanation else summary
    return CheckResult(name, "pass" if passed else "fail", "outcome", reason)


def apply_row(document: dict[str, Any], case: ConvertedCase) -> dict[str, Any]:
    """Return a shallow copy of `document` in which the fields that `case` maps are replaced."""
    result = dict(document)
    for path, value in case.fields.items():
        if value is not None or _is_clearable(case, path):
            _set_nested_value(result, path.split("."), value)
    if case.checks is not None and (case.checks or case.fields.get("oracle") is None):
        _replace_checks(result, is_imported_check, case.checks)
    for name, checks in case.criteria.items():
        _replace_checks(result, partial(_has_criterion_field, name), checks, is_appended=True)
    return result


def _is_clearable(case: ConvertedCase, path: str) -> bool:
    outer, dot, _ = path.partition(".")
    return path not in _UNCLEARABLE_FIELDS and not (dot and case.fields.get(outer) is not None)


def _has_criterion_field(name: str, check: Any) -> bool:
    return get_criterion_field(check) == name


def extract_task(case: ConvertedCase) -> dict[str, Any]:
    """Return the task fields of `case` as a nested document."""
    task: dict[str, Any] = {}
    for path, value in case.fields.items():
        if value is not None and (keys := path.split("."))[0] in TASK_FIELDS:
            _set_nested_value(task, keys, value)
    return task


def _set_nested_value(target: dict[str, Any], keys: list[str], value: Any) -> None:
    """Copy each object on the way to the last key. None removes that key."""
    key = keys[0]
    for depth in range(1, len(keys)):
        if key not in target and value is None:
            return
        if not isinstance(inner := target.get(key, {}), dict):
            raise CellError(f"{key} is not an object, so it cannot hold {'.'.join(keys[depth:])}")
        target[key] = inner = inner.copy()
        target, key = inner, keys[depth]
    if value is None:
        target.pop(key, None)
    else:
        target[key] = value


def read_unconverted_reasons(document: dict[str, Any]) -> list[str]:
    """Return the criteria that an import could not convert for this case."""
    metadata = document.get("metadata")
    reasons = metadata.get(NOT_CONVERTED_KEY) if isinstance(metadata, dict) else None
    return [str(reason) for reason in reasons] if isinstance(reasons, list) else []


def _replace_checks(
    document: dict[str, Any],
    is_replaced: Callable[[Any], bool],
    imported_checks: list[CheckDocument],
    is_appended: bool = False,
) -> None:
    """Put `imported_checks` where the replaced checks were. If there were none, they go first or last."""
    checks = get_nested_value(document, ["oracle", "checks"]) or []
    if not isinstance(checks, list):
        raise CellError("oracle.checks must be a list")
    if not checks:
        _set_nested_value(document, ["oracle", "checks"], [*imported_checks] or None)
        return
    imported_indexes = [index for index, check in enumerate(checks) if is_replaced(check)]
    manual_checks = [check for index, check in enumerate(checks) if index not in imported_indexes]
    # Making an imported check critical is a manual edit, which no row can express.
    critical_names = {checks[index]["name"] for index in imported_indexes if checks[index].get("critical")}
    new_checks = [
        check | {"critical": True} if check["name"] in critical_names else check for check in imported_checks
    ]
    offset = imported_indexes[0] if imported_indexes else len(checks) if is_appended else 0
    merged_checks = [*manual_checks[:offset], *new_checks, *manual_checks[offset:]]
    _set_nested_value(document, ["oracle", "checks"], merged_checks or None)


def mark_uncertainty(
    document: dict[str, Any], previous: dict[str, Any], case: ConvertedCase, has_grader: bool
) -> None:
    """Update `status` only if the reasons changed, so that a manually completed case stays active."""
    is_active = document.get("status", "active") == "active"
    previous_reasons = read_unconverted_reasons(previous)
    # A file without criteria, such as one that only adds tags, resolves no earlier reason.
    unconverted = case.unconverted or [
        reason for reason in previous_reasons if case.checks is None and reason != NO_CRITERION_REASON
    ]
    reasons = unconverted or ([] if has_grader or document.get("oracle") else [NO_CRITERION_REASON])
    if "family_id" in case.fields and get_nested_value(case.fields, ["metadata", NOT_CONVERTED_KEY]):
        return
    was_active = previous.get("status", "active") == "active"
    is_resolved = previous_reasons and not reasons
    if reasons and is_active and (reasons != previous_reasons or not was_active):
        document["status"] = "uncertain"
    elif is_resolved and document.get("status") == "uncertain" and "status" not in case.fields:
        del document["status"]
    if case.unconverted or previous_reasons or (is_active and reasons):
        _set_nested_value(document, ["metadata", NOT_CONVERTED_KEY], reasons or None)
    for key in ("oracle", "metadata"):
        if document.get(key) == {}:
            del document[key]
