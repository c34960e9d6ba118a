"""Building findings, and applying the waivers that accept them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from msgspec import Struct

from caselock.dataset.config import build_config_finding
from caselock.dataset.loading import Dataset
from caselock.dataset.parsing import format_field_path
from caselock.domain.case_record import CaseRecord
from caselock.domain.errors import Finding, format_names, suggest_name
from caselock.domain.json_paths import FieldPath

Severity = Literal["error", "warning"]

#: Findings about a relation between cases.
RELATIONAL_CODES = frozenset({"duplicate", "twin", "look-alike", "contradiction"})
#: A waiver of these applies only to the change that adds it; otherwise it would cover all later changes.
PER_CHANGE_CODES = frozenset(
    {"family-moved", "regression-removed", "regression-weakened", "regression-changed"}
)
WAIVABLE_CODES = RELATIONAL_CODES | PER_CHANGE_CODES | {
    "split-missing", "group-split", "exposed-test", "worn-holdout", "answer-exposed",
    "reference-fails", "trivial-pass", "echo-pass", "probe-crash", "reference-score", "trivial-score",
    "suite-schema", "unknown-tool", "unknown-state-key", "unobservable", "unread-oracle-key",
    "personal-data", "secret", "source-expired", "revision-unmerged", "answer-in-workspace",
}  # fmt: skip


def build_finding(
    cases: Sequence[CaseRecord], field: FieldPath, severity: Severity, code: str, message: str
) -> Finding:
    """A finding at `field` of the first of `cases`. `check` adds the line number."""
    ids = tuple(case.id for case in cases)
    return Finding(severity, code, message, cases[0].path, ids, field=format_field_path(field) or None)


def format_case_ids(cases: Sequence[CaseRecord]) -> str:
    return format_names([case.id for case in cases])


class AppliedWaiver(Struct):
    code: str
    reason: str
    cases: list[str]


class WaiverSet:
    def __init__(self, dataset: Dataset, base: Dataset | None = None) -> None:
        self._dataset, self._base = dataset, base

    def get_reason(self, code: str, case: CaseRecord) -> str | None:
        reasons = _get_waiver_reasons(self._dataset, code, case)
        if code in PER_CHANGE_CODES and self._base:
            base_reasons = _get_waiver_reasons(self._base, code, self._base.cases_by_id.get(case.id, case))
            reasons = [reason for reason in reasons if reason not in base_reasons]
        return next(iter(reasons), None)

    def is_waived(self, code: str, cases: Sequence[CaseRecord]) -> bool:
        """A relational finding is waived if under two families remain unwaived; any other if no case does."""
        unwaived = [case for case in cases if not self.get_reason(code, case)]
        if len(unwaived) == len(cases) or code not in RELATIONAL_CODES:
            return bool(cases) and not unwaived
        return len({case.id if code == "contradiction" else case.family_id for case in unwaived}) < 2

    def filter_findings(self, findings: Iterable[Finding]) -> tuple[list[Finding], list[AppliedWaiver]]:
        """The findings that are not waived, and the waivers that were applied."""
        unwaived, applied = [], dict[tuple[str, str], dict[str, None]]()
        for finding in findings:
            cases = self._get_finding_cases(finding) if finding.code in WAIVABLE_CODES else []
            if not self.is_waived(finding.code, cases):
                unwaived.append(finding)
                continue
            for case in cases:
                if reason := self.get_reason(finding.code, case):
                    applied.setdefault((finding.code, reason), {})[case.id] = None
        return unwaived, [AppliedWaiver(code, reason, list(ids)) for (code, reason), ids in applied.items()]

    def partition_cases(self, code: str, cases: Iterable[CaseRecord]) -> list[list[CaseRecord]]:
        """Split the cases of a grouped finding into those that do not waive `code` and those that do."""
        groups: tuple[list[CaseRecord], ...] = ([], [])
        for case in cases:
            groups[bool(self.get_reason(code, case))].append(case)
        return list(filter(None, groups))

    def _get_finding_cases(self, finding: Finding) -> list[CaseRecord]:
        head, base = self._dataset.cases_by_id, self._base.cases_by_id if self._base else {}
        return [case for case_id in finding.cases if (case := head.get(case_id) or base.get(case_id))]

    def check_codes(self) -> Iterator[Finding]:
        """A waiver with a mistyped code would have no effect."""
        for case in self._dataset.cases:
            for code in case.waive or ():
                if code not in WAIVABLE_CODES:
                    message = _format_unwaivable_message(code)
                    yield build_finding([case], ("waive", code), "error", "invalid-waiver", message)
        for name, suite in self._dataset.config.suites.items():
            for code in sorted(suite.waive.keys() - WAIVABLE_CODES):
                message = _format_unwaivable_message(code)
                yield build_config_finding(self._dataset.tree, ("suites", name, "waive", code), message)


def _get_waiver_reasons(dataset: Dataset, code: str, case: CaseRecord) -> list[str]:
    suite = dataset.config.suites.get(case.suite)
    return [
        source.waive[code] for source in (case, suite) if source and source.waive and source.waive.get(code)
    ]


def _format_unwaivable_message(code: str) -> str:
    return f"{code!r} is not a finding that can be waived. {suggest_name(code, WAIVABLE_CODES)}"
