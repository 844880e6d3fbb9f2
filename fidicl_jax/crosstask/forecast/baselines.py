"""The paper's other predictors. Each gives every record's prediction, as the MLP does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import nan_euclidean_distances

from fidicl_jax.crosstask.forecast.features import Mask, Problem
from fidicl_jax.errors import InputError

Predictions = Float[np.ndarray, " records"]
# Takes the masks of the training and the dev records, and predicts every record.
Regressor = Callable[[Problem, Mask, Mask], Predictions]
Numbers = Int[np.ndarray, " records"]

_RANK, _SWEEPS, _PENALTY = 8, 15, 1.0
_NEIGHBOURS = 5
_MAX_COMPARED = 10_000  # tasks or systems, which are all compared with each other


def _pairs(problem: Problem) -> tuple[Numbers, Numbers]:
    if problem.task is None or problem.system is None:
        raise InputError("this predictor needs each record's task; name it with --task-column")
    return problem.task, problem.system


def _one_hot(numbers: Numbers) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((np.ones(len(numbers)), (np.arange(len(numbers)), numbers)))


def _offsets(problem: Problem, train: Mask, _: Mask) -> Predictions:
    """Predicts the mean, plus an offset for the task and one for the system."""
    both = scipy.sparse.hstack([*map(_one_hot, _pairs(problem))], "csr")
    return Ridge(0.1).fit(both[train], problem.scores[train]).predict(both)


def _factors(problem: Problem, train: Mask, dev: Mask) -> Predictions:
    """Adds to the offsets a low-rank model of their residuals, by alternating least squares."""
    base, sides = _offsets(problem, train, dev), _pairs(problem)
    residuals = (problem.scores - base)[train]
    spread, rng = residuals.std() or 1, np.random.default_rng(0)
    factors = [rng.normal(0, 0.3, (side.max() + 1, _RANK)) for side in sides]
    for solved in [0, 1] * _SWEEPS:
        member = _one_hot(sides[solved])[train].T
        other = factors[1 - solved][sides[1 - solved][train]]
        grams = member @ (other[:, :, None] * other[:, None]).reshape(len(other), -1)
        grams = grams.reshape(-1, _RANK, _RANK) + _PENALTY * np.eye(_RANK)
        targets = member @ (other * residuals[:, None] / spread)
        factors[solved] = np.linalg.solve(grams, targets[..., None])[..., 0]
    return base + spread * (factors[0][sides[0]] * factors[1][sides[1]]).sum(1)


def _neighbours(problem: Problem, train: Mask, dev: Mask, *, by_task: bool) -> Predictions:
    """Averages the system's scores on the nearest tasks, or the nearest systems' on the task."""
    alike, other = _pairs(problem) if by_task else _pairs(problem)[::-1]
    shape = alike.max() + 1, other.max() + 1
    if max(shape) > _MAX_COMPARED:
        raise InputError(f"nearest neighbours take at most {_MAX_COMPARED:,} tasks and systems")
    sums, counts = (
        scipy.sparse.coo_array((values, (alike[train], other[train])), shape).toarray()
        for values in (problem.scores[train], np.ones(train.sum()))
    )
    table = sums / np.where(counts, counts, np.nan)
    distances, found = nan_euclidean_distances(table), _offsets(problem, train, dev)
    for record in np.flatnonzero(~train):
        near, scores = distances[alike[record]], table[:, other[record]]
        if (usable := np.isfinite(near + scores)).any():
            found[record] = scores[usable][np.argsort(near[usable])[:_NEIGHBOURS]].mean()
    return found


def _trees(kind: Any, problem: Problem, train: Mask, _: Mask, **options: Any) -> Predictions:
    matrix = problem.features(train).matrix()
    return kind(random_state=0, **options).fit(matrix[train], problem.scores[train]).predict(matrix)


BY_SYSTEM = ("offsets", "factors", "task-neighbours", "system-neighbours")
BASELINES: dict[str, Regressor] = {
    "offsets": _offsets,
    "factors": _factors,
    "task-neighbours": partial(_neighbours, by_task=True),
    "system-neighbours": partial(_neighbours, by_task=False),
    "forest": partial(_trees, RandomForestRegressor, n_jobs=-1),
    "boosting": partial(_trees, GradientBoostingRegressor, n_estimators=300, max_depth=6),
}
