"""The pure functions behind a decoder-only model's scores, and their arrays."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from fidicl_jax.fusion.core import AnyArray
from fidicl_jax.model import attention, sharding
from fidicl_jax.model.attention import Heads, KeysValues
from fidicl_jax.model.causal import CausalLM


class Trees(NamedTuple):
    """Trees of tokens in depth-first order, packed side by side. A text is a tree with one leaf.

    A token attends to its ancestors, and to the cached tokens whose `end` is at most its `start`.
    """

    id: Int[AnyArray, "*rows length"]
    position: Int[AnyArray, "*rows length"]
    size: Int[AnyArray, "*rows length"]  # of its subtree
    start: Int[AnyArray, "*rows length"]  # the position of its tree's root


class Prefix(NamedTuple):
    """The shots' keys and values in every layer, which all queries share."""

    pairs: Any
    end: Int[AnyArray, " tokens"]  # the position that follows each token's shot


def forward(model: CausalLM, trees: Trees, prefix: Prefix | None) -> tuple[Array, Any]:
    rows, length = trees.id.shape
    config, column = model.config, jnp.arange(length)
    group = config.num_heads // config.key_heads

    def attend_row(
        queries: Heads, own: KeysValues, size: Array, start: Array, cached: Any
    ) -> Heads:
        # A group of heads reads the same keys, so its queries count as further positions.
        def within(block: Array) -> Array:
            reader = block[:, None] // group
            return attention.mask((column <= reader) & (reader < column + size))[None]

        sources = [attention.projected(jax.tree.map(lambda x: x.swapaxes(0, 1), own), within)]
        if prefix is not None:
            ends = prefix.end
            sources.append(
                attention.projected(
                    cached, lambda block: attention.mask(ends <= start[block // group, None])[None]
                )
            )
        grouped = queries.reshape(length, -1, group, config.head_size).swapaxes(1, 2)
        mixed = attention.attend(jax.lax.collapse(grouped, 0, 2), sources)
        return mixed.reshape(grouped.shape).swapaxes(1, 2).reshape(queries.shape)

    def attend(queries: Heads, keys: Heads, values: Heads, cached: Any) -> Heads:
        q, k, v = (x.reshape(rows, length, *x.shape[1:]) for x in (queries, keys, values))

        def each_row(q: Array, own: KeysValues, cached: Any) -> Array:
            each = jax.vmap(attend_row, (0, 0, 0, 0, None))
            return each(q, own, trees.size, trees.start, cached)

        if not attention.for_cpu():
            return jax.lax.collapse(each_row(q, KeysValues(k, v), cached), 0, 2)
        # One key head at a time, so that its logits stay in the processor's caches.
        q, k, v = (
            jnp.moveaxis(x.reshape(rows, length, config.key_heads, -1, config.head_size), 2, 0)
            for x in (q, k, v)
        )
        parts = q, KeysValues(k, v), jax.tree.map(lambda x: x[:, None], cached)
        mixed = jax.lax.map(lambda head: each_row(*head), parts)
        return jnp.moveaxis(mixed, 0, 2).reshape(queries.shape)

    return model(trees.id.ravel(), trees.position.ravel(), attend, prefix and prefix.pairs)


def states(model: CausalLM, trees: Trees, prefix: Prefix | None) -> Float[Array, "tokens embed"]:
    return sharding.constrain(forward(model, trees, prefix)[0])


def keys_values(model: CausalLM, trees: Trees) -> Any:
    return jax.tree.map(sharding.constrain, forward(model, trees, None)[1])


def normalisers(
    model: CausalLM, hidden: Float[Array, "nodes embed"]
) -> tuple[Float[Array, " nodes"], Int[Array, " nodes"]]:
    """Returns the log of each softmax's denominator, and its likeliest token."""
    logits = model.logits(hidden)
    return sharding.constrain(jax.nn.logsumexp(logits, 1)), sharding.constrain(logits.argmax(1))
