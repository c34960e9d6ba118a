"""Rejecting the texts that a set of patterns cannot match, in one linear pass."""

import re
from collections.abc import Callable
from functools import cache

from pydantic_core import SchemaValidator, core_schema

_LOOKAROUND_PATTERN = re.compile(r"\(\?<?[=!][^()]*\)")
#: The automaton grows with the upper bound of a repetition.
_LARGE_BOUND_PATTERN = re.compile(r",\d{3,}\}")


def relax_regex(regex: str) -> str:
    """A prefilter's regex that matches wherever `regex` does. A lookaround must contain no parenthesis."""
    return _LARGE_BOUND_PATTERN.sub(",}", _LOOKAROUND_PATTERN.sub("", regex))


@cache
def compile_prefilter(*regexes: str) -> Callable[[str | bytes], bool]:
    """Return a function that tests whether any of `regexes`, which have no lookaround, matches in a text.

    `re` tries every alternative at every offset. pydantic's regex engine compiles them into one automaton.
    """
    schema = core_schema.str_schema(pattern="|".join(regexes), regex_engine="rust-regex")
    is_match = SchemaValidator(schema, {"cache_strings": False}).isinstance_python

    def search_text(text: str | bytes) -> bool:
        # The validator would reject a lone surrogate or invalid UTF-8, whatever else the text contains.
        if text.isascii():
            return is_match(text)
        return is_match(
            text.encode(errors="replace") if isinstance(text, str) else text.decode(errors="replace")
        )

    return search_text
