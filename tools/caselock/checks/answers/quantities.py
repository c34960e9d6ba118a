"""Finds the numbers in a sentence, with their units."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction

from caselock.checks.answers.arithmetic import evaluate_expression
from caselock.checks.answers.markup import BOLD_MARK
from caselock.checks.answers.numerals import (
    CHINESE_NUMERAL_REGEX,
    ENGLISH_NUMERAL_REGEX,
    SCALES,
    parse_chinese_numeral,
    parse_english_numeral,
)

DECIMAL_REGEX = r"(?:(?:\d{1,3}(?:,\d{3}){1,20}(?!\d)|\d{1,80})(?:\.\d{1,80})?|\.\d{1,80})"
_SIGNED_ATOM = (
    rf"(?:[(√]|-(?=[\d($√π.])){{0,6}}[$¥€£]?(?:{DECIMAL_REGEX}(?:e[-+]?\d{{1,3}}(?!\w))?|π)\){{0,6}}"
)
# An unspaced hyphen between digits is a range or an identifier ("3-5"), not a subtraction.
_OPERATOR = r"(?: ?[+×*·/÷^] ?| [-x] |x(?=10\^)|(?<=[)π])-|-(?=[√π(])|[ 又](?=\d+/\d)| ?(?=[√π])|(?=\())"
_QUANTITY_PATTERN = re.compile(
    r"(?<![a-z\d_\\])(?:(?P<compound>\d{1,4}(?::\d\d?){1,2}(?!\d)|\d{4}-\d\d-\d\d|\d+(?:\.\d+){2,})"
    r"|(?P<mixed>\d{1,4}[万亿]\d{1,4}[千万]?)"
    rf"|(?P<expression>(?!(?<=[)%])-)(?:[$¥€£](?=-))?{_SIGNED_ATOM}(?:{_OPERATOR}{_SIGNED_ATOM}){{0,16}})"
    rf"|(?P<english>{ENGLISH_NUMERAL_REGEX})|(?P<chinese>{CHINESE_NUMERAL_REGEX}))"
)
_PLAIN_NUMBER_PATTERN = re.compile(rf"-?{DECIMAL_REGEX}")
_CURRENCY_CODE_PATTERN = re.compile(r"\b(?:usd|rmb|cny|eur|gbp|rs\.?)(?=\d)")
_SUFFIX_PATTERN = re.compile(
    rf"[{BOLD_MARK}$]{{0,2}}[ -]?(?:(?P<percent>%|percent\b|per cent\b)"
    rf"|(?P<scale>(?:{'|'.join(sorted(SCALES, key=len, reverse=True))})(?![a-z克米瓦卡]))?"
    rf"{BOLD_MARK}? ?(?P<unit>[a-z°]+|[^\W\d_a-z]{{1,4}})?)"
)
#: Without a currency symbol, any of these but `k` is more likely a unit or a variable.
ABBREVIATED_SCALES = {"k": 10**3, "m": 10**6, "mn": 10**6, "bn": 10**9}
ABBREVIATED_SCALE_PATTERN = re.compile(r"(?:k|mn?|bn)(?![a-z\d/^²])")
#: Chinese puts "and a half" after the unit: 两年半 is 2.5 years, and 两个半小时 is 2.5 hours.
HALF_SUFFIX_PATTERN = re.compile(
    r"(?<!\d{4}) ?(?:个半(?=小时|钟头|月|星期)"
    r"|(?:[年岁天周斤米吨倍块元]|个月|小时|分钟|公里)半(?![圆径价数场成决年天小个导岛夜程]))"
)
_NEGATIVE_PREFIX_PATTERN = re.compile(r"(?:\bnegative |(?<![\w] )minus |is minus |负|零下)\Z")
#: An exponent, an index, a function's argument or a term beside a variable.
_SYMBOLIC_PREFIX_PATTERN = re.compile(
    r"(?:[\^_]|± ?|(?<![a-z'])[a-z] [<>≤≥] |\)/|(?<![a-z'])[a-z]\)? ?[+×*/-] |(?<![a-z'])[a-z][+×*/(]"
    r"|(?<![a-z])[xyn]-|\\[a-z]+[ {(]?)\(?\Z"
)
_SYMBOLIC_SUFFIX_PATTERN = re.compile(
    r"[abinxyz](?![a-z])|[^\Wms]\^| ?[+×*^-] ?\(?[a-z](?![a-z])| ?±| ?\\[a-z]|/\(+[a-z]"
)
_INDEX_PREFIX_PATTERN = re.compile(
    r"(?:\b(?:step|option|case|part|figure|table|method)|步骤|星期|周|方法) ?\Z|[a-z]\^\Z"
)
_LIST_MARKER_PATTERN = re.compile(r"[\W_]{0,6}\d{1,2}(?:[.)] |、)\s*\S")
#: Without one of these after it, a Chinese numeral is usually part of a word, such as 一共 or 十分.
_MEASURE_WORD_PATTERN = re.compile(
    r"[个只本件元块角天年月日岁人名位次倍米克斤吨升张条辆台页秒度种份杯瓶箱棵支颗头匹间层步道题场周盒包袋朵美公千厘毫小]"
    r"|分钟|[^\w]|\Z"
)
_DASH_SIGN_PATTERN = re.compile(r"(?<![^\s(])(?<!\d )–(?=\d)")
_SEPARATOR_PATTERN = re.compile(r"\d[ .,]\d")
_SPACED_NUMBER_PATTERN = re.compile(r"(?<![\d.,])(?<!\d )\d{1,3}(?: \d{3}){1,6}(?![\d/]| \d)")
#: Frequent words of German, French, Spanish and Russian.
_DECIMAL_COMMA_LANGUAGE_PATTERN = re.compile(
    r"\b(?:der|ist|sind|beträgt|antwort|est|sont|es|respuesta)\b |[а-я]{3}"
)
#: "1,250" is left alone, because models also write English separators in these languages.
_CONTINENTAL_NUMBER_PATTERN = re.compile(
    r"(?<![\d.,])(?:[1-9]\d{0,2}(?:\.\d{3}){1,6}(?:,\d\d?)?|\d{1,20},\d\d?)(?!\d|[.,]\d)"
)
_SWAP_TABLE = str.maketrans(".,", ",.")
_UNIT_ALIASES = {
    **dict.fromkeys(("¥", "钱", "块", "块钱", "人民币", "rmb", "cny", "yuan"), "元"),
    **dict.fromkeys(("dollar", "usd", "美元"), "$"),
    **dict.fromkeys(("euro", "eur", "欧元"), "€"),
    "percent": "%",
    "kilogram": "kg",
    "千克": "kg",
    "公斤": "kg",
    "kilometer": "km",
    "千米": "km",
    "公里": "km",
}

_KNOWN_UNITS = (
    *_UNIT_ALIASES.values(),
    *("£", "minute", "hour", "day", "week", "month", "year", "meter", "mile", "gram", "pound", "cent"),
    *("分钟", "小时", "天", "周", "个月", "年", "米", "克", "斤", "吨", "角", "日元", "港"),
)
_SIGNIFICANT_DIGITS = 6
_MAX_DECIMAL_DIGITS = 30


@dataclass
class Quantity:
    #: Each value that it can mean: 25% is 25 or 0.25. Empty for a term such as `2x`, or a time of day.
    values: tuple[Fraction, ...]
    text: str = field(compare=False)
    start: int = field(compare=False)
    end: int = field(compare=False)
    #: Its currency symbol, or the word after it.
    unit: str = field(compare=False, default="")
    is_spelled: bool = field(compare=False, default=False)

    def __str__(self) -> str:
        return self.text

    def is_close_to(self, expected: float, tolerance: float) -> bool:
        """A value such as 1/3 or √2, which no decimal equals, is compared to `_SIGNIFICANT_DIGITS` digits."""
        exact = Fraction(Decimal(str(expected)))
        for value in self.values:
            if value == exact or (tolerance and abs(value - exact) <= Fraction(str(tolerance))):
                return True
            has_long_expansion = 10**_MAX_DECIMAL_DIGITS % value.denominator != 0
            if has_long_expansion and abs(value - exact) * 10 ** (_SIGNIFICANT_DIGITS - 1) <= abs(value):
                return True
        return False

    def has_other_unit(self, unit: str) -> bool:
        """Whether `self.unit` is a known unit that differs from `unit`. Any other word may be just prose."""
        return self.unit.startswith(_KNOWN_UNITS) and not self.unit.startswith(normalize_unit(unit))


def normalize_unit(unit: str) -> str:
    unit = unit.lower().removesuffix("s") if len(unit) > 2 else unit.lower()
    return _UNIT_ALIASES.get(unit) or _UNIT_ALIASES.get(unit[:2] if not unit.isascii() else "", unit)


def normalize_separators(sentence: str) -> str:
    """The lowercase `sentence` with English signs and separators: "–2" is -2, and "70 000" is 70,000."""
    if "–" in sentence:
        sentence = _DASH_SIGN_PATTERN.sub("-", sentence)
    if not _SEPARATOR_PATTERN.search(sentence):
        return sentence
    if _DECIMAL_COMMA_LANGUAGE_PATTERN.search(sentence):
        sentence = _CONTINENTAL_NUMBER_PATTERN.sub(lambda match: match[0].translate(_SWAP_TABLE), sentence)
    return _SPACED_NUMBER_PATTERN.sub(lambda match: match[0].replace(" ", ","), sentence)


def iter_quantities(sentence: str) -> Iterator[Quantity]:
    """`sentence` is lowercase and has simplified markup."""
    sentence = _CURRENCY_CODE_PATTERN.sub(lambda match: " " * len(match[0]), sentence)
    list_marker = _LIST_MARKER_PATTERN.match(sentence)
    for match in _QUANTITY_PATTERN.finditer(sentence, list_marker.end() - 1 if list_marker else 0):
        start, end = _trim_parentheses(sentence, *match.span())
        prefix, text = sentence[max(start - 12, 0) : start], sentence[start:end]
        if _INDEX_PREFIX_PATTERN.search(prefix):
            continue
        if match["chinese"] and len(text) < 3 and not _MEASURE_WORD_PATTERN.match(sentence, end):
            continue
        value = _parse_value(match, text)
        # A dollar sign on both sides delimits LaTeX.
        symbol = text.lstrip("-")[:1]
        scale = ABBREVIATED_SCALE_PATTERN.match(sentence, end)
        is_money = symbol in "$¥€£" and not sentence.startswith("$", scale.end() if scale else end)
        scale = scale if scale and (is_money or scale[0] == "k") else None
        is_symbolic = _SYMBOLIC_PREFIX_PATTERN.search(prefix) or _SYMBOLIC_SUFFIX_PATTERN.match(sentence, end)
        if value is None or (is_symbolic and match["expression"]):
            yield Quantity((), text, start, end)
            continue
        if half := HALF_SUFFIX_PATTERN.match(sentence, end):
            value += Fraction(1, 2)
        value = -value if _NEGATIVE_PREFIX_PATTERN.search(prefix) else value
        values, unit = [value], ""
        if scale:
            values, end = [value, value * ABBREVIATED_SCALES[scale[0]]], scale.end()
        elif half:
            unit_match = _SUFFIX_PATTERN.match(sentence, half.end() if half[0].endswith("个半") else end)
            unit, end = (unit_match and unit_match["unit"]) or "", half.end()
        elif suffix := _SUFFIX_PATTERN.match(sentence, end):
            unit = "%" if suffix["percent"] else suffix["unit"] or ""
            if suffix["percent"] or suffix["scale"]:
                values.append(value * SCALES[suffix["scale"]] if suffix["scale"] else value / 100)
                end = suffix.end("scale" if suffix["scale"] else "percent")
        if text.startswith("百分之"):
            values, unit = [value * 100, value], "%"
        if is_money:
            unit = symbol
        is_spelled = bool(match["english"] or match["chinese"])
        yield Quantity(tuple(values), sentence[start:end], start, end, normalize_unit(unit), is_spelled)


def _trim_parentheses(sentence: str, start: int, end: int) -> tuple[int, int]:
    """Excludes parentheses that belong to the surrounding text, as in "(18 eggs)"."""
    while sentence[start] == "(" and sentence.count("(", start, end) > sentence.count(")", start, end):
        start += 1
    while sentence[end - 1] == ")" and sentence.count(")", start, end) > sentence.count("(", start, end):
        end -= 1
    return start, end


def _parse_value(match: re.Match[str], text: str) -> Fraction | None:
    if match["compound"]:
        return Fraction(text[:-3]) if text.endswith(":00") and text.count(":") == 1 else None
    if match["english"]:
        return parse_english_numeral(text)
    if not match["expression"]:
        return parse_chinese_numeral(text)
    if match.string.startswith(("=", " ="), match.end()) and "/" not in text:
        # Only the right side of an equation is used, except to recognize a rounded fraction.
        return None
    if _PLAIN_NUMBER_PATTERN.fullmatch(digits := text.removeprefix("$")):
        return Fraction(Decimal(digits.replace(",", "")))
    return evaluate_expression(text)
