"""A validated case in canonical form: what digests cover, snapshots store and workers receive."""

from collections.abc import Callable, Iterable, Sized
from functools import partial
from hashlib import sha256
from operator import attrgetter
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from caselock.domain.constants import (
    DEFAULT_PURPOSE,
    DEFAULT_STATUS,
    DEFAULT_TIER,
    CaseStatus,
    Purpose,
    Split,
    Tier,
)
from caselock.domain.digests import DIGEST_PREFIX, digest_bytes

FILE_KEY = "$file"
#: The merge base that `import` keeps in a case file. Like `$schema`, it is not part of the case.
BASE_KEY = "$import_base"
FILE_KEY_BYTES = b'"$file":'
#: Added to a case's `check_types` if one of its checks needs the judge.
JUDGE_CHECK_TYPE = "judge"
_DIGEST_SIZE = len(digest_bytes(b""))
_TASK_OFFSET = 3 * _DIGEST_SIZE
_DIGEST_BATCH_SIZE = 2000


class WorkspaceFile(Struct, omit_defaults=True):
    """A stored file. UTF-8 content stays text, so that `push` can scan it for secrets."""

    text: str | None = None
    base64: bytes = b""
    executable: bool = False
    #: Its content is the target of a symbolic link.
    link: bool = False

    @classmethod
    def from_bytes(cls, data: bytes, *, executable: bool = False, link: bool = False) -> "WorkspaceFile":
        try:
            return cls(data.decode(), b"", executable, link)
        except UnicodeDecodeError:
            return cls(None, data, executable, link)

    @property
    def data(self) -> bytes:
        return self.base64 if self.text is None else self.text.encode()


def validate_workspace_path(path: str) -> str:
    """Normalize `path`. Raises ValueError if it leaves the workspace or enters its git directory."""
    parts = PurePosixPath(path.replace("\\", "/")).parts
    if not parts or PureWindowsPath(path).anchor or {"..", ".git"} & {part.lower() for part in parts}:
        raise ValueError(f"{path!r} is not a relative path inside the workspace")
    return "/".join(parts)


class CaseLabels(Struct, omit_defaults=True, kw_only=True, gc=False):
    """The fields that select, group and count a case."""

    id: str
    family_id: str
    split: Split | None = None
    purpose: Purpose = DEFAULT_PURPOSE
    tier: Tier = DEFAULT_TIER
    status: CaseStatus = DEFAULT_STATUS
    regression: bool = False
    tags: tuple[str, ...] = ()
    weight: float = 1
    covers: dict[str, str | list[str]] | None = None
    policy_version: str | None = None


class ByteSource(Protocol):
    """`bytes`, or a file that is sliced like them."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> bytes: ...


class CaseRecord(CaseLabels, kw_only=True, gc=False):
    """A case split into three canonical JSON texts. Once loaded, each `$file` holds a digest, not a path.

    The texts and their digests are read from `storage` on each access, so that they can stay on disk.
    """

    check_types: tuple[str, ...] = ()
    suite: str = ""
    #: Relative to the dataset's root. Empty in a snapshot, since file names carry no meaning.
    path: str = ""
    has_file_references: bool = False
    has_reference: bool = False
    #: A model simulates its user.
    has_brief: bool = False
    #: It opens in the middle of a saved conversation.
    has_history: bool = False
    #: If false, it has no `source.expiry`.
    may_expire: bool = False
    waive: dict[str, str] | None = None
    #: It has the three digests at `offset`, followed by the three texts.
    storage: ByteSource = b""
    offset: int = 0
    task_size: int = 0
    oracle_size: int = 0
    rest_size: int = 0

    def set_content(self, task: bytes, oracle: bytes, rest: bytes) -> None:
        """Store the texts with their digests. `check_types` must be set."""
        digests = (
            digest_bytes(b'{"oracle":%b,"rest":%b,"task":%b}' % (oracle, rest, task))
            + digest_bytes(task)
            + digest_bytes(oracle + _encode_patches(rest) if "tests" in self.check_types else oracle)
        )
        content = b"".join((digests.encode(), task, oracle, rest))
        self.storage, self.offset = content, 0
        self.task_size, self.oracle_size, self.rest_size = len(task), len(oracle), len(rest)
        self.has_file_references = FILE_KEY_BYTES in content or _has_workspace(task)
        self.has_reference = b'"reference":[' in rest and "reference" in msgspec.json.decode(rest)
        self.may_expire = b'"expiry":' in rest
        self.has_brief = b'"brief":' in task and isinstance(msgspec.json.decode(task).get("user"), dict)
        self.has_history = b'"messages":' in task and _has_history(task)

    def read_content(self) -> bytes:
        """The digests and the texts, concatenated."""
        size = _TASK_OFFSET + self.task_size + self.oracle_size + self.rest_size
        return self.storage[self.offset : self.offset + size]

    @property
    def digest(self) -> str:
        return self.storage[self.offset : self.offset + _DIGEST_SIZE].decode()

    @property
    def task_digest(self) -> str:
        return self.storage[self.offset + _DIGEST_SIZE : self.offset + 2 * _DIGEST_SIZE].decode()

    @property
    def oracle_digest(self) -> str:
        return self.storage[self.offset + 2 * _DIGEST_SIZE : self.offset + _TASK_OFFSET].decode()

    @property
    def task(self) -> bytes:
        start = self.offset + _TASK_OFFSET
        return self.storage[start : start + self.task_size]

    @property
    def oracle(self) -> bytes:
        start = self.offset + _TASK_OFFSET + self.task_size
        return self.storage[start : start + self.oracle_size]

    @property
    def rest(self) -> bytes:
        start = self.offset + _TASK_OFFSET + self.task_size + self.oracle_size
        return self.storage[start : start + self.rest_size]

    def _get_public_fields(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in (*CaseLabels.__struct_fields__, "suite", "path", "digest")
        }

    def __eq__(self, other: object) -> bool:
        """Equal cases may be stored in different locations."""
        if not isinstance(other, CaseRecord) or self.id != other.id:
            return False
        return self._get_public_fields() == other._get_public_fields()

    def __repr__(self) -> str:
        return f"CaseRecord({self._get_public_fields()})"

    @property
    def has_workspace(self) -> bool:
        return self.has_file_references and _has_workspace(self.task)

    def encode_graded_reference(self) -> bytes:
        """The JSON of the reference's `patches`, from which a `tests` check takes its expected tests.

        It is empty if grading does not depend on the reference.
        """
        return _encode_patches(self.rest) if "tests" in self.check_types else b""

    def decode_document(self) -> dict[str, Any]:
        """The whole case as a fresh JSON value, without the fields left at their default."""
        decode = msgspec.json.decode
        return {**decode(self.rest), **decode(self.task), "oracle": decode(self.oracle)}


def _has_workspace(task: bytes) -> bool:
    return b'"workspace":{' in task and "workspace" in msgspec.json.decode(task)


class _Turn(Struct, gc=False):
    role: Any = None


class _Opening(Struct, gc=False):
    messages: list[_Turn] | dict[str, Any] | None = None


class _TaskOutline(Struct, gc=False):
    input: _Opening


def _has_history(task: bytes) -> bool:
    # Skipping the texts of a long transcript is several times faster than decoding them.
    history = msgspec.json.decode(task, type=_TaskOutline).input.messages or []
    return isinstance(history, dict) or any(turn.role == "assistant" for turn in history)


def _encode_patches(rest: bytes) -> bytes:
    patches = [step["patch"] for step in msgspec.json.decode(rest).get("reference", ()) if "patch" in step]
    return msgspec.json.encode({"patches": patches}) if patches else b""


def digest_cases(cases: Iterable[CaseRecord]) -> str:
    """The digest of a dataset or selection: every case's suite and digest, sorted by id."""
    # The JSON of the list of pairs is hashed in pieces, since all of it would be a large part of peak memory.
    hasher, sorted_cases = sha256(b"["), sorted(cases, key=attrgetter("id"))
    for start in range(0, len(sorted_cases), _DIGEST_BATCH_SIZE):
        rows = [(case.suite, case.digest) for case in sorted_cases[start : start + _DIGEST_BATCH_SIZE]]
        hasher.update(b"," * bool(start) + msgspec.json.encode(rows)[1:-1])
    hasher.update(b"]")
    return DIGEST_PREFIX + hasher.hexdigest()


def map_file_references(value: Any, replace: Callable[[dict[str, Any]], Any]) -> Any:
    """A copy of a JSON value with `replace` applied to every object that has a `$file` key."""
    if isinstance(value, list):
        return [map_file_references(item, replace) for item in value]
    if not isinstance(value, dict):
        return value
    mapped = {key: map_file_references(item, replace) for key, item in value.items()}
    return replace(mapped) if FILE_KEY in mapped else mapped


def list_file_references(value: Any) -> list[str]:
    """The path or digest under each `$file` key in a JSON value."""
    references: list[str] = []
    map_file_references(value, lambda node: references.append(node[FILE_KEY]))
    return references


def find_file_digests(parts: Iterable[bytes]) -> set[str]:
    """The digests of the files that the canonical JSON texts in `parts` reference."""
    values = (msgspec.json.decode(part) for part in parts if FILE_KEY_BYTES in part)
    return {digest for value in values for digest in list_file_references(value)}


def expand_file_references(part: bytes, get_file: Callable[[str], Any]) -> Any:
    """Decode `part`, replacing each `$file` by the file's value with the sibling keys merged over it.

    The result shares structure with what `get_file` returns, so it must not be mutated.
    """
    value = msgspec.json.decode(part)
    return (
        map_file_references(value, partial(_expand_reference, get_file)) if FILE_KEY_BYTES in part else value
    )


def _expand_reference(get_file: Callable[[str], Any], node: dict[str, Any]) -> Any:
    base = get_file(node.pop(FILE_KEY))
    return _apply_merge_patch(base, node) if node else base


def _apply_merge_patch(base: Any, patch: Any) -> Any:
    """RFC 7386, copying only the objects on the way to a change."""
    if not isinstance(patch, dict):
        return patch
    merged = dict(base) if isinstance(base, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = _apply_merge_patch(merged.get(key), value)
    return merged


def find_case_file_digests(cases: Iterable[CaseRecord], files: Sized) -> set[str]:
    """The digests of the files that `cases` reference. The search is skipped if there are no `files`."""
    referencing_cases = (case for case in cases if case.has_file_references)
    parts = (part for case in referencing_cases for part in (case.task, case.oracle, case.rest))
    return find_file_digests(parts) if files else set()
