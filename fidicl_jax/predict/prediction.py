"""What a classifier says of one row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from fidicl_jax.fusion.scorer import Scores

DOUBT, FAR, EMPTY = "doubt", "far", "empty"


class Prediction(NamedTuple):
    """A row's scores, one for each of `choices`, and the rule that turns them into labels."""

    choices: tuple[str, ...]
    scores: Scores
    multi_label: bool = False
    threshold: float | Float[np.ndarray, " choices"] | None = None
    explanation: Sequence[dict[str, Any]] = ()
    fits_no_class: bool = False
    by_student: bool = False
    runner_up_explanation: Sequence[dict[str, Any]] = ()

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
        is_enough = self.probabilities >= (default if self.threshold is None else self.threshold)
        return [self.choices[index] for index in ranked if is_enough[index]]

    @property
    def leaders(self) -> list[str]:
        """The labels or, if there are none, the likeliest choice."""
        return self.labels or [self.choices[self.ranked[0]]]

    @property
    def runner_up(self) -> str | None:
        """The likeliest choice after `leaders`."""
        leaders = set(self.leaders)
        return next((self.choices[i] for i in self.ranked if self.choices[i] not in leaders), None)

    @property
    def confidence(self) -> float:
        """The least probability among `leaders`."""
        probabilities = self.probabilities
        return min(float(probabilities[self.choices.index(name)]) for name in self.leaders)


def grounds(prediction: Prediction | None) -> dict[str, Any]:
    """Returns what a decision holds besides its label. None stands for an empty row."""
    if prediction is None:
        return {"confidence": None, "runner_up": None, "reason": EMPTY}
    reason = FAR if prediction.fits_no_class else None if prediction.labels else DOUBT
    found = {"confidence": prediction.confidence, "runner_up": prediction.runner_up}
    return found | {"reason": reason}
