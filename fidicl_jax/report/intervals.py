"""95% intervals for the three-level average, and for the difference of two, in closed form.

The terminal, the page, LaTeX and `compare` all take their figures from here.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from math import hypot, sqrt
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped
from scipy.special import ndtri, stdtrit

from fidicl_jax.results.folder import Cell

_UPPER = 0.975


class Outcomes(NamedTuple):
    """A result's score for each query, such as 1 if right. It has several runs if they merged."""

    rows: Int[np.ndarray, " query"]  # in the task's source
    values: Shaped[np.ndarray, "run query"]

    @property
    def mean(self) -> float:
        return float(self.values.mean(dtype=float))


class Estimate(NamedTuple):
    """A score in percent, and half the width of its 95% interval. The paper gives none."""

    mean: float
    margin: float | None = None

    @property
    def low(self) -> float:
        return self.mean - (self.margin or 0)

    @property
    def high(self) -> float:
        return self.mean + (self.margin or 0)

    @property
    def figure(self) -> str:
        return f"{self.mean:z.1f}"

    def __str__(self) -> str:
        return f"{self.figure:>4}" + ("" if self.margin is None else f" ±{self.margin:.1f}")


class Difference(Estimate):
    """The difference of two scores, in points."""

    @property
    def low(self) -> float:
        return max(super().low, min(self.mean, -100))

    @property
    def high(self) -> float:
        return min(super().high, max(self.mean, 100))

    @property
    def figure(self) -> str:
        return f"{self.mean:+z.1f}"


# Tasks that map to the same value are made from the same rows. Any other task has its own.
Sources = Mapping[str, Hashable]


def of_scores(cells: Mapping[Cell, Outcomes], sources: Sources) -> Estimate:
    """Estimates one setting's mean over seeds, then templates, then tasks."""
    return Estimate(*_interval(cells, sources, worst=0))


def of_gains(cells: Mapping[Cell, Outcomes], sources: Sources) -> Difference:
    """Estimates the same mean of results that `gain` gave."""
    return Difference(*_interval(cells, sources, worst=-1))


def gain(ours: Outcomes, theirs: Outcomes) -> Outcomes | None:
    """Returns ours minus theirs, on the queries that both have, or None if there are none."""
    rows, first, second = ours.rows, ours.values, theirs.values
    if not np.array_equal(rows, theirs.rows):
        _, here, there = np.intersect1d(_keys(rows), _keys(theirs.rows), True, return_indices=True)
        rows, first, second = rows[here], first[:, here], second[:, there]
    # Runs pair in order. A lone one meets each of the other side's.
    if (runs := min(len(first), len(second))) > 1:
        first, second = _pooled(first, runs), _pooled(second, runs)
    return Outcomes(rows, np.subtract(first, second, dtype=float)) if len(rows) else None


def _pooled(
    values: Shaped[np.ndarray, "run query"], count: int
) -> Shaped[np.ndarray, "count query"]:
    """Pools runs into `count` clusters, keeping their mean and its expected variance."""
    if len(values) == count:
        return values
    mean = values.mean(0)
    sums = np.stack([(values[first::count] - mean).sum(0) for first in range(count)])
    return mean + sums * count / len(values)


def _keys(rows: Int[np.ndarray, " query"]) -> Int[np.ndarray, " query"]:
    """Returns a unique key for each query, even if one source row gave several."""
    order = np.argsort(rows, kind="stable")
    rows = rows[order].astype(np.int64)
    keys = np.empty_like(rows)
    keys[order] = (rows << 32) + np.arange(len(rows)) - np.searchsorted(rows, rows)
    return keys


def _interval(cells: Mapping[Cell, Outcomes], sources: Sources, worst: int) -> tuple[float, float]:
    """Returns the mean and its margin, times 100. `worst` is the lowest outcome of a query.

    Rows, seeds and runs are crossed samples, and each adds its share to the squared margin.
    """
    groups: dict[Hashable, dict[tuple[str, str], dict[int, Outcomes]]] = {}
    for cell, outcomes in cells.items():
        group = groups.setdefault(sources.get(cell.task, cell.task), {})
        group.setdefault(cell[:2], {})[cell.seed] = outcomes
    templates_of = Counter(task for group in groups.values() for task, _ in group)
    seeds, runs = sorted({cell.seed for cell in cells}), len(next(iter(cells.values())).values)
    mean, row_variance, by_seed, by_run = 0.0, 0.0, [], []
    for group in groups.values():
        distinct = {id(one.rows): one.rows for found in group.values() for one in found.values()}
        rows = np.unique(np.concatenate([*distinct.values()]))
        places = {key: 1 + np.searchsorted(rows, own) for key, own in distinct.items()}
        width, weight = 1 + len(rows), 0.0
        total = np.zeros(width)
        by_seed.append(np.zeros((len(seeds), width)))
        by_run.append(np.zeros((runs, width)))
        for (task, _), found in group.items():
            weight += (share := 1 / (len(templates_of) * templates_of[task]))
            parts = np.array([_parts(one, places[id(one.rows)], width) for one in found.values()])
            parts *= share / (len(found) * runs)
            total += parts.sum((0, 1))
            # Centred within the template, or else a seed that lacks a template would be biased.
            by_seed[-1][np.searchsorted(seeds, [*found])] += (parts - parts.mean(0)).sum(1)
            by_run[-1] += (sums := parts.sum(0)) - sums.mean(0)
        mean += total[0]
        # A row recurs under every template and seed, so its residuals add up before they are
        # squared. This is the cluster-robust variance, which a bootstrap over rows approaches.
        row_variance += float(total[1:] @ total[1:])
        # Two imagined rows, the best and the worst, keep a small uniform sample from certainty.
        row_variance += (hypot(total[0] - weight * worst, weight - total[0]) / len(rows)) ** 2
    margin = hypot(ndtri(_UPPER) * sqrt(row_variance), _margin(by_seed), _margin(by_run))
    return 100 * float(mean), 100 * min(float(margin), 1 - worst)


def _parts(
    outcomes: Outcomes, places: Int[np.ndarray, " query"], width: int
) -> list[Float[np.ndarray, " 1+row"]]:
    """Returns each run's mean, followed by what each row adds to that mean's error."""
    parts = []
    for values in outcomes.values:
        mean = values.mean(dtype=float)
        parts.append(np.bincount(places, values - mean, width) / len(places))
        parts[-1][0] = mean
    return parts


def _margin(groups: list[Float[np.ndarray, "level 1+row"]]) -> float:
    """Returns Student's margin for seeds or runs, from how each departs from their mean."""
    if (count := len(groups[0])) < 2:
        return 0
    variance = np.square(sum(group[:, 0] for group in groups)).sum()
    # Part of their spread is the luck of single rows, which the rows' margin holds already. With
    # two, the spread is known too badly to take that off.
    if count > 2:
        variance -= sum(np.square(group[:, 1:]).sum() for group in groups)
    return float(stdtrit(count - 1, _UPPER) * sqrt(max(variance, 0) * count / (count - 1)))
