"""Finds the few tasks whose scores best predict a new model family's other scores."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from fidicl_jax.crosstask.forecast.baselines import Learner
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
    learner: Learner
    tasks: Cells
    families: Cells

    def value(self, chosen: Tasks, dev: str, test: str) -> tuple[float, float]:
        """R squared on the two families' other tasks. The test family's picks no epoch."""
        hidden = ~np.isin(self.tasks, chosen)
        in_dev, in_test = (hidden & (self.families == family) for family in (dev, test))
        found, scores = self.learner(self.problem, ~(in_dev | in_test), in_dev), self.problem.scores
        return r2(scores[in_dev], found[in_dev]), r2(scores[in_test], found[in_test])

    def search(self, size: int, how: str, dev: str, test: str, tries: int) -> Tasks:
        names, rng = self._checked(size, dev, test), np.random.default_rng(SEED)

        def best(sets: Iterable[Iterable[str]], count: int) -> list[Tasks]:
            distinct = list(dict.fromkeys(tuple(sorted(one)) for one in sets))
            values = (self.value(one, dev, test)[0] for one in distinct)
            if np.isnan(
                found := np.array(list(progress.track(values, len(distinct), "fits")))
            ).all():
                raise InputError(
                    f"the family {dev} has too few different scores to guide the search"
                )
            order = np.argsort(-found, kind="stable")
            return [distinct[place] for place in order[:count]]

        def grown(chosen: Tasks) -> list[Tasks]:
            rest = [name for name in names if name not in chosen]
            if how == BEAM:
                rest = rng.permutation(rest)[: math.ceil(len(rest) * _BEAM_SHARE)].tolist()
            return [(*chosen, name) for name in rest]

        if how == RANDOM:
            return best((rng.choice(names, size, replace=False).tolist() for _ in range(tries)), 1)[
                0
            ]
        kept: list[Tasks] = [()]
        for _ in range(size):
            kept = best(
                (new for one in kept for new in grown(one)), _BEAM_WIDTH if how == BEAM else 1
            )
        return kept[0]

    def final_score(self, chosen: Tasks) -> float:
        """The mean test R squared over all ordered pairs of families."""
        pairs = list(permutations(sorted(set(self.families)), 2))
        values = np.array(
            list(
                progress.track((self.value(chosen, *pair)[1] for pair in pairs), len(pairs), "fits")
            )
        )
        if np.isnan(values).all():
            raise InputError("no family has two different scores outside the chosen tasks")
        return float(np.nanmean(values))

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
