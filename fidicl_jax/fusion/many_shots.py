"""Two methods whose cost hardly grows with the shots. They use only what `add_method` offers."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from fidicl_jax.fusion.hooks import Tokens
from fidicl_jax.fusion.matched import Shots

RETRIEVED, SLOTS = 16, 4


def nearest(params: Any, shots: Shots, query: Float[Array, " embed"]) -> Int[Array, " chosen"]:
    """Selects the shots whose mean states have the highest cosines to the query's, once centred."""
    centre = shots.states.mean(0)
    centred = shots.states - centre
    cosines = centred @ (query - centre) * jax.lax.rsqrt(jnp.square(centred).sum(1) + 1e-6)
    return jax.lax.top_k(cosines, min(RETRIEVED, len(cosines)))[1]


class Compressor(nnx.Module):
    """Pools each shot into a few slots by attention. At first, one of them reads the target."""

    def __init__(self, embed: int, rngs: nnx.Rngs) -> None:
        self.queries = nnx.Param(jax.random.normal(rngs.params(), (embed, SLOTS)) * embed**-0.5)
        self.target_bias = nnx.Param(jnp.where(jnp.arange(SLOTS) == 0, 6.0, -6.0))
        # A mean is shorter than the states that the decoder is used to, so it is scaled back.
        self.scale = nnx.Param(jnp.ones((SLOTS, embed)))

    def __call__(
        self, states: Float[Array, "tokens embed"], tokens: Tokens
    ) -> Float[Array, "shots slots embed"]:
        def by_shot(values: Array) -> Array:
            return jax.ops.segment_sum(values, tokens.shot, tokens.shots)

        def size(vectors: Array) -> Array:
            return jnp.sqrt(jnp.square(vectors).mean(-1, keepdims=True) + 1e-12)

        logits = states / size(states) @ self.queries[...]
        logits += tokens.is_target[:, None] * self.target_bias[...]
        # Bounded, so that no maximum need be subtracted.
        weights = jnp.exp(20 * jnp.tanh(logits / 20))
        pooled = jnp.stack([by_shot(column[:, None] * states) for column in weights.T], 1)
        pooled /= by_shot(weights)[..., None] + 1e-12
        usual = by_shot(size(states)) / jnp.maximum(by_shot(jnp.ones((len(states), 1))), 1)
        return pooled / size(pooled) * usual[:, None] * self.scale[...]
