"""Three-way, field-by-field merge of an imported row into its case."""

from collections.abc import Callable, Container
from typing import Any

from msgspec import Struct

from caselock.domain.case_record import BASE_KEY
from caselock.domain.constants import TASK_FIELDS
from caselock.domain.digests import (
    digest_bytes,
    encode_canonical_json,
    is_json_equal,
    select_canonical_encoder,
    shorten_digest,
)
from caselock.formats.cells import format_as_text
from caselock.formats.converted import (
    NOT_CONVERTED_KEY,
    OBJECT_FIELDS,
    ConvertedCase,
    Side,
    apply_row,
    get_criterion_field,
    is_imported_check,
    mark_uncertainty,
    read_unconverted_reasons,
)
from caselock.tables.rows import get_nested_value

#: Each checksum is in a list of its own. That leaves unchanged lines between any two of them, so git merges
#: branches that imported different fields of one case.
MergeBase = dict[str, list[str]]
#: By dotted path. A member of one of `OBJECT_FIELDS` is a field of its own, and any other value is atomic.
Fields = dict[str, Any]

MISSING = sentinel("MISSING")
_NOT_MERGED = ("$schema", "id", BASE_KEY)

_CHECKS_PATH = "oracle.checks"
#: The checks of each criteria column are a field of their own, so that one file need not have every column.
_CRITERION_PATH_PREFIX = f"{_CHECKS_PATH}:"
#: The base entry for the criteria that the row could not convert.
_UNCONVERTED_KEY = f"import:{NOT_CONVERTED_KEY}"
#: Prefix of base entries from an edited export. To the file that the case came from, those are edits.
_EXPORT_PREFIX = "export:"
_MAX_VALUE_LENGTH = 120


def flatten_fields(document: dict[str, Any]) -> Fields:
    fields: Fields = {}
    for key, value in document.items():
        if key in OBJECT_FIELDS and isinstance(value, dict):
            for name, member in value.items():
                fields[f"{key}.{name}"] = member
        elif key not in _NOT_MERGED:
            fields[key] = value
    if isinstance(checks := fields.get(_CHECKS_PATH), list) and any(map(get_criterion_field, checks)):
        del fields[_CHECKS_PATH]
        for check in checks:
            fields.setdefault(_get_check_path(check), []).append(check)
    return fields


def _get_check_path(check: Any) -> str:
    return _CRITERION_PATH_PREFIX + name if (name := get_criterion_field(check)) else _CHECKS_PATH


def _is_checks_path(path: str) -> bool:
    return path.partition(":")[0] == _CHECKS_PATH


def _merge_checks(document: dict[str, Any], source: dict[str, Any], paths: Container[str]) -> Any:
    """Return the checks of `document`, with the fields in `paths` taken from `source`."""
    old_checks, new_checks = (
        get_nested_value(side, ["oracle", "checks"]) or [] for side in (document, source)
    )
    if not (isinstance(old_checks, list) and isinstance(new_checks, list)):
        return new_checks
    kept_checks = [check for check in old_checks if _get_check_path(check) not in paths]
    if kept_checks == [check for check in new_checks if _get_check_path(check) not in paths]:
        return new_checks
    return kept_checks + [check for check in new_checks if _get_check_path(check) in paths]


def compute_checksum(value: Any) -> list[str] | None:
    return None if value is MISSING else _hash_json(encode_canonical_json(value))


def _hash_json(data: bytes) -> list[str]:
    return [shorten_digest(digest_bytes(data), 8)]


def build_merge_base(fields: Fields) -> MergeBase:
    encode = select_canonical_encoder(fields)
    return {path: _hash_json(encode(fields[path])) for path in sorted(fields)}


def truncate_checksums(base: MergeBase, key: str) -> MergeBase:
    """Shorten the checksums under a redacted top-level `key`: a whole one could identify a phone number."""
    return {
        name: [checksum[:4] for checksum in entry] if name.split(".")[0].split(":")[-1] == key else entry
        for name, entry in base.items()
    }


def matches_checksum(stored: list[str] | None, checksum: list[str] | None) -> bool:
    """`stored` may be truncated."""
    return checksum[0].startswith(stored[0]) if stored and checksum else stored == checksum


def replace_fields(document: dict[str, Any], source: dict[str, Any], paths: list[str]) -> dict[str, Any]:
    """Copy `document`, with each field in `paths` taken from `source`, or removed if absent there."""
    result = dict(document)
    if any(map(_is_checks_path, paths)) and (checks := _merge_checks(document, source, paths)):
        source = source | {"oracle": source.get("oracle", {}) | {"checks": checks}}
    for path in (_CHECKS_PATH if _is_checks_path(path) else path for path in paths):
        key, dot, name = path.partition(".")
        target, values = result, source
        if dot:
            result[key] = target = dict(result.get(key, {}))
            values = source.get(key, {})
        if (member := name if dot else key) in values:
            target[member] = values[member]
        else:
            target.pop(member, None)
        if dot and not target and key not in source:
            del result[key]
    return result


class MergeResult(Struct):
    #: Still holds the previous merge base, if any.
    document: dict[str, Any]
    base: MergeBase
    #: Fields in which the case differs from the row and was left as it is.
    kept_paths: list[str]
    conflicts: list[str]


def convert_new_row(document: dict[str, Any], row: ConvertedCase, has_grader: bool) -> MergeResult:
    """Convert a row that has no case yet. `document` holds the id and the default family."""
    converted = apply_row({}, row)
    fields = flatten_fields(converted)
    if row.base is not None:
        fields = {_EXPORT_PREFIX + path: value for path, value in fields.items()}
    if row.unconverted:
        fields[_UNCONVERTED_KEY] = row.unconverted
    base = build_merge_base(fields)
    mark_uncertainty(converted, document, row, has_grader)
    return MergeResult(document | converted, base, [], [])


class RowMerger:
    """`read_history` returns the case's committed versions, and is called only if it has no merge base."""

    def __init__(
        self, document: dict[str, Any], row: ConvertedCase, read_history: Callable[[], list[dict[str, Any]]]
    ) -> None:
        self._document, self._row, self._read_history = document, row, read_history
        self._stored_base: MergeBase = document.get(BASE_KEY, {})
        self._prefix = "" if row.base is None else _EXPORT_PREFIX
        self._case_fields = flatten_fields(document)
        self._row_fields = flatten_fields(apply_row({}, row))

    def merge(self, has_grader: bool, prefer: Side | None) -> MergeResult:
        overwritten = apply_row(self._document, self._row)
        new_fields = flatten_fields(overwritten)
        updated_paths, kept_paths, conflicts = [], [], []
        for path in new_fields | self._case_fields:
            old_value, new_value = self._case_fields.get(path, MISSING), new_fields.get(path, MISSING)
            if old_value is new_value or is_json_equal(old_value, new_value):
                continue
            match self._choose_side(path) or prefer:
                case "file":
                    updated_paths.append(path)
                case "cases":
                    kept_paths += [path] if path in self._row_fields else []
                case None:
                    conflicts.append(
                        f"{path} is {_format_value(self._case_fields, path)} in the case "
                        f"and {_format_value(new_fields, path)} in the file"
                    )
        document = replace_fields(self._document, overwritten, updated_paths)
        base = self._update_base()
        # Criteria that an earlier import reported may have been added manually since.
        stored_checksum = self._stored_base.get(_UNCONVERTED_KEY)
        is_reported = self._row.unconverted and base[_UNCONVERTED_KEY] == stored_checksum
        if not is_reported or "status" in updated_paths:
            mark_uncertainty(document, self._document, self._row, has_grader)
        return MergeResult(document, base, kept_paths, conflicts)

    def _choose_side(self, path: str) -> Side | None:
        """Return the side that changed the field, or None if both did."""
        if self._row.id is None and path.partition(".")[0] in TASK_FIELDS and path in self._case_fields:
            # A row without an id was matched by its task, so the row's task has not changed.
            return "cases"
        case_checksums = self._compute_case_checksums(path)
        row_checksum = compute_checksum(self._row_fields.get(path, MISSING))
        stored_checksum = self._stored_base.get(self._prefix + path)
        bases = [stored_checksum]
        if self._row.base is not None:
            bases = [*filter(None, bases), self._row.base.get(path)]
        elif not self._stored_base and row_checksum and self._is_earlier_value(path):
            return "cases"
        is_unedited = [any(matches_checksum(base, checksum) for checksum in case_checksums) for base in bases]
        if is_unedited[0]:
            return "file"
        if any(matches_checksum(base, row_checksum) for base in bases):
            return "cases"
        return "file" if is_unedited[-1] else None

    def _compute_case_checksums(self, path: str) -> list[list[str] | None]:
        """Return the checksums under which the case's field counts as unedited."""
        value = self._case_fields.get(path, MISSING)
        checksums = [compute_checksum(value), compute_checksum(self._get_imported_part(path, value))]
        if path == "family_id" and value == self._document["id"]:
            checksums.append(None)
        if path == "status" and value == "uncertain" and read_unconverted_reasons(self._document):
            checksums.append(self._stored_base.get(self._prefix + path))
        return checksums

    def _get_imported_part(self, path: str, value: Any) -> Any:
        """An answer replaces only imported checks, and leaves their `critical` as it is."""
        maps_answer = self._row.checks is not None and self._row.fields.get("oracle") is None
        is_answer = path == _CHECKS_PATH and maps_answer
        is_criterion = _is_checks_path(path) and path.partition(":")[2] in self._row.criteria
        if not (isinstance(value, list) and (is_answer or is_criterion)):
            return value
        checks = filter(is_imported_check, value) if is_answer else value
        return [
            {key: item for key, item in check.items() if key != "critical"} for check in checks
        ] or MISSING

    def _is_earlier_value(self, path: str) -> bool:
        values = (flatten_fields(version).get(path, MISSING) for version in self._read_history())
        row_value = self._row_fields[path]
        return any(is_json_equal(self._get_imported_part(path, value), row_value) for value in values)

    def _update_base(self) -> MergeBase:
        mapped_paths = {*self._row.fields, *([] if self._row.checks is None else [_CHECKS_PATH])}
        mapped_paths.update(_CRITERION_PATH_PREFIX + name for name in self._row.criteria)
        base = dict(self._stored_base)
        for name in self._stored_base:
            path = name.removeprefix(self._prefix)
            if name.startswith(self._prefix) and {path, path.partition(".")[0]} & mapped_paths:
                del base[name]
        for path, value in self._row_fields.items():
            name, checksum = self._prefix + path, compute_checksum(value)
            # An export holds its own base, so the case needs an entry only for a field that it changed.
            is_exported = self._row.base is not None and self._row.base.get(path) == checksum
            if checksum and (name in self._stored_base or not is_exported):
                stored = self._stored_base.get(name)
                base[name] = stored if stored and matches_checksum(stored, checksum) else checksum
        if self._row.checks is not None:
            base.pop(_UNCONVERTED_KEY, None)
        if self._row.unconverted and (checksum := compute_checksum(self._row.unconverted)):
            base[_UNCONVERTED_KEY] = checksum
        return dict(sorted(base.items()))


def _format_value(fields: Fields, path: str) -> str:
    if path not in fields:
        return "absent"
    value = fields[path]
    if _is_checks_path(path) and isinstance(value, list):
        value = [check.get("value", check) if isinstance(check, dict) else check for check in value]
    text = repr(value) if isinstance(value, str) else format_as_text(value)
    return text if len(text) <= _MAX_VALUE_LENGTH else text[:_MAX_VALUE_LENGTH] + "…"
