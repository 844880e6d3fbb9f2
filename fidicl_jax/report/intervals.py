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


class Outcomes(NamedTuple):
    """Each query's source row, and whether it was right: all that the report keeps of a result."""

    rows: Int[np.ndarray, " query"]
    # In a comparison, a query is won (1), tied (0) or lost (-1).
    correct: Bool[np.ndarray, " query"] | Int[np.ndarray, " query"]

    @property
    def accuracy(self) -> float:
        return float(self.correct.mean())


class Estimate(NamedTuple):
    """An accuracy in percent, and half the width of its 95% interval. The paper gives none."""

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

    def __str__(self) -> str:
        return f"{self.figure:>4}" + ("" if self.margin is None else f" ±{self.margin:.1f}")


class Difference(Estimate):
    """The difference of two accuracies, in points."""

    @property
    def low(self) -> float:
        return max(self.mean - (self.margin or 0), -100)

    @property
    def figure(self) -> str:
        return f"{self.mean:+z.1f}"


def of_task(cells: Mapping[Cell, Outcomes]) -> Estimate:
    """Estimates one setting's accuracy on a task. Queries and seeds are samples."""
    return Estimate(*_interval(cells, worst=0))


def of_pairs(pairs: Mapping[Cell, tuple[Outcomes, Outcomes]]) -> Difference | None:
    """Estimates first minus second on a task, over the queries that pairs share. None if none."""
    gains = {}
    for cell, (ours, theirs) in pairs.items():
        rows, here, there = np.intersect1d(_keys(ours), _keys(theirs), True, return_indices=True)
        if len(rows):
            gain = ours.correct[here].astype(np.int8) - theirs.correct[there]
            gains[cell] = Outcomes(ours.rows[here], gain)
    return Difference(*_interval(gains, worst=-1)) if gains else None


def _keys(outcomes: Outcomes) -> Int[np.ndarray, " query"]:
    """Returns a unique key for each query, even if one source row gave several."""
    order = np.argsort(outcomes.rows, kind="stable")
    rows = outcomes.rows[order].astype(np.int64)
    keys = np.empty_like(rows)
    keys[order] = (rows << 32) + np.arange(len(rows)) - np.searchsorted(rows, rows)
    return keys


def _interval(cells: Mapping[Cell, Outcomes], worst: int) -> tuple[float, float]:
    """Returns the mean and its margin, times 100. `worst` is the lowest outcome of a query."""
    accuracies = {cell: outcomes.accuracy for cell, outcomes in cells.items()}
    (mean,) = summary.task_means(accuracies.items()).values()

    # A query recurs under every template and seed, so its weighted residuals add up before they
    # are squared. This is the cluster-robust variance, which a bootstrap over queries approaches.
    seeds_of = Counter(cell.template for cell in cells)
    residuals = [
        (correct - accuracies[cell]) / (len(correct) * seeds_of[cell.template] * len(seeds_of))
        for cell, (_, correct) in cells.items()
    ]
    rows = np.concatenate([outcomes.rows for outcomes in cells.values()])
    _, query = np.unique(rows, return_inverse=True)
    by_query = np.bincount(query, np.concatenate(residuals))
    # Two imagined queries, the best and the worst, keep a small uniform sample from certainty.
    imagined = hypot(mean - worst, 1 - mean) / len(by_query)
    margin = ndtri(_UPPER) * hypot(float(np.linalg.norm(by_query)), imagined)

    # Each accuracy is centred on its template's mean, or a seed that lacks a template is biased.
    (centres,) = summary.template_means(accuracies.items()).values()
    by_seed: dict[int, list[float]] = {}
    for cell, accuracy in accuracies.items():
        by_seed.setdefault(cell.seed, []).append(accuracy - centres[cell.template])
    if (seeds := len(by_seed)) > 1:
        error = stdev(map(fmean, by_seed.values())) / seeds**0.5
        margin = hypot(margin, stdtrit(seeds - 1, _UPPER) * error)
    return 100 * mean, 100 * min(float(margin), 1 - worst)


def of_tasks(tasks: Sequence[Estimate]) -> Estimate:
    """Averages tasks. They share neither queries nor shots, so their errors are independent."""
    margins = [task.margin for task in tasks if task.margin is not None]
    margin = hypot(*margins) / len(tasks) if margins else None
    return type(tasks[0])(fmean(task.mean for task in tasks), margin)
