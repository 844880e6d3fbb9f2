"""Weighs the terms of the readout's logits, so that the left-out shots are likeliest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import minimize
from scipy.special import log_softmax

_MOST_CELLS = 200_000  # shots times classes: plenty to choose a few numbers by

Table = Float[np.ndarray, "shots classes"]


class Weights(NamedTuple):
    """`prior` weighs the classes' shares or, with several labels a row, sets a label's level."""

    ridge: float
    names: float
    prior: float
    prototypes: float = 0.0


@dataclass(frozen=True)
class Calibrator:
    """Each weight is held near a default, by a normal prior on its logarithm."""

    labels: Bool[np.ndarray, "shots classes"]
    log_shares: Float[np.ndarray, " classes"]
    multi_label: bool
    shot_weights: Float[np.ndarray, " shots"]

    def shift(self, weights: Weights) -> Float[np.ndarray, " classes"]:
        """Returns the prior's term in the logits."""
        if self.multi_label:
            return np.full(len(self.log_shares), -weights.ridge * weights.prior)
        return weights.prior * self.log_shares

    def logits(self, weights: Weights, ridge: Table, names: Table, *cosines: Table) -> Table:
        total = weights.ridge * ridge + weights.names * names + self.shift(weights)
        return total + weights.prototypes * cosines[0] if cosines else total

    def cross_entropy(self, logits: Table, rows: np.ndarray) -> float:
        """Returns the loss of the shots that `rows` indexes, given their logits."""
        labels, weights = self.labels[rows], self.shot_weights[rows, None]
        if self.multi_label:
            return (weights * np.logaddexp(0, np.where(labels, -logits, logits))).sum()
        return -(weights * log_softmax(logits, 1))[labels].sum()

    def fit(self, terms: Sequence[Table]) -> tuple[float, Weights]:
        """Returns the least loss and its weights. `terms` are those of `logits`, held out."""
        # Sorted by value, so that the sample does not depend on the shots' order.
        rows = np.argsort((terms[0] * self.labels).sum(1))[:: 1 + self.labels.size // _MOST_CELLS]
        terms = [term[rows] for term in terms]
        # No held-out shot can speak for a class that has only its name.
        name_default, name_spread = (0.3, 1.0) if self.labels.any(0).all() else (1.0, 0.3)
        log_classes = np.log(self.labels.shape[1])
        ridge_default = 9.0 if self.multi_label else 4.5 + 2 * log_classes
        defaults, spreads = [ridge_default, name_default, 0.4], [0.7, name_spread, 0.5]
        if terms[2:]:
            defaults = [0.85 * ridge_default, *defaults[1:], 0.7 * log_classes]
            spreads += [1.0]

        def weights_at(deviations: Float[np.ndarray, " weights"]) -> Weights:
            return Weights(*(defaults * np.exp(deviations * spreads)))

        def loss(deviations: Float[np.ndarray, " weights"]) -> float:
            logits = self.logits(weights_at(deviations), *terms)
            return self.cross_entropy(logits, rows) + deviations @ deviations / 2

        bounds = [(-8, 4)] * len(defaults)
        found = minimize(loss, np.zeros(len(defaults)), method="L-BFGS-B", bounds=bounds)
        return found.fun, weights_at(found.x)
