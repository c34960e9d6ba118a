"""Plain rows: CSV and JSON Lines, and the datasets of OpenAI Evals, LangSmith and Langfuse."""

import json
import unicodedata
from collections.abc import Iterable
from typing import Any

import msgspec

from caselock.domain.case_record import BASE_KEY
from caselock.domain.errors import CaselockError, format_names
from caselock.domain.json_text import parse_json_container, parse_json_text
from caselock.domain.trial import Message, Trial
from caselock.formats.cells import CellError, format_as_text, is_empty, parse_list, parse_typed_cell
from caselock.formats.chat_messages import (
    count_opening_messages,
    get_opening_messages,
    is_conversation,
    is_transcript,
    normalize_messages,
    parse_transcript,
)
from caselock.formats.column_mapping import RowConverter, convert_case_rows, map_rows, unwrap_answer
from caselock.formats.columns import RUN_COLUMNS, resolve_mapping
from caselock.formats.converted import (
    CaseConversion,
    ConvertedCase,
    ConvertedTrial,
    ExportCase,
    Format,
    ImportFile,
    Reader,
    RunConversion,
    Writer,
    convert_score,
    extract_task,
)
from caselock.formats.expected_answers import AnswerConverter, extract_expected_answer
from caselock.tables.rows import Row, RowSet
from caselock.tables.spreadsheets import format_csv

MAX_EXCEL_CELL_CHARS = 32_767
_LEADING_COLUMNS = ("id", "suite", "family_id", "split", "input.message", "answer")


def _unquote_cell(cell: str) -> Any:
    """Langfuse's CSV export encodes every cell as JSON."""
    try:
        return parse_json_text(cell) if cell == "null" or cell.startswith('"') else cell
    except ValueError:
        return cell


def _convert_langfuse_rows(file: ImportFile) -> CaseConversion:
    if (rows := file.rows).header:
        rows.rows = [{column: _unquote_cell(cell) for column, cell in row.items()} for row in rows.rows]
    return convert_case_rows(file)


def _convert_output_rows(file: ImportFile) -> RunConversion:
    rows, options = file.rows, file.options
    mapping = resolve_mapping(rows, options, for_run=True)
    _require_output_columns(rows, mapping)
    converter = RowConverter(rows, mapping, options, has_transcripts=True)
    trial_getters = [
        item for item in converter.getters.items() if item[0] in (*RUN_COLUMNS, "input.messages")
    ]

    def convert_row(row: Row, location: str) -> ConvertedTrial:
        values = {name: get(row) for name, get in trial_getters}
        case = converter.convert_row(row, location)
        trial = _build_row_trial(case, values.get("input.messages"), values.get("output"))
        if not trial.output and not is_empty(error := values.get("error")):
            trial.ending, trial.error = "blocked", format_as_text(error)
        converted = ConvertedTrial(case, trial)
        if not is_empty(score := values.get("verdict")):
            converted.verdict = convert_score(mapping["verdict"], score)
        if "repeat" in values and not is_empty(repeat := parse_typed_cell(values["repeat"])):
            if type(repeat) is not int:
                raise CellError(f"column {mapping['repeat']}: {repeat!r} is not a whole number")
            converted.source_repeat = repeat
        return converted

    trials = map_rows(rows, convert_row)
    # Where a file holds several models' outputs, as in `gpt.solution`, the column names the model.
    keys = rows.resolve_column_path(mapping["output"]) if "output" in mapping else []
    agent = keys[0] if len(keys) > 1 and rows.find_column(*RUN_COLUMNS["output"]) != keys[0] else None
    return RunConversion([], mapping, list(converter.iter_notes()), trials=trials, agent=agent)


def _require_output_columns(rows: RowSet, mapping: dict[str, str]) -> None:
    columns = f"Its columns are: {format_names(rows.columns, 20)}."
    if "output" not in mapping and "input.messages" not in mapping:
        raise CaselockError(
            f"No column of {rows.path} is recognized as the output. {columns} "
            "Name it, as in --map output=COLUMN, or --map output=COLUMN.KEY for a value inside one."
        )
    if not any(field.split(".")[0] in ("id", "input") for field in mapping):
        raise CaselockError(
            f"No column of {rows.path} says which case a row answers. {columns} "
            "Name one, as in --map id=COLUMN or --map input.message=COLUMN."
        )


def _build_row_trial(case: ConvertedCase, chat: Any, output: Any) -> Trial:
    """`chat` is either the whole transcript or only the prompt that `output` answers."""
    messages: list[Message] = [] if is_empty(chat) else normalize_messages(parse_json_container(chat))
    if has_transcript := is_transcript(messages):
        opening = count_opening_messages(messages)
        if user_turns := [message["content"] for message in messages[opening:] if message["role"] == "user"]:
            case.fields["user"] = user_turns
    else:
        messages = get_opening_messages(extract_task(case).get("input", {})) if case.fields else []
        opening = len(messages)
    turns = parse_json_container(output)
    if is_conversation(turns) and is_transcript(output_messages := normalize_messages(turns)):
        messages, has_transcript = messages + output_messages[count_opening_messages(output_messages) :], True
    elif not is_empty(output):
        answer = {"role": "assistant", "content": format_as_text(unwrap_answer(output))}
        messages += [] if messages[-1:] == [answer] else [answer]
    trial = parse_transcript(messages, opening)
    trial.unrecorded = [] if has_transcript else ["calls"]
    return trial


def encode_json_lines(rows: Iterable[Any]) -> str:
    return msgspec.json.Encoder().encode_lines(rows).decode()


def _serialize_jsonl(cases: list[ExportCase], notes: list[str]) -> str:
    rows = ({"id": case.document["id"], "suite": case.suite} | case.document for case in cases)
    return encode_json_lines(rows)


def _serialize_csv(cases: list[ExportCase], notes: list[str]) -> str:
    rows = [_build_csv_row(case) for case in cases]
    column_names = sorted(dict.fromkeys(column for row in rows for column in row), key=BASE_KEY.__eq__)
    leading_columns = [column for column in _LEADING_COLUMNS if column in column_names]
    columns = list(dict.fromkeys(leading_columns + column_names))
    if oversized_ids := [row["id"] for row in rows if max(map(len, row.values())) > MAX_EXCEL_CELL_CHARS]:
        notes.append(
            f"Excel truncates a cell at {MAX_EXCEL_CELL_CHARS:,} characters; "
            f"do not save {format_names(oversized_ids)} from it."
        )
    return format_csv([columns, *([row.get(column, "") for column in columns] for row in rows)])


def _build_csv_row(case: ExportCase) -> dict[str, str]:
    """The message and the answer get separate columns if importing them yields the same case."""
    values: dict[str, Any] = {"suite": case.suite} | case.document
    other_inputs = dict(values["input"])
    if _can_round_trip(message := other_inputs.get("message")):
        del other_inputs["message"]
        values |= {"input.message": message, "input": other_inputs or None}
    if (answer := _extract_plain_answer(case)) is not None:
        other_oracles = {key: value for key, value in values["oracle"].items() if key != "checks"}
        values |= {"answer": answer, "oracle": other_oracles or None}
    if (tags := values.get("tags")) and parse_list(", ".join(tags)) == tags:
        values["tags"] = ", ".join(tags)
    return {column: _encode_csv_cell(value) for column, value in values.items() if value is not None}


def _can_round_trip(text: Any) -> bool:
    is_plain = isinstance(text, str) and "\r" not in text
    return is_plain and unicodedata.normalize("NFC", text.strip()) == text != ""


def _extract_plain_answer(case: ExportCase) -> str | None:
    if len(case.checks) != 1 or (answer := extract_expected_answer(case.checks[0])) is None:
        return None
    text = format_as_text(answer)
    try:
        return text if _can_round_trip(text) and AnswerConverter().build_checks(text) == case.checks else None
    except CellError:
        return None


def _encode_csv_cell(value: Any) -> str:
    text = format_as_text(value)
    return text if isinstance(value, str) or unicodedata.is_normalized("NFC", text) else json.dumps(value)


ROWS = Format(
    Reader(convert_case_rows, accepts_mapping=True), Reader(_convert_output_rows, accepts_mapping=True)
)
JSONL = Format(writer=Writer(_serialize_jsonl, (".jsonl",), is_lossless=True))
CSV = Format(writer=Writer(_serialize_csv, (".csv",), is_lossless=True))
# These tools' datasets are rows, each with one column name that identifies it.
OPENAI_EVALS = Format(Reader(convert_case_rows, lambda rows: "ideal" in rows.columns, accepts_mapping=True))
LANGSMITH = Format(Reader(convert_case_rows, lambda rows: "inputs" in rows.columns, accepts_mapping=True))
LANGFUSE = Format(
    Reader(_convert_langfuse_rows, lambda rows: "expectedOutput" in rows.columns, accepts_mapping=True)
)
