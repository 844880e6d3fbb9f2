"""Scores a classifier on held-out rows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from fidicl_jax.predict.held_out import HeldOut, Outcome
from fidicl_jax.predict.self_check import SURE, wilson

NO_LABEL = "(none)"
_DRAWS, _CURVE_POINTS = 1000, 20


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """How a classifier did on labelled rows. Intervals are at 95%, and labels are given as text.

    Attributes:
        rows: the rows that were scored. Those with no text or no label are left out, as are shots.
        accuracy: the share of rows with exactly the right labels. Giving no label is wrong, unless
            the row has the `none_label`.
        accuracy_interval: Wilson's interval.
        macro_f1: the mean F1 of `classes`.
        macro_f1_interval: from a Bayesian bootstrap of the rows.
        coverage: the share of rows that got a label.
        precision: the share of the given labels that are right, or None if none was given.
        classes: for each label that a row has or was given, its `rows`, `precision` (None if it
            was never given), `recall` (None if no row has it) and `f1`.
        confusions: each `label`, the `prediction` that it was taken for, and the `count` of such
            rows, the commonest first.
        curve: the `coverage` and `precision` on these rows at a series of values of `threshold`.
        mistakes: the `row` (from 1), `text`, `label`, `prediction` and `confidence` of each wrong
            row, the most confident first.
        suspects: the mistakes that are so confident that the row's own label may be wrong.
    """

    rows: int
    accuracy: float
    accuracy_interval: tuple[float, float]
    macro_f1: float
    macro_f1_interval: tuple[float, float]
    coverage: float
    precision: float | None
    classes: dict[str, dict[str, Any]] = field(repr=False)
    confusions: list[dict[str, Any]] = field(repr=False)
    curve: list[dict[str, float]] = field(repr=False)
    mistakes: list[dict[str, Any]] = field(repr=False)
    suspects: list[dict[str, Any]] = field(repr=False)


def evaluate(held_out: HeldOut) -> Evaluation:
    outcomes, none = held_out.outcomes, held_out.none_label
    # With a label for it, rejecting is a class like any other.
    gold = [o.gold or ((none,) if none else ()) for o in outcomes]
    given = [o.labels or ((none,) if none else ()) for o in outcomes]
    seen = dict.fromkeys(name for row in (*gold, *given) for name in row)
    names = list(dict.fromkeys([*(c for c in held_out.predictor.task.classes if c in seen), *seen]))
    has, got = _table(gold, names), _table(given, names)
    hits = has.multiply(got).tocsr()
    counts = zip(names, *(table.sum(0).tolist() for table in (has, got, hits)), strict=True)
    classes = {
        name: {
            "rows": int(rows),
            "precision": right / answers if answers else None,
            "recall": right / rows if rows else None,
            "f1": 2 * right / (rows + answers),
        }
        for name, rows, answers, right in counts
    }
    macro_f1 = float(np.mean([scores["f1"] for scores in classes.values()]))
    low, high = _f1_interval(hits, has + got)

    wrong = sorted((o for o in outcomes if not o.is_right), key=lambda o: -o.confidence)
    mistakes = [_mistake(outcome, none or NO_LABEL) for outcome in wrong]
    pairs = Counter((mistake["label"], mistake["prediction"]) for mistake in mistakes)
    answers = [label in o.gold for o in outcomes for label in o.labels]
    accuracy = 1 - len(wrong) / len(outcomes)
    return Evaluation(
        rows=len(outcomes),
        accuracy=accuracy,
        accuracy_interval=wilson(accuracy, len(outcomes)),
        macro_f1=macro_f1,
        macro_f1_interval=(min(low, macro_f1), max(high, macro_f1)),
        coverage=float(np.mean([bool(o.labels) for o in outcomes])),
        precision=float(np.mean(answers)) if answers else None,
        classes=classes,
        confusions=[{"label": a, "prediction": b, "count": n} for (a, b), n in pairs.most_common()],
        curve=_curve(held_out),
        mistakes=mistakes,
        suspects=[
            mistake
            for mistake, outcome in zip(mistakes, wrong, strict=True)
            if {*outcome.labels} - {*outcome.gold} and outcome.confidence >= SURE
        ],
    )


def _table(rows: Sequence[Iterable[str]], names: Sequence[str]) -> sparse.csr_array:
    """Returns a multi-hot matrix. It is sparse, since the rows may have any number of labels."""
    column = {name: place for place, name in enumerate(names)}
    cells = np.array([(n, column[name]) for n, row in enumerate(rows) for name in row], int)
    return sparse.csr_array((np.ones(len(cells)), cells.reshape(-1, 2).T), (len(rows), len(names)))


def _f1_interval(hits: sparse.csr_array, totals: sparse.csr_array) -> tuple[float, float]:
    rng, (rows, classes) = np.random.default_rng(0), hits.shape
    scores = []
    for _ in range(_DRAWS):
        weights = rng.exponential(size=rows)
        # One unseen mistake is spread over the classes, or no errors would mean no doubt.
        unseen = 2 * rng.gamma(1 / classes, size=classes)
        scores.append((2 * (weights @ hits) / (weights @ totals + unseen)).mean())
    low, high = np.quantile(scores, [0.025, 0.975]).tolist()
    return low, high


def _mistake(outcome: Outcome, none: str) -> dict[str, Any]:
    return {
        "row": outcome.row,
        "text": outcome.text,
        "label": ", ".join(outcome.gold) or none,
        "prediction": ", ".join(outcome.labels) or none,
        "confidence": outcome.confidence,
    }


def _curve(held_out: HeldOut) -> list[dict[str, float]]:
    """Returns points from the highest threshold to the lowest, evenly spaced in coverage."""
    offered = np.where(held_out.is_offered, held_out.probabilities, -1)
    best = offered.max(1)[offered.max(1) >= 0]
    shares = np.arange(_CURVE_POINTS) / _CURVE_POINTS
    steps = np.unique(np.quantile(best, shares, method="lower"))[::-1] if len(best) else best
    return [
        {
            "threshold": float(threshold),
            "coverage": float((offered >= threshold).any(1).mean()),
            "precision": float(held_out.is_gold[offered >= threshold].mean()),
        }
        for threshold in steps
    ]
