"""Builds a `CaseRecord`, with its digests and check types, from a validated or a stored case."""

from typing import Any

import msgspec
from msgspec import Struct

from caselock.domain.case_record import FILE_KEY, JUDGE_CHECK_TYPE, CaseLabels, CaseRecord
from caselock.domain.constants import TASK_FIELDS
from caselock.domain.digests import select_canonical_encoder
from caselock.domain.names import normalize_name
lazy from caselock.checks.registry import is_judge_needed


class _CheckType(Struct):
    type: str
    judge: bool = False


class _OracleChecks(Struct, frozen=True):
    checks: tuple[_CheckType, ...] = ()


class _CaseOutline(Struct):
    input: msgspec.Raw
    workspace: msgspec.Raw = msgspec.Raw()
    oracle: _OracleChecks = _OracleChecks()


_decode_case_outline = msgspec.json.Decoder(_CaseOutline).decode
_decode_case_labels = msgspec.json.Decoder(CaseRecord).decode
_decode_oracle_checks = msgspec.json.Decoder(_OracleChecks).decode


def _normalize_labels(labels: CaseLabels) -> None:
    """Labels group cases, so they are compared in NFC. Digests cover them as they were written."""
    labels.family_id = normalize_name(labels.family_id)
    labels.tags = tuple(map(normalize_name, labels.tags))
    labels.policy_version = labels.policy_version and normalize_name(labels.policy_version)
    labels.covers = labels.covers and {
        normalize_name(axis): normalize_name(value)
        if isinstance(value, str)
        else [*map(normalize_name, value)]
        for axis, value in labels.covers.items()
    }


def _decode_labels(data: bytes, oracle: _OracleChecks) -> CaseRecord:
    record = _decode_case_labels(data)
    if not data.isascii() or b"\\" in data:
        _normalize_labels(record)
    for check in oracle.checks:
        needs_judge = check.judge or is_judge_needed(check.type)
        record.check_types += (check.type, JUDGE_CHECK_TYPE) if needs_judge else (check.type,)
    return record


def try_decode_labels(data: bytes) -> CaseRecord | None:
    """A record without content, from an unvalidated file. None if it is malformed or may name files."""
    # An escape such as \u0024 can spell `$file`. Searching for one byte first is many times faster.
    if (b"$" in data and FILE_KEY.encode() in data) or (b"\\" in data and b"\\u00" in data):
        return None
    try:
        outline = _decode_case_outline(data)
        return None if outline.workspace else _decode_labels(data, outline.oracle)
    except ValueError, RecursionError:
        return None


def build_record_from_parts(task: bytes, oracle: bytes, rest: bytes, suite: str = "") -> CaseRecord:
    record = _decode_labels(rest, _decode_oracle_checks(oracle))
    record.suite = suite
    record.set_content(task, oracle, rest)
    return record


def build_record(document: dict[str, Any], suite: str = "") -> CaseRecord:
    """The record of a validated `document`, as `Case.dump_non_defaults` returns it."""
    rest = dict(document)
    task = {name: rest.pop(name) for name in TASK_FIELDS if name in rest}
    oracle = rest.pop("oracle", {})
    encode = select_canonical_encoder(document)
    return build_record_from_parts(encode(task), encode(oracle), encode(rest), suite)
