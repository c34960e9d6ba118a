"""The model of a case file."""

import datetime
import unicodedata
from functools import partial
from typing import Annotated, Any, Literal, Self, Union

from pydantic import AfterValidator, ConfigDict, Discriminator, Field, Tag, TypeAdapter, model_validator
from pydantic_core import CoreSchema, core_schema

from caselock.checks.registry import CHECK_CLASS_PATHS, load_check_class
from caselock.domain.base import Model, derive_model
from caselock.domain.case_record import BASE_KEY, FILE_KEY
from caselock.domain.config import Waivers
from caselock.domain.constants import (
    DEFAULT_PURPOSE,
    DEFAULT_STATUS,
    DEFAULT_TIER,
    CaseStatus,
    Purpose,
    Split,
    Tier,
)
from caselock.domain.field_types import Command, FileText, Pattern, PositiveCount, Text, WorkspacePath
from caselock.domain.tool_declarations import get_case_declarations, validate_declarations


def _validate_single_line(name: str) -> str:
    if name != name.strip():
        raise ValueError("starts or ends with a space; remove it")
    if not name.isprintable() and any(unicodedata.category(character) == "Cc" for character in name):
        raise ValueError("holds a line break or control character; remove it")
    return name


def _validate_iso_date(text: str) -> str:
    try:
        return datetime.date.fromisoformat(text).isoformat()
    except ValueError:
        raise ValueError(f"{text!r} is not a date; write it as YYYY-MM-DD") from None


Name = Annotated[Text, AfterValidator(_validate_single_line)]
IsoDate = Annotated[str, AfterValidator(_validate_iso_date), Field(json_schema_extra={"format": "date"})]


def _normalize_check(check_type: str, document: Any) -> dict[str, Any]:
    check: Model = derive_model(load_check_class(check_type)).__pydantic_validator__.validate_python(document)
    return check.dump_non_defaults()


class _CheckUnion:
    """The union of the built-in checks. Importing and building all of them would take 0.1 s per command."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> CoreSchema:
        choices: dict[Any, CoreSchema] = {
            name: core_schema.no_info_plain_validator_function(partial(_normalize_check, name))
            for name in CHECK_CLASS_PATHS
        }
        return core_schema.tagged_union_schema(choices, "type", serialization=core_schema.any_schema())

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: Any) -> Any:
        union: Any = Annotated[Union[*map(load_check_class, CHECK_CLASS_PATHS)], Field(discriminator="type")]
        return handler(TypeAdapter(union).core_schema)


_AnyCheck = Annotated[dict[str, Any], _CheckUnion()]


class Oracle(Model):
    """What only graders see. Keys other than `checks` belong to the suite's graders."""

    model_config = ConfigDict(extra="allow")

    checks: list[_AnyCheck] = Field(default_factory=list, description="Built-in checks; all must pass.")


class Fault(Model):
    """A tool failure that is part of the task."""

    tool: Text
    call: PositiveCount = Field(1, description="Which call of the tool fails, counting from 1.")
    error: Text = Field(description="What the agent is told, such as `timeout`.")
    when: Literal["before", "after"] = Field("before", description="Before or after the write took effect.")


class Step(Model):
    """One thing an agent does: call a tool, change the workspace, or answer and end its turn."""

    call: Text | None = Field(None, description="The tool to call.")
    args: dict[str, Any] = Field(default_factory=dict, description="The call's arguments.")
    say: str | None = Field(None, description="The answer to the user.")
    patch: FileText | None = Field(None, description="A change to the workspace, as `git diff` writes it.")

    @model_validator(mode="after")
    def _validate_single_action(self) -> Self:
        if [self.call, self.say, self.patch].count(None) != 2 or (self.args and self.call is None):
            raise ValueError('a step is {"call": TOOL, "args": {...}}, {"say": TEXT} or {"patch": DIFF}')
        return self


class ConditionalReply(Model):
    """Something that the user says only when the agent asks for it."""

    when: Pattern = Field(description="Searched for in the agent's answer, ignoring case.")
    say: Text


class UserBrief(Model):
    """A user simulated by the suite's `user` model."""

    brief: FileText = Field(description="Who the user is, wants and knows. The agent never sees it.")
    max_turns: PositiveCount = Field(10, description="How often the user may speak after the opening.")


class Workspace(Model):
    """The files that a coding task starts with."""

    folder: Text | None = Field(
        None, description="From the dataset's root or, with `revision`, the git root."
    )
    revision: str | None = Field(
        None, pattern="^[0-9a-f]{40,64}$", description="A commit of this repository."
    )
    files: dict[WorkspacePath, FileText] = Field(
        default_factory=dict, description="Written on top, as uncommitted changes."
    )
    setup: Command | None = Field(
        None, description="Run once, and its result cached. If it fails, the trial is blocked."
    )
    setup_files: list[Text] | None = Field(
        None, description="Globs of the only files that `setup` gets. Tasks in which they are equal share it."
    )
    image: Text | None = Field(
        None, pattern=r"^[^-\s]\S*$", description="Replaces `{image}` in a wrapper sandbox."
    )
    versions: Command | None = Field(
        None, description="Prints the dependencies' versions, kept with the trial."
    )

    @model_validator(mode="after")
    def _validate_file_source(self) -> Self:
        if not (self.folder or self.revision or self.files):
            raise ValueError("needs folder, revision or files")
        if self.setup_files is not None and not self.setup:
            raise ValueError("`setup_files` needs `setup`")
        return self


def _get_shape_tag(value: Any) -> str:
    return "<list>" if isinstance(value, list) else "<text>" if isinstance(value, str) else "<object>"


def _build_shape_discriminator(message: str) -> Discriminator:
    return Discriminator(_get_shape_tag, custom_error_type="shape", custom_error_message=message)


UserTurn = Annotated[
    Annotated[Text, Tag("<text>")] | Annotated[ConditionalReply, Tag("<object>")],
    _build_shape_discriminator('a turn is text, or {"when": PATTERN, "say": TEXT}'),
]
UserSpec = Annotated[
    Annotated[list[UserTurn], Tag("<list>")] | Annotated[UserBrief, Tag("<object>")],
    _build_shape_discriminator('write a list of later turns, or {"brief": TEXT}'),
]


class Source(Model):
    """Where the case came from."""

    kind: Text = Field(
        default_factory=str, description="Such as `authored`, `synthetic`, `public` or `production`."
    )
    reference: str | None = Field(None, description="A ticket, trace, document or data set.")
    date: IsoDate | None = None
    consent: str | bool | None = Field(None, description="On what basis the data may be used.")
    expiry: IsoDate | None = Field(None, description="The last day the data may be kept.")
    parent: Name | None = Field(None, description="The case that this one was derived from.")
    batch: Text | None = Field(None, description="The variants that were made, and are reviewed, together.")


def _is_file_reference(value: Any) -> bool:
    return isinstance(value, dict) and FILE_KEY in value


def _validate_opening_messages(value: dict[str, Any]) -> dict[str, Any]:
    message, history = value.get("message", ""), value.get("messages", [])
    if not (isinstance(message, str) or _is_file_reference(message)):
        raise ValueError("`message` must be text; put other data under another key")
    if (
        history != []
        and not _is_file_reference(history)
        and not (
            isinstance(history, list) and all(isinstance(turn, dict) and "role" in turn for turn in history)
        )
    ):
        raise ValueError('`messages` must be a list like [{"role": "user", "content": "..."}]')
    # A `$file` is validated when a trial's tools are built from it.
    if (declarations := get_case_declarations(value)) and not any(map(_is_file_reference, declarations)):
        validate_declarations(declarations)
    return value


class Case(Model):
    """One evaluation case: public input, initial state and hidden oracle."""

    schema_: str | None = Field(None, alias="$schema", exclude=True, description="For editors only.")
    id: Name = Field(description="Unique in the repository, ignoring case.")
    family_id: Name = Field(description="Shared by variants of one scenario; the unit of splitting.")
    split: Split | None = Field(None, description="dev tunes prompts, validation chooses, test reports.")
    description: str = ""
    input: Annotated[dict[str, Any], AfterValidator(_validate_opening_messages)] = Field(
        description="All the agent is given. `message` or `messages` opens."
    )
    initial: dict[str, Any] = Field(
        default_factory=dict, description="The world's starting state, reachable only by tools."
    )
    user: UserSpec = Field(
        default_factory=list, description="What the user says after each of the agent's answers."
    )
    faults: list[Fault] = Field(default_factory=list)
    workspace: Workspace | None = None
    oracle: Oracle = Field(default_factory=Oracle, description="Hidden from the agent.")
    reference: list[Step] = Field(default_factory=list, description="Steps known to be right.")
    purpose: Purpose = Field(DEFAULT_PURPOSE, description="Purposes are reported apart, never pooled.")
    regression: bool = Field(False, description="A solved case that must keep passing.")
    tier: Tier = Field(DEFAULT_TIER, description="Each tier includes those before it.")
    status: CaseStatus = Field(DEFAULT_STATUS, description="`uncertain` is run but not counted.")
    tags: list[Text] = Field(default_factory=list)
    difficulty: str | int | float | None = None
    weight: float = Field(1, gt=0, description="How common this situation is, relative to other cases.")
    covers: dict[str, str | list[str]] = Field(
        default_factory=dict, description="Coverage axes, such as stage and condition."
    )
    policy_version: str | None = Field(None, description="The business rules that the oracle follows.")
    source: Source | None = None
    waive: Waivers = Field(default_factory=dict)
    metadata: dict[str, Any] = Field(default_factory=dict, description="Free for your own use.")
    import_base: dict[str, list[str]] | None = Field(
        None, alias=BASE_KEY, exclude=True, description="Checksums by which `import` recognizes your edits."
    )
