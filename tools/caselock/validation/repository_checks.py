"""Findings about agents that cannot be pinned, outdated schemas, expired sources and unshared runs."""

import datetime
from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec
import pydantic

from caselock.dataset.config import build_config_finding
from caselock.dataset.loading import Dataset
from caselock.dataset.schemas import generate_schemas
from caselock.dataset.writing import open_transaction
from caselock.domain.case_record import CaseRecord
from caselock.domain.errors import CaselockError, Finding
from caselock.domain.json_text import JsonError, parse_json
from caselock.locking.agents import pin_agent_code
from caselock.storage import history
from caselock.storage.cache import compute_source_checksum, read_cache, write_cache
from caselock.storage.gitignore import find_incomplete_runs
from caselock.storage.project import PathLike, Project
from caselock.storage.runs import StoredRun
from caselock.storage.trees import Tree
from caselock.validation.families import get_field_values
from caselock.validation.findings import build_finding


def check_agents(dataset: Dataset) -> Iterator[Finding]:
    for name in dataset.config.agents:
        try:
            pin_agent_code(dataset, name)
        except CaselockError as error:
            # A job that only reviews cases need not have an agent's own package installed.
            if "no module is named" not in str(error):
                yield build_config_finding(dataset.tree, ("agents", name), str(error))


def check_generated_schemas(tree: Tree) -> Iterator[Finding]:
    for path in _find_stale_schemas(tree):
        if tree.is_file(path):
            message = "is not what this version of caselock generates; run `caselock check --fix`"
            yield Finding("error", "stale-schema", message, path)


def refresh_schemas(root: PathLike) -> list[str]:
    """Write the schemas that are stale or missing, and return their paths."""
    with open_transaction(root) as tree:
        stale = _find_stale_schemas(tree)
        tree.write(stale)
    return list(stale)


def _find_stale_schemas(tree: Tree) -> dict[str, bytes]:
    # Generating them imports every check and builds its model.
    cache_name = f"schemas-{compute_source_checksum('**/*.py'):x}-{pydantic.VERSION}"
    if not (cached := read_cache(tree.project, cache_name)):
        write_cache(tree.project, cache_name, msgspec.msgpack.encode(generate_schemas()))
    schemas = msgspec.msgpack.decode(cached, type=dict[str, bytes]) if cached else generate_schemas()
    return {path: data for path, data in schemas.items() if not _has_same_json(tree, path, data)}


def _has_same_json(tree: Tree, path: str, data: bytes) -> bool:
    with suppress(JsonError):
        return tree.is_file(path) and bool(parse_json(tree.read_file(path)) == parse_json(data))
    return False


def _get_expiry_date(case: CaseRecord) -> str | None:
    return next(iter(get_field_values(case, "source.expiry")), None) if case.may_expire else None


def is_expired(case: CaseRecord) -> bool:
    expiry = _get_expiry_date(case)
    return expiry is not None and expiry < datetime.date.today().isoformat()


def check_source_expiry(cases: Sequence[CaseRecord]) -> Iterator[Finding]:
    for case in filter(is_expired, cases):
        message = (
            f"this data expired on {_get_expiry_date(case)}; delete the case and `caselock purge` its runs, "
            "or record a renewed consent"
        )
        yield build_finding([case], ("source", "expiry"), "error", "source-expired", message)


def load_readable_runs(project: Project) -> tuple[list[StoredRun], list[Finding]]:
    """The runs whose files in git are valid, and an error for each run that is corrupted or not pushed."""
    record_paths = sorted(project.runs_directory.glob("*/run.json"))
    tracked_paths = set(history.list_tracked_files(project, "runs")) if record_paths else set()
    runs, findings = [], []
    for record_path in record_paths:
        run, path = StoredRun(project, record_path.parent.name), project.get_relative_path(record_path)
        try:
            _ = run.lock
            for scoring in run.list_scorings():
                scoring.require_statuses()
        except CaselockError as error:
            findings.append(Finding("error", "run-damaged", str(error), path))
            continue
        runs.append(run)
        if path in tracked_paths and not run.is_pushed():
            message = (
                f"the run is in git but its outputs are not; run `caselock push {run.id}` "
                "where it was made, and commit what it lists"
            )
            findings.append(Finding("error", "run-unpushed", message, path))
    return runs, [*findings, *find_incomplete_runs(project, runs)]
