"""The texts of a JSON value: every string, key and long number, each with the kind of its field.

Strings that hold JSON are parsed, because escapes in a tool's arguments or result would hide a value.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from caselock.domain.json_paths import FieldPath
from caselock.domain.json_text import parse_json_container
from caselock.privacy.patterns import KEY, NON_PERSONAL, NUMERIC_KINDS, LabelMatcher

_LAST_NAME_KEYS = {"first_name": "last_name", "firstName": "lastName"}


class TextCollector:
    """The distinct texts of `value`. Unlike `TextMapper`, which few values need, it makes no copy."""

    def __init__(self, label_matcher: LabelMatcher, value: Any) -> None:
        self._label_matcher = label_matcher
        self.unlabeled_texts: set[str] = set()
        #: Each with the kind of its field.
        self.labeled_texts: set[tuple[str, str]] = set()
        #: The values of each record's first-name and last-name fields.
        self.name_pairs: list[tuple[Any, Any]] = []
        self._collect_node(value, "", None)

    def _collect_node(self, node: Any, parent_key: str, kind: str | None) -> None:
        if isinstance(node, dict):
            texts, neutral_keys = self.unlabeled_texts, self._label_matcher.neutral_keys
            if kind == NON_PERSONAL:
                self.labeled_texts.update((key, kind) for key in node)
            else:
                texts.update(node)
            for key, item in node.items():
                item_kind = None
                if kind or key not in neutral_keys:
                    item_kind = self._label_matcher.classify_field(key, node, parent_key, kind)
                    if key in _LAST_NAME_KEYS:
                        self.name_pairs.append((item, node.get(_LAST_NAME_KEYS[key])))
                if type(item) is str and not (item_kind or "{" in item or "[" in item):
                    texts.add(item)
                else:
                    self._collect_node(item, key, item_kind)
        elif isinstance(node, list):
            for item in node:
                self._collect_node(item, parent_key, kind)
        elif isinstance(node, str) and not isinstance(inner := parse_json_container(node.strip()), str):
            self._collect_node(inner, parent_key, kind)
        elif (text := _format_leaf(node, kind)) is not None:
            if kind:
                self.labeled_texts.add((text, kind))
            else:
                self.unlabeled_texts.add(text)


class TextMapper(NamedTuple):
    label_matcher: LabelMatcher
    #: Takes a text, the kind of its field and its path, and returns the replacement.
    visit: Callable[[str, str | None, FieldPath], str]

    def map_node(self, node: Any, parent_key: str = "", kind: str | None = None, path: FieldPath = ()) -> Any:
        """A copy of `node` with `visit` applied to each text."""
        if isinstance(node, dict):
            mapped = {}
            for key, item in node.items():
                mapped_key = self.visit(key, kind if kind == NON_PERSONAL else None, path)
                item_kind = self.label_matcher.classify_field(key, node, parent_key, kind)
                mapped[mapped_key] = self.map_node(item, key, item_kind, (*path, key))
            return mapped
        if isinstance(node, list):
            return [self.map_node(item, parent_key, kind, (*path, index)) for index, item in enumerate(node)]
        if isinstance(node, str) and not isinstance(inner := parse_json_container(node.strip()), str):
            changed = self.map_node(inner, parent_key, kind, path)
            return node if changed == inner else json.dumps(changed, ensure_ascii=False)
        if (text := _format_leaf(node, kind)) is None or (
            replacement := self.visit(text, kind, path)
        ) == text:
            return node
        is_number = not isinstance(node, str) and re.fullmatch(r"[1-9]\d*", replacement)
        return int(replacement) if is_number else replacement


def _format_leaf(node: Any, kind: str | None) -> str | None:
    """The text of a string, or of a number that could be personal."""
    if isinstance(node, str):
        return node
    is_integer = type(node) in (int, float) and node % 1 == 0
    return str(int(node)) if is_integer and (node >= 10**9 or kind in (KEY, *NUMERIC_KINDS)) else None
