"""RFC 8785 canonical JSON, and the digests made from it."""

from collections.abc import Callable
from hashlib import sha256
from typing import Any

import msgspec
import rfc8785

DIGEST_PREFIX = "sha256:"

_encode_json = msgspec.json.Encoder().encode
_encode_sorted_json = msgspec.json.Encoder(order="sorted").encode
_encode_msgpack = msgspec.msgpack.Encoder().encode
_MSGPACK_FLOAT_TAG = 0xCB
#: The first UTF-8 bytes of U+E000 to U+FFFF, and of the code points above, which UTF-16 sorts before those.
_HIGH_BMP_LEAD_BYTES, _ASTRAL_LEAD_BYTES = b"\xee\xef", b"\xf0\xf1\xf2\xf3\xf4"


def encode_canonical_json(value: Any) -> bytes:
    """The canonical bytes of a JSON value. Unlike the RFC, integers beyond 2^53 keep all their digits."""
    return _encode_json(_canonicalize_value(value))


def select_canonical_encoder(document: Any) -> Callable[[Any], bytes]:
    """The fastest equivalent of `encode_canonical_json` for any part of `document`, which is decoded JSON."""
    # Searching encoded forms for single bytes is ten times as fast as visiting the values.
    try:
        packed = _encode_msgpack(document)
    except (OverflowError, TypeError):
        return encode_canonical_json
    if _MSGPACK_FLOAT_TAG in packed or (
        _has_any_byte(packed, _HIGH_BMP_LEAD_BYTES)
        and _has_any_byte(_encode_json(document), _ASTRAL_LEAD_BYTES)
    ):
        return encode_canonical_json
    return _encode_sorted_json


def _has_any_byte(data: bytes, values: bytes) -> bool:
    return any(map(data.__contains__, values))


def _canonicalize_value(value: Any) -> Any:
    # msgspec already writes strings and integers as the RFC does, at a tenth of rfc8785's cost.
    # What it cannot do is order keys by UTF-16 code unit and format floats as ECMAScript does.
    if isinstance(value, dict):
        keys = sorted(value, key=None if "".join(value).isascii() else lambda key: key.encode("utf-16-be"))
        return {key: item if type(item := value[key]) is str else _canonicalize_value(item) for key in keys}
    if isinstance(value, (list, tuple)):
        return [item if type(item) is str else _canonicalize_value(item) for item in value]
    if isinstance(value, float):
        return msgspec.Raw(rfc8785.dumps(value))
    return value


def digest_bytes(data: bytes) -> str:
    return DIGEST_PREFIX + sha256(data).hexdigest()


def compute_digest(value: Any) -> str:
    """The digest of a JSON value, whatever its key order or number format."""
    return digest_bytes(encode_canonical_json(value))


def shorten_digest(full_digest: str, length: int = 12) -> str:
    return full_digest.removeprefix(DIGEST_PREFIX)[:length]


def normalize_newlines(data: bytes) -> bytes:
    """Text with CRLF read as LF, so that a Windows checkout has the same digests. Binary data is kept."""
    return data if b"\r" not in data or b"\0" in data else data.replace(b"\r\n", b"\n")


def is_json_equal(left: Any, right: Any) -> bool:
    """Equality as JSON means it: 25 equals 25.0, but true is not 1."""
    return bool(left == right) and encode_canonical_json(left) == encode_canonical_json(right)
