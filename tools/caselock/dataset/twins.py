"""Masking ids, dates and amounts, to detect twins: cases that differ only in those."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from hashlib import sha256
from typing import Any

import msgspec

from caselock.domain.case_record import FILE_KEY, CaseRecord

MASK = "#"
_NO_MASKS: Mapping[str, str] = {}
_MAX_CACHED_WORDS = 1 << 17
#: Longer words, such as the sentences of a script without spaces, rarely recur.
_MAX_CACHED_WORD_CHARS = 24
_MAX_CACHED_TEXTS, _MAX_CACHED_TEXT_CHARS = 4096, 10_000

_NUMBER_WORDS = frozenset(
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "  # noqa: SIM905
    "sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety "
    "hundred thousand million billion".split()
)
# An id such as `mia_li_3668`, a date or a decimal is one token. Any other character that is not
# punctuation is one too, so Chinese needs no word list and `+` still differs from `-`.
_TOKEN_PATTERN = re.compile(r"[a-z0-9]+(?:[-_.:@][a-z0-9]+|,\d{3})*|[^\s_]")
_HAN_NUMERAL_PATTERN = re.compile("[零〇一二两三四五六七八九十百千万亿]")
_MASKED_TOKEN_PATTERN = re.compile(rf"[^\d@]*[\d@]|{_HAN_NUMERAL_PATTERN.pattern}")
HAN_RUN_PATTERN = re.compile(r"([\u4e00-\u9fff]+)")
_MASK_RUN_PATTERN = re.compile(f"{MASK} {MASK}(?: {MASK})*")
_IGNORED_PUNCTUATION = frozenset(".,;:!?'\"`#$¥€£。、“”‘’「」")

_encode_masked_json = msgspec.json.Encoder().encode


def fold_text(text: str) -> str:
    """`text` case-folded and normalized to NFKC, which unifies full-width and half-width forms."""
    if not unicodedata.is_normalized("NFKC", text):
        # Composition is slow for each Han character. Unlike NFKC, this skips it if nothing can be composed.
        text = unicodedata.normalize("NFC", unicodedata.normalize("NFKD", text))
    return text.casefold()


class TextCache[Value](dict[str, Value]):
    """Memoizes a function of a text, within bounded memory. A hit is twice as fast as one of `lru_cache`."""

    __slots__ = ("_compute_value", "_max_chars", "_max_count")

    def __init__(
        self,
        compute_value: Callable[[str], Value],
        max_count: int = _MAX_CACHED_WORDS,
        max_chars: int = _MAX_CACHED_WORD_CHARS,
    ) -> None:
        self._compute_value, self._max_count, self._max_chars = compute_value, max_count, max_chars

    def __missing__(self, text: str) -> Value:
        value = self._compute_value(text)
        if len(text) <= self._max_chars:
            if len(self) >= self._max_count:
                self.clear()
            self[text] = value
        return value


def _mask_token(token: str) -> str:
    if token in _NUMBER_WORDS or _MASKED_TOKEN_PATTERN.match(token):
        return MASK
    return "" if token in _IGNORED_PUNCTUATION else token


def mask_word(word: str) -> str:
    if word.isascii() and word.isalpha():
        return MASK if word in _NUMBER_WORDS else word
    if word.isascii() or len(parts := HAN_RUN_PATTERN.split(word)) == 1:
        return " ".join(filter(None, map(_mask_token, _TOKEN_PATTERN.findall(word))))
    # Each Han character is a token, so a run of them needs no pattern.
    parts[::2] = map(_get_masked_word, parts[::2])
    parts[1::2] = map(" ".join, parts[1::2])
    return _HAN_NUMERAL_PATTERN.sub(MASK, " ".join(filter(None, parts)))


def mask_text(text: str) -> str:
    """The words of a text, with one `#` for each run of ids, dates and amounts."""
    # No token spans whitespace, and most words recur, so the pattern runs once for each distinct word.
    return join_masked_words(map(_get_masked_word, fold_text(text).split()))


def join_masked_words(words: Iterable[str]) -> str:
    return _MASK_RUN_PATTERN.sub(MASK, " ".join(filter(None, words)))


_get_masked_word = TextCache(mask_word).__getitem__
#: Keys, system prompts, tool descriptions and the texts of a world recur in many cases.
_get_masked_text = TextCache(mask_text, _MAX_CACHED_TEXTS, _MAX_CACHED_TEXT_CHARS).__getitem__


def mask_value(value: Any, known_masks: Mapping[str, str] = _NO_MASKS) -> Any:
    """`value` with ids and amounts masked. Zero, booleans, words and file references are kept.

    `known_masks` has the result of `mask_text` for some of its strings.
    """
    if isinstance(value, str):
        return known_masks.get(value) or _get_masked_text(value)
    if isinstance(value, list):
        return [mask_value(item, known_masks) for item in value]
    if isinstance(value, dict):
        # Keys may be ids, so they can collide once masked, and their order can change.
        pairs = [
            _encode_masked_json(
                (key, item) if key == FILE_KEY else (_get_masked_text(key), mask_value(item, known_masks))
            )
            for key, item in value.items()
        ]
        pairs.sort()
        return [*map(msgspec.Raw, pairs)]
    return MASK if value and not isinstance(value, bool) else value


def compute_twin_key(case: CaseRecord) -> str:
    """Equal for cases that pose one problem with other ids and amounts, and for duplicates without a world.

    In a world, an amount or an order number can decide the outcome: the balance covers the refund or it
    does not. So cases with an `initial` are twins only if their masked oracles are equal too.
    """
    return digest_masked_task(case, mask_task(msgspec.json.decode(case.task)))


def mask_task(task: dict[str, Any], known_masks: Mapping[str, str] = _NO_MASKS) -> dict[str, Any]:
    """The masked fields of a decoded `CaseRecord.task`, in their canonical order."""
    return {name: mask_value(value, known_masks) for name, value in task.items()}


def digest_masked_task(case: CaseRecord, masked_task: dict[str, Any]) -> str:
    outcome = mask_value(msgspec.json.decode(case.oracle)) if "initial" in masked_task else None
    return sha256(_encode_masked_json([[*masked_task.items()], outcome])).hexdigest()[:16]
