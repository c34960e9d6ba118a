"""Whether regraded verdicts agree with the resolved labels more often than the previous verdicts."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from caselock.dataset.loading import Dataset
from caselock.domain.constants import FAILED_STATUSES
from caselock.reporting import statistics
from caselock.reporting.conclusions import ScoringChange
from caselock.storage.labels import read_labels
from caselock.storage.trees import WorkingTree
lazy from caselock.labeling.run_labels import list_labeled_trials_by_run
lazy from caselock.labeling.versions import CurrentVersions, LabelTarget


class LabelAgreement(Struct):
    #: Distinct outputs that are labeled as a pass or a failure, and those whose label a model gave.
    outputs: int
    model_labelled: int
    #: How many of them have a verdict that agrees with the label.
    before: int
    after: int
    #: Of the agreement rate, with families as the units.
    change: statistics.PairedDifference


def compare_label_agreement(dataset: Dataset, changes: Sequence[ScoringChange]) -> LabelAgreement | None:
    """None if no output of a regraded run is labeled. An output that several runs share counts once."""
    project = dataset.tree.project
    if not any(label.kind == "output" for label in read_labels(project)):
        return None
    # Labels refer to the working tree, even if `dataset` is a revision.
    current_dataset = dataset if isinstance(dataset.tree, WorkingTree) else None
    versions, counted_targets = CurrentVersions(WorkingTree(project), current_dataset), set[LabelTarget]()
    model_label_count, agreements = 0, defaultdict[str, list[tuple[bool, bool]]](list)
    changes = [change for change in reversed(changes) if change.before is not change.after]
    trials_by_run = list_labeled_trials_by_run(versions, ((change.run, change.after) for change in changes))
    for change, trials in zip(changes, trials_by_run, strict=True):
        old_statuses = {result.id: result.statuses for result in change.before.read_results()}
        for target, result, repeat, resolution in trials:
            if (label := resolution.settled) and label.label != "uncertain" and target not in counted_targets:
                counted_targets.add(target)
                expected = {"pass"} if label.label == "pass" else FAILED_STATUSES
                pair = old_statuses[result.id][repeat] in expected, result.statuses[repeat] in expected
                agreements[result.family_id].append(pair)
                model_label_count += label.by == "model"
    if not (pairs := [pair for family in agreements.values() for pair in family]):
        return None
    gains = [[float(new - old) for old, new in family] for family in agreements.values()]
    before, after = map(sum, zip(*pairs, strict=True))
    return LabelAgreement(
        len(pairs), model_label_count, before, after, statistics.compute_paired_difference(gains)
    )
