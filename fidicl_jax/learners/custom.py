"""A user's learner, from `add_learner`, behind the interface."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import tee, zip_longest

import numpy as np
from numpy.typing import ArrayLike

from fidicl_jax.data.examples import Example
from fidicl_jax.errors import InputError, quote
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.scorer import Scores
from fidicl_jax.io.identity import method_input
from fidicl_jax.learners.base import Learner, Scorer
from fidicl_jax.model.checkpoint import Checkpoint

UserScorer = Callable[[Iterable[Example]], Iterable[ArrayLike]]
UserLearner = Callable[[Sequence[Example]], UserScorer]


@dataclass(frozen=True)
class CustomLearner(Learner):
    """Checks what the user's functions return, so that a mistake never becomes a result."""

    name: str
    learn: UserLearner
    code: str  # the hash of the factory
    layout: Layout

    def __post_init__(self) -> None:
        self._check_callable(self.learn, "factory must return a function of the shots")

    def __call__(self, supports: Sequence[Example], /) -> Scorer:
        scorer = self.learn(supports)
        self._check_callable(scorer, "function of the shots must return a function of the queries")
        return partial(self._checked_scores, scorer)

    def count_cuts(self, shots: Sequence[Example], queries: Sequence[Example]) -> int:
        """Evaluation gives it whole examples."""
        return 0

    def identity(self, checkpoint: Checkpoint) -> dict[str, str]:
        return {method_input(self.name): self.code}

    def _check_callable(self, value: object, rule: str) -> None:
        if not callable(value):
            raise InputError(f"{self.name}: the {rule}, not {quote(value)}")

    def _checked_scores(self, scorer: UserScorer, queries: Iterable[Example]) -> Iterator[Scores]:
        ahead, behind = tee(queries)
        rows = scorer(ahead)
        for row, query in zip_longest(rows if isinstance(rows, Iterable) else (), behind):
            if row is None or query is None:
                raise InputError(f"{self.name} must give one row of scores for each query")
            scores, count = np.asarray(row), len(query.choices)
            is_numeric = scores.shape == (count,) and np.can_cast(scores.dtype, np.float64)
            if not (is_numeric and np.isfinite(scores).all()):
                raise InputError(
                    f"{self.name} must give a finite score for each of a query's {count} choices, "
                    f"not {quote(scores.tolist())}"
                )
            yield scores.astype(np.float64)
