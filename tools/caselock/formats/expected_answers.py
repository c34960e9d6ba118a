"""Convert an expected answer to checks, and a simple check back to its answer."""

import re
import unicodedata
from collections.abc import Container
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from caselock.checks.yes_no import AFFIRMATIVE_WORDS, NEGATIVE_WORDS
from caselock.domain.json_text import parse_json_container
from caselock.formats.cells import CellError, format_as_text, parse_number
from caselock.formats.converted import CheckDocument, name_answer_check
lazy from caselock.checks.answers.declarations import compile_cue_pattern, iter_declarations
lazy from caselock.checks.answers.markup import simplify_markup
lazy from caselock.checks.answers.numbers import NumberExtractor

#: A longer answer can be worded in many ways, so a judge grades it. A name may have more words.
MAX_ANSWER_WORDS, MAX_NAME_WORDS, MAX_ANSWER_CJK_CHARS = 2, 5, 5

_FINAL_ANSWER_PATTERN = re.compile(r"(?:(?:^|\s)####|\n(?:A|Answer|答案)[:：])[ \t]*(\S[^\n]*)\Z")
_CJK_CHAR_PATTERN = re.compile(r"[\u3040-\u30ff\u3400-\u9fff\U00020000-\U0002ffff]")
_CLAUSE_BREAK_PATTERN = re.compile(r"[,;:.?!]\s|[，；。、？！\n]")
_NEGATION_PREFIXES = ("不", "无", "未", "非", "没", "not ", "no ", "non-")
_NEGATABLE_PREFIXES = ("可", "能", "会", "需", "支持", "允许", "符合", "同意", "通过", "包邮")

_AFFIRMATIVE_WORDS, _NEGATIVE_WORDS = frozenset(AFFIRMATIVE_WORDS), frozenset(NEGATIVE_WORDS)
_YES_NO_WORDS = _AFFIRMATIVE_WORDS | _NEGATIVE_WORDS
_CHOICE_LETTERS = frozenset(ascii_uppercase)
_UNIT_PATTERN = re.compile(r"[$¥€£元]")
_EXPRESSION_PATTERN = re.compile(r"-?\d+/\d+|[^\n]*\\(?:[dt]?frac|sqrt|pi|times)[^\n]*")


@dataclass(frozen=True)
class AnswerConverter:
    """Converts the answers of one column."""

    check_type: str | None = None
    #: The column's short answers, searched for negations, such as `不可退` for `可退`.
    short_answers: Container[str] = ()
    #: The column writes 3,5 for 3.5 and 1.234 for 1234.
    has_decimal_comma: bool = False

    def build_checks(self, answer: Any) -> list[CheckDocument]:
        checks = self._build_explicit_checks(answer) if self.check_type else self._infer_checks(answer)
        return [name_answer_check(check) for check in checks]

    def _infer_checks(self, answer: Any) -> list[CheckDocument]:
        answer = parse_json_container(answer)
        if isinstance(answer, list) and len(answer) == 1 and not isinstance(answer[0], (list, dict)):
            answer = answer[0]
        if isinstance(answer, list) and answer and all(isinstance(item, str) for item in answer):
            texts = [_extract_final_answer(item) for item in answer]
            if all(map(_is_prose, texts)):
                return [build_facts_check("At least one of these: " + " | ".join(texts))]
            return [_build_any_of_check(texts)]
        if isinstance(answer, (list, dict)):
            return [{"type": "equals", "value": answer}]
        text = _extract_final_answer(answer)
        if number_check := self._build_number_check(answer, text):
            return [number_check]
        if _is_prose(text):
            return [build_facts_check(text)]
        text = text.rstrip(".。") or text
        if (folded := text.casefold()) in _YES_NO_WORDS:
            return [_build_any_of_check([text])]
        is_negatable = text.startswith(_NEGATABLE_PREFIXES)
        opposites = [
            prefix + text
            for prefix in _NEGATION_PREFIXES
            if prefix + folded in self.short_answers or (is_negatable and prefix == "不")
        ]
        if is_negatable and text[0] not in "可能会需":
            opposites.append("不是" + text)
        # `facts` leaves a negated answer uncertain. These make its exact opposite a failure.
        negated_checks = [
            {"type": "contains", "value": opposite, "ignore_case": True, "whole_words": True, "negate": True}
            for opposite in opposites
        ]
        return [_build_any_of_check([text]), *negated_checks]

    def _build_explicit_checks(self, answer: Any) -> list[CheckDocument]:
        if self.check_type == "number":
            if (number_check := self._build_number_check(answer, _extract_final_answer(answer))) is None:
                raise CellError(
                    f"{format_as_text(answer)[-40:]!r} is not a number; correct it or drop --check number"
                )
            return [number_check]
        if self.check_type == "json_schema" or (self.check_type == "equals" and isinstance(answer, dict)):
            return [{"type": self.check_type, "value": parse_json_container(answer)}]
        parsed = answer if self.check_type == "regex" else parse_json_container(answer)
        texts = [format_as_text(item).strip() for item in (parsed if isinstance(parsed, list) else [answer])]
        if self.check_type == "facts":
            return [build_facts_check(*texts)]
        if self.check_type == "contains" and len(texts) > 1:
            return [{"type": "contains_any", "value": texts}]
        if self.check_type == "equals" and len(texts) > 1:
            return [{"type": "regex", "value": rf"^\s*(?:{'|'.join(map(re.escape, texts))})\s*$"}]
        values = map(_extract_final_answer, texts) if self.check_type in ("equals", "contains") else texts
        return [{"type": self.check_type, "value": value} for value in values]

    def _build_number_check(self, answer: Any, text: str) -> CheckDocument | None:
        """`text` is the final answer within `answer`."""
        number = parse_number(text if isinstance(answer, str) else answer, self.has_decimal_comma)
        if number is None:
            number = _evaluate_expression(text)
            return None if number is None else {"type": "number", "value": number}
        unit = _UNIT_PATTERN.search(unicodedata.normalize("NFKC", text))
        return {"type": "number", "value": number} | ({"unit": unit[0]} if unit else {})


def _extract_final_answer(answer: Any) -> str:
    """Return the answer's text, or the result in the last line or box of a worked solution."""
    text = unicodedata.normalize("NFC", format_as_text(answer).strip())
    if final := _FINAL_ANSWER_PATTERN.search(text):
        return final[1]
    declarations = iter_declarations(text, compile_cue_pattern()) if "\\boxed" in text else ()
    return next((item.content for item in declarations if item.kind == "box" and item.content), text)


def _is_prose(text: str) -> bool:
    words = text.split()
    is_name = all(word[0].isupper() or word in ("of", "the", "and", "de", "van") for word in words)
    return (
        len(words) > (MAX_NAME_WORDS if is_name else MAX_ANSWER_WORDS)
        or len(_CJK_CHAR_PATTERN.findall(text)) > MAX_ANSWER_CJK_CHARS
        or (not is_name and _CLAUSE_BREAK_PATTERN.search(text.rstrip(".。")) is not None)
    )


def _build_any_of_check(texts: list[str]) -> CheckDocument:
    words = set(map(str.casefold, texts))
    if words <= _AFFIRMATIVE_WORDS or words <= _NEGATIVE_WORDS:
        return {"type": "yes_no", "value": texts[0]}
    if _CHOICE_LETTERS.issuperset(texts):
        return {"type": "choice", "value": texts if len(texts) > 1 else texts[0]}
    return {"type": "facts", "value": [{"says": texts}] if len(texts) > 1 else texts}


def _evaluate_expression(text: str) -> int | float | None:
    """Return the value of a fraction or of a LaTeX constant, or None for any other text."""
    if not _EXPRESSION_PATTERN.fullmatch(text):
        return None
    if not (quantities := NumberExtractor(text).parse_line(simplify_markup(text))):
        return None
    value = quantities[0].values[0]
    return int(value) if value.denominator == 1 else float(value)


def extract_expected_answer(check: CheckDocument) -> Any:
    """Return the expected answer of `check`, or None if no single answer represents it."""
    check_type, value = check["type"], check.get("value")
    if check.get("negate"):
        return None
    if check_type == "number" and "unit" in check:
        return f"{value}元" if check["unit"] == "元" else f"{check['unit']}{value}"
    if check_type == "facts" and value and not check.get("forbidden"):
        if all(isinstance(fact, str) for fact in value):
            return "\n".join(value)
        return value[0]["says"] if len(value) == 1 and value[0].keys() == {"says"} else None
    answer_types = ("equals", "contains", "contains_any", "number", "choice", "yes_no", "rubric")
    return value if check_type in answer_types else None


def build_facts_check(*facts: str) -> CheckDocument:
    return {"type": "facts", "value": list(facts), "judge": True}


def build_rubric_check(text: str) -> CheckDocument:
    return {"type": "rubric", "value": text}
