"""Scanning for personal data in the cases and imported outputs that must not contain any."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec

from caselock.dataset.loading import Dataset
from caselock.dataset.parsing import read_provenance
from caselock.domain.case_record import CaseRecord, find_file_digests
from caselock.domain.config import DECLARED_KINDS, IMPORTED
from caselock.domain.trial import Trial
from caselock.processes.parallel_map import map_batches
from caselock.storage.outputs import decode_trial
from caselock.storage.runs import StoredRun
from caselock.storage.scorings import decode_verdict
from caselock.validation.findings import WaiverSet
lazy from caselock.privacy.redactor import Redactor

FINDING_CODE = "personal-data"
REMEDY = (
    "Replace it with `caselock redact`. If it is not real, import again with --source invented or "
    "--source public, or add the value to privacy.keep"
)

#: A case, and a JSON value that was recorded for it.
type RecordedContent = tuple[CaseRecord, Any]


def extract_trial_content(trial: Trial) -> dict[str, Any]:
    """The fields of an imported trial that come from the file, as JSON values."""
    calls = msgspec.to_builtins(trial.calls)
    return {"output": trial.output, "error": trial.error, "messages": trial.messages, "calls": calls}


class PersonalDataScanner:
    """A declaration is read from `dataset`, so it also applies to the case's versions that runs pinned."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._waivers = WaiverSet(dataset)
        self._values_by_file: dict[str, set[str]] = {}

    @cached_property
    def redactor(self) -> Redactor:
        return Redactor(self.dataset.config.privacy, self.dataset.tree.project.load_environment())

    def is_declared(self, case: CaseRecord) -> bool:
        """Whether the case and its outputs are declared invented or public, or waive the finding."""
        current = self.dataset.cases_by_id.get(case.id, case)
        is_waived = self._waivers.get_reason(FINDING_CODE, current) is not None
        return is_waived or read_provenance(current).kind in DECLARED_KINDS

    def may_be_personal(self, case: CaseRecord) -> bool:
        """Whether the case, or one that it was derived from, is from production or a flagged import."""
        source, visited_ids = read_provenance(case), {case.id}
        while not (source.is_production or source.kind == IMPORTED):
            parent = self.dataset.cases_by_id.get(source.parent or "")
            if parent is None or parent.id in visited_ids or source.kind in DECLARED_KINDS:
                return False
            visited_ids.add(parent.id)
            source = read_provenance(parent)
        return True

    def requires_redaction(self, case: CaseRecord) -> bool:
        return self.may_be_personal(case) and not self.is_declared(case)

    def scan_case(self, case: CaseRecord, files: Mapping[str, bytes]) -> set[str]:
        """The kinds of personal data in `case` and the `files` that it names, unless it is exempt."""
        if not self.requires_redaction(case):
            return set()
        digests = find_file_digests([case.task, case.oracle, case.rest])
        values = [case.decode_document(), *(msgspec.json.decode(files[digest]) for digest in digests)]
        return {match.kind for value in values for match in self.redactor.find_pii(value)}

    def get_output_redactor(self, case: CaseRecord) -> Redactor:
        """Outputs may repeat the invented values of a case that was written by hand."""
        if self.may_be_personal(case):
            return self.redactor
        files = self.dataset.files
        digests = find_file_digests([case.task, case.oracle, case.rest]) & files.contents.keys()
        for digest in digests - self._values_by_file.keys():
            self._values_by_file[digest] = self.redactor.list_values(files.get_value(digest))
        file_values = (self._values_by_file[digest] for digest in digests)
        return self.redactor.keep_values([self.redactor.list_values(case.decode_document()), *file_values])

    def scan_outputs[Item](
        self, items: Sequence[Item], read_content: Callable[[Item], RecordedContent | None]
    ) -> dict[str, set[str]]:
        """By case id, the kinds of personal data in what was recorded for that case."""

        def scan_batch(batch: Sequence[Item]) -> list[tuple[str, str]]:
            contents = [content for content in map(read_content, batch) if content]
            return [(case.id, kind) for case, value in contents for kind in self._scan_output(case, value)]

        kinds_by_case: dict[str, set[str]] = {}
        for case_id, kind in map_batches(scan_batch, items):
            kinds_by_case.setdefault(case_id, set()).add(kind)
        return kinds_by_case

    def _scan_output(self, case: CaseRecord, content: Any) -> Iterable[str]:
        if self.is_declared(case):
            return ()
        # The case provides context: its keys identify names and order numbers that the output repeats.
        value = [case.decode_document(), content]
        matches = self.redactor.find_pii(value)
        if matches and (redactor := self.get_output_redactor(case)) is not self.redactor:
            matches = redactor.find_pii(value)
        return {match.kind for match in matches if match.path[0] == 1}

    def scan_run(self, run: StoredRun, cases: Iterable[CaseRecord]) -> dict[str, set[str]]:
        """`scan_outputs` for the trials and the imported verdicts that `run` stores for `cases`."""
        if not run.record.imported_from or run.record.source or run.is_purged:
            return {}
        lines = [(_read_trial_content, line) for _, line in run.load_outputs()]
        for scoring in run.list_scorings():
            if scoring.record.origin == "imported":
                lines += ((_read_verdict_content, line) for _, line in scoring.evidence)
        cases_by_id = {case.id: case for case in cases}

        def read_content(item: tuple[Callable[[bytes], tuple[str, Any]], bytes]) -> RecordedContent | None:
            case_id, content = item[0](item[1])
            return (cases_by_id[case_id], content) if case_id in cases_by_id else None

        return self.scan_outputs(lines, read_content)


def _read_trial_content(line: bytes) -> tuple[str, Any]:
    trial = decode_trial(line)
    return trial.case, extract_trial_content(trial)


def _read_verdict_content(line: bytes) -> tuple[str, Any]:
    verdict = decode_verdict(line)
    return verdict.case, [[check.reason, check.evidence] for check in verdict.checks]
