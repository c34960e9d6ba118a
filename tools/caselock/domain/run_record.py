"""What git holds about a run and its scorings."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Literal

from pydantic import Field

from caselock.domain.base import Model
from caselock.domain.constants import STATUSES
from caselock.domain.lockfile import GraderPin, PinnedCases
from caselock.domain.trial import CaseResult, SentKind


class GateRole(Model):
    """Why a gate made a run."""

    role: Literal["baseline", "confirmation"]
    run: str = Field(description="The run that the gate judged.")
    repeats_run: str | None = Field(None, description="The run whose flipped cases a confirmation repeats.")


class RunRecord(Model):
    """`runs/<run>/run.json`: the context that a lock omits. Written once."""

    format: int
    id: str
    lock: str = Field(description="The lock's digest.")
    agent: str
    started: str = Field(description="UTC, ISO 8601.")
    commit: str | None = Field(None, description="Absent before the first commit.")
    dirty: bool = Field(False, description="Some pinned file differed from that commit.")
    libraries: dict[str, str] = Field({}, description="Versions of Python, caselock and what the code uses.")
    batch: str | None = Field(None, description="Shared by runs whose trials were interleaved.")
    sweep: str | None = Field(None, description="If `agent` is a variant, the agent that has the matrix.")
    reproduces: str | None = Field(None, description="The run that this one repeats.")
    offline_sources: list[str] = Field([], description="The runs whose recordings stood in for every model.")
    imported_from: str | None = Field(None, description="The name of the file that held the outputs.")
    source: str | None = Field(None, description="`invented` or `public`, if the import declared that.")
    personal_data: list[str] = Field([], description="Cases in whose imported outputs it was detected.")
    overrides: dict[str, float | int] = Field({}, description="The limits that replaced the configured ones.")
    gate: GateRole | None = Field(None, description="Set when a gate made this run to judge another.")
    rev: str | None = Field(None, description="The revision that was run in place of the working tree.")
    cases_at: str | None = Field(None, description="The revision that the cases were taken from.")
    bisect: str | None = Field(None, description="The case, when `bisect` made this run.")

    def matches_agents(self, names: Collection[str]) -> bool:
        """Whether `names` is empty, or has the run's agent or the one that it is a variant of."""
        return not names or self.agent in names or self.sweep in names

    @property
    def is_auxiliary(self) -> bool:
        """Whether a gate or a bisection made this run, of older code or of a subset of the cases."""
        return bool(self.gate or self.bisect)

    @property
    def is_working_tree_run(self) -> bool:
        """Whether it measured the agent as it was when the run started, so that its order has a meaning."""
        return not (self.is_auxiliary or self.rev or self.reproduces)


class StatusCounts(Model):
    """Every planned trial has exactly one status."""

    planned: int
    pass_: int = Field(alias="pass")
    scored: int = Field(0, exclude_if=lambda count: not count)
    fail: int
    critical: int
    uncertain: int
    blocked: int
    grader_error: int
    not_run: int
    metric_only: int = Field(
        0,
        exclude_if=lambda count: not count,
        description="Not a status: the trials that are in no pass rate.",
    )

    @property
    def has_pass_rate(self) -> bool:
        return self.metric_only < self.planned or not self.planned

    @property
    def incomplete_count(self) -> int:
        return self.blocked + self.grader_error + self.not_run


def count_statuses(results: Sequence[CaseResult]) -> StatusCounts:
    counts = Counter(status for result in results for status in result.statuses)
    metric_only = sum(len(result.statuses) for result in results if result.metric_only)
    return StatusCounts(
        planned=counts.total(), metric_only=metric_only, **{status: counts[status] for status in STATUSES}
    )


class CallLocation(Model):
    """A model call in the raw outputs."""

    case: str
    repeat: int
    index: int


class SentValue(Model):
    label: str = Field(description="A model's name, or the value with a digest in place of any long text.")
    trials: int
    first_call: CallLocation | None = Field(None, description="Absent if only one test family had it.")


class SentValues(Model):
    """The distinct models, system prompts, tool schemas or parameters in an agent's requests."""

    count: int
    digest: str = Field(description="Of all their labels.")
    values: list[SentValue] = Field(description="The first ten.")


class ModelUsage(Model):
    """The sum of the calls to one model, from which a price that is configured later gives their cost."""

    model: str | None = None
    requested_model: str | None = Field(None, description="The name in the requests, if it differs.")
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0
    cost: float | None = None


class Totals(Model):
    """Sums over every stored attempt, so that reports need no raw outputs."""

    attempts: int = 0
    retried: int = Field(0, description="Attempts that a later one superseded.")
    reused: int = Field(0, description="Attempts copied from another run.")
    model_calls: int = Field(0, description="The calls that were answered, to the agent or a simulated user.")
    saved_calls: int = Field(0, description="The part of `model_calls` that an earlier run had paid for.")
    grader_calls: int = Field(0, description="The verdicts for which a grader or the judge called a model.")
    sent: dict[SentKind, SentValues] = {}
    unrecorded_traffic: dict[str, int] = Field(
        {}, description="Attempts with model calls that were not recorded."
    )
    served_models: list[str] = []
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = Field(
        None, description="Of the agent's model calls. Absent unless all are reported and priced."
    )
    incomplete_usage: int = Field(
        0, description="Attempts that did not report all their usage. If any, the sums are lower bounds."
    )
    min_cost: float | None = Field(None, description="The lower bound that then replaces `cost`.")
    user_cost: float | None = Field(None, description="Of the simulated user's model calls.")
    prices: dict[str, str] = Field({}, description="The price that was applied to each model.")
    usage: list[ModelUsage] = Field([], description="Of the agent, by model. Empty in format 1.")
    user_usage: list[ModelUsage] = Field([], description="Of the simulated user, likewise.")
    seconds: dict[str, float] = Field(
        {}, description="The median, 95th percentile and sum of attempts' times."
    )
    idle_worlds: list[str] = Field([], description="Suites whose world received no call in the whole run.")
    problems: dict[str, int] = Field({}, description="The most common reasons for having no result.")
    variables: dict[str, str | None] = Field(
        {}, description="Fingerprints of the environment variables that the agent and worlds depended on."
    )
    grader_variables: dict[str, str | None] = Field({}, description="Likewise for the graders.")
    libraries: dict[str, str] = Field(
        {}, description="Versions of the libraries that the agent and worlds imported, and no pin lists."
    )
    grader_libraries: dict[str, str] = Field({}, description="Likewise for the graders.")

    @property
    def has_copied_outputs(self) -> bool:
        """Whether trials or model responses came from an earlier run, and so are not new samples."""
        return bool(self.reused or self.saved_calls)


class ScoringRecord(Model):
    """`runs/<run>/scorings/<id>/scoring.json`: one set of verdicts, and what produced it."""

    format: int
    id: str
    created: str = Field(description="UTC, ISO 8601.")
    origin: Literal["graders", "imported", "labels"]
    counts: StatusCounts
    totals: Totals
    graders: dict[str, GraderPin] = Field(description="By suite. Empty unless the origin is `graders`.")
    oracles: PinnedCases | None = Field(None, description="The cases whose oracle is not the lock's.")
    outputs: list[str] = Field(description="The segments that were graded. Their names hold their digests.")
    evidence: str = Field(description="The file of verdicts with their reasons, named likewise.")
    statuses: str = Field(description="The digest of statuses.jsonl.")
