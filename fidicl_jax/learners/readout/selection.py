"""Chooses the rows of a pool that would teach the readout most. It uses NumPy alone."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from fidicl_jax.learners.readout import ridge
from fidicl_jax.learners.readout.features import Block, Features
from fidicl_jax.learners.readout.fit import standardised

_SHARES = 0.5, 0.5  # of the T5 and of other vectors, in the similarity of two rows
_PENALTY = 0.4
_NEAR_COPY = 0.9  # a cosine; a text mostly stays above it when a word is added

Similarities = Float[np.ndarray, "rows rows"]


def choose_rows(
    pool: Features,
    known: Features,
    labels: Bool[np.ndarray, "shots classes"],
    blocks: Sequence[Block],
    count: int,
    *,
    multi_label: bool = False,
) -> list[int]:
    """Returns up to `count` places in `pool`, the most useful first, and no near copies.

    `known` are the rows that need no label. The first of them are the shots, which have `labels`.
    """
    points = standardised(np.vstack([pool, known]), blocks, _SHARES)
    points /= np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-12)
    rows, others = np.split(points, [len(pool)])
    if not len(others):
        return _by_variance(rows @ rows.T, count)
    to_known, doubt = rows @ others.T, np.ones(len(rows))
    if labels.shape[1] > 1:
        shots = others[: len(labels)]
        solved = ridge.solve(shots @ shots.T, np.full(len(shots), _PENALTY))
        scores = to_known[:, : len(shots)] @ (solved.inverse @ labels) + solved.base @ labels
        margins = abs(scores - 0.5).min(1) if multi_label else np.diff(np.sort(scores))[:, -1]
        doubt = 1 - margins.argsort(kind="stable").argsort() / len(rows)
    return _by_coverage(rows @ rows.T, to_known.max(1).clip(0), doubt, count)


def _by_variance(similarities: Similarities, count: int) -> list[int]:
    """Each row most lowers the pool's posterior variance under the ridge regression.

    That finds both ends of the pool's main directions, and so rare classes, with very few rows.
    """
    covariance, is_open = similarities.copy(), np.ones(len(similarities), bool)
    chosen: list[int] = []
    while len(chosen) < count and is_open.any():
        gains = np.einsum("ij,ij->i", covariance, covariance) / (covariance.diagonal() + _PENALTY)
        chosen.append(best := int(np.where(is_open, gains, -1).argmax()))
        is_open &= similarities[best] < _NEAR_COPY
        is_open[best] = False
        covariance -= np.outer(
            covariance[best], covariance[best] / (covariance[best, best] + _PENALTY)
        )
    return chosen


def _by_coverage(
    similarities: Similarities,
    nearest: Float[np.ndarray, " rows"],
    doubt: Float[np.ndarray, " rows"],
    count: int,
) -> list[int]:
    """Each row most raises the pool's similarity to its nearest known row, times its own doubt."""
    gains = np.full(len(nearest), np.inf)
    chosen: list[int] = []
    while len(chosen) < count and (gains >= 0).any():
        # Gains only fall, so the others need no update if this one still leads after its own.
        best = int(gains.argmax())
        gain = doubt[best] * (similarities[best] - nearest).clip(0).sum()
        gains[best] = gain if nearest[best] < _NEAR_COPY else -1
        if gains[best] >= max(gains.max(), 0):
            chosen.append(best)
            gains[best], nearest = -1, np.maximum(nearest, similarities[best])
    return chosen
