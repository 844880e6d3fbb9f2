"""Finds text that is unlike every shot. Probabilities cannot: they only compare the classes."""

from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Bool, Float

from fidicl_jax.learners.readout.features import T5, Block, Features, split

_LEAST_SHOTS = 8  # fewer do not show how far apart a class's texts lie
_SAMPLE = 256
_SPREADS = 2
# In the logarithm of a squared distance. An encoder's vectors have about one length, so even
# unrelated texts are not much farther apart than related ones.
_T5_MARGIN, _VECTOR_MARGIN = 0.75, 0.1


class OutlierDetector:
    """An outlier is much farther from its nearest shot than the shots are from theirs.

    Each of `sources` judges by its own blocks, and any of them can reject a text.
    """

    def __init__(
        self, shots: Features, blocks: Sequence[Block], sources: Collection[str] = (T5,)
    ) -> None:
        self._blocks, self._centre, self._sources = blocks, shots.mean(0), sorted(sources)
        # Scaling each feature fully would draw the shots, though not the queries, together.
        spreads = split(shots.std(0), blocks)
        self._scale = np.concatenate([np.hypot(s, 2 * np.median(s) + 1e-6) for s in spreads])
        self._shots = [(block, np.square(block).sum(-1)) for block in self._standardised(shots)]
        self._limits = dict.fromkeys(self._sources, np.inf)
        for source in self._sources:
            among = self._distances(shots[:: 1 + len(shots) // _SAMPLE], source)
            nearest = np.where(among < np.log(1e-3), np.inf, among).min(1)  # not itself, or a copy
            if len(shots) >= _LEAST_SHOTS and np.isfinite(nearest).all():
                least = _T5_MARGIN if source == T5 else _VECTOR_MARGIN
                self._limits[source] = nearest.mean() + max(_SPREADS * nearest.std(), least)

    def __call__(self, texts: Features) -> Bool[np.ndarray, " texts"]:
        far = [self._distances(texts, one).min(1) > self._limits[one] for one in self._sources]
        return np.any(far, 0)

    def _standardised(self, texts: Features) -> list[Features]:
        return split((texts - self._centre) / self._scale, self._blocks)

    def _distances(self, texts: Features, source: str) -> Float[np.ndarray, "texts shots"]:
        """Averages the log of the squared distance over blocks, so that no one block decides."""
        logs = []
        parts = zip(self._blocks, self._standardised(texts), self._shots, strict=True)
        for block, own, (shots, norms) in parts:
            if block.source == source:
                squares = np.square(own).sum(-1, keepdims=True) + norms - 2 * own @ shots.T
                logs.append(np.log(np.maximum(squares / block.width, 1e-6)))
        return np.mean(logs, 0)
