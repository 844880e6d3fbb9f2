"""Cross-validation over groups of records, and predictions for settings that were never run."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from sklearn.metrics import r2_score, root_mean_squared_error
from sklearn.model_selection import KFold

from fidicl_jax.crosstask.forecast.baselines import Learner
from fidicl_jax.crosstask.forecast.features import Mask, Problem
from fidicl_jax.errors import InputError

SEED = 42


class Fold(NamedTuple):
    train: Mask
    dev: Mask
    test: Mask


def folds(groups: Int[np.ndarray, " records"], count: int) -> list[Fold]:
    """A ninth of each fold's other groups are dev."""
    names, rng, found = np.unique(groups), np.random.default_rng(SEED), []
    if count < 2:
        raise InputError("--folds must be 2 or more")
    if len(names) < max(count, 4):
        raise InputError(
            f"{len(names):,} group(s) of records are too few for {count} folds; "
            "group by more columns, or lower --folds"
        )
    for rest, test in KFold(count, shuffle=True, random_state=SEED).split(names):
        dev = rng.choice(rest, max(1, len(rest) // 9), replace=False)
        in_dev, in_test = np.isin(groups, names[dev]), np.isin(groups, names[test])
        found.append(Fold(~(in_dev | in_test), in_dev, in_test))
    return found


def r2(scores: Float[np.ndarray, " records"], found: Float[np.ndarray, " records"]) -> float:
    """NaN where the scores do not vary."""
    return r2_score(scores, found) if len(scores) and np.ptp(scores) else np.nan


def score_fold(problem: Problem, learner: Learner, fold: Fold) -> tuple[float, float]:
    """RMSE, and R squared."""
    scores, found = problem.scores[fold.test], learner(problem, fold.train, fold.dev)[fold.test]
    return root_mean_squared_error(scores, found), r2(scores, found)


def summary(results: list[tuple[float, float]]) -> dict[str, float]:
    errors, shares = np.array(results).T
    if not len(shares := shares[np.isfinite(shares)]):
        raise InputError("no fold has two different scores; add records, or lower --folds")
    return {
        "rmse": errors.mean(),
        "rmse_std": errors.std(),
        "r2": shares.mean(),
        "r2_std": shares.std(),
        "r2_folds": len(shares),
    }


def predict_unrun(problem: Problem, learner: Learner) -> Float[np.ndarray, " unrun"]:
    """For the records with no score. A tenth of the others are dev."""
    known = np.isfinite(problem.scores)
    dev = known & (np.random.default_rng(SEED).permutation(len(known)) % 10 == 0)
    return learner(problem, known & ~dev, dev)[~known]
