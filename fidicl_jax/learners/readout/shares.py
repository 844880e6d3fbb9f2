"""Chooses how much each block of features counts, by how well left-out shots are predicted."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import minimize
from scipy.special import softmax

from fidicl_jax.learners.readout import ridge
from fidicl_jax.learners.readout.features import Features

_PENALTY = 0.4
_SPREAD = 0.8  # of the normal prior on each share's logarithm, about its default
_LEAST_SHOTS, _MOST_SHOTS = 4, 500


def choose_shares(
    blocks: Sequence[Features],
    defaults: Float[np.ndarray, " blocks"],
    labels: Bool[np.ndarray, "shots classes"],
) -> Float[np.ndarray, " blocks"]:
    """Returns shares that sum to one. `blocks` holds each block's unit vector for each shot.

    They minimise the ridge regression's leave-one-out squared error, taken as a normal likelihood.
    """
    # Sorted by value, so that the sample does not depend on the shots' order.
    rows = np.lexsort((blocks[-1][:, 0], labels.argmax(1)))[:: 1 + len(labels) // _MOST_SHOTS]
    targets = labels[rows][:, labels[rows].any(0)].astype(float)
    if len(rows) < _LEAST_SHOTS or (targets == targets[0]).all():
        return defaults / defaults.sum()
    grams = np.stack([block[rows] @ block[rows].T for block in blocks], dtype=np.float64)
    half_cells = len(rows) * max(1, targets.shape[1] - 1) / 2

    def shares_at(deviations: Float[np.ndarray, " blocks"]) -> Float[np.ndarray, " blocks"]:
        return softmax(np.log(defaults) + _SPREAD * deviations)

    def loss(deviations: Float[np.ndarray, " blocks"]) -> tuple[float, np.ndarray]:
        shares = shares_at(deviations)
        inverse = ridge.solve(np.tensordot(shares, grams, 1), np.full(len(rows), _PENALTY)).inverse
        duals, diagonal = inverse @ targets, np.diag(inverse)[:, None]
        errors = duals / diagonal
        total = np.square(errors).sum()
        # The gradient in the kernel, from d(inverse) = -inverse @ d(kernel) @ inverse.
        scaled = errors / diagonal
        by_kernel = (inverse * (scaled * errors).sum(1)) @ inverse - inverse @ scaled @ duals.T
        by_share = 2 * half_cells / total * np.tensordot(grams, by_kernel, 2)
        gradient = _SPREAD * shares * (by_share - shares @ by_share) + deviations
        return half_cells * np.log(total) + deviations @ deviations / 2, gradient

    start, bounds = np.zeros(len(blocks)), [(-5, 5)] * len(blocks)
    return shares_at(minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x)
