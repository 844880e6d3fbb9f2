"""What a classifier says of one row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from fidicl_jax.fusion.scorer import Scores


class Prediction(NamedTuple):
    """A row's scores, one for each of `choices`, and the rule that turns them into labels."""

    choices: tuple[str, ...]
    scores: Scores
    multi_label: bool = False
    threshold: float | None = None
    explanation: Sequence[dict[str, Any]] = ()
    fits_no_class: bool = False
    by_student: bool = False

    @property
    def probabilities(self) -> Scores:
        """One for each choice. They sum to one, unless a row may have several labels."""
        return np.exp(self.scores) if self.multi_label else softmax(self.scores)

    @property
    def ranked(self) -> list[int]:
        """The choices' indices, the likeliest first. A tie goes to the earliest choice."""
        return np.argsort(-self.probabilities, kind="stable").tolist()

    @property
    def labels(self) -> list[str]:
        """The choices that reach the threshold: at most one, unless a row may have several."""
        if self.fits_no_class:
            return []
        default, ranked = (0.5, self.ranked) if self.multi_label else (0, self.ranked[:1])
        least = default if self.threshold is None else self.threshold
        probabilities = self.probabilities
        return [self.choices[index] for index in ranked if probabilities[index] >= least]
