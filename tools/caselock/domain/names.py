"""Normalizing ids and names, and deriving file names from them."""

import re
import unicodedata

from caselock.domain.digests import compute_digest, shorten_digest

_WINDOWS_RESERVED_NAME = re.compile(r"con|prn|aux|nul|com\d|lpt\d")
_SLUG_SEPARATOR = re.compile(r"[^a-z0-9_]+")
MAX_SLUG_CHARS = 48


def make_slug(text: str) -> str:
    """A short name that every file system accepts. Texts that differ by more than case get different ones."""
    folded = normalize_id(text)
    slug = _SLUG_SEPARATOR.sub("-", folded).strip("-")
    if slug == folded and 0 < len(slug) <= MAX_SLUG_CHARS and not _WINDOWS_RESERVED_NAME.fullmatch(slug):
        return slug
    return f"{slug[: MAX_SLUG_CHARS - 11]}-{shorten_digest(compute_digest(folded), 10)}".lstrip("-")


def make_readable_slug(text: str) -> str:
    """Like `make_slug`, but keeps the letters of every script. Different texts may get the same one."""
    characters = (
        character if character == "_" or unicodedata.category(character)[0] in "LMN" else " "
        for character in normalize_id(text)
    )
    return "-".join("".join(characters).split())[:MAX_SLUG_CHARS].rstrip("-") or make_slug(text)


def normalize_id(case_id: str) -> str:
    """The form in which ids are compared: NFC and case-folded."""
    return normalize_name(case_id).casefold()


def normalize_name(name: str) -> str:
    """NFC: macOS and some exports spell `é` as `e` and a combining accent."""
    return unicodedata.normalize("NFC", name)
