"""`caselock import`: add or update cases from a file."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from caselock.dataset.config import load_config
from caselock.dataset.loading import Dataset, read_dataset
from caselock.dataset.writing import open_transaction, require_encodable, require_suite_name
from caselock.domain.case_record import JUDGE_CHECK_TYPE
from caselock.domain.config import JUDGE_CONFIG_HINT
from caselock.domain.errors import CaselockError, InvalidFilesError, format_count, format_names
from caselock.domain.names import normalize_name
from caselock.formats.converted import (
    NO_CRITERION_REASON,
    CaseConversion,
    ImportOptions,
    read_unconverted_reasons,
)
from caselock.formats.registry import convert_case_file
from caselock.importing.matching import SuiteIndex
from caselock.importing.media_paths import link_media_paths
from caselock.importing.planning import (
    PlannedCase,
    classify_cases,
    list_recordable_ids,
    plan_cases,
    serialize_planned_cases,
)
from caselock.importing.records import SuiteImportRecords, list_arguments
from caselock.processes.garbage_collection import pause_garbage_collection
from caselock.storage.project import PathLike
from caselock.storage.trees import WorkingTree
from caselock.validation.personal_data import PersonalDataScanner


class UnconvertedCase(Struct):
    """A case with unconverted criteria. It is `uncertain` (run but not counted) until completed."""

    case: str
    place: str
    reasons: list[str]


class ImportResult(Struct):
    suite: str
    format: str
    #: From each field to the column that it was read from.
    mapping: dict[str, str]
    cases: int
    families: int
    added: list[str]
    updated: list[str]
    unchanged: int
    #: The suite's cases that the file does not have. They are kept.
    absent: list[str]
    #: How many cases have a check of each type.
    checks: dict[str, int]
    not_converted: list[UnconvertedCase]
    notes: list[str]
    dry_run: bool
    #: By case id, the edited fields that were kept although the file has another value.
    kept_edits: dict[str, list[str]] = {}
    #: Cases of the file that were deleted since an earlier import. They are not created again.
    deleted: list[str] = []


@pause_garbage_collection()
def import_cases(
    file: PathLike, suite: str, options: ImportOptions | None = None, *, root: PathLike = "."
) -> ImportResult:
    """Add a file's cases to a suite, or update those imported from it, in one transaction."""
    options = options or ImportOptions()
    with open_transaction(root, options.dry_run) as tree:
        dataset = load_import_dataset(tree, suite)
        scanner = PersonalDataScanner(dataset)
        records = SuiteImportRecords(dataset, suite, Path(file), options.restore)
        explicit_arguments, options = list_arguments(options), records.recall_options(options)
        recalled = [argument for argument in list_arguments(options) if argument not in explicit_arguments]
        conversion = _convert_file(Path(file), dataset, suite, options, " ".join(recalled))
        index = SuiteIndex(scanner, suite, records.is_deleted)
        planned = plan_cases(index, conversion.cases, options.prefer)
        classify_cases(scanner, conversion, planned, options)
        files = serialize_planned_cases(dataset, suite, planned)
        files |= records.serialize_record(list_recordable_ids(scanner, planned), options, conversion.columns)
        if options.dry_run:
            require_encodable(files.values())
        else:
            tree.write(files)
    return summarize_import(dataset, suite, conversion, planned, options.dry_run)


def _convert_file(
    path: Path, dataset: Dataset, suite: str, options: ImportOptions, recalled_arguments: str
) -> CaseConversion:
    note = f"Remembered from an earlier import: {recalled_arguments}. Discard that with --forget."
    try:
        conversion = convert_case_file(path, suite, options, dataset.tree.project.git.root)
    except CaselockError as error:
        if not recalled_arguments or isinstance(error, InvalidFilesError):
            raise
        raise CaselockError(f"{error}\n{note}") from None
    link_media_paths(dataset.tree.project, path, conversion.cases)
    conversion.notes += [note] if recalled_arguments else []
    return conversion


def load_import_dataset(tree: WorkingTree, suite: str) -> Dataset:
    require_suite_name(suite)
    dataset = read_dataset(tree, load_config(tree))
    # A file that cannot be read may hold a case that the import would then add a second time.
    if findings := [finding for finding in dataset.findings if finding.code != "ungraded"]:
        raise InvalidFilesError(findings)
    return dataset


def summarize_import(
    dataset: Dataset, suite: str, conversion: CaseConversion, planned: list[PlannedCase], dry_run: bool
) -> ImportResult:
    ids = {entry.record.id for entry in planned}
    return ImportResult(
        suite,
        conversion.format,
        conversion.mapping,
        cases=len(planned),
        families=len({normalize_name(entry.document["family_id"]) for entry in planned}),
        added=[entry.record.id for entry in planned if entry.existing is None],
        updated=[entry.record.id for entry in planned if entry.existing and entry.is_changed],
        unchanged=sum(not entry.is_changed for entry in planned),
        absent=[case.id for case in dataset.cases if case.suite == suite and case.id not in ids],
        checks=dict(Counter(kind for entry in planned for kind in dict.fromkeys(entry.record.check_types))),
        not_converted=[
            UnconvertedCase(entry.record.id, entry.row.location, reasons)
            for entry in planned
            if entry.record.status == "uncertain" and (reasons := read_unconverted_reasons(entry.document))
        ],
        notes=[*conversion.notes, *_suggest_next_steps(dataset, suite, conversion, planned)],
        dry_run=dry_run,
        kept_edits={entry.record.id: entry.kept_paths for entry in planned if entry.kept_paths},
        deleted=list(dict.fromkeys(row.case_id for row in conversion.iter_rows() if row.is_deleted)),
    )


def _suggest_next_steps(
    dataset: Dataset, suite: str, conversion: CaseConversion, planned: list[PlannedCase]
) -> Iterator[str]:
    judged_count = sum(JUDGE_CHECK_TYPE in entry.record.check_types for entry in planned)
    if judged_count and dataset.config.judge is None:
        yield (
            f"A model must judge the answers to {format_count(judged_count, 'case')}, "
            f"and none is configured. {JUDGE_CONFIG_HINT}"
        )
        if "answer" in conversion.mapping:
            yield "Where the exact words must appear, import again with --check contains."
    grader_hint = f'\n  [tool.caselock.suites.{suite}]\n  graders = ["tools/grading.py:FUNCTION"]'
    if any(NO_CRITERION_REASON in read_unconverted_reasons(entry.document) for entry in planned):
        # Only a format with a column mapping accepts --map.
        remedy = (
            "fill it in, name its column with --map answer=COLUMN," if conversion.mapping else "fill it in"
        )
        yield (
            f"To grade the cases that have no answer, {remedy} "
            f"or add a grader to pyproject.toml. Then import again.{grader_hint}"
        )
    elif not dataset.config.get_suite(suite).graders and any(
        entry.record.status == "active" and not entry.record.check_types for entry in planned
    ):
        yield f"Only a grader of your own can read these oracles. Add to pyproject.toml:{grader_hint}"
    renamed = (entry for entry in planned if entry.row.id not in (None, entry.record.id))
    if prefixed_ids := [entry.record.id for entry in renamed if not entry.existing]:
        yield f"Ids that another suite has were given a prefix: {format_names(prefixed_ids)}."
