"""Plan an import: each row's case id, family, `source.kind` and file content. No file is written here."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

from msgspec import Struct
from rfc8785 import FloatDomainError

from caselock.dataset.loading import Dataset
from caselock.dataset.parsing import MAX_CASE_BYTES, format_field_path, read_provenance, validate_cases
from caselock.dataset.twins import compute_twin_key
from caselock.dataset.writing import CasePathAllocator, FileContent, encode_case_file
from caselock.domain.case_record import BASE_KEY, CaseRecord
from caselock.domain.config import DECLARED_KINDS, IMPORTED, PRODUCTION, PUBLIC, SYNTHETIC
from caselock.domain.digests import is_json_equal
from caselock.domain.errors import (
    CaselockError,
    Finding,
    InvalidFilesError,
    format_count,
    format_names,
    suggest_name,
)
from caselock.domain.json_text import JsonError, parse_json, set_json_key
from caselock.domain.names import normalize_id, normalize_name
from caselock.formats.cells import CellError
from caselock.formats.converted import CaseConversion, ConvertedCase, ImportOptions, Side
from caselock.importing.matching import NON_FINITE_PROBLEM, SuiteIndex, assign_ids, scan_rows
from caselock.importing.merging import MergeBase, MergeResult, RowMerger, build_merge_base, convert_new_row
from caselock.processes.parallel_map import map_batches, map_in_batches
from caselock.storage.history import list_file_versions
from caselock.storage.project import CASES_DIRECTORY, Project
from caselock.validation.personal_data import REMEDY, PersonalDataScanner

_CASE_KEY_ORDER = ("id", "family_id", "split", "status", "description", "input", "initial", "user", "oracle")
#: Kinds that already say whether a case's data is real.
_CLASSIFIED_KINDS = (*DECLARED_KINDS, PRODUCTION, SYNTHETIC, "authored")
_CONFLICT_REMEDY = "Make them equal, or import with --prefer file or --prefer cases"


@dataclass(slots=True)
class PlannedCase:
    row: ConvertedCase
    document: dict[str, Any]
    #: Its `family_id` and `split` may be older than the document's.
    record: CaseRecord
    existing: CaseRecord | None
    base: MergeBase
    #: Fields that were edited in the case, and that the row therefore did not change.
    kept_paths: list[str]

    @property
    def is_changed(self) -> bool:
        return self.existing is None or self.existing.digest != self.record.digest

    @property
    def source(self) -> dict[str, Any]:
        return self.document.get("source") or {}

    def replace_document(self, dataset: Dataset, document: dict[str, Any]) -> None:
        if document != self.document:
            self.document, self.record = document, _pin_files(dataset, next(_validate_documents([document])))


class _RowPlan(Struct, gc=False):
    """None for `merge` means that the row could not be merged."""

    merge: MergeResult | None
    #: The unpinned record or an error message. None if the case is unchanged.
    record: CaseRecord | str | None = None


def plan_cases(index: SuiteIndex, rows: list[ConvertedCase], prefer: Side | None = None) -> list[PlannedCase]:
    """Return one entry per case, or raise `InvalidFilesError` with every conflict and invalid row."""
    dataset, suite = index.dataset, index.suite
    rows, planned, findings = list(assign_ids(index, rows).values()), [], []
    for row, plan in zip(rows, map_batches(_RowPlanner(dataset, suite, prefer).plan_rows, rows), strict=True):
        existing, merge = dataset.cases_by_id.get(row.case_id), plan.merge
        if existing and merge:
            for conflict in merge.conflicts:
                message = f"conflict with {existing.path}: {conflict}. {_CONFLICT_REMEDY}"
                findings.append(Finding("error", "import-conflict", message, row.location, (existing.id,)))
        try:
            record = existing if plan.record is None else _pin_files(dataset, plan.record)
        except (CellError, CaselockError) as error:
            findings.append(Finding("error", "bad-row", str(error), row.location))
            continue
        assert merge and record
        planned.append(PlannedCase(row, merge.document, record, existing, merge.base, merge.kept_paths))
    if findings:
        raise InvalidFilesError(findings)
    _assign_families(dataset, suite, planned)
    return planned


class _RowPlanner:
    """The part of planning that has no side effects, and so can run in other processes."""

    def __init__(self, dataset: Dataset, suite: str, prefer: Side | None) -> None:
        self._tree, self._cases_by_id, self._prefer = dataset.tree, dataset.cases_by_id, prefer
        self._has_grader = bool(dataset.config.get_suite(suite).graders)
        self._history = _CaseHistory(dataset.tree.project, suite)

    def plan_rows(self, rows: Sequence[ConvertedCase]) -> list[_RowPlan]:
        changes: list[tuple[_RowPlan, dict[str, Any]]] = []
        plans = []
        for row in rows:
            try:
                merge, is_changed = self._merge_row(row)
            except (CellError, CaselockError, FloatDomainError) as error:
                plans.append(
                    _RowPlan(None, NON_FINITE_PROBLEM if isinstance(error, FloatDomainError) else str(error))
                )
                continue
            plans.append(plan := _RowPlan(merge))
            if is_changed:
                changes.append((plan, merge.document))
        records = _validate_documents([document for _, document in changes])
        for (plan, _), record in zip(changes, records, strict=True):
            plan.record = record
        return plans

    def _merge_row(self, row: ConvertedCase) -> tuple[MergeResult, bool]:
        """Also return whether the document changed."""
        if not (existing := self._cases_by_id.get(row.case_id)):
            return convert_new_row({"id": row.case_id, "family_id": row.case_id}, row, self._has_grader), True
        previous = parse_json(self._tree.read_file(existing.path))
        merger = RowMerger(previous, row, partial(self._history.read_versions, existing.path))
        merge = merger.merge(self._has_grader, self._prefer)
        return merge, not is_json_equal(merge.document, previous)


class _CaseHistory:
    """The committed versions of a suite's case files. git is queried on first use."""

    def __init__(self, project: Project, suite: str) -> None:
        self._project, self._suite = project, suite

    @cached_property
    def _blob_ids(self) -> dict[str, list[str]]:
        return list_file_versions(self._project, f"{CASES_DIRECTORY}/{self._suite}")

    def read_versions(self, path: str) -> list[dict[str, Any]]:
        versions = []
        for blob_id in self._blob_ids.get(path, ()):
            with suppress(JsonError):
                versions.append(parse_json(self._project.git.read_blob(blob_id)))
        return [version for version in versions if isinstance(version, dict)]


def _validate_documents(documents: list[dict[str, Any]]) -> Iterator[CaseRecord | str]:
    """Yield each document's record, or an error message."""
    for document, result in zip(documents, validate_cases(documents), strict=True):
        if "input" not in document:
            yield "has no input; fill it in, or name its column with --map input.message=COLUMN"
        elif isinstance(result, list):
            yield "; ".join(f"{format_field_path(error.path)}: {error.message}" for error in result)
        else:
            yield result


def _pin_files(dataset: Dataset, record: CaseRecord | str) -> CaseRecord:
    """Raise `CellError` if `record` is an error message."""
    if isinstance(record, str):
        raise CellError(record)
    return dataset.files.pin_case(record) if record.has_file_references else record


def _assign_families(dataset: Dataset, suite: str, planned: list[PlannedCase]) -> None:
    """New cases join the family of their twins, and take their family's split."""
    new_entries = [entry for entry in planned if entry.existing is None]
    twins: dict[tuple[str, str | None], list[PlannedCase]] = defaultdict(list)
    unassigned = [entry for entry in new_entries if entry.row.fields.get("family_id") is None]
    cases_with_family = list(dataset.cases)
    cases_with_family += [entry.record for entry in new_entries if entry.row.fields.get("family_id")]
    families: dict[tuple[str, str | None], str] = {}
    records = [*(entry.record for entry in unassigned), *cases_with_family] if unassigned else []
    keys = list(map_in_batches(compute_twin_key, records))
    for entry, key in zip(unassigned, keys, strict=False):
        twins[key, entry.record.split].append(entry)
    for case, key in zip(cases_with_family, keys[len(unassigned) :], strict=False):
        families.setdefault((key, case.split), case.family_id)
        families.setdefault((key, None), case.family_id)
    used_families = {case.family_id for case in cases_with_family}
    get_family_base = cache(lambda family: build_merge_base({"family_id": family}))
    # Twins with a split come first, so that those without one can join them.
    for (key, split), members in sorted(twins.items(), key=lambda group: group[0][1] is None):
        if (family := families.get((key, split))) is None:
            family = min(entry.record.id for entry in members)
            while family in used_families:
                family = f"{suite}-{family}"
            families.setdefault((key, None), family)
        for entry in members:
            entry.document["family_id"] = family
            if family != entry.record.id:
                # A family column that the file gains later replaces this proposal without a conflict.
                entry.base = get_family_base(family) | entry.base
    splits = {case.family_id: case.split for case in dataset.cases if case.split}
    for entry in planned:
        if entry.record.split:
            splits[normalize_name(entry.document["family_id"])] = entry.record.split
    for entry in new_entries:
        if not entry.record.split and (split := splits.get(normalize_name(entry.document["family_id"]))):
            entry.document["split"] = split


def serialize_planned_cases(
    dataset: Dataset, suite: str, planned: list[PlannedCase]
) -> dict[str, FileContent]:
    """Return the files to write, by path relative to the dataset root. Each is encoded when it is staged."""
    allocator = CasePathAllocator(_list_suite_files(dataset, suite) if planned else ())
    files: dict[str, FileContent] = {}
    for entry in planned:
        if entry.is_changed or entry.base != entry.document.get(BASE_KEY, {}):
            path = entry.existing.path if entry.existing else allocator.allocate_path(suite, entry.record.id)
            files[path] = partial(_serialize_case, dataset, path, entry)
    return files


def _list_suite_files(dataset: Dataset, suite: str) -> Iterator[str]:
    """Includes the directories that a case-insensitive file system would not tell from that of `suite`."""
    for directory in dataset.tree.project.root.glob(f"{CASES_DIRECTORY}/*"):
        if normalize_id(directory.name) == normalize_id(suite):
            yield from dataset.tree.list_files(f"{CASES_DIRECTORY}/{directory.name}")


def _serialize_case(dataset: Dataset, path: str, entry: PlannedCase) -> bytes:
    if entry.existing:
        # A new key at the top of the file cannot conflict in git with one that a branch appends.
        document = entry.document if BASE_KEY in entry.document else {BASE_KEY: {}} | entry.document
        data = _update_case_file(path, dataset.tree.read_file(path), document | {BASE_KEY: entry.base})
    else:
        ordered = {key: None for key in _CASE_KEY_ORDER if key in entry.document}
        data = encode_case_file(path, {**ordered, **entry.document, BASE_KEY: entry.base})
    if len(data) > MAX_CASE_BYTES:
        raise CaselockError(
            f"{entry.row.location}: over the limit of {MAX_CASE_BYTES >> 20} MB a case. "
            'Move its bulky data to a file, and name that with {"$file": PATH}.'
        )
    return data


def _update_case_file(path: str, data: bytes, document: dict[str, Any]) -> bytes:
    """A manually formatted file keeps the text of every unchanged key."""
    previous = parse_json(data)
    if data == encode_case_file(path, previous) or not previous.keys() <= document.keys():
        return encode_case_file(path, document)
    for key, value in document.items():
        if key not in previous or not is_json_equal(previous[key], value):
            data = set_json_key(data, key, value, after="id" if key == BASE_KEY else None)
    return data


def get_declared_kind(conversion: CaseConversion, options: ImportOptions) -> str | None:
    if options.source and options.source not in DECLARED_KINDS:
        hint = suggest_name(options.source, DECLARED_KINDS)
        raise CaselockError(f"source={options.source!r} is not known. {hint}")
    return options.source or (PUBLIC if conversion.is_public else None)


def classify_cases(
    scanner: PersonalDataScanner,
    conversion: CaseConversion,
    planned: list[PlannedCase],
    options: ImportOptions,
) -> None:
    """Set `source.kind` to the declared kind, or else to `imported` where a row holds personal data."""
    declared_kind, flagged_ids, kinds = get_declared_kind(conversion, options), [], set()
    entries = [entry for entry in planned if entry.source.get("kind") not in _CLASSIFIED_KINDS]
    if not declared_kind:
        # An unchanged row of a caselock export holds nothing that its case did not.
        entries = [
            entry for entry in entries if entry.row.base is None or (entry.existing and entry.is_changed)
        ]
        scan_rows(scanner, [entry.row for entry in entries])
        entries = [entry for entry in entries if entry.row.has_personal_data]
    for entry in entries:
        source = _set_kind(entry.source, declared_kind or IMPORTED)
        entry.replace_document(scanner.dataset, entry.document | {"source": source})
    records = [] if declared_kind else [entry.record for entry in entries]
    scan_case = partial(scanner.scan_case, files=scanner.dataset.files.contents)
    for record, remaining_kinds in zip(records, map_in_batches(scan_case, records), strict=True):
        if remaining_kinds:
            flagged_ids.append(record.id)
            kinds |= remaining_kinds
    if flagged_ids:
        conversion.notes.append(describe_personal_data(format_count(len(flagged_ids), "case"), kinds))


def list_recordable_ids(scanner: PersonalDataScanner, planned: list[PlannedCase]) -> list[str]:
    """An id that is personal data stays out of the import record, which outlives the case."""
    return [
        entry.record.id
        for entry in planned
        if not (entry.row.has_personal_data and scanner.redactor.find_pii(entry.record.id))
    ]


def describe_personal_data(subject: str, kinds: Iterable[str]) -> str:
    return f"Personal data ({format_names(sorted(kinds))}) in {subject}: do not commit yet. {REMEDY}."


def declare_cases(dataset: Dataset, cases: Iterable[CaseRecord], kind: str) -> dict[str, bytes]:
    """Return the files of the `cases` that have no source or were flagged, with `source.kind` set."""
    files = {
        case.path: dataset.tree.read_file(case.path)
        for case in cases
        if read_provenance(case).kind in ("", IMPORTED)
    }
    return {
        path: set_json_key(data, "source", _set_kind(parse_json(data).get("source") or {}, kind))
        for path, data in files.items()
    }


def _set_kind(source: dict[str, Any], kind: str) -> dict[str, Any]:
    """A user-defined kind, such as `ticket`, is preserved in `reference`."""
    if (previous_kind := source.get("kind", IMPORTED)) != IMPORTED:
        source = source | {"reference": ": ".join(filter(None, [previous_kind, source.get("reference")]))}
    return source | {"kind": kind}
