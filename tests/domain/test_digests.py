import json

import rfc8785
from hypothesis import given, settings
from hypothesis import strategies as st

from caselock.domain.digests import compute_digest, encode_canonical_json, select_canonical_encoder

SCALARS = st.none() | st.booleans() | st.integers(-(2**53) + 1, 2**53 - 1) | st.text()
VALUES = st.recursive(
    SCALARS | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=12,
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def test_the_rfc_vectors_match_byte_for_byte(shared_data):
    inputs = sorted((shared_data / "rfc8785" / "input").glob("*.json"))
    assert len(inputs) >= 4
    for path in inputs:
        expected = (shared_data / "rfc8785" / "output" / path.name).read_bytes()
        assert encode_canonical_json(json.loads(path.read_bytes())) == expected


@seeded
@given(VALUES)
def test_any_value_matches_the_reference_library(value):
    assert encode_canonical_json(value) == select_canonical_encoder(value)(value) == rfc8785.dumps(value)


@seeded
@given(VALUES)
def test_layout_and_key_order_change_no_digest(value):
    assert compute_digest(json.loads(json.dumps(value, indent=3, sort_keys=True))) == compute_digest(value)


def test_numbers_are_digested_by_value_and_large_integers_are_exact():
    assert compute_digest({"a": 25.0}) == compute_digest({"a": 25}) != compute_digest({"a": "25"})
    assert compute_digest(1) != compute_digest(True)
    assert encode_canonical_json(2**64 + 1) == b"18446744073709551617"
    assert select_canonical_encoder([2**64, 1.0])([2**64, 1.0]) == b"[18446744073709551616,1]"


@seeded
@given(VALUES)
def test_canonical_json_is_idempotent_and_preserves_the_value(value):
    data = encode_canonical_json(value)
    decoded = json.loads(data, parse_int=float)
    assert decoded == value and encode_canonical_json(decoded) == data


@seeded
@given(st.dictionaries(st.text("a\uffff\ue000\U00010000\U0001f600", max_size=2), SCALARS, min_size=2))
def test_keys_are_sorted_by_utf16_code_unit(value):
    assert encode_canonical_json(value) == select_canonical_encoder(value)(value) == rfc8785.dumps(value)
