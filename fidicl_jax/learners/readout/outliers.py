"""Finds text that is unlike every shot. Probabilities cannot: they only compare the classes."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from fidicl_jax.learners.readout.features import Block, Features, split

_LEAST_SHOTS = 8  # fewer do not show how far apart a class's texts lie
_SAMPLE = 256
_SPREADS, _LEAST_MARGIN = 2, 0.75


class OutlierDetector:
    """An outlier is much farther from its nearest shot than the shots are from theirs."""

    def __init__(self, shots: Features, blocks: Sequence[Block]) -> None:
        self._blocks, self._centre = blocks, shots.mean(0)
        # Scaling each feature fully would draw the shots, though not the queries, together.
        spreads = split(shots.std(0), blocks)
        self._scale = np.concatenate([np.hypot(s, 2 * np.median(s) + 1e-6) for s in spreads])
        self._shots = [(block, np.square(block).sum(-1)) for block in self._standardised(shots)]
        among = self._distances(shots[:: 1 + len(shots) // _SAMPLE])
        nearest = np.where(among < np.log(1e-3), np.inf, among).min(1)  # not itself, or a copy
        self._limit = np.inf
        if len(shots) >= _LEAST_SHOTS and np.isfinite(nearest).all():
            self._limit = nearest.mean() + max(_SPREADS * nearest.std(), _LEAST_MARGIN)

    def is_outlier(self, features: Features) -> bool:
        """Judges one text by its features."""
        return bool(self._distances(features[None]).min() > self._limit)

    def _standardised(self, texts: Features) -> list[Features]:
        return split((texts - self._centre) / self._scale, self._blocks)

    def _distances(self, texts: Features) -> Float[np.ndarray, "texts shots"]:
        """Averages the log of the squared distance over blocks, so that no one block decides."""
        logs = []
        for block, (shots, norms) in zip(self._standardised(texts), self._shots, strict=True):
            squares = np.square(block).sum(-1, keepdims=True) + norms - 2 * block @ shots.T
            logs.append(np.log(np.maximum(squares / block.shape[-1], 1e-6)))
        return np.mean(logs, 0)
