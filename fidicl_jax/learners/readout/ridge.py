"""Ridge regression in kernel form, with its leave-one-out predictions."""

from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float


class Ridge(NamedTuple):
    """A prediction is a weighted sum of the shots' targets.

    Their weights are `inverse @ similarities + base`, and sum to one.
    """

    inverse: Float[np.ndarray, "shots shots"]
    base: Float[np.ndarray, " shots"]

    def held_out(
        self, targets: Float[np.ndarray, "shots outputs"]
    ) -> Float[np.ndarray, "shots outputs"]:
        """Returns each shot's prediction from the other shots."""
        return targets - self.inverse @ targets / np.diag(self.inverse)[:, None]


def solve(gram: Float[np.ndarray, "shots shots"], penalties: Float[np.ndarray, " shots"]) -> Ridge:
    """Solves the regression. A shot with twice the penalty has half the weight in the fit.

    The intercept is free: without one, centred features give the held-out answer away.
    """
    inverse = scipy.linalg.inv(gram + np.diag(penalties), overwrite_a=True)
    sums = inverse.sum(0)
    inverse -= np.outer(sums, sums / sums.sum())
    return Ridge(inverse, sums / sums.sum())
