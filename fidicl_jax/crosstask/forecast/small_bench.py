"""Finds the few tasks whose scores best predict a new model family's other scores."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import permutations, starmap

import numpy as np
from jaxtyping import Float

from fidicl_jax.crosstask.forecast.baselines import Regressor
from fidicl_jax.crosstask.forecast.features import Problem
from fidicl_jax.crosstask.forecast.records import Cells
from fidicl_jax.crosstask.forecast.validation import SEED, r2
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.io import progress

SEARCHES = RANDOM, GREEDY, BEAM = "random", "greedy", "beam"
_BEAM_WIDTH, _BEAM_SHARE = 4, 0.25

Tasks = tuple[str, ...]


@dataclass(frozen=True)
class SmallBench:
    problem: Problem
    regressor: Regressor
    tasks: Cells
    families: Cells

    def search(self, size: int, how: str, dev: str, test: str, tries: int) -> Tasks:
        """Returns the `size` tasks that give the best R squared on the family `dev`."""
        names, rng = self._checked(size, dev, test), np.random.default_rng(SEED)

        def best(candidates: Iterable[Iterable[str]], count: int) -> list[Tasks]:
            sets = list(dict.fromkeys(tuple(sorted(tasks)) for tasks in candidates))
            dev_r2 = self._r2([(tasks, dev, test) for tasks in sets])[:, 0]
            if np.isnan(dev_r2).all():
                raise InputError(f"the family {dev} has too few different scores to guide a search")
            return [sets[index] for index in np.argsort(-dev_r2, kind="stable")[:count]]

        def grown(chosen: Tasks) -> list[Tasks]:
            rest = [name for name in names if name not in chosen]
            if how == BEAM:
                rest = rng.permutation(rest)[: math.ceil(len(rest) * _BEAM_SHARE)].tolist()
            return [(*chosen, name) for name in rest]

        if how == RANDOM:
            draws = (rng.choice(names, size, replace=False).tolist() for _ in range(tries))
            return best(draws, 1)[0]
        beam: list[Tasks] = [()]
        width = _BEAM_WIDTH if how == BEAM else 1
        for _ in range(size):
            beam = best((larger for tasks in beam for larger in grown(tasks)), width)
        return beam[0]

    def test_r2(self, chosen: Tasks) -> float:
        """Returns the mean test R squared over all ordered pairs of dev and test families."""
        pairs = permutations(sorted(set(self.families)), 2)
        values = self._r2([(chosen, dev, test) for dev, test in pairs])[:, 1]
        if np.isnan(values).all():
            raise InputError("no family has two different scores outside the chosen tasks")
        return float(np.nanmean(values))

    def _r2(self, fits: list[tuple[Tasks, str, str]]) -> Float[np.ndarray, "fits 2"]:
        """Returns each fit's R squared on the dev family and on the test family.

        A fit sees those two families' scores on the chosen tasks alone, and predicts their others.
        """

        def fit(chosen: Tasks, *families: str) -> list[float]:
            dev, test = (~np.isin(self.tasks, chosen) & (self.families == f) for f in families)
            found = self.regressor(self.problem, ~(dev | test), dev)
            return [r2(self.problem.scores[rows], found[rows]) for rows in (dev, test)]

        return np.array(list(progress.track(starmap(fit, fits), len(fits), "fits")))

    def _checked(self, size: int, dev: str, test: str) -> list[str]:
        names, families = sorted(set(self.tasks)), sorted(set(self.families))
        if size >= len(names):
            raise InputError(f"--small-bench must be less than the {len(names):,} tasks")
        if len(families) < 3 or dev == test:
            raise InputError("the search needs three or more families, with dev unlike test")
        for family in (dev, test):
            if family not in families:
                raise unknown("family", family, families)
        return names
