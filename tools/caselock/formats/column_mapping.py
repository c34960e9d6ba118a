"""Convert rows to cases by a mapping from fields to columns."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import takewhile
from string import ascii_uppercase
from typing import Any

from caselock.domain.case_record import BASE_KEY
from caselock.domain.errors import CaselockError, Finding, InvalidFilesError, format_names
from caselock.domain.json_text import parse_json_container
from caselock.formats.cells import (
    CellError,
    build_date_reader,
    format_as_text,
    get_field_parser,
    is_empty,
    normalize_keyword,
    parse_list,
    parse_typed_cell,
    translate_value,
)
from caselock.formats.chat_messages import (
    build_case_input,
    count_opening_messages,
    describe_dropped_media,
    is_conversation,
    is_transcript,
    normalize_messages,
)
from caselock.formats.columns import (
    CASE_COLUMNS,
    CRITERIA_COLUMNS,
    RUN_COLUMNS,
    find_unused_columns,
    resolve_mapping,
)
from caselock.formats.converted import (
    CRITERION_FIELDS,
    CaseConversion,
    CheckDocument,
    ConvertedCase,
    ImportFile,
    ImportOptions,
    name_answer_check,
    name_imported_check,
)
from caselock.formats.criteria import build_criterion_checks, iter_expected_call_checks, split_items
from caselock.formats.expected_answers import AnswerConverter
from caselock.privacy.consent import CONSENT_COLUMNS
from caselock.processes.parallel_map import map_in_batches
from caselock.tables.rows import Row, RowSet, get_typed_text, normalize_column_name, remove_unconsented_rows

_DECIMAL_COMMA_PATTERN = re.compile(r"-?[\d.]+,\d\d?")
_DATE_FIELDS = ("source.date", "source.expiry")
_INPUT_FIELDS = ("input", "input.message", "input.messages")
_QUESTION_KEYS = [normalize_column_name(name) for name in (*CASE_COLUMNS["input.message"], "input")]
_ANSWER_KEYS = [normalize_column_name(name) for name in (*CASE_COLUMNS["answer"], "response", "result")]
_TRAJECTORY_KEYS = ("expectedtrajectory", "trajectory", "expectedtools", "expectedtoolcalls", "expectedsteps")


def map_rows[Result](
    rows: RowSet, convert: Callable[[Row, str], Result], *, is_pure: bool = False
) -> list[Result]:
    """Convert every row, or raise `InvalidFilesError` with every invalid row.

    With `is_pure`, `convert` has no side effects, and may run in other processes.
    """

    def convert_row(index: int) -> Result | Finding:
        location = rows.format_location(index)
        try:
            return convert(rows.rows[index], location)
        except CellError as error:
            return Finding("error", "bad-row", str(error), location)

    results, findings = [], []
    for result in (map_in_batches if is_pure else map)(convert_row, range(len(rows.rows))):
        if isinstance(result, Finding):
            findings.append(result)
        else:
            results.append(result)
    if findings:
        raise InvalidFilesError(findings)
    return results


class RowConverter:
    def __init__(
        self, rows: RowSet, mapping: dict[str, str], options: ImportOptions, has_transcripts: bool = False
    ) -> None:
        self.rows, self.mapping, self.has_transcripts = rows, mapping, has_transcripts
        if consent_column := mapping.get("source.consent") or _find_consent_column(rows, mapping):
            remove_unconsented_rows(rows, consent_column)
        check = options.check
        self.replacements = {
            field: {normalize_keyword(old): new for old, new in values.items()}
            for field, values in options.value_mapping.items()
        }
        self.getters = {field: self._make_getter(field) for field in mapping}
        #: A row must fill in one of these.
        self.required_inputs = [name for name in mapping if name.startswith("input") and not has_transcripts]
        date_fields = [name for name in _DATE_FIELDS if name in mapping]
        self.date_readers = {name: build_date_reader(rows, mapping[name]) for name in date_fields}
        self.answer_converter = self._build_answer_converter(check)
        self.parsers = {
            field: get_field_parser(field, rows.header is not None, self.answer_converter.has_decimal_comma)
            for field in mapping
            if field not in (*_INPUT_FIELDS, "answer", "choices", *CRITERION_FIELDS, *RUN_COLUMNS)
        }
        amount_fields = [
            name for name, parser in self.parsers.items() if parser is parse_typed_cell or name == "weight"
        ]
        if check in (None, "number") and not ("choices" in mapping or rows.find_column("A")):
            amount_fields.append("answer")
        #: Where a number is expected, a workbook's currency signs, units and separators are left out.
        self.amount_columns = {
            name: rows.resolve_column_path(mapping[name])[0]
            for name in amount_fields
            if name in mapping and name not in self.replacements
        }
        matches = takewhile(bool, map(rows.find_column, "" if "choices" in mapping else ascii_uppercase))
        letter_columns = [column for column in matches if column and column not in mapping.values()]
        self.choice_columns = letter_columns if len(letter_columns) > 1 else []
        unused = self.list_unused_columns()
        self.criteria_columns = [name for name in unused if normalize_column_name(name) in CRITERIA_COLUMNS]
        # LangSmith and Langfuse wrap an answer in an object. Elsewhere it is the JSON that is expected.
        self.has_wrapped_outputs = normalize_column_name(mapping.get("answer", "")).endswith("outputs")
        self.has_wrapped_text = mapping.get("answer") == "expectedOutput"

    def _make_getter(self, field: str) -> Callable[[Row], Any]:
        get_cell = self.rows.make_getter(self.mapping[field])
        if not (replacements := self.replacements.get(field)):
            return get_cell
        if field not in ("tags", *CRITERION_FIELDS):
            return lambda row: translate_value(replacements, get_cell(row))
        split_cell = parse_list if field == "tags" else split_items

        def get_items(row: Row) -> list[Any] | None:
            items = [] if is_empty(cell := get_cell(row)) else split_cell(cell)
            return [new for item in items if (new := translate_value(replacements, item)) != ""] or None

        return get_items

    def list_unused_columns(self) -> list[str]:
        return find_unused_columns(self.rows, [*self.mapping.values(), *self.choice_columns])

    def iter_notes(self) -> Iterator[str]:
        if unused := self.list_unused_columns():
            yield f"Columns left out: {format_names(unused, 12)}. Keep one with --map metadata.NAME=COLUMN."
        if "input.context" in self.mapping:
            yield "A model agent sees `input.context` only if its prompt file has {{ input.context }}."

    def _build_answer_converter(self, check: str | None) -> AnswerConverter:
        answers = list(map(self.getters["answer"], self.rows.rows)) if "answer" in self.getters else []
        texts = (answer for answer in answers if isinstance(answer, str))
        short_answers = {text.casefold().strip(" .。") for text in texts if len(text) < 40}
        numeric_getters = [self.getters[field] for field in ("answer", "weight") if field in self.getters]
        cells = (get(row) or "" for get in numeric_getters for row in self.rows.rows)
        has_decimal_comma = self.rows.separator == ";" and any(map(_DECIMAL_COMMA_PATTERN.fullmatch, cells))
        return AnswerConverter(check, short_answers, has_decimal_comma)

    def convert_row(self, row: Row, location: str) -> ConvertedCase:
        case = ConvertedCase(location)
        values = {name: None if is_empty(value := get(row)) else value for name, get in self.getters.items()}
        for name, column in self.amount_columns.items():
            values[name] = get_typed_text(row, column, Decimal, values[name])
        if (inputs := self.required_inputs) and [*map(values.get, inputs)].count(None) == len(inputs):
            raise CellError(f"has no input; fill in the column {self.mapping[inputs[-1]]}, or remove the row")
        field = ""
        try:
            for field, value in values.items():
                if field in self.date_readers and value is not None:
                    case.fields[field] = self.date_readers[field](row)
                elif field in self.parsers:
                    case.fields[field] = None if value is None else self.parsers[field](value)
                elif field in CRITERION_FIELDS:
                    items = [] if value is None else split_items(value)
                    case.criteria[field] = build_criterion_checks(field, items)
                elif field in _INPUT_FIELDS and value is not None:
                    self._set_input(case, field, value)
            field = "choices"
            choices = self._add_choices(case, row, values.get("choices"))
            if (field := "answer") in values:
                answer = values[field]
                case.checks = [] if answer is None else self._build_checks(case, answer, choices)
        except CellError as error:
            raise CellError(f"column {self.mapping.get(field, field)}: {error}") from None
        case.id = case.fields.pop("id", None)
        if BASE_KEY in row and isinstance(base := parse_json_container(row[BASE_KEY]), dict):
            case.base = base
        for column in self.criteria_columns:
            if row.get(column):
                case.unconverted.append(f"{column}: {format_as_text(row[column])}")
        return case

    def _set_input(self, case: ConvertedCase, field: str, value: Any) -> None:
        value = value if field == "input.message" else parse_json_container(value)
        if isinstance(value, list) and len(value) == 1 and is_conversation(value[0]):
            value = value[0]
        if isinstance(value, dict) and field == "input":
            # A file with a family_id column is a caselock export, so its inputs are complete.
            is_export = self.mapping.get("family_id") == "family_id"
            if not is_export and all(map(is_empty, value.values())):
                raise CellError("is empty; fill it in or remove the row")
            case.fields["input"] = value if is_export else add_message_field(value)
            if is_conversation(value.get("messages")) and not is_export:
                case.unconverted += describe_dropped_media(value["messages"])
        elif field == "input.messages" or is_conversation(value):
            messages = normalize_messages(value)
            if is_transcript(messages) and self.has_transcripts and field == "input.messages":
                messages = messages[: count_opening_messages(messages)]
            elif messages[-1]["role"] == "assistant" and "answer" not in self.mapping and len(messages) > 1:
                # Fine-tuning data ends with the answer, which must not be part of the input.
                case.checks = self._build_checks(case, messages.pop()["content"], [])
            opening = build_case_input(messages)
            if question := case.fields.get("input.message"):
                opening = {"message": question, "messages": messages}
            case.fields |= {f"input.{key}": opening.get(key) for key in ("message", "messages")}
            case.unconverted += describe_dropped_media(value)
        elif isinstance(value, (list, dict)):
            raise CellError("is neither text nor chat messages; map it to another field, such as input.data")
        else:
            # A text column and an instruction column are joined into one message.
            text = unicodedata.normalize("NFC", format_as_text(value))
            instruction = case.fields.get("input.message")
            case.fields["input.message"] = f"{text}\n\n{instruction}" if instruction else text

    def _add_choices(self, case: ConvertedCase, row: Row, value: Any) -> list[str]:
        if value is None and not self.choice_columns:
            return []
        cells = [row.get(column) for column in self.choice_columns]
        choices = _parse_choices([cell for cell in cells if not is_empty(cell)] if value is None else value)
        if choices and (question := case.fields.get("input.message")):
            case.fields |= {"input.message": append_choices(question, choices), "input.choices": choices}
        return choices

    def _build_checks(self, case: ConvertedCase, answer: Any, choices: list[str]) -> list[CheckDocument]:
        converter = self.answer_converter
        if choices and not converter.check_type:
            return build_choice_checks(case, answer, choices)
        if not (self.has_wrapped_outputs and isinstance(outputs := parse_json_container(answer), dict)):
            if converter.check_type != "equals":
                answer = unwrap_answer(answer, self.has_wrapped_text)
            return [] if is_empty(answer) else converter.build_checks(answer)
        checks: list[CheckDocument] = []
        for key, value in outputs.items():
            name = normalize_column_name(key)
            if name in _TRAJECTORY_KEYS and value and all(isinstance(tool, str) for tool in value):
                checks += _build_trajectory_checks(parse_list(value))
            elif name in _ANSWER_KEYS or len(outputs) == 1:
                checks += [] if is_empty(value := unwrap_answer(value)) else converter.build_checks(value)
            else:
                case.unconverted.append(f"outputs.{key}: {format_as_text(value)}")
        return checks


def _find_consent_column(rows: RowSet, mapping: dict[str, str]) -> str | None:
    """A column that is mapped to another field is the case's data, whatever its name."""
    column = rows.find_column(*CONSENT_COLUMNS)
    return column if column in find_unused_columns(rows, mapping.values()) else None


def convert_case_rows(file: ImportFile) -> CaseConversion:
    rows = file.rows
    # An export of several suites is imported one suite at a time.
    if "family_id" in rows.columns and any(row.get("suite") == file.suite for row in rows.rows):
        indexes = [index for index, row in enumerate(rows.rows) if row.get("suite") in (file.suite, None)]
        if skipped_count := len(rows.rows) - len(indexes):
            rows.notes.append(f"Left out the rows of other suites: {skipped_count:,}.")
        rows.keep_rows(indexes)
    mapping = resolve_mapping(rows, file.options)
    # Rows with an id and other fields need no input, since they may update existing cases.
    is_update = "id" in mapping and len(mapping) > 1
    if not is_update and not any(field.split(".")[0] == "input" for field in mapping):
        raise CaselockError(
            f"No column of {rows.path} is recognized as the input. "
            f"Its columns are: {format_names(rows.columns, 20)}. "
            "Name them, as in --map input.message=COLUMN --map answer=COLUMN."
        )
    converter = RowConverter(rows, mapping, file.options)
    return CaseConversion(
        map_rows(rows, converter.convert_row, is_pure=True), mapping, list(converter.iter_notes())
    )


def unwrap_answer(answer: Any, any_answer_key: bool = False) -> Any:
    """Extract the text of an answer from a chat, a message, a model response or {"answer": TEXT}."""
    if not isinstance(value := parse_json_container(answer), (dict, list)):
        return answer
    if isinstance(value, dict) and isinstance(choices := value.get("choices"), list) and choices:
        value = choices[0].get("message") if isinstance(choices[0], dict) else value
    if is_conversation(turns := value if isinstance(value, list) else [value]):
        last = normalize_messages(turns)[-1]
        return last["content"] if last["role"] == "assistant" and last["content"] else answer
    if any_answer_key and isinstance(value, dict) and len(value) == 1:
        [(key, inner)] = value.items()
        return inner if normalize_column_name(key) in (*_ANSWER_KEYS, "text") else answer
    return answer


def add_message_field(variables: dict[str, Any]) -> dict[str, Any]:
    """Return `variables`, with the one that holds the user's message copied to `message`."""
    if is_conversation(variables.get("messages")):
        return variables | {"messages": normalize_messages(variables["messages"])}
    if "message" in variables:
        return variables | {"message": format_as_text(variables["message"])}
    texts = {normalize_column_name(key): value for key, value in variables.items() if isinstance(value, str)}
    questions = [texts[key] for key in _QUESTION_KEYS if key in texts]
    questions += texts.values() if len(variables) == 1 else ()
    return {"message": questions[0], **variables} if questions else variables


def _parse_choices(value: Any) -> list[str]:
    value = parse_json_container(value)
    if isinstance(value, dict):
        value = value["text"] if isinstance(value.get("text"), list) else list(value.values())
    if not isinstance(value, list):
        value = re.split("\n" if "\n" in format_as_text(value) else "[,|]", format_as_text(value))
    if len(value) > len(ascii_uppercase):
        raise CellError("has more than 26 choices")
    options = zip(ascii_uppercase, map(format_as_text, value), strict=False)
    return [re.sub(rf"^{letter}(?:[)、．]|\. )\s*", "", text.strip()) for letter, text in options]


def append_choices(question: str, choices: list[str]) -> str:
    options = (f"{letter}) {choice}" for letter, choice in zip(ascii_uppercase, choices, strict=False))
    return "\n".join([question, "", *options])


def build_choice_checks(case: ConvertedCase, answer: Any, choices: list[str]) -> list[CheckDocument]:
    """`answer` is the correct option's letter, text or zero-based index, or the letters of several."""
    letters = list(ascii_uppercase[: len(choices)])
    answer = answer[0] if isinstance(answer, list) and len(answer) == 1 else answer
    text = format_as_text(answer).strip()
    if text in letters or (text.upper() in letters and text not in choices):
        letter = text.upper()
    elif text in choices and not isinstance(answer, int):
        letter = letters[choices.index(text)]
    elif text.isdecimal() and int(text) < len(choices):
        letter = letters[int(text)]
    elif (selected_letters := set(re.sub(r"[\W_]", "", text))) and selected_letters <= set(letters):
        letter = "".join(sorted(selected_letters))
    elif isinstance(answer, list):
        case.unconverted.append(f"several right choices: {text}")
        return []
    else:
        raise CellError(f"{text!r} is not one of the choices; give its letter, its text or its index from 0")
    return [name_answer_check({"type": "choice", "value": letter})]


def _build_trajectory_checks(tools: list[str]) -> Iterator[CheckDocument]:
    for check in iter_expected_call_checks([[{"name": tool} for tool in tools]]):
        yield name_imported_check("order" if check["type"] == "order" else f"calls {check['value']}", check)
