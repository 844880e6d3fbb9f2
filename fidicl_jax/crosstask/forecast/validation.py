"""Cross-validation over groups of records, and predictions for settings that were never run."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from sklearn.metrics import r2_score, root_mean_squared_error
from sklearn.model_selection import KFold

from fidicl_jax.crosstask.forecast.baselines import Regressor
from fidicl_jax.crosstask.forecast.features import Mask, Problem
from fidicl_jax.errors import InputError
from fidicl_jax.io import progress

SEED = 42


class Fold(NamedTuple):
    train: Mask
    dev: Mask
    test: Mask


def folds(groups: Int[np.ndarray, " records"], count: int) -> list[Fold]:
    """Deals whole groups into test folds. A ninth of the other groups are each fold's dev set."""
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
    """Returns R squared, or NaN if the true scores do not vary."""
    return r2_score(scores, found) if len(scores) and np.ptp(scores) else np.nan


def cross_validate(problem: Problem, regressor: Regressor, folds: list[Fold]) -> dict[str, float]:
    """Returns the mean and standard deviation of the RMSE and R squared on the folds' test rows."""
    pairs = ((problem.scores[f.test], regressor(problem, f.train, f.dev)[f.test]) for f in folds)
    results = ((root_mean_squared_error(*pair), r2(*pair)) for pair in pairs)
    errors, r2s = np.array(list(progress.track(results, len(folds), "folds"))).T
    if not len(r2s := r2s[np.isfinite(r2s)]):
        raise InputError("no fold has two different scores; add records, or lower --folds")
    return {
        "rmse": errors.mean(),
        "rmse_std": errors.std(),
        "r2": r2s.mean(),
        "r2_std": r2s.std(),
        "r2_folds": len(r2s),
    }


def predict_unrun(problem: Problem, regressor: Regressor) -> Float[np.ndarray, " unrun"]:
    """Predicts the records that have no score. A tenth of the others are the dev set."""
    known = np.isfinite(problem.scores)
    dev = known & (np.random.default_rng(SEED).permutation(len(known)) % 10 == 0)
    return regressor(problem, known & ~dev, dev)[~known]
