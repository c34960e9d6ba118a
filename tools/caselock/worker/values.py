"""Serializing the values that users' code returns, and expanding the files that cases reference."""

import os
import threading
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import msgspec

from caselock.domain.case_record import expand_file_references
from caselock.domain.media import select_media_files
from caselock.domain.state import patch_heapq, share_value
from caselock.privacy.secrets import SecretScanner
from caselock.worker.media import register_media
from caselock.worker.protocol import WorkerSetup

MAX_RECORD_BYTES = 16 * 2**20
#: A referenced file up to this size is deep-copied for each trial; a larger one is copy-on-write.
_MAX_COPIED_BYTES = 32 * 2**10


class SerializationError(ValueError):
    """A value that JSON cannot hold."""


def _convert_to_builtin(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    # NumPy's numbers and arrays, and subclasses of the simple types.
    if hasattr(value, "tolist"):
        return value.tolist()
    for builtin_type in (str, int, float):
        if isinstance(value, builtin_type):
            return builtin_type(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable) and hasattr(value, "__len__"):
        return list(value)
    raise TypeError(f"a value of type {type(value).__name__}")


_encode_user_value = msgspec.json.Encoder(enc_hook=_convert_to_builtin).encode
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def serialize_json(value: Any) -> bytes:
    try:
        data = _encode_user_value(value)
    except UnicodeEncodeError:
        raise SerializationError("text that is not valid Unicode (a lone surrogate)") from None
    except RecursionError:
        raise SerializationError("a value that contains itself, or is nested too deeply") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise SerializationError(f"something that is not JSON: {error}") from None
    if len(data) > MAX_RECORD_BYTES:
        size, limit = len(data) >> 20, MAX_RECORD_BYTES >> 20
        raise SerializationError(f"{size} MB of data, over the limit of {limit} MB")
    return data


def copy_as_json(value: Any) -> Any:
    """A deep copy of `value` by a JSON round trip, so it equals the stored value."""
    return msgspec.json.decode(serialize_json(value))


def _decode_file(data: msgspec.Raw) -> Any:
    value = msgspec.json.decode(data)
    return share_value(value) if len(data) > _MAX_COPIED_BYTES else value


class HandlerResources:
    """The files that cases reference, and the scanner that redacts secrets from results."""

    def __init__(self, setup: WorkerSetup) -> None:
        self.secrets = SecretScanner(os.environ, setup.settings.get("key_names", ()))
        self._load_file = cache(lambda digest: _decode_file(setup.files[digest]))
        self._lock, self._has_files = threading.Lock(), bool(setup.files)
        register_media(setup.media_directory, select_media_files(setup.files.values()))
        # Before users' code can bind the original functions.
        if any(len(data) > _MAX_COPIED_BYTES for data in setup.files.values()):
            patch_heapq()

    def expand_files(self, part: msgspec.Raw) -> dict[str, Any]:
        """Expand a task's or an oracle's file references. Wrap the result with `wrap_copy_on_write`."""
        if not self._has_files:
            return _decode_object(part)
        document: dict[str, Any] = expand_file_references(bytes(part), self._get_content)
        return document

    def _get_content(self, digest: str) -> Any:
        # Otherwise every thread that starts before the first has finished decodes the file too.
        with self._lock:
            return self._load_file(digest)
