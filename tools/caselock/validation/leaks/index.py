"""The hashed words, word pairs and numbers of each case, cached between commands."""

import io
import re
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise, repeat
from operator import itemgetter
from typing import Any, NamedTuple, Self
from zlib import crc32

import msgspec
import numpy as np
from numpy.typing import NDArray

from caselock.dataset.twins import (
    HAN_RUN_PATTERN,
    TextCache,
    digest_masked_task,
    fold_text,
    join_masked_words,
    mask_task,
    mask_word,
)
from caselock.domain.case_record import CaseRecord, expand_file_references
from caselock.domain.media import MediaFile
from caselock.domain.tool_declarations import remove_declarations
from caselock.processes.parallel_map import map_in_parallel
from caselock.storage.cache import read_cache, write_cache
from caselock.storage.project import Project
from caselock.validation.leaks.sparse import IndexArray, expand_ranges, find_run_starts

#: A feature is a hash in the low bits, with its kind above them.
HASH_BITS = 22
HASH_MASK = (1 << HASH_BITS) - 1
WORD_FEATURE, LONG_WORD_FEATURE, NUMBER_FEATURE, STOPWORD_FEATURE = range(4)
WORD_PAIR_FEATURE, NUMBER_PAIR_FEATURE = range(4, 6)
FEATURE_KIND_WEIGHTS = np.array([1, 1, 1.2, 0.15, 0.4, 0.5], np.float32)
#: Length predicts how rare a word is, which IDF cannot measure in a small suite.
MIN_LONG_WORD_LENGTH = 9

#: Truncation approximates stemming in every language that inflects by suffix.
STEM_LENGTH = 5
MAX_TEXT_CHARS = 20_000
#: The tasks of one batch have about this many bytes, so that batches take about the same time.
_BATCH_BYTES = 100_000

# Scripts without spaces between words are read a character at a time, and pairs restore their words.
_UNSPACED_SCRIPT_RANGES = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_TOKEN_PATTERN = re.compile(
    rf"[a-z]+[-_]?\d[a-z\d]*|\d+(?:,\d{{3}})*(?:\.\d+)?|[{_UNSPACED_SCRIPT_RANGES}]|[^\W\d_{_UNSPACED_SCRIPT_RANGES}]+"
)

# IDF identifies common words in a large suite, but not in one of ten cases. The list has function words, and
# the words that phrase a question or a request, which a rewording replaces.
_STOPWORDS = frozenset(
    re.findall(
        r"[a-z]+|\S",
        """a an the of to in on at for from by with and or but if then than as is are was were be been am do
        does did has have had will would can could should i me my you your he him his she her it its we our
        they them their this that these those there what how which who when much many where why whose whom
        not no so such some any all each every both either other another one also most more very about into
        over under within between among through during while because since upon per via may might must shall
        being having s please hi hello thanks want need like let given following below above according based
        regarding concerning find determine identify calculate compute define describe explain name term mean
        means meant refer refers called known statement statements assertion claim correct true accurate best
        example way ways answer response reply option options t
        的了吗呢吧啊呀哦嗯嘛啦哈么呗呐亲我你您他她它们俩这那哪些是有在个家儿一下请帮给好想要能可以麻烦谢
        和就都也还再去找什啥告诉知道问把完后最然并且为对从""",
    )
)
_ENGLISH_NUMBER_WORDS = """two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen twenty"""
_DIGITS_BY_WORD = {
    **{word: str(value) for value, word in enumerate(_ENGLISH_NUMBER_WORDS.split(), 2)},
    **{word: str(value) for value, word in enumerate("二三四五六七八九十", 2)},
    **dict.fromkeys(("twice", "double", "pair", "half", "second", "两"), "2"),
    **dict.fromkeys(("thrice", "triple", "third"), "3"),
    **dict.fromkeys(("quarter", "fourth"), "4"),
    "fifth": "5",
    "dozen": "12",
    "thirty": "30",
}

_INDEX_CACHE_NAME = "leaks.index"
#: Indexing this many cases again costs less than rewriting a large index.
MAX_UNSAVED_CASES = 200

_pack_int32 = struct.Struct("<i").pack

FileLoader = Callable[[str], Any]


def _encode_token(token: str) -> int:
    word = _DIGITS_BY_WORD.get(token, token)
    if word in _STOPWORDS:
        kind = STOPWORD_FEATURE
    elif word[0].isdigit():
        kind, word = NUMBER_FEATURE, word.replace(",", "")
    elif word.isalpha():
        if len(word) > 3 and not word.endswith("ss"):
            word = word.removesuffix("s")
        kind = LONG_WORD_FEATURE if len(word) >= MIN_LONG_WORD_LENGTH else WORD_FEATURE
        word = word[:STEM_LENGTH]
    else:
        kind = WORD_FEATURE
    return kind << HASH_BITS | crc32(word.encode()) & HASH_MASK


class _Tokenizer:
    """No token spans whitespace, and most words recur, so the pattern runs once for each distinct word."""

    def __init__(self) -> None:
        self._get_word_bytes = TextCache(self._encode_word).__getitem__
        # Splitting a text and looking up its words is most of the work, so it is shared with the twin key.
        self._get_word_entry = TextCache(lambda word: (self._encode_word(word), mask_word(word))).__getitem__
        #: By code point. 0 until the character is first seen.
        self._han_codes = np.zeros(1 << 16, np.int32)

    def _encode_word(self, word: str) -> bytes:
        """For each token, 4 bytes: the complement of its code, or the code point of a Han character."""
        parts: list[Any] = [word] if word.isascii() else HAN_RUN_PATTERN.split(word)
        if len(parts) == 1:
            return b"".join([_pack_int32(~_encode_token(token)) for token in _TOKEN_PATTERN.findall(word)])
        parts[::2] = map(self._get_word_bytes, parts[::2])
        parts[1::2] = map(str.encode, parts[1::2], repeat("utf-32-le"))
        return b"".join(parts)

    def _encode_text(self, text: str, masks: dict[str, str]) -> bytes:
        entries = list(map(self._get_word_entry, fold_text(text).split()))
        masks[text] = join_masked_words(map(itemgetter(1), entries))
        return b"".join(map(itemgetter(0), entries))

    def encode_texts(
        self, texts_by_case: Iterable[list[str]]
    ) -> tuple[list[int], NDArray[np.int32], dict[str, str]]:
        """The number of tokens of each case, the codes of all tokens, and `mask_text` of each text."""
        masks: dict[str, str] = {}
        encoded_texts = [
            b"".join([self._encode_text(text, masks) for text in texts]) for texts in texts_by_case
        ]
        # An array maps the Han characters, where a lookup for each would be slow.
        codes = ~np.frombuffer(b"".join(encoded_texts), "<i4")
        code_points = ~codes[is_han := codes < 0]
        for code_point in set(code_points[self._han_codes[code_points] == 0].tolist()):
            self._han_codes[code_point] = _encode_token(chr(code_point))
        codes[is_han] = self._han_codes[code_points]
        return [len(data) // 4 for data in encoded_texts], codes, masks


def list_input_texts(value: Any) -> list[str]:
    """The texts and numbers in a case's input. System messages are instructions that cases share."""
    texts: list[str] = []
    _collect_texts((value,), texts)
    return texts


def _collect_texts(values: Iterable[Any], texts: list[str]) -> None:
    for value in values:
        if isinstance(value, str):
            if value.startswith("data:") and (file := MediaFile.from_reference(value)):
                # Parts of the digest, as words: cases that share a rare file are then similar.
                value = " ".join(f"m0{file.digest[start : start + 8]}" for start in range(-64, -8, 8))
            texts.append(value)
        elif isinstance(value, dict):
            if "role" not in value:
                _collect_texts(value.values(), texts)
            elif value["role"] not in ("system", "developer"):
                _collect_texts([item for key, item in value.items() if key != "role"], texts)
        elif isinstance(value, list):
            _collect_texts(value, texts)
        elif value is not None and not isinstance(value, bool):
            texts.append(str(value))


def _extract_texts(case: CaseRecord, task: dict[str, Any], load_file: FileLoader) -> list[str]:
    inputs = [task["input"], task.get("user", [])]
    if case.has_file_references:
        inputs = expand_file_references(msgspec.json.encode(inputs), load_file)
    # Unrelated cases often offer the same tools.
    inputs[0] = remove_declarations(inputs[0])
    texts = list_input_texts(inputs)
    if len(text := "\n".join(texts)) > MAX_TEXT_CHARS:
        return [text[: MAX_TEXT_CHARS // 2], text[-MAX_TEXT_CHARS // 2 :]]
    return texts


def _extract_features(lengths: list[int], tokens: NDArray[np.int32]) -> tuple[IndexArray, NDArray[np.int32]]:
    """The number of distinct features of each case, and the features of all cases, concatenated."""
    codes = tokens.astype(np.int64)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    is_content, is_number = codes >> HASH_BITS != STOPWORD_FEATURE, codes >> HASH_BITS == NUMBER_FEATURE
    packed = np.concatenate(
        [
            rows << 32 | codes,
            _hash_bigrams(rows[is_content], codes[is_content], WORD_PAIR_FEATURE),
            _hash_bigrams(rows[is_number], codes[is_number], NUMBER_PAIR_FEATURE),
        ]
    )
    packed.sort()
    packed = packed[np.diff(packed, prepend=-1) != 0]
    return np.bincount(packed >> 32, minlength=len(lengths)), packed.astype(np.int32)


def _hash_bigrams(rows: IndexArray, codes: IndexArray, kind: int) -> IndexArray:
    # Pairs are unordered, since a rewording turns "protein synthesis" into "synthesis of proteins".
    stems = codes & HASH_MASK
    first, second = np.minimum(stems[:-1], stems[1:]), np.maximum(stems[:-1], stems[1:])
    hashes = ((first * 0x9E3779B1 + second * 0x85EBCA77) >> 9) + kind & HASH_MASK
    pairs: IndexArray = (rows[1:] << 32 | kind << HASH_BITS | hashes)[rows[:-1] == rows[1:]]
    return pairs


class LeakIndex(NamedTuple):
    """One entry per case in every array except `features`, which has `feature_counts[i]` for case i."""

    task_hashes: IndexArray
    oracle_hashes: IndexArray
    twin_hashes: IndexArray
    world_hashes: IndexArray
    feature_counts: IndexArray
    features: NDArray[np.int32]

    def select_rows(self, rows: IndexArray) -> Self:
        starts = np.cumsum(self.feature_counts) - self.feature_counts
        features = self.features[expand_ranges(starts[rows], self.feature_counts[rows])]
        arrays: list[Any] = [*(array[rows] for array in self[:-1]), features]
        return type(self)(*arrays)


def load_leak_index(cases: Sequence[CaseRecord], load_file: FileLoader, project: Project | None) -> LeakIndex:
    """The index of `cases`, in their order. Only cases missing from the cache of `project` are read."""
    cached = _read_cached_index(project) if project else None
    if cached is None:
        index, new_count = _build_leak_index(cases, load_file), len(cases)
    else:
        rows_by_key = {
            key: row for row, key in enumerate((cached.task_hashes ^ cached.oracle_hashes).tolist())
        }
        tasks, oracles = _pack_case_digests(cases)
        rows = np.array([rows_by_key.get(key, -1) for key in (tasks ^ oracles).tolist()], np.int64)
        missing = np.flatnonzero(rows < 0)
        new_count = len(missing)
        rows[missing] = len(cached.task_hashes) + np.arange(new_count)
        added = _build_leak_index([cases[row] for row in missing.tolist()], load_file)
        index = _concatenate_indexes([cached, added]).select_rows(rows)
    if project and new_count > MAX_UNSAVED_CASES:
        _write_cached_index(project, index)
    return index


def _pack_case_digests(cases: Sequence[CaseRecord]) -> tuple[IndexArray, IndexArray]:
    tasks = _decode_hex_array([case.task_digest[-16:] for case in cases])
    return tasks, _decode_hex_array([case.oracle_digest[-16:] for case in cases])


def _decode_hex_array(hexadecimal: list[str]) -> IndexArray:
    return np.frombuffer(bytes.fromhex("".join(hexadecimal)), "<i8")


def _build_leak_index(cases: Sequence[CaseRecord], load_file: FileLoader) -> LeakIndex:
    total_sizes = np.cumsum([case.task_size for case in cases], dtype=np.int64)
    starts = find_run_starts(total_sizes // _BATCH_BYTES).tolist() or [0]
    batches = [cases[start:stop] for start, stop in pairwise([*starts, len(cases)])]
    index_batch = partial(_index_batch, load_file, _Tokenizer())
    return _concatenate_indexes(map_in_parallel(index_batch, batches))


def _concatenate_indexes(indexes: Iterable[LeakIndex]) -> LeakIndex:
    columns: Iterable[Any] = zip(*indexes, strict=True)
    return LeakIndex(*map(np.concatenate, columns))


def _index_batch(load_file: FileLoader, tokenizer: _Tokenizer, cases: Sequence[CaseRecord]) -> LeakIndex:
    # Each stage runs on the whole batch, which keeps its code and its word cache in the CPU's caches.
    tasks = [msgspec.json.decode(case.task) for case in cases]
    texts = list(map(_extract_texts, cases, tasks, repeat(load_file), strict=False))
    lengths, tokens, masks = tokenizer.encode_texts(texts)
    masked_tasks = [mask_task(task, masks) for task in tasks]
    twins = _decode_hex_array(list(map(digest_masked_task, cases, masked_tasks, strict=True)))
    worlds = np.array(list(map(_hash_world, masked_tasks)), np.int64)
    return LeakIndex(*_pack_case_digests(cases), twins, worlds, *_extract_features(lengths, tokens))


def _hash_world(masked_task: dict[str, Any]) -> int:
    return crc32(
        msgspec.json.encode([item for item in masked_task.items() if item[0] not in ("input", "user")])
    )


def _read_cached_index(project: Project) -> LeakIndex | None:
    data = read_cache(project, _INDEX_CACHE_NAME)
    if data is None:
        return None
    stream = io.BytesIO(data)
    return LeakIndex(*(np.load(stream) for _ in LeakIndex._fields))


def _write_cached_index(project: Project, index: LeakIndex) -> None:
    stream = io.BytesIO()
    for values in index:
        np.save(stream, values)
    write_cache(project, _INDEX_CACHE_NAME, stream.getvalue())
