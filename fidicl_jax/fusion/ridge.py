"""Ridge regression in kernel form, with its leave-one-out predictions."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class Ridge(NamedTuple):
    weights: Float[np.ndarray, "features outputs"]
    intercept: Float[np.ndarray, " outputs"]
    held_out: Float[np.ndarray, "shots outputs"]  # each shot's prediction by the others


def solve(
    features: Float[np.ndarray, "shots features"],
    targets: Float[np.ndarray, "shots outputs"],
    penalty: float,
) -> Ridge:
    """The intercept is free: without one, centred features give the held-out answer away."""
    count = len(features)
    centre, mean = features.mean(0), targets.mean(0)
    centred = features - centre
    inverse = np.linalg.inv(centred @ centred.T + penalty * np.eye(count))
    dual = inverse @ (targets - mean)
    weights = centred.T @ dual
    unexplained = penalty * np.diag(inverse) - 1 / count  # one minus each shot's leverage
    held_out = targets - penalty * dual / np.maximum(unexplained, 1e-12)[:, None]
    return Ridge(weights, mean - centre @ weights, held_out)
