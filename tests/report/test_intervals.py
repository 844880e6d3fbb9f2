"""The intervals, on simulated results whose truth is known."""

from statistics import NormalDist, fmean

import numpy as np
import pytest

from fidicl_jax.data import metrics
from fidicl_jax.report import intervals
from fidicl_jax.results.folder import Cell


def cells(correct, task="task"):
    """From an array of templates by seeds by queries, or by seeds by runs by queries."""
    rows = np.arange(correct.shape[-1])
    return {
        Cell(task, str(t), "fid", 16, s, "none"): intervals.Outcomes(
            rows, np.atleast_2d(correct[t, s])
        )
        for t, s in np.ndindex(correct.shape[:2])
    }


def task_estimate(correct):
    return intervals.of_scores(cells(correct), {})


def test_repeating_the_queries_does_not_narrow_an_interval():
    once = (np.arange(400) % 2 == 0)[None, None]
    assert task_estimate(once).margin == pytest.approx(196 * (0.25 / 400) ** 0.5, rel=0.01)
    assert task_estimate(np.tile(once, (10, 5, 1))) == pytest.approx(task_estimate(once))


def test_two_tasks_on_the_same_rows_count_a_row_once():
    first, second = np.random.default_rng(0).normal(size=24) + np.array([[0.3], [0.6]]) > 0
    both = cells(first[None, None], "a") | cells(second[None, None], "b")
    shared = intervals.of_scores(both, {"a": 24, "b": 24})
    assert shared == pytest.approx(task_estimate(np.stack([first, second])[:, None]))
    assert intervals.of_scores(both, {}).margin < 0.8 * shared.margin


def test_a_small_flawless_sample_is_not_certain():
    assert task_estimate(np.ones((3, 1, 10), bool)).low < 85


@pytest.mark.parametrize(("by_query", "by_seed"), [(2, 0), (0, 0.5), (1, 0.3)])
def test_intervals_cover_the_truth(by_query, by_seed):
    random, covered = np.random.default_rng(0), []
    for _ in range(400):
        ease = by_query * random.normal(size=100) + by_seed * random.normal(size=(5, 1))
        estimate = task_estimate(ease + random.normal(size=(4, 5, 100)) > 0)
        covered.append(estimate.low <= 50 <= estimate.high)
    assert 0.92 <= fmean(covered) <= 0.995


@pytest.mark.parametrize(
    ("seeds", "runs", "by_row", "by_seed", "by_run"),
    [(1, 1, 1, 0, 0), (5, 1, 1, 0, 0), (5, 1, 1, 0.2, 0), (5, 1, 0.3, 0.5, 0), (1, 5, 1, 0, 0.4)],
)
def test_paired_intervals_cover_the_truth_in_93_to_97_percent(seeds, runs, by_row, by_seed, by_run):
    """Two tasks of two templates have the same 200 rows. Each method has its own luck with them."""
    random, found = np.random.default_rng(0), []
    # An answer is right if a normal is above zero, so the gain from a shift is known.
    spread = np.linalg.norm([2, 0.3, by_row, by_seed, by_run, 0.5])
    truth = 100 * (NormalDist().cdf(0.6 / spread) - 0.5)
    for _ in range(1500):
        shared = 2 * random.normal(size=200) + 0.3 * random.normal(size=(seeds, 1, 1))
        sides = []
        for shift in (0.6, 0):
            ease = shared + by_row * random.normal(size=200)
            ease = ease + by_seed * random.normal(size=(seeds, 1, 1))
            ease = ease + by_run * random.normal(size=(runs, 1))
            a, b = ease + random.normal(shift, 0.5, size=(2, 2, seeds, runs, 200)) > 0
            sides.append(cells(a, "a") | cells(b, "b"))
        gains = {cell: intervals.gain(ours, sides[1][cell]) for cell, ours in sides[0].items()}
        found.append(intervals.of_gains(gains, {"a": 200, "b": 200}))
    coverage = fmean(one.low <= truth <= one.high for one in found)
    print(coverage)
    assert 0.93 <= coverage <= 0.97


def test_the_interval_of_macro_f1_covers_the_truth():
    random, metric, covered = np.random.default_rng(0), metrics.find("", "macro-f1"), []

    def f1(targets, answers):  # quicker than scikit-learn's, for so many trials
        table = np.bincount(np.array(targets) * 3 + np.array(answers), minlength=9).reshape(3, 3)
        return float(np.mean(2 * table.diagonal() / (table.sum(0) + table.sum(1))))

    def draw(count):
        targets = random.choice(3, count, p=[0.6, 0.25, 0.15])
        answers = np.where(random.random(count) < 0.6, targets, random.choice(3, count))
        return targets.tolist(), answers.tolist()

    assert f1(*(some := draw(50))) == pytest.approx(metric(*some))
    truth = 100 * f1(*draw(400_000))
    for _ in range(200):
        values = metrics.Metric("f1", f1).by_query(*draw(200), range(200))
        estimate = task_estimate(np.array(values)[None, None])
        covered.append(estimate.low <= truth <= estimate.high)
    assert 0.91 <= fmean(covered) <= 0.985


def test_queries_pair_by_row_and_not_by_place():
    def marks(rows, correct):
        return intervals.Outcomes(np.array(rows), np.array([correct], bool))

    ours = marks([1, 5, 5, 7], [0, 1, 1, 0])
    gain = intervals.gain(ours, marks([7, 5, 5, 9], [0, 0, 1, 1]))
    assert (gain.rows.tolist(), gain.values.tolist()) == ([5, 5, 7], [[1, 0, 0]])
    assert intervals.gain(ours, marks([2], [1])) is None
