"""From one case file to its record, or to its validation errors."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import batched, starmap
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from caselock.domain.case_record import CaseRecord
from caselock.domain.config import PRODUCTION, SYNTHETIC
from caselock.domain.errors import Finding, InvalidFilesError, suggest_name
from caselock.domain.json_paths import FieldPath
from caselock.domain.json_text import JsonError, decode_text, find_field_line, parse_json
from caselock.storage.case_records import build_record
lazy from caselock.dataset.case import Case
lazy from caselock.domain.base import build_normalizer

_EXPECTED_TYPE_DESCRIPTIONS = {
    "string_type": "text in double quotes",
    "bool_type": "true or false, without quotes",
    "int_type": "a number, without quotes",
    "float_type": "a number, without quotes",
    "list_type": "a list, in [ ]",
    "dict_type": "an object, in { }",
    "model_type": "an object, in { }",
    "model_attributes_type": "an object, in { }",
}

MAX_CASE_BYTES = 4 * 2**20
#: Running each stage on this many cases in turn keeps its code in the CPU's caches, which saves a fifth.
_STAGE_SIZE = 32


class FieldProblem(NamedTuple):
    path: FieldPath
    code: str
    message: str


_UNENCODABLE_PROBLEM = FieldProblem(
    (), "invalid-value", "holds a number too large for JSON; write it as text"
)


def format_field_path(path: Sequence[str | int]) -> str:
    """Such as `oracle.checks[0].value`."""
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")


def convert_validation_error(
    error: ValidationError, document: Any, model: type[BaseModel]
) -> Iterator[FieldProblem]:
    """One problem per field, even where pydantic tried each member of a union."""
    seen_paths: set[FieldPath] = set()
    for details in error.errors(include_url=False):
        path = _get_document_path(details, document)
        if path not in seen_paths:
            seen_paths.add(path)
            code = {"extra_forbidden": "unknown-key", "missing": "missing-key"}.get(details["type"])
            yield FieldProblem(path, code or "invalid-value", _format_validation_message(details, model))


def _get_document_path(details: ErrorDetails, document: Any) -> FieldPath:
    """The error's location without the names that pydantic gives to the members of unions."""
    path: list[str | int] = []
    for key in details["loc"]:
        is_index = isinstance(document, list) and type(key) is int
        if is_index or (isinstance(document, dict) and key in document):
            path.append(key)
            document = document[key]
    return (*path, details["loc"][-1]) if details["type"] == "missing" else tuple(path)


def _format_validation_message(details: ErrorDetails, model: type[BaseModel]) -> str:
    kind, value, context = details["type"], details["input"], details.get("ctx", {})
    if kind == "extra_forbidden":
        key = str(details["loc"][-1])
        return f"unknown key. {suggest_name(key, _find_allowed_keys(model, details['loc'][:-1]))}"
    if kind == "missing":
        return "is required; add it"
    if kind == "union_tag_not_found":
        return f"needs a {context['discriminator']} key"
    if kind in ("union_tag_invalid", "literal_error"):
        tag = str(context.get("tag", value))
        choices = str(context.get("expected_tags") or context["expected"]).split("'")[1::2]
        return f"{tag!r} is not allowed. {suggest_name(tag, choices)}"
    if kind in _EXPECTED_TYPE_DESCRIPTIONS:
        text = json.dumps(value, ensure_ascii=False, default=str)
        excerpt = text if len(text) <= 40 else text[:39] + "…"
        return f"must be {_EXPECTED_TYPE_DESCRIPTIONS[kind]}; found {excerpt}"
    if kind in ("string_too_short", "too_short") and not value:
        return "must not be empty"
    return details["msg"].removeprefix("Value error, ").replace("Input should", "must")


@cache
def _get_model_schema(model: type[BaseModel]) -> dict[str, Any]:
    return model.model_json_schema()


def _find_allowed_keys(model: type[BaseModel], location: FieldPath) -> set[str]:
    """The keys that the model allows at a location, read from its JSON Schema."""
    definitions = _get_model_schema(model).get("$defs", {})

    def iter_alternatives(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if "$ref" in schema:
            yield from iter_alternatives(definitions[schema["$ref"].rpartition("/")[2]])
        elif members := schema.get("anyOf") or schema.get("oneOf"):
            for member in members:
                yield from iter_alternatives(member)
        else:
            yield schema

    def iter_children(schema: dict[str, Any], key: str | int) -> Iterator[dict[str, Any]]:
        properties = schema.get("properties", {})
        tag = properties.get("type", {})
        # A check's tag is its `type`. An agent's is a required key, which pydantic reports as <key>.
        # A member of an untagged union is reported by its class name, which is the schema's title.
        tags = (tag.get("const"), *tag.get("enum", ()), *(f"<{name}>" for name in schema.get("required", ())))
        child = properties.get(key) or schema.get("items") or schema.get("additionalProperties")
        if key in tags or key == schema.get("title"):
            yield schema
        elif isinstance(child, dict):
            yield from iter_alternatives(child)

    schemas = list(iter_alternatives(_get_model_schema(model)))
    for key in location:
        schemas = [child for schema in schemas for child in iter_children(schema, key)]
    return {name for schema in schemas for name in schema.get("properties", {})}


def parse_case(path: str, data: bytes) -> CaseRecord:
    """Raises `InvalidFilesError`. In the record, each `$file` still holds a path."""
    [result] = parse_cases([(path, data)])
    if isinstance(result, list):
        raise InvalidFilesError(result)
    return result


def parse_cases(files: Iterable[tuple[str, bytes]]) -> Iterator[CaseRecord | list[Finding]]:
    """For each path and content, the record or the errors."""
    for batch in batched(files, _STAGE_SIZE, strict=False):
        documents = list(starmap(_decode_case, batch))
        results = validate_cases([document for document in documents if not isinstance(document, Finding)])
        for (path, data), document in zip(batch, documents, strict=True):
            if isinstance(document, Finding):
                yield [document]
            elif isinstance(result := next(results), CaseRecord):
                yield result
            else:
                case_id = document.get("id") if isinstance(document, dict) else None
                yield locate_problems(result, path, data, case_id if isinstance(case_id, str) else None)


def _decode_case(path: str, data: bytes) -> Any:
    """The JSON value, or a `Finding`."""
    if len(data) > MAX_CASE_BYTES:
        message = (
            f'over the limit of {MAX_CASE_BYTES >> 20} MB a case; move large data to a {{"$file": PATH}}'
        )
        return Finding("error", "too-large", message, path)
    try:
        return parse_json(data)
    except JsonError as error:
        return Finding("error", "invalid-json", str(error), path, line=error.line)


def validate_case(document: Any) -> CaseRecord | list[FieldProblem]:
    return next(validate_cases([document]))


def validate_cases(documents: Iterable[Any]) -> Iterator[CaseRecord | list[FieldProblem]]:
    for batch in batched(documents, _STAGE_SIZE, strict=False):
        results = list(map(_normalize_case, batch))
        yield from [result if isinstance(result, list) else _try_build_record(result) for result in results]


def _normalize_case(document: Any) -> dict[str, Any] | list[FieldProblem]:
    if isinstance(document, list):
        message = "a file holds one case; load a list with `caselock import`"
        return [FieldProblem((), "invalid-value", message)]
    try:
        return build_normalizer(Case)(document)
    except ValidationError as error:
        return list(convert_validation_error(error, document, Case))
    except ValueError:
        return [_UNENCODABLE_PROBLEM]


def _try_build_record(document: dict[str, Any]) -> CaseRecord | list[FieldProblem]:
    try:
        return build_record(document)
    except ValueError:
        return [_UNENCODABLE_PROBLEM]


def locate_problems(
    problems: Iterable[FieldProblem], path: str, data: bytes, case_id: str | None
) -> list[Finding]:
    """Convert `problems` to errors with the line and field of each in the case file `data`."""
    text, cases = decode_text(data), (case_id,) if case_id else ()
    findings = []
    for field_path, code, message in problems:
        line, field = find_field_line(text, field_path), format_field_path(field_path) or None
        findings.append(Finding("error", code, message, path, cases, line, field))
    return findings


class Provenance(Struct, frozen=True, gc=False):
    kind: str = ""
    consent: str | bool | None = None
    expiry: str | None = None
    parent: str | None = None
    batch: str | None = None

    @property
    def is_production(self) -> bool:
        """A variant of a production case carries its parent's consent, and its text."""
        return self.kind == PRODUCTION or (self.kind == SYNTHETIC and bool(self.parent and self.consent))


class _SourceEnvelope(Struct, gc=False):
    source: Provenance = Provenance()


_decode_source_envelope = msgspec.json.Decoder(_SourceEnvelope).decode


def read_provenance(case: CaseRecord) -> Provenance:
    return _decode_source_envelope(case.rest).source
