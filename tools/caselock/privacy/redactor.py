"""Redacts a case in two passes: collect its personal values, then find or replace every occurrence."""

import copy
import re
from collections import Counter
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from caselock.domain.config import PrivacyConfig
from caselock.domain.json_paths import FieldPath
from caselock.privacy.patterns import (
    ADDRESS,
    CARD,
    EMAIL,
    ID_NUMBER,
    KEY,
    NAME,
    NON_PERSONAL,
    NUMERIC_KINDS,
    PHONE,
    LabelMatcher,
    PiiSpan,
    extract_digits,
    find_pattern_spans,
    is_plausible_value,
    is_reference_number,
    normalize_width,
)
from caselock.privacy.placeholders import NAME_PART_PATTERN, PlaceholderMap, is_placeholder
from caselock.privacy.secrets import SecretScanner
from caselock.privacy.traversal import TextCollector, TextMapper

CONFIGURED_KIND = "configured pattern"
_BUILTIN_KINDS = (EMAIL, KEY, NAME, ADDRESS, *NUMERIC_KINDS)
#: A shorter key, such as a card's security code, could just as well be an amount elsewhere.
_MIN_KEY_CHARS = 6
_FIRST_CJK_CHAR = "\u2e80"


class PiiMatch(NamedTuple):
    path: FieldPath
    kind: str


class Redactor:
    def __init__(self, privacy: PrivacyConfig, environment: Mapping[str, str]) -> None:
        self.label_matcher = LabelMatcher(privacy.fields)
        self.patterns = [re.compile(pattern) for pattern in privacy.patterns]
        self.keep_patterns = [re.compile(pattern) for pattern in privacy.keep]
        self.kept_values: Sequence[Container[str]] = ()
        self.secrets = SecretScanner(environment).list_values()

    def is_kept(self, text: str) -> bool:
        is_configured = any(pattern.fullmatch(text) for pattern in self.keep_patterns)
        return is_configured or any(text in values for values in self.kept_values)

    def may_match(self, texts: Collection[str]) -> bool:
        """False only if none of `texts` has a span of its own. One search decides for most values."""
        joined = normalize_width("\n".join(texts))
        if self.label_matcher.may_contain_span(joined) or any(map(joined.__contains__, self.secrets)):
            return True
        # A configured pattern may have anchors, which joining would break.
        return bool(self.patterns)

    def find_configured_spans(self, text: str) -> list[PiiSpan]:
        """The matches of `privacy.patterns`, and the secrets of the environment."""
        spans = []
        for pattern in self.patterns:
            for match in pattern.finditer(text):
                start, end = match.span(1 if pattern.groups and match[1] else 0)
                if end > start:
                    spans.append(PiiSpan(start, end, pattern.pattern))
        for secret in self.secrets:
            if secret in text:
                spans += (PiiSpan(*match.span(), KEY) for match in re.finditer(re.escape(secret), text))
        return spans

    def list_values(self, value: Any) -> set[str]:
        """The personal values in the JSON `value`, placeholders included."""
        return {text for text, _ in _PiiScanner(self, value).originals}

    def keep_values(self, values: Sequence[Container[str]]) -> Redactor:
        """A redactor that neither finds nor replaces a text that any of `values` contains."""
        redactor = copy.copy(self)
        redactor.kept_values = values
        return redactor

    def redact_value(self, value: Any, *, keep_placeholders: bool = False) -> tuple[Any, dict[str, int]]:
        """A copy of `value` with placeholders, and the number of distinct replaced values by kind."""
        scanner = _PiiScanner(self, value)
        placeholders = PlaceholderMap(scanner.originals)

        def replace(text: str, field_kind: str | None, _: FieldPath) -> str:
            pieces, position, normalized = [], 0, normalize_width(text)
            for start, end, kind in scanner.find_spans(normalized, field_kind):
                if keep_placeholders and is_placeholder(normalized[start:end], kind):
                    continue
                pieces += [text[position:start], placeholders.get_placeholder(normalized[start:end], kind)]
                position = end
            return "".join(pieces) + text[position:]

        redacted = TextMapper(self.label_matcher, replace).map_node(value) if scanner.originals else value
        counts = Counter(_get_display_kind(kind) for kind, _ in placeholders.replaced_values)
        return redacted, dict(sorted(counts.items()))

    def find_pii(self, value: Any) -> list[PiiMatch]:
        """The locations of personal data in the JSON `value`, placeholders excepted."""
        scanner, matches = _PiiScanner(self, value), []
        if not scanner.originals or all(is_placeholder(*original) for original in scanner.originals):
            return []
        personal_texts: set[str] = set()

        def collect_matches(text: str, field_kind: str | None, path: FieldPath) -> str:
            normalized = normalize_width(text)
            for start, end, kind in scanner.find_spans(normalized, field_kind):
                if not is_placeholder(normalized[start:end], kind):
                    # A path ends before a key that is personal itself, since findings reach public logs.
                    personal_texts.add(text)
                    path = tuple(takewhile(lambda key: key not in personal_texts, path))
                    matches.append(PiiMatch(path, _get_display_kind(kind)))
            return text

        TextMapper(self.label_matcher, collect_matches).map_node(value)
        return list(dict.fromkeys(matches))


def _get_display_kind(kind: str) -> str:
    return kind if kind in _BUILTIN_KINDS else CONFIGURED_KIND


class _PiiScanner:
    """The personal values of one case, and their spans in each of its texts."""

    def __init__(self, redactor: Redactor, value: Any) -> None:
        self._redactor = redactor
        self.originals: set[tuple[str, str]] = set()
        self._non_personal_digits: set[str] = set()
        self._labeled_digits: set[str] = set()
        #: By kind, the patterns of values that have a label in one text and may recur without one.
        self._learned_regexes: dict[str, set[str]] = {}
        self._direct_spans: dict[tuple[str, str | None], list[PiiSpan]] = {}
        texts = TextCollector(redactor.label_matcher, value)
        for text, field_kind in texts.labeled_texts:
            self._scan_text(normalize_width(text), field_kind)
        if redactor.may_match(texts.unlabeled_texts):
            for text in texts.unlabeled_texts:
                self._scan_text(normalize_width(text), None)
        for first_name, last_name in texts.name_pairs:
            self._register_full_name(first_name, last_name)
        self._non_personal_digits -= self._labeled_digits

    @cached_property
    def _recurring_patterns(self) -> dict[str, re.Pattern[str]]:
        return {
            kind: re.compile("|".join(sorted(patterns, key=lambda pattern: (-len(pattern), pattern))))
            for kind, patterns in sorted(self._learned_regexes.items())
        }

    def _scan_text(self, normalized: str, field_kind: str | None) -> None:
        redactor = self._redactor
        pattern_spans, labeled = redactor.find_configured_spans(normalized), []
        if redactor.label_matcher.may_contain_span(normalized):
            pattern_spans += find_pattern_spans(normalized)
            labeled = redactor.label_matcher.find_labeled_spans(normalized)
        if field_kind and is_plausible_value(value_text := normalized.strip(), field_kind):
            start = normalized.index(value_text)
            labeled.insert(0, PiiSpan(start, start + len(value_text), field_kind))
        if not (pattern_spans or labeled):
            return
        # A pattern delimits a value more exactly than a label does, unless it matches only part of it.
        starts = {span.start for span in pattern_spans}
        preferred = [
            span
            for span in labeled
            if (span.kind in (CARD, ID_NUMBER) and span.start not in starts)
            or (span.kind in (ADDRESS, KEY) and span.kind == field_kind)
        ]
        spans = self._resolve_overlaps(normalized, [*preferred, *pattern_spans, *labeled])
        self._direct_spans[normalized, field_kind] = spans
        for span in spans:
            value = normalized[span.start : span.end]
            self.originals.add((value, span.kind))
            if any(other.start < span.end and span.start < other.end for other in labeled):
                self._register_value(value, span.kind)
            elif span.kind in NUMERIC_KINDS and (
                field_kind == NON_PERSONAL or is_reference_number(normalized, span)
            ):
                self._non_personal_digits.add(extract_digits(value))
            elif span.kind not in _BUILTIN_KINDS or span.kind == KEY:
                self._register_value(value, span.kind)

    def _register_full_name(self, first: Any, last: Any) -> None:
        if isinstance(first, str) and isinstance(last, str) and is_plausible_value(first, NAME) and last:
            self._register_value(f"{first} {last}" if first[0] < _FIRST_CJK_CHAR else last + first, NAME)

    def _register_value(self, text: str, kind: str) -> None:
        if kind in NUMERIC_KINDS:
            self._labeled_digits.add(extract_digits(text))
        if patterns := list(_build_variant_regexes(text, kind)):
            self._learned_regexes.setdefault(kind, set()).update(patterns)

    def find_spans(self, text: str, field_kind: str | None) -> list[PiiSpan]:
        """The personal spans of a scanned, width-normalized `text`, from left to right."""
        direct = [
            span
            for span in self._direct_spans.get((text, field_kind), ())
            if span.kind not in NUMERIC_KINDS
            or extract_digits(text[span.start : span.end]) not in self._non_personal_digits
        ]
        recurring = [
            PiiSpan(*match.span(), kind)
            for kind, pattern in self._recurring_patterns.items()
            for match in pattern.finditer(text)
        ]
        if not (direct or recurring):
            return []
        # Longest first: a learned address may contain a name, or extend beyond a labeled span.
        spans = sorted(direct + recurring, key=lambda span: span.start - span.end)
        return self._resolve_overlaps(text, spans)

    def _resolve_overlaps(self, text: str, spans: list[PiiSpan]) -> list[PiiSpan]:
        """The `spans` that overlap no earlier one and that the configuration does not keep.

        The end of a name or an address is a heuristic, so an overlapping one is truncated instead.
        """
        covered, resolved = bytearray(len(text)), []
        for start, end, kind in spans:
            if (overlap := covered.find(1, start, end)) >= 0:
                if kind not in (ADDRESS, NAME) or overlap == start:
                    continue
                end = start + len(text[start:overlap].rstrip(" ,("))
            covered[start:end] = b"\1" * (end - start)
            if not self._redactor.is_kept(text[start:end]):
                resolved.append(PiiSpan(start, end, kind))
        return sorted(resolved)


def _build_variant_regexes(text: str, kind: str) -> Iterator[str]:
    """Patterns for the forms in which `text` may recur without its label."""
    if kind in NUMERIC_KINDS:
        digits = extract_digits(text)[-10:] if kind == PHONE else extract_digits(text)
        yield rf"(?<!\d){'[ ().-]{0,2}'.join(digits)}(?!\d)"
    elif kind == NAME:
        words = NAME_PART_PATTERN.findall(text)
        if len(words) > 1:
            yield _add_word_boundaries(rf"(?i:{'[ ._-]{0,2}'.join(map(re.escape, words))})", text)
        # Case-sensitive, so that the names Will and Mark do not match the verbs.
        for word in words:
            if len(word) > 1 and not word.isdigit():
                yield _add_word_boundaries(re.escape(word), word)
    elif kind == ADDRESS:
        for variant in {text, text.partition(",")[0]}:
            if len(variant) > 5:
                pattern = " ?".join(map(re.escape, variant.replace(" ", "")))
                yield _add_word_boundaries(f"(?i:{pattern})", variant)
    elif kind != EMAIL and len(text) >= _MIN_KEY_CHARS:
        yield _add_word_boundaries(re.escape(text), text)


def _add_word_boundaries(pattern: str, text: str) -> str:
    return rf"(?<![A-Za-z0-9]){pattern}(?![A-Za-z0-9])" if text[0] < _FIRST_CJK_CHAR else pattern
