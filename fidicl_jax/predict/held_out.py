"""Predicts labelled rows once, for both evaluating a classifier and calibrating its threshold."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import tee
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from fidicl_jax.data.tables.columns import listing
from fidicl_jax.errors import InputError, warn
from fidicl_jax.io.progress import track
from fidicl_jax.predict import thresholds
from fidicl_jax.predict.explanations import SHOWN_CHARACTERS
from fidicl_jax.predict.prediction import grounds
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.summary import AccuracyCounter
from fidicl_jax.predict.task import Item


class Outcome(NamedTuple):
    """A row with its labels and the classifier's, each spelt as its class is."""

    row: int  # from 1
    text: str
    gold: tuple[str, ...]  # empty for a row that ought to be rejected
    labels: tuple[str, ...]
    confidence: float
    runner_up: str | None
    reason: str | None

    @property
    def is_right(self) -> bool:
        return {*self.gold} == {*self.labels}


@dataclass(frozen=True)
class HeldOut:
    """The rows that can test a classifier: those with a text and a label that are not shots."""

    predictor: Predictor
    none_label: str | None
    outcomes: list[Outcome]
    probabilities: Float[np.ndarray, "rows classes"]
    is_offered: Bool[np.ndarray, "rows classes"]  # the labels that a low threshold would give
    is_gold: Bool[np.ndarray, "rows classes"]

    @classmethod
    def of(
        cls,
        predictor: Predictor,
        rows: Iterable[tuple[Item, bool]],
        none_label: str | None,
        total: int,
    ) -> "HeldOut":
        """Predicts the rows, each of which comes with whether it is labelled. There are `total`."""
        task = predictor.task
        if not task.classes:
            raise InputError("this classifier has no classes, since its rows bring their choices")
        counter = AccuracyCounter(task, saw_shots=predictor.saw_shots, none_label=none_label)
        ahead, behind = tee((n, item) for n, (item, known) in enumerate(rows, 1) if known)
        # Any threshold would reject outliers, but looking for them changes what a student answers.
        found = predictor.predict((i for _, i in ahead), find_outliers=not predictor.student)
        outcomes, table, is_far, count = [], [], [], 0
        for prediction, (number, item) in zip(track(found, total, "rows"), behind, strict=True):
            count += 1
            if prediction is None:
                continue
            columns = [place for place in map(task.find, prediction.choices) if place is not None]
            if len(columns) < len(prediction.choices):
                raise InputError(f"{item.where} has choices that are not the classifier's classes")
            far = prediction.fits_no_class
            prediction = prediction._replace(fits_no_class=far and predictor.rejects_outliers)
            if counter.add(item, prediction.labels, labelled=True):
                gold, labels = map(counter.spelt, (item.all_labels, prediction.labels))
                text = item.text[:SHOWN_CHARACTERS]
                outcomes.append(Outcome(number, text, gold, labels, **grounds(prediction)))
                table.append(np.zeros(len(task.classes)))
                table[-1][columns] = prediction.probabilities
                is_far.append(far)
        if not outcomes or not counter.summarize(count).scored:
            raise InputError(
                "no row can test the classifier: it takes rows that are not shots, with a text and "
                f"with one of the labels {listing(task.classes, 8)}"
            )
        probabilities, is_gold = np.array(table), np.zeros(np.shape(table), bool)
        for row, outcome in zip(is_gold, outcomes, strict=True):
            row[[place for place in map(task.find, outcome.gold) if place is not None]] = True
        is_best = np.arange(len(task.classes)) == probabilities.argmax(1)[:, None]
        is_offered = (is_best | task.multi_label) & ~np.array(is_far)[:, None]
        is_offered &= [bool(counter.spelt([name])) for name in task.classes]
        return cls(predictor, none_label, outcomes, probabilities, is_offered, is_gold)

    def calibrated(self, precision: float, *, per_class: bool) -> Predictor:
        """Returns the predictor with the lowest threshold that can promise `precision`.

        Raises:
            InputError: no threshold can. The message says how many rows it would take.
        """
        task, per_class = self.predictor.task, per_class or self.predictor.task.multi_label
        places = np.arange(len(task.classes))
        masks = {"": self.is_offered}
        if per_class:
            none = task.find(self.none_label or "")  # giving that class is giving none
            masks = {
                c: self.is_offered & (places == n) for n, c in enumerate(task.classes) if n != none
            }
        risk = (1 - thresholds.CONFIDENCE) / len(masks)  # so that all the promises hold together
        tests = {
            name: (self.probabilities[mask], self.is_gold[mask], precision, risk)
            for name, mask in masks.items()
        }
        found = {name: thresholds.lowest_threshold(*test) for name, test in tests.items()}
        if failed := [name for name, threshold in found.items() if threshold is None]:
            growths = [thresholds.growth_needed(*tests[name]) for name in failed]
            message = self._shortfall(precision, risk, failed if per_class else [], growths)
            if len(failed) == len(found):
                raise InputError(message)
            warn(f"{message}; until then, such a label is never given")
        if per_class:
            found = {name: found.get(name) for name in task.classes}
        least = np.array([np.inf if value is None else value for value in found.values()])
        calibration = thresholds.Calibration(
            precision=precision,
            confidence=thresholds.CONFIDENCE,
            per_class=per_class,
            rows=len(self.outcomes),
            coverage=float((self.is_offered & (self.probabilities >= least)).any(1).mean()),
        )
        return self.predictor.with_calibration(found if per_class else found[""], calibration)

    def _shortfall(
        self, precision: float, risk: float, classes: list[str], growths: list[float | None]
    ) -> str:
        rows, which = len(self.outcomes), f" for {listing(classes, 5)}" if classes else ""
        start = f"{rows:,} rows cannot promise a precision of {100 * precision:g}%{which}"
        fewest = f"{thresholds.fewest_answers(precision, risk):,}"
        fewest += " answers of each class" if classes else " answers"
        if not (known := [growth for growth in growths if growth]):
            return (
                f"{start}: it takes at least {fewest}, all of them right, and even the surest here "
                "are too rare or too often wrong; add shots, or ask for less"
            )
        return (
            f"{start}: it takes at least {fewest}, all of them right, and with errors like these, "
            f"about {math.ceil(max(known) * rows):,} labelled rows are needed"
        )
