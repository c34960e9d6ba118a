"""`caselock check`: all findings about a dataset, or about case files that are not written yet."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from caselock.dataset.loading import Dataset, read_dataset
from caselock.dataset.schemas import check_suite_schemas
from caselock.dataset.selection import is_runnable, select_cases
from caselock.domain.case_record import CaseRecord
from caselock.domain.constants import ALL_CASES, Selectors
from caselock.domain.errors import CaselockError, Finding
from caselock.domain.json_text import decode_text, find_field_line
from caselock.processes.parallel_map import call_in_parallel
from caselock.reporting.history import compute_exposures
from caselock.storage.project import CASES_DIRECTORY, PathLike, Project
from caselock.storage.trees import Tree, WorkingTree
from caselock.validation import (
    history_checks,
    leak_checks,
    oracle_checks,
    repository_checks,
    workspace_revisions,
)
from caselock.validation.diff.changes import diff_suites
from caselock.validation.diff.revisions import RevisionPair, read_dataset_leniently, read_revision_pair
from caselock.validation.families import build_families
from caselock.validation.findings import AppliedWaiver, WaiverSet
from caselock.validation.privacy_checks import check_privacy, find_personal_outputs
from caselock.validation.probe_cache import prestart_probe_workers
from caselock.validation.probes import run_probes
from caselock.validation.workspace_answers import find_answers_in_workspaces
lazy from caselock.runner.execution_config import Script
lazy from caselock.scoring.grading import grade_scripts


class DatasetCheckResult(Struct):
    #: The digest of the cases that could be read, and their number.
    dataset: str
    cases: int
    #: The number of cases that were fully checked: with `base`, those that the change can affect.
    examined: int
    #: The number of examined active cases without a reference, which are not proven to be solvable.
    unproven: int
    #: Errors first. Findings with the same code are in descending order of importance.
    findings: list[Finding]
    waived: list[AppliedWaiver]
    #: The generated files that `fix` rewrote.
    fixed: list[str]
    #: The dataset's root within the git repository, from which the findings' paths start.
    folder: str

    @property
    def error_count(self) -> int:
        return sum(finding.severity == "error" for finding in self.findings)


def check(
    selectors: Selectors = ALL_CASES, *, base: str | None = None, fix: bool = False, root: PathLike = "."
) -> DatasetCheckResult:
    """Check the working tree: all of it, or what has changed since its merge base with `base`."""
    project = Project.from_path(root)
    with prestart_probe_workers(project, has_changes=bool(base)):
        return _check_project(project, selectors, base, fix)


def _check_project(project: Project, selectors: Selectors, base: str | None, fix: bool) -> DatasetCheckResult:
    fixed_paths = repository_checks.refresh_schemas(project.root) if fix else []
    pair = read_revision_pair(project, base) if base else None
    if fix and base and pair and (cases := _find_cases_to_export(pair, base)):
        fixed_paths += workspace_revisions.export_revisions(project.root, cases)
        pair = read_revision_pair(project, base)
    dataset = pair.head if pair else read_dataset_leniently(WorkingTree(project))
    waivers = WaiverSet(dataset, pair.base if pair else None)
    cases = _select_affected_cases(pair) if pair else dataset.cases
    focus = {case.id for case in pair.changed_cases} if pair else None
    if selectors != ALL_CASES:
        selected_ids = _select_case_ids(dataset, selectors)
        cases = [case for case in cases if case.id in selected_ids]
        focus = selected_ids if focus is None else selected_ids & focus
    probe_findings: list[Finding] = []

    def check_repository() -> list[Finding]:
        findings = list(_iter_repository_findings(dataset, cases, pair, base, waivers))
        probe_findings.extend(run_probes(dataset, _select_gradable_cases(dataset, cases), waivers))
        # Hashed here, while the search is still running.
        _ = dataset.digest
        return findings

    # The probes mostly wait for workers, so the cases are searched meanwhile.
    repository_findings, case_findings = call_in_parallel(
        check_repository, lambda: list(_iter_case_findings(dataset, cases, focus, waivers))
    )
    findings, waived = waivers.filter_findings([*repository_findings, *case_findings, *probe_findings])
    findings.sort(key=lambda finding: finding.severity)
    return DatasetCheckResult(
        dataset=dataset.digest,
        cases=len(dataset.cases),
        examined=len(cases),
        unproven=sum(case.status == "active" and not case.has_reference for case in cases),
        findings=[_add_line_number(dataset.tree, finding) for finding in findings],
        waived=waived,
        fixed=fixed_paths,
        folder=project.subdirectory,
    )


def _select_case_ids(dataset: Dataset, selectors: Selectors) -> set[str]:
    try:
        return {case.id for case in select_cases(dataset.cases, selectors)}
    except CaselockError:
        # The selectors may name a case in a file that did not load, whose findings are then the answer.
        loaded_paths = {case.path for case in dataset.cases}
        invalid_paths = {str(finding.path) for finding in dataset.findings} - loaded_paths
        if any(path.startswith(f"{CASES_DIRECTORY}/") for path in invalid_paths):
            return set()
        raise


def _iter_repository_findings(
    dataset: Dataset,
    cases: Sequence[CaseRecord],
    pair: RevisionPair | None,
    base: str | None,
    waivers: WaiverSet,
) -> Iterator[Finding]:
    yield from dataset.findings
    yield from waivers.check_codes()
    yield from repository_checks.check_generated_schemas(dataset.tree)
    yield from repository_checks.check_agents(dataset)
    yield from repository_checks.check_source_expiry(dataset.cases)
    yield from workspace_revisions.find_unavailable_revisions(dataset, cases, pair)
    if pair and base:
        yield from workspace_revisions.find_unmerged_revisions(pair, base)
    yield from _check_splits_and_runs(dataset, pair, waivers)


def _iter_case_findings(
    dataset: Dataset, cases: Sequence[CaseRecord], focus: set[str] | None, waivers: WaiverSet
) -> Iterator[Finding]:
    yield from check_suite_schemas(dataset, cases)
    yield from check_privacy(dataset, cases)
    yield from leak_checks.check_contradictions(dataset, focus)
    yield from leak_checks.check_leaks(dataset, focus)
    yield from leak_checks.check_exposed_answers(dataset, list(filter(is_runnable, cases)), waivers)
    gradable_cases = _select_gradable_cases(dataset, cases)
    yield from oracle_checks.find_unread_keys(dataset, gradable_cases, waivers)
    yield from oracle_checks.find_misspelled_schema_keywords(gradable_cases)
    yield from find_answers_in_workspaces(dataset, gradable_cases)


def _select_gradable_cases(dataset: Dataset, cases: Sequence[CaseRecord]) -> list[CaseRecord]:
    """A case that is reported as malformed or ungraded would only be reported again, less clearly."""
    if any(finding.code == "invalid-config" for finding in dataset.findings):
        return []
    invalid_ids = {case_id for finding in dataset.findings for case_id in finding.cases}
    invalid_ids |= dataset.files.unavailable_case_ids
    return [case for case in cases if case.status == "active" and case.id not in invalid_ids]


def _find_cases_to_export(pair: RevisionPair, base: str) -> list[CaseRecord]:
    unmerged = workspace_revisions.find_unmerged_revisions(pair, base)
    findings, _ = WaiverSet(pair.head).filter_findings(unmerged)
    return [pair.head.cases_by_id[case_id] for finding in findings for case_id in finding.cases]


def _select_affected_cases(pair: RevisionPair) -> list[CaseRecord]:
    """The changed cases and those of suites whose settings, code or schema changed; all if a prompt did."""
    before, after = pair.base.config, pair.head.config
    if leak_checks.read_agent_prompts(pair.base) != leak_checks.read_agent_prompts(pair.head):
        return pair.head.cases
    suites = {
        name
        for name in before.suites | after.suites
        if (suite := after.get_suite(name)) != before.get_suite(name)
        or (suite.schema_ and pair.is_file_changed(suite.schema_))
    }
    suites.update(component.name for component in diff_suites(pair))
    changed_paths = pair.changed_case_paths
    return [case for case in pair.head.cases if case.suite in suites or case.path in changed_paths]


def _check_splits_and_runs(
    dataset: Dataset, pair: RevisionPair | None, waivers: WaiverSet
) -> Iterator[Finding]:
    families = build_families(dataset.cases)
    yield from history_checks.check_family_splits(families)
    yield from history_checks.check_missing_splits(families)
    yield from history_checks.check_group_splits(dataset)
    runs, run_findings = repository_checks.load_readable_runs(dataset.tree.project)
    yield from run_findings
    yield from find_personal_outputs(dataset, runs)
    if pair:
        yield from history_checks.check_evidence_edits(pair)
        yield from history_checks.check_regression_cases(pair)
    try:
        exposures = compute_exposures(runs, dataset.cases)
    except CaselockError as error:
        yield Finding("error", "run-damaged", str(error), "runs")
        return
    yield from history_checks.check_holdout_exposure(dataset, exposures, waivers)
    if pair:
        yield from history_checks.check_family_moves(pair, exposures, runs)


def _add_line_number(tree: Tree, finding: Finding) -> Finding:
    if finding.cases and finding.field and not finding.line and str(finding.path).startswith(CASES_DIRECTORY):
        with suppress(CaselockError):
            text = decode_text(tree.read_file(str(finding.path)))
            return replace(finding, line=find_field_line(text, finding.field.split(".")))
    return finding


class _OverlayTree(WorkingTree):
    """The working tree with `files` overlaid on it."""

    def __init__(self, project: Project, files: Mapping[str, bytes]) -> None:
        super().__init__(project)
        self._files = files

    def list_files(self, directory: str) -> list[str]:
        overlaid_paths = (path for path in self._files if path.startswith(directory + "/"))
        return sorted({*super().list_files(directory), *overlaid_paths})

    def is_file(self, path: str) -> bool:
        return path in self._files or super().is_file(path)

    def read_file(self, path: str) -> bytes:
        return self._files[path] if path in self._files else super().read_file(path)

    def read_listed_file(self, path: str) -> bytes:
        return self._files[path] if path in self._files else super().read_listed_file(path)


class DraftValidator:
    """Checks case `files` as if they were written to the working tree of `dataset`."""

    def __init__(self, dataset: Dataset, files: Mapping[str, bytes]) -> None:
        self._tree, self._config = _OverlayTree(dataset.tree.project, files), dataset.config

    @cached_property
    def _dataset(self) -> Dataset:
        return read_dataset(self._tree, self._config)

    def find_errors(self, case_ids: Collection[str]) -> dict[str, str]:
        """The first error of each of `case_ids` that `check` would reject."""
        if not case_ids:
            return {}
        dataset, requested_ids, errors = self._dataset, set(case_ids), dict[str, str]()
        waivers, focus = WaiverSet(dataset), requested_ids & dataset.cases_by_id.keys()
        cases = [dataset.cases_by_id[case_id] for case_id in sorted(focus)]
        probe_findings = run_probes(dataset, _select_gradable_cases(dataset, cases), waivers)
        findings, _ = waivers.filter_findings(
            [*_iter_case_findings(dataset, cases, focus, waivers), *probe_findings]
        )
        for finding in (*dataset.findings, *findings):
            if finding.severity == "error" or finding.code == "probe-crash":
                message = ": ".join(filter(None, (finding.field, finding.message)))
                # An error that names no case, such as a world that fails to load, applies to all.
                for case_id in requested_ids.intersection(finding.cases or requested_ids):
                    errors.setdefault(case_id, f"[{finding.code}] {message}")
        return errors

    def find_passing_cases(self, steps_by_case: Mapping[str, list[dict[str, Any]]]) -> list[str]:
        """The ids of the cases whose oracle passes their steps."""
        scripts = [Script(self._dataset.cases_by_id[name], 0, steps) for name, steps in steps_by_case.items()]
        verdicts = grade_scripts(self._dataset, scripts)
        return sorted(verdict.case for verdict in verdicts if verdict.status == "pass")
