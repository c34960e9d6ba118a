"""The totals of a run's model calls: how many were saved or missed, and what the agent sent."""

from collections import Counter
from heapq import nsmallest
from typing import Any

from msgspec import Struct

from caselock.dataset.holdout import Holdout
from caselock.domain.case_record import CaseRecord
from caselock.domain.digests import compute_digest, shorten_digest
from caselock.domain.run_record import CallLocation, SentValue, SentValues
from caselock.domain.trial import SentKind, SentLabels, TrialHeader, list_all_usage

_MAX_LISTED_VALUES = 10


class _ValueTotals(Struct, gc=False):
    #: Whether the case is held out, its id, the repeat and the call's index: an order that two runs share.
    first_call: tuple[bool, str, int, int]
    family_id: str
    has_several_families: bool = False
    trial_count: int = 0


class TrafficAccumulator:
    def __init__(self, holdout: Holdout) -> None:
        self._holdout = holdout
        self._call_count = self._saved_count = self.grader_call_count = 0
        self._unrecorded_counts: Counter[str] = Counter()
        #: By kind and label.
        self._values: dict[SentKind, dict[str, _ValueTotals]] = {}

    def add_calls(self, trial: TrialHeader) -> None:
        for usage in list_all_usage(trial):
            self._call_count += 1
            self._saved_count += usage.is_replayed or trial.reused_from is not None

    def add_requests(self, trial: TrialHeader, case: CaseRecord, is_final: bool) -> None:
        if trial.unrecorded_traffic:
            self._unrecorded_counts[trial.unrecorded_traffic] += 1
        if trial.sent and is_final:
            self._add_sent_labels(trial, trial.sent, case)

    def _add_sent_labels(self, trial: TrialHeader, labels: SentLabels, case: CaseRecord) -> None:
        is_held_out = self._holdout.includes_case(case)
        for kind, indexes_by_label in labels.items():
            values = self._values.setdefault(kind, {})
            for label, index in indexes_by_label.items():
                location = is_held_out, trial.case, trial.repeat, index
                totals = values.setdefault(label, _ValueTotals(location, case.family_id))
                totals.trial_count += 1
                totals.first_call = min(totals.first_call, location)
                totals.has_several_families |= case.family_id != totals.family_id

    def compute_totals(self) -> dict[str, Any]:
        """Fields of `Totals`."""
        return {
            "model_calls": self._call_count,
            "saved_calls": self._saved_count,
            "grader_calls": self.grader_call_count,
            "sent": self._summarize_values(),
            "unrecorded_traffic": dict(self._unrecorded_counts.most_common(_MAX_LISTED_VALUES)),
        }

    def _summarize_values(self) -> dict[SentKind, SentValues]:
        summaries = {}
        for kind, values in self._values.items():
            listed_values = []
            for label in nsmallest(_MAX_LISTED_VALUES, values, key=lambda label: values[label].first_call):
                totals = values[label]
                is_held_out, case, repeat, index = totals.first_call
                # A prompt that one test family alone produced may quote its cases.
                is_hidden = is_held_out and not totals.has_several_families
                first_call = None if is_hidden else CallLocation(case=case, repeat=repeat, index=index)
                listed_values.append(SentValue(label=label, trials=totals.trial_count, first_call=first_call))
            digest = shorten_digest(compute_digest(sorted(values)), 16)
            summaries[kind] = SentValues(count=len(values), digest=digest, values=listed_values)
        return dict(sorted(summaries.items()))
