"""What checks and graders receive (a stored trial, the judge and the sandbox), and what a check returns."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from caselock.domain.pin_settings import WorldSettings
from caselock.domain.reasoning import remove_message_reasoning, remove_output_reasoning
from caselock.domain.state import apply_changes, wrap_copy_on_write
from caselock.domain.tool_declarations import list_parameter_names
from caselock.domain.trial import (
    Call,
    Change,
    Judgment,
    Message,
    Metric,
    Patch,
    Trial,
    Usage,
    is_usage_complete,
)

#: A string literal, a keyword argument or an annotated field.
_KEY_IN_SOURCE = re.compile(r"""["']([\w .-]+)(?=["'])|(?<!\w)(\w+)=(?!=)|^ +(\w+): """, re.MULTILINE)


class WorldInterface(Struct):
    """The default value describes a trial without a world, in which no call or state is observed."""

    #: Parameter names by tool name.
    tools: dict[str, list[str]] = {}
    has_state: bool = False
    #: Keys that the world's source code can add to the state.
    source_keys: frozenset[str] = frozenset()


def extract_source_keys(files: Mapping[str, bytes]) -> frozenset[str]:
    """The names that the Python files among `files` could use as keys of a JSON object."""
    sources = (data.decode(errors="replace") for path, data in files.items() if path.endswith(".py"))
    return frozenset("".join(groups) for source in sources for groups in _KEY_IN_SOURCE.findall(source))


def build_world_interface(settings: WorldSettings, files: Mapping[str, bytes]) -> WorldInterface:
    """`settings` and `files` are those of the world's pin."""
    return WorldInterface(
        list_parameter_names(settings.tools), bool(settings.entry), extract_source_keys(files)
    )


class CheckOutcome(NamedTuple):
    """The result of a built-in check, before `negate` is applied."""

    #: None if the check cannot decide.
    is_satisfied: bool | None
    #: States the fact, in words that are true whether or not the check is negated.
    reason: str
    evidence: Any = None
    judgment: Judgment | None = None
    #: False if the subject could not be read. The check may then fail, but `negate` cannot make it pass.
    is_readable: bool = True
    #: Numbers to report beside the status, by name. `negate` does not apply to them.
    metrics: Mapping[str, Metric] = {}


class JudgeCriteria(NamedTuple):
    text: str
    #: If set, the judge gives a score in this range, which becomes the outcome's metric `score`.
    scale: tuple[float, float] | None = None


ReportedStatus = Literal["passed", "failed", "skipped"]


class CommandRequest(NamedTuple):
    """A command to run in a fresh copy of the workspace."""

    command: Sequence[str]
    #: Written on top of the workspace, by path.
    files: Mapping[str, Any]
    #: Changes to these, and to `files`, are not applied.
    protected_globs: Sequence[str]
    patches: Sequence[str]
    #: It is the same for every trial of the case, so a worker runs it once.
    is_shared: bool = False


class CommandOutcome(NamedTuple):
    #: None if the command timed out or exceeded an output limit.
    exit_code: int | None
    #: The end of its standard output and standard error.
    output: str
    #: How it ended, such as "timed out".
    description: str
    #: Why the command, or a program that it needs, did not start.
    start_error: str | None
    #: The message of the last exception in its output.
    error: str | None
    #: By name, from the test runner's report.
    tests: Mapping[str, ReportedStatus]
    #: The paths whose changes were not applied.
    excluded_paths: list[str]


class NotRecordedError(Exception):
    """The subject of a check was not observed in this trial."""


class StoredTrialView:
    """Implements `caselock.TrialView`. Each property is a copy-on-write view, built on first access."""

    def __init__(
        self,
        trial: Trial,
        task: dict[str, Any],
        judge: Callable[[JudgeCriteria], CheckOutcome],
        run_sandboxed_command: Callable[..., CommandOutcome],
        world: WorldInterface | None = None,
        has_judge: bool = False,
        reference_patches: Sequence[str] = (),
    ) -> None:
        if world and (trial.added_tools or trial.has_captured_state):
            has_state = world.has_state or trial.has_captured_state
            world = replace(world, tools=world.tools | trial.added_tools, has_state=has_state)
        #: None for an imported trial, whose world is unknown.
        self.world = world
        self._judge = judge
        self._has_judge = has_judge
        #: Set only for a case with a `tests` check.
        self.reference_patches = reference_patches
        self.raw_output = trial.output
        self._trial, self._task, self._run_sandboxed_command = trial, task, run_sandboxed_command
        self.output, self.seconds = remove_output_reasoning(trial), trial.seconds
        self.patch = trial.patch and replace(trial.patch, lines=dict(trial.patch.lines))
        #: Set if `calls` are those that the app's model requested of the app's own tools.
        self.app_tools = trial.app_tools

    def judge(self, criteria: str, scale: tuple[float, float] | None = None) -> CheckOutcome:
        """Ask the judge whether the trial meets `criteria` or, with `scale`, how well."""
        return self._judge(JudgeCriteria(criteria, scale))

    def defer_to_judge(self, outcome: CheckOutcome, criteria: str) -> CheckOutcome:
        """The judge's decision on `criteria` if `outcome` is undecided and a judge is configured."""
        if outcome.is_satisfied is not None or not self._has_judge:
            return outcome
        return self.judge(criteria)._replace(evidence=outcome.reason)

    def _require_recorded(self, part: str) -> None:
        if part in self._trial.unrecorded and (traffic := self._trial.unrecorded_traffic):
            raise NotRecordedError(f"the trial's {part} are incomplete: {traffic} was not recorded")
        if part in self._trial.unrecorded:
            raise NotRecordedError(
                f"the trial's {part} could not be recorded, or was not in the imported file"
            )

    def require_patch(self) -> Patch:
        if self.patch is None:
            reason = "no patch was recorded: the trial ran in no `workspace`, or did not finish"
            raise NotRecordedError(reason)
        return self.patch

    def run_command(self, request: CommandRequest) -> CommandOutcome:
        return self._run_sandboxed_command(self._task["workspace"], request)

    @cached_property
    def workspace(self) -> dict[str, Any] | None:
        workspace: dict[str, Any] | None = wrap_copy_on_write(self._task.get("workspace"))
        return workspace

    @cached_property
    def attachments(self) -> dict[str, bytes]:
        return dict(self._trial.attachments)

    @property
    def usage_complete(self) -> bool:
        return is_usage_complete(self._trial)

    @cached_property
    def input(self) -> dict[str, Any]:
        return apply_changes(self._task.get("input", {}), [])

    @cached_property
    def question(self) -> str:
        """The text of the user's messages. An imported trial may have it only in `input.message`."""
        contents = [message.get("content") for message in self._trial.messages if message["role"] == "user"]
        parts = (
            part
            for content in contents or [self._task.get("input", {}).get("message")]
            for part in (content if isinstance(content, list) else [content])
        )
        texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
        return "\n".join(text for text in texts if isinstance(text, str))

    @cached_property
    def initial(self) -> dict[str, Any]:
        return apply_changes(self._task.get("initial", {}), self._trial.setup_changes)

    @cached_property
    def state(self) -> dict[str, Any]:
        self._require_recorded("state")
        return apply_changes(
            self._task.get("initial", {}), [*self._trial.setup_changes, *self._trial.changes]
        )

    @cached_property
    def messages(self) -> list[Message]:
        return [wrap_copy_on_write(remove_message_reasoning(message)) for message in self._trial.messages]

    @cached_property
    def calls(self) -> list[Call]:
        self._require_recorded("calls")
        return [
            replace(call, args=wrap_copy_on_write(call.args), result=wrap_copy_on_write(call.result))
            for call in self._trial.calls
        ]

    @cached_property
    def changes(self) -> list[Change]:
        self._require_recorded("state")
        return [Change(list(change.path), wrap_copy_on_write(change.value)) for change in self._trial.changes]

    @cached_property
    def usage(self) -> list[Usage]:
        return [replace(usage) for usage in self._trial.usage]
