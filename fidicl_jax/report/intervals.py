"""95% intervals for the three-level average, and for the difference of two, in closed form."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import hypot
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int
from scipy.special import ndtri, stdtrit

from fidicl_jax.results import summary
from fidicl_jax.results.folder import Cell

_UPPER = 0.975


class Marks(NamedTuple):
    """All that the report keeps of a result."""

    rows: Int[np.ndarray, " query"]
    # In a comparison, a query is won (1), tied (0) or lost (-1).
    correct: Bool[np.ndarray, " query"] | Int[np.ndarray, " query"]

    @property
    def accuracy(self) -> float:
        return float(self.correct.mean())


class Estimate(NamedTuple):
    """In percent. The paper's figures have no margin."""

    mean: float
    margin: float | None = None

    @property
    def low(self) -> float:
        return max(self.mean - (self.margin or 0), 0)

    @property
    def high(self) -> float:
        return min(self.mean + (self.margin or 0), 100)

    @property
    def figure(self) -> str:
        return f"{self.mean:.1f}"


class Difference(Estimate):
    """In points."""

    @property
    def low(self) -> float:
        return max(self.mean - (self.margin or 0), -100)

    @property
    def figure(self) -> str:
        return f"{self.mean:+z.1f}"


def of_task(cells: Mapping[Cell, Marks]) -> Estimate:
    """One setting on one task. Queries and seeds are samples; the templates are taken as given."""
    return Estimate(*_interval(cells, worst=0))


def of_pairs(pairs: Mapping[Cell, tuple[Marks, Marks]]) -> Difference | None:
    """On one task, the first of each pair less the second. None if they share no query."""
    gains = {}
    for cell, (ours, theirs) in pairs.items():
        rows, here, there = np.intersect1d(_keys(ours), _keys(theirs), True, return_indices=True)
        if len(rows):
            gain = ours.correct[here].astype(np.int8) - theirs.correct[there]
            gains[cell] = Marks(ours.rows[here], gain)
    return Difference(*_interval(gains, worst=-1)) if gains else None


def _keys(marks: Marks) -> Int[np.ndarray, " query"]:
    """Unique, even if one source row gave several queries."""
    order = np.argsort(marks.rows, kind="stable")
    rows = marks.rows[order].astype(np.int64)
    keys = np.empty_like(rows)
    keys[order] = (rows << 32) + np.arange(len(rows)) - np.searchsorted(rows, rows)
    return keys


def _interval(cells: Mapping[Cell, Marks], worst: int) -> tuple[float, float]:
    accuracies = {cell: marks.accuracy for cell, marks in cells.items()}
    (mean,) = summary.task_means(accuracies.items()).values()

    # A query recurs under every template and seed, so its pulls on the mean add up before they
    # are squared. This is the cluster-robust variance, which a bootstrap over queries approaches.
    seeds_of = Counter(cell.template for cell in cells)
    pulls = [
        (correct - accuracies[cell]) / (len(correct) * seeds_of[cell.template] * len(seeds_of))
        for cell, (_, correct) in cells.items()
    ]
    _, query = np.unique(np.concatenate([one.rows for one in cells.values()]), return_inverse=True)
    by_query = np.bincount(query, np.concatenate(pulls))
    # Two imagined queries, the best and the worst, keep a small uniform sample from certainty.
    imagined = hypot(mean - worst, 1 - mean) / len(by_query)
    margin = ndtri(_UPPER) * hypot(float(np.linalg.norm(by_query)), imagined)

    # Against its template's mean, lest a seed that lacks a template look good or bad for it.
    (centres,) = summary.template_means(accuracies.items()).values()
    by_seed: dict[int, list[float]] = {}
    for cell, accuracy in accuracies.items():
        by_seed.setdefault(cell.seed, []).append(accuracy - centres[cell.template])
    if (seeds := len(by_seed)) > 1:
        error = stdev(map(fmean, by_seed.values())) / seeds**0.5
        margin = hypot(margin, stdtrit(seeds - 1, _UPPER) * error)
    return 100 * mean, 100 * min(float(margin), 1 - worst)


def of_tasks(tasks: Sequence[Estimate]) -> Estimate:
    """Tasks share neither queries nor shots, so their errors are independent."""
    margins = [task.margin for task in tasks if task.margin is not None]
    margin = hypot(*margins) / len(tasks) if margins else None
    return type(tasks[0])(fmean(task.mean for task in tasks), margin)
