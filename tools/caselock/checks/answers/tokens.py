"""Converts text to tokens that are equal for every spelling of a word, a number or a date."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

from caselock.checks.answers.markup import simplify_markup
from caselock.checks.answers.numerals import (
    CHINESE_NUMERAL_REGEX,
    ENGLISH_NUMERAL_REGEX,
    SCALES,
    SMALL_NUMBER_WORDS,
    parse_chinese_numeral,
    parse_english_numeral,
)
from caselock.checks.answers.quantities import (
    ABBREVIATED_SCALE_PATTERN,
    ABBREVIATED_SCALES,
    DECIMAL_REGEX,
    HALF_SUFFIX_PATTERN,
)

_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_ORDINALS = (
    *("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth"),
    *("eleventh", "twelfth", "thirteenth", "fourteenth", "fifteenth", "sixteenth", "seventeenth"),
    *("eighteenth", "nineteenth", "twentieth"),
)
_TOKEN_ALIASES = {
    **{word: f"#{number}#" for number, word in enumerate(_ORDINALS, 1)},
    **{word: f"#{number}#" for word, number in SCALES.items() if word.isascii()},
    "saint": "st",
    **dict.fromkeys(("kilometer", "kilometers", "kilometre", "kilometres"), "km"),
    **dict.fromkeys(("kilogram", "kilograms"), "kg"),
    **dict.fromkeys(("centimeter", "centimeters", "centimetre", "centimetres"), "cm"),
    "bce": "bc",
    "mount": "mt",
    "&": "and",
    "$": "dollar",
    "€": "euro",
    "£": "pound",
    "¥": "元",
    "%": "percent",
    "°": "degree",
}
#: Tokens that can come from text that does not contain them.
REWRITTEN_WORDS = frozenset([*_MONTHS, *_TOKEN_ALIASES.values(), "to"])
#: Matches in lowercase text that may spell out a number.
NUMERAL_WORD_PATTERN = re.compile(
    rf"(?:[零〇一二两三四五六七八九十半]|{SMALL_NUMBER_WORDS}|hundred|thousand|illion|{'|'.join(_ORDINALS)})"
)
_SCALES = SCALES | ABBREVIATED_SCALES
_DIACRITIC_PATTERN = re.compile("[\u0300-\u036f]")
_MONTH_NAMES = "|".join(f"{month[:3]}(?:{month[3:]})?" for month in _MONTHS)
_MONTH = rf"(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))(?P<month>{_MONTH_NAMES}|sept)\b\.?"
_DAY = r"(?P<day>[0-3]?\d)(?:st|nd|rd|th)?(?![\d:]|[.,]\d{1,3}\b)"
_YEAR = r"(?P<year>[12]\d{3})"
_DATE_PATTERNS = [
    re.compile(regex, re.IGNORECASE)
    for regex in (
        rf"(?<![\d#]){_DAY}\s+(?:of\s)?{_MONTH}(?:,?\s+{_YEAR})?",
        rf"(?<!#){_MONTH}\s+(?:the\s)?{_DAY}(?:\s?,?\s*{_YEAR})?",
        rf"(?<!#){_MONTH},?\s+(?:of\s)?{_YEAR}",
        rf"(?<!\d){_YEAR}[-/.](?P<month>[01]?\d)[-/.]{_DAY}",
        rf"(?<!\d)(?:{_YEAR} ?年 ?)?(?P<month>[01]?\d) ?月(?: ?{_DAY} ?[日号])?",
    )
]
_YEAR_RANGE_PATTERN = re.compile(r"\b(\d\d)(\d\d) ?[-–—] ?(?:\1)?(\d\d)\b(?![-/])")
_BETWEEN_YEARS_PATTERN = re.compile(r"(?<=[Bb]etween \d{4} )and(?= \d{4}\b)")
_SPELLED_NUMBER_PATTERN = re.compile(rf"(?i:{ENGLISH_NUMERAL_REGEX})|(?<![\d.]){CHINESE_NUMERAL_REGEX}")
_CURRENCY_PATTERN = re.compile(rf"([$€£¥]) ?({DECIMAL_REGEX}(?: [mb]illion)?)(?: ?(?:元|dollars?))?")
_ABBREVIATED_AMOUNT_PATTERN = re.compile(
    rf"(?<=[$€£¥])({DECIMAL_REGEX})({ABBREVIATED_SCALE_PATTERN.pattern})", re.IGNORECASE
)
_NUMBER_AND_HALF_PATTERN = re.compile(rf"(?<![\d.])(\d+)({HALF_SUFFIX_PATTERN.pattern})")
_SCALED_NUMBER_PATTERN = re.compile(
    rf"(?<![\d.,])({DECIMAL_REGEX}) ?({'|'.join(sorted(SCALES, key=len, reverse=True))})(?![a-z克米瓦卡])"
)
# Digits stay in a short identifier such as "A10", but are separate from a word, as in a footnote mark.
_TOKEN_PATTERN = re.compile(
    r"(?P<identifier>(?!(?:in|on|of|to|at|is|by)\d)[A-Za-z]{1,2}\d[A-Za-z\d]*)"
    rf"|(?P<number>(?:(?<![\w)%])-)?(?:(?<![\w.])|(?=\d)){DECIMAL_REGEX})"
    r"(?:(?:st|nd|rd|th)\b|(?P<decade>(?<=\d\d\d0)'?s\b))?"
    r"|(?P<word>[A-Z]?[a-z]+(?:\+\+)?|[A-Z]+(?![a-z])(?:\+\+|#)?"
    r"|[^\W\d_A-Za-z\u2e80-\U0003ffff]+)(?:'[sS]\b)?"
    r"|[^\W_]|[&$€£¥%°<>≤≥]"
)
_STEM_SUFFIXES = {"ie": "y", "oe": "o", "xe": "x", "che": "ch", "she": "sh", "sse": "ss", "use": "us"}
_STEM_SUFFIXES |= {"our": "or", "tre": "ter", "ise": "ize", "ised": "ized", "isation": "ization"}
_VARIABLE_SUFFIX_PATTERN = re.compile(rf"(?<=.)(?:{'|'.join(_STEM_SUFFIXES)})(?<=....)(?<!\b.our)\Z")
_ARTICLE_SUFFIX_PATTERN = re.compile(r" +[\"'“⁑]?[\w$€£¥]")


def _strip_diacritics(text: str) -> str:
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", _DIACRITIC_PATTERN.sub("", unicodedata.normalize("NFKD", text)))


def fold_text(text: str) -> str:
    return _strip_diacritics(text).casefold()


def canonicalize_text(text: str) -> str:
    """`text` with numbers in digits, dates as year, month and day, and currency symbols after the amount."""
    text = _SPELLED_NUMBER_PATTERN.sub(_format_spelled_number, _strip_diacritics(simplify_markup(text)))
    if not re.search(r"\d", text):
        return text
    text = _NUMBER_AND_HALF_PATTERN.sub(lambda match: f"{match[1]}.5{match[2][:-1]}", text)
    text = _ABBREVIATED_AMOUNT_PATTERN.sub(_format_scaled_number, text)
    for pattern in _DATE_PATTERNS:
        text = pattern.sub(_format_date, text)
    text = _BETWEEN_YEARS_PATTERN.sub("to", text)
    text = _CURRENCY_PATTERN.sub(r"\2\1", _YEAR_RANGE_PATTERN.sub(r"\1\2 to \1\3", text))
    return _SCALED_NUMBER_PATTERN.sub(_format_scaled_number, text)


def _format_fraction(value: Fraction) -> str:
    return f"{Decimal(value.numerator) / value.denominator:f}"


def _format_spelled_number(match: re.Match[str]) -> str:
    text = match[0]
    value = parse_english_numeral(text.lower()) if text.isascii() else parse_chinese_numeral(text)
    if value is None:
        return text
    return _format_fraction(value * 100) + "%" if text.startswith("百分之") else _format_fraction(value)


def _format_scaled_number(match: re.Match[str]) -> str:
    return _format_fraction(Fraction(match[1].replace(",", "")) * _SCALES[match[2].lower()])


def _format_date(match: re.Match[str]) -> str:
    month, parts = match["month"].lower(), match.groupdict()
    names = (
        _MONTHS[int(month) - 1 : int(month)]
        if month.isdecimal()
        else [name for name in _MONTHS if name.startswith(month)]
    )
    # The "#" keeps later patterns from matching the result.
    return f" {parts['year'] or ''} #{names[0]} #{parts.get('day') or ''} " if names else match[0]


def tokenize_text(text: str) -> tuple[list[str], list[tuple[int, int]]]:
    """The tokens of the canonical `text` without articles, and their spans. A number is written `#12#`."""
    tokens, spans = [], []
    for match in _TOKEN_PATTERN.finditer(text):
        if number := match["number"]:
            whole, _, decimals = number.replace(",", "").partition(".")
            # Leading zeros are significant in an identifier, but not in a day or an hour.
            whole = whole.removeprefix("0") if len(whole) == 2 else whole
            token = f"#{whole or 0}.{decimals}".rstrip("0").rstrip(".") + ("s#" if match["decade"] else "#")
        else:
            token = (match["word"] or match[0]).casefold()
            is_letter = match[0] == "A" and match.start() > 0
            if (
                token in ("a", "an", "the")
                and not is_letter
                and _ARTICLE_SUFFIX_PATTERN.match(text, match.end())
            ):
                continue
            token = _TOKEN_ALIASES.get(token) or _stem_word(token)
        tokens.append(token)
        spans.append(match.span())
    return tokens, spans


@lru_cache(maxsize=16384)
def _stem_word(word: str) -> str:
    """A form that a word shares with its plural and its British spelling."""
    if len(word) > 3 and word.endswith("s") and not word.endswith(("ss", "us")):
        word = word[:-1]
    return _VARIABLE_SUFFIX_PATTERN.sub(lambda match: _STEM_SUFFIXES[match[0]], word)
