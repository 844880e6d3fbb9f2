"""Counts what became of a file's rows, and scores predictions against the labels that they have."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fidicl_jax.data.labels import WITHHELD, label_key
from fidicl_jax.data.tables import as_text
from fidicl_jax.errors import quote, warn
from fidicl_jax.predict.task import FewShotTask, Item

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """What classifying a file would take on this machine, with loading and fitting.

    Attributes:
        distinct_rows: the rows that a model would read, since repeated ones are scored once.
        seconds: for the full classifier.
        row_seconds: the part of that which each distinct row adds.
        fast_seconds: with `fast`, or None if no student could be made.
        fast_row_seconds: the part of that which each distinct row adds, or None.
        sent_back: the share of rows that the student would send back, or None.
        peak_bytes: the process's memory or, on an accelerator, the device's.
        fast_peak_bytes: the same with `fast`, or None.
    """

    distinct_rows: int
    seconds: float
    row_seconds: float
    peak_bytes: int
    fast_seconds: float | None = None
    fast_row_seconds: float | None = None
    fast_peak_bytes: int | None = None
    sent_back: float | None = None


@dataclass(frozen=True, kw_only=True)
class PredictionSummary:
    """What `predict_file` returns.

    Attributes:
        rows: the number of rows that were read.
        empty: the rows with no text, which get no prediction.
        abstained: the rows with text that got no label, because of `threshold`.
        scored: the labelled rows that the accuracy is taken over. It leaves out rows that are
            also shots, and rows with the label -1 unless that is a class. It is 0 if no row's
            label is among its choices, and for free-text answers.
        answered: the scored rows on which the classifier did not abstain.
        correct: the scored rows whose prediction is their label, or exactly their set of labels.
        rejected: the correct rows that have the `none_label`, and on which it abstained.
        by_student: with `fast`, the rows that the student answered. The others were sent back.
        agreement: with a student, the share of its held-out sample on which the two classifiers
            together agreed with the full one alone.
        estimate: with `estimate`, what the job would take. No row has then been classified.
    """

    rows: int = 0
    empty: int = 0
    abstained: int = 0
    scored: int = 0
    answered: int = 0
    correct: int = 0
    rejected: int = 0
    by_student: int = 0
    agreement: float | None = None
    estimate: Estimate | None = None

    @property
    def accuracy(self) -> float | None:
        """The share of the scored rows that are correct, or None if no row was scored."""
        return self.correct / self.scored if self.scored else None


def rejected_label(task: FewShotTask, none_label: Any, abstain_label: Any) -> str | None:
    """Returns the label of rows that ought to be rejected. By default, it is `abstain_label`."""
    if none_label is None and task.find(as_text(abstain_label)) is None:
        none_label = abstain_label
    return as_text(none_label).strip() or None


class AccuracyCounter:
    """Counts rows as they are classified.

    `saw_shots` is False for a zero-shot classifier. `none_label` marks rows that should get no
    label. If it is also a class, predicting it counts as giving no label.
    """

    def __init__(
        self, task: FewShotTask, *, saw_shots: bool, none_label: str | None = None
    ) -> None:
        self._task, self._saw_shots = task, saw_shots
        self._none = {"", label_key(none_label or "")}
        self._classes = set(map(label_key, task.classes))
        self._counts: Counter[str] = Counter()
        self._first_unknown = ""

    def spelt(self, labels: Iterable[str]) -> tuple[str, ...]:
        """Returns the labels as their classes are spelt, without the one that means none."""
        places = ((label, self._task.find(label)) for label in labels)
        names = (label.strip() if at is None else self._task.classes[at] for label, at in places)
        return tuple(dict.fromkeys(name for name in names if label_key(name) not in self._none))

    def add(
        self, item: Item, predicted: Sequence[str], *, labelled: bool, by_student: bool = False
    ) -> bool:
        """Counts one row that has text, and returns whether the accuracy includes it."""
        counts, answered = self._counts, bool(predicted) or self._task.multi_label
        counts.update(rows=1, abstained=not answered, by_student=by_student)
        if not labelled:
            return False
        gold = {label_key(label): label for label in self.spelt(item.all_labels)}
        unknown = gold.keys() - (set(map(label_key, item.choices)) or self._classes)
        if unknown == {WITHHELD}:
            counts["withheld"] += 1
            return False
        if self._saw_shots and self._task.has_shot(item):
            counts["shots"] += 1
            return False
        correct = gold.keys() == set(map(label_key, self.spelt(predicted)))
        counts.update(
            scored=1, answered=answered, correct=correct, rejected=correct and not answered
        )
        is_none = bool(item.all_labels) and not gold
        counts.update(known=is_none or len(unknown) < len(gold), unknown=bool(unknown))
        if unknown and not self._first_unknown:
            self._first_unknown = gold[min(unknown)]
        return True

    def summarize(self, rows: int) -> PredictionSummary:
        """Returns the counts for a file of `rows` rows, and says which rows were not scored."""
        counts = self._counts
        for key, reason in (("shots", "are also shots"), ("withheld", "have the label -1")):
            if counts[key]:
                share = f"{counts[key]:,} of {counts['rows']:,}"
                log.info("%s rows %s, and are left out of the accuracy.", share, reason)
        if counts["unknown"]:
            result = "they count as wrong" if counts["known"] else "there is no accuracy to give"
            result += " (if such rows should be rejected, give their label as --none-label)"
            warn(
                f"{counts['unknown']:,} of {counts['scored']:,} rows have a label that is not "
                f"among their choices, such as {quote(self._first_unknown)}; {result}"
            )
        names = ["scored", "answered", "correct", "rejected"] if counts["known"] else []
        totals: dict[str, Any] = {
            name: int(counts[name]) for name in (*names, "abstained", "by_student")
        }
        return PredictionSummary(rows=rows, empty=rows - counts["rows"], **totals)
