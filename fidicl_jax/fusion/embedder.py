"""Runs a sentence encoder through the same packing and planning as the T5."""

import copy
from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from fidicl_jax.data.examples import Ids
from fidicl_jax.fusion import lanes, steady
from fidicl_jax.fusion.core import NONE, Rows
from fidicl_jax.fusion.engine import compiled, compiling_only
from fidicl_jax.fusion.packing import Packer
from fidicl_jax.fusion.planner import Planner
from fidicl_jax.io.progress import track
from fidicl_jax.model import derived, sharding
from fidicl_jax.model.bert import Bert
from fidicl_jax.model.sentence_encoder import SentenceEncoder


def _encode(model: Bert, rows: Rows) -> Float[Array, "rows length embed"]:
    return model(*rows)


class Embedder:
    """Turns tokenised texts into an encoder's vectors."""

    def __init__(self, encoder: SentenceEncoder) -> None:
        self.encoder, mesh = encoder, encoder.mesh
        self.planner = Planner.for_mesh(encoder.model.config, mesh)
        self._lanes = 2 if derived.is_one_cpu(mesh) else 1
        self._encode = partial(compiled(_encode, (), sharding.platform(mesh)))
        self._by_row = sharding.along(mesh, "batch")

    def __call__(self, texts: Sequence[Ids]) -> Float[np.ndarray, "texts width"]:
        """Only a few batches' states are held at once, however many texts there are."""

        def encode(rows: Rows) -> Array:
            uploaded = jax.tree.map(lambda x: sharding.upload(x, self._by_row), rows)
            return self._encode(self.encoder.model, uploaded)

        vectors = np.empty((len(texts), self.encoder.width), np.float32)
        batches = self.planner.encoder_batches(Packer(texts))
        for rows, found in lanes.run(encode, batches, self._lanes):
            states = sharding.download(found).reshape(rows.ids.size, -1)
            for index, start in zip(*np.unique(rows.segment, return_index=True), strict=True):
                if index != NONE:
                    vectors[index] = self.encoder.pool(states[start : start + len(texts[index])])
        return vectors

    def warmup(self, longest: int) -> None:
        """Compiles all that texts of up to so many tokens need, and keeps to those shapes."""
        self.planner = planner = steady.planner_for(self.planner, longest, longest, {})
        dry, shapes = copy.copy(self), planner.encoder_shapes
        dry._encode = compiling_only(self._encode)
        for count, length in track(shapes, len(shapes), "sentence encoder programs"):
            dry([np.ones(length, np.int32)] * count)
