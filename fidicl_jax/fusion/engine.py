"""Runs the planner's batches through the compiled core functions."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Bool, Float, Int

from fidicl_jax.data.examples import Ids
from fidicl_jax.fusion import core
from fidicl_jax.fusion.core import NONE, Memory
from fidicl_jax.fusion.layout import Pass
from fidicl_jax.fusion.packing import Packer, Queries, bucket, padded, shot_numbers
from fidicl_jax.fusion.planner import Planner
from fidicl_jax.model import sharding
from fidicl_jax.model.t5 import T5


class Encoded(NamedTuple):
    """Encoder states on the device, and where each group of segments lies in them."""

    states: Float[Array, "tokens embed"]
    tokens: list[Ids]


class Outcome(NamedTuple):
    """What one pass gives."""

    log_probs: Float[np.ndarray, " choices"]
    text_state: Float[np.ndarray, " embed"]  # the encoder's mean over the query's text
    first_state: Float[np.ndarray, " embed"]  # the decoder's, before any choice


# Encoding, gathering and decoding compile apart, so that their shapes add up and do not multiply.
_encode = jax.jit(core.encode)
_project = jax.jit(core.project)
_gather = jax.jit(core.gather)


@partial(jax.jit, donate_argnums=0, static_argnums=3)
def _store(pool: Array, states: Array, start: int, where: NamedSharding) -> Array:
    flat = states.reshape(-1, states.shape[-1]).astype(pool.dtype)
    return jax.lax.with_sharding_constraint(
        jax.lax.dynamic_update_slice_in_dim(pool, flat, start, 0), where
    )


@partial(jax.jit, static_argnums=5)
def _score(
    model: T5,
    memory: Memory | None,
    states: Float[Array, "queries tokens embed"],
    queries: Queries,
    spans: Int[Array, "queries 2"],
    where: NamedSharding,
) -> tuple[Array, Array, Array]:
    hidden = core.decode(model, memory, states, queries.tokens != NONE, queries.nodes)
    column = jnp.arange(states.shape[1])
    text: Bool[Array, "queries tokens"] = (spans[:, :1] <= column) & (column < spans[:, 1:])
    total = (states.astype(jnp.float32) * text[..., None]).sum(1)
    mean = total / jnp.maximum(text.sum(1, keepdims=True), 1)
    outputs = core.target_log_probs(model, hidden, queries.targets), mean, hidden[:, 0]
    return jax.lax.with_sharding_constraint(outputs, where)


class Engine:
    """A model on a mesh. It holds no support set: a `Memory` is a value that callers pass in."""

    def __init__(self, model: T5, mesh: Mesh | None = None, planner: Planner | None = None) -> None:
        """Without `mesh`, the model stays on the one that it was loaded onto."""
        self.mesh = (
            mesh
            or getattr(model.embedding.get_value().sharding, "mesh", None)
            or sharding.make_mesh()
        )
        self.planner = planner or Planner.for_mesh(model.config, self.mesh)
        self._everywhere = sharding.along(self.mesh)
        self.model: T5 = jax.device_put(model, sharding.of_model(model, self.mesh))

    def encode(self, groups: Sequence[Sequence[Ids]]) -> Encoded:
        """Encodes every segment of every group alone."""
        packer = Packer([segment for group in groups for segment in group])
        batches = list(self.planner.encoder_batches(packer))
        shape = (bucket(packer.packed_tokens, 2048), self.model.config.d_model)
        pool = jnp.zeros(shape, self.model.dtype, device=self._everywhere)
        start = 0
        for rows in batches:
            states = _encode(self.model, self._split(rows))
            # Waiting for the batch before keeps the device busy, with two batches alive at most.
            pool = _store(pool.block_until_ready(), states, start, self._everywhere)
            start += rows.ids.size
        return Encoded(pool, packer.tokens(groups))

    def cache(self, sets: Sequence[Sequence[Ids]]) -> list[Memory]:
        """The support cache of each set of shots."""
        if not sets:
            return []
        encoded = self.encode(sets)
        memories = []
        for shots, tokens in zip(sets, encoded.tokens, strict=True):
            index, shot = padded([tokens, shot_numbers(shots)], 2, bucket(len(tokens), 32))
            memories.append(_project(self.model, _gather(encoded.states, index), shot))
        return memories

    def decode(
        self, passes: Sequence[Pass], encoded: Encoded, memory: Memory | None
    ) -> list[Outcome]:
        """`encoded` holds the passes' segments, and may serve any number of memories."""
        embed = self.model.config.d_model
        outcomes = [
            Outcome(np.zeros(len(one.labels)), *np.zeros((2, embed), np.float32)) for one in passes
        ]
        memory_tokens = 0 if memory is None else len(memory.shot)
        for batch in self.planner.decoder_batches(passes, encoded.tokens, memory_tokens):
            spans = [np.array(passes[index].span) for index in batch.passes]
            queries, span_table = self._split(
                (batch.queries, padded(spans, len(batch.queries.tokens), 2))
            )
            states = _gather(encoded.states, queries.tokens)
            log_probs, text, first = jax.device_get(
                _score(self.model, memory, states, queries, span_table, self._everywhere)
            )
            for row, (index, trie) in enumerate(zip(batch.passes, batch.tries, strict=True)):
                outcome = outcomes[index]
                np.add.at(outcome.log_probs, trie.choice, log_probs[row, trie.target])
                outcome.text_state[:], outcome.first_state[:] = text[row], first[row]
        return outcomes

    def _split(self, arrays: Any) -> Any:
        return jax.tree.map(
            partial(sharding.upload, where=sharding.along(self.mesh, "batch")), arrays
        )
