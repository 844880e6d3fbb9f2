"""Refines the ridge regression on unlabelled rows, which join it with their predicted labels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.optimize import minimize_scalar
from scipy.special import expit, softmax

from fidicl_jax.learners.readout import ridge

MOST_POINTS = 2000  # of shots and names; with more, the solves are slow and the gain is small
_ROUNDS, _FOLDS = 2, 8
_PENALTY = 5.0  # an unlabelled row counts as a fifth of a shot
_BENEFIT_OF_DOUBT = 2.0  # nats by which the left-out shots must favour doing without the rows

Logits = Float[np.ndarray, "texts classes"]


class Duals(NamedTuple):
    """A regression's prediction is `similarities @ weights + intercept`."""

    weights: Float[np.ndarray, "points classes"]
    intercept: Float[np.ndarray, " classes"]


@dataclass(frozen=True)
class SelfTraining:
    """The points are the shots, then any names, then the unlabelled rows."""

    gram: Float[np.ndarray, "points points"]
    targets: Float[np.ndarray, "labelled classes"]
    penalties: Float[np.ndarray, " labelled"]
    shot_penalty: float
    # From the regression's predictions for the unlabelled rows to their logits.
    logits_of: Callable[[Logits], Logits]
    multi_label: bool

    def refined(self, kept: Int[np.ndarray, " kept"]) -> tuple[Duals, Duals]:
        """Returns the fits to these labelled points: alone, and with the unlabelled rows."""
        others = np.arange(len(self.targets), len(self.gram))
        plain = self._solve(kept, self.targets[kept], self.penalties[kept])
        predicted = self.gram[others] @ plain.weights + plain.intercept
        both = np.concatenate([kept, others])
        penalties = np.append(self.penalties[kept], [_PENALTY * self.shot_penalty] * len(others))
        solved = ridge.solve(self.gram[np.ix_(both, both)], penalties)
        for _ in range(_ROUNDS):
            logits = self.logits_of(predicted)
            guesses = expit(logits) if self.multi_label else softmax(logits, 1)
            targets = np.vstack([self.targets[kept], guesses])
            # From the other rows, or each would only confirm its own guess.
            predicted = solved.held_out(targets)[len(kept) :]
        return plain, self._duals(both, solved, targets)

    def helps(self, checked: Bool[np.ndarray, " shots"], loss: Callable[[Logits], float]) -> bool:
        """Whether cross-validation finds the refined fit about as good as the plain one, or better.

        `loss` scores the regression's predictions for the checked shots.
        """
        shots = np.flatnonzero(checked)
        # Dealt by class, so that each fold leaves the classes as balanced as they were.
        order = np.lexsort((self.gram[shots].sum(1), self.targets[shots].argmax(1)))
        predictions = np.zeros((2, len(shots), self.targets.shape[1]))
        for fold in (order[start::_FOLDS] for start in range(min(_FOLDS, len(shots)))):
            fits = self.refined(np.setdiff1d(np.arange(len(self.targets)), shots[fold]))
            for table, fit in zip(predictions, fits, strict=True):
                table[fold] = self.gram[shots[fold]] @ fit.weights + fit.intercept
        plain, refined = map(loss, predictions)
        return refined <= plain + _BENEFIT_OF_DOUBT

    def _solve(
        self, points: Int[np.ndarray, " kept"], targets: Logits, penalties: np.ndarray
    ) -> Duals:
        return self._duals(
            points, ridge.solve(self.gram[np.ix_(points, points)], penalties), targets
        )

    def _duals(
        self, points: Int[np.ndarray, " kept"], solved: ridge.Ridge, targets: Logits
    ) -> Duals:
        weights = np.zeros((len(self.gram), targets.shape[1]))
        weights[points] = solved.inverse @ targets
        return Duals(weights, solved.base @ targets)


def at_best_temperature(cross_entropy: Callable[[Logits], float], logits: Logits) -> float:
    """Returns the least loss over scalings of the logits, so that confidence alone wins nothing."""
    return minimize_scalar(lambda x: cross_entropy(x * logits), bounds=(0, 1.5)).fun
