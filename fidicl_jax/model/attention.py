"""One attention function for the encoder, the decoder and the support cache.

Everything here takes a single sequence; callers add batch axes with `vmap`. Keys that are not
mapped over are thereby shared by the batch, not copied.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

# Finite, so that a row of padding gives finite states and gradients.
MASKED = -1e30
# The most logits a head that one block of positions may have. A CPU wants them in its caches. An
# accelerator wants few, large steps, and only its memory sets a limit.
_CPU_LOGITS, _ACCELERATOR_LOGITS = 512 * 512, 2048 * 2048
# `with planned_for("gpu"):` shapes programs for another platform than the one that compiles them.
planned_for = jax.make_user_context(default_value=None)

Heads = Float[Array, "positions heads head_size"]
Logits = Float[Array, "heads positions keys"]
Bias = Callable[[Int[Array, " positions"]], Float[Array, "#heads #positions keys"]]


class KeysValues(NamedTuple):
    keys: Float[Array, "*stack heads keys head_size"]
    values: Float[Array, "*stack heads keys head_size"]


class Source(NamedTuple):
    """Something to attend to. `bias` builds bias and mask for just the positions asked for."""

    size: int
    match: Callable[[Heads], Logits]
    read: Callable[[Logits], Heads]
    bias: Bias
    drop: Callable[[Logits, Int[Array, " positions"]], Logits] = lambda weights, _: weights


def product(spec: str, x: Array, weights: Array) -> Array:
    """An einsum in the type of `weights`, accumulated in float32."""
    if weights.dtype != jnp.float32:
        return _rounded_product(spec, x.astype(weights.dtype), weights)
    # Accelerators otherwise round float32 operands to TF32 or bfloat16.
    return jnp.einsum(spec, x.astype(jnp.float32), weights, precision=jax.lax.Precision.HIGHEST)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _rounded_product(spec: str, x: Array, weights: Array) -> Array:
    return jnp.einsum(spec, x, weights, preferred_element_type=jnp.float32)


@_rounded_product.defjvp
def _(spec: str, values: tuple[Array, Array], changes: tuple[Array, Array]) -> tuple[Array, Array]:
    """Rounded changes make rounded gradients, or the backward products would be in float32."""
    change = jnp.einsum(spec, changes[0], values[1]) + jnp.einsum(spec, values[0], changes[1])
    return _rounded_product(spec, *values), change.astype(jnp.float32)


def mask(visible: Bool[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.where(visible, 0.0, MASKED)


def projected(pairs: KeysValues, bias: Bias) -> Source:
    return Source(
        pairs.keys.shape[1],
        lambda queries: product("nhd,hkd->hnk", queries, pairs.keys),
        # Asked for "nhd" directly, JAX 0.10 picks a layout that a CPU cannot run in bfloat16.
        lambda weights: product("hnk,hkd->hnd", weights, pairs.values).swapaxes(0, 1),
        bias,
    )


def folded(
    states: Float[Array, "keys embed"],
    key_weights: Float[Array, "embed heads head_size"],
    value_weights: Float[Array, "embed heads head_size"],
    bias: Bias,
) -> Source:
    """Attends to unprojected states, by applying the weights on the attending side."""
    return Source(
        states.shape[0],
        lambda queries: product(
            "hne,ke->hnk", product("nhd,ehd->hne", queries, key_weights), states
        ),
        # In this order, a CPU transposes the weights and not the far larger mixtures.
        lambda weights: product(
            "hne,hed->hnd", product("hnk,ke->hne", weights, states), value_weights.swapaxes(0, 1)
        ).swapaxes(0, 1),
        bias,
    )


def for_cpu() -> bool:
    return (planned_for.value or jax.default_backend()) == "cpu"


def block_size(positions: int, keys: int) -> int:
    """How many positions attend at once."""
    return min(positions, max(16, (_CPU_LOGITS if for_cpu() else _ACCELERATOR_LOGITS) // keys))


def attend(queries: Heads, sources: Sequence[Source]) -> Heads:
    """One softmax over all the sources' keys, with no 1/sqrt(d), in blocks of positions."""

    def attend_block(block: Heads, positions: Int[Array, " positions"]) -> Heads:
        logits = [source.match(block) + source.bias(positions) for source in sources]
        peak = jnp.stack([part.max(-1, keepdims=True) for part in logits]).max(0)
        weights = [jnp.exp(part - jax.lax.stop_gradient(peak)) for part in logits]
        total = jnp.stack([part.sum(-1) for part in weights]).sum(0)
        reads = [
            source.read(source.drop(part, positions))
            for source, part in zip(sources, weights, strict=True)
        ]
        return jnp.stack(reads).sum(0) / total.T[:, :, None]

    count = len(queries)
    size = block_size(count, sum(source.size for source in sources))
    if size >= count:
        return attend_block(queries, jnp.arange(count))
    # The blocks are as even as can be, and the last repeats the last position, to keep one shape.
    size = math.ceil(count / math.ceil(count / size))
    blocks = jnp.arange(math.ceil(count / size) * size).clip(max=count - 1).reshape(-1, size)
    mixed = jax.lax.map(jax.checkpoint(lambda block: attend_block(queries[block], block)), blocks)
    return mixed.reshape(-1, *queries.shape[1:])[:count]


def distance_buckets(buckets: int, max_distance: int, *, two_way: bool) -> Int[np.ndarray, " span"]:
    """T5's bucket for each key-minus-query offset from `-max_distance` to `max_distance`."""
    offset = np.arange(-max_distance, max_distance + 1)
    if two_way:
        buckets //= 2
    distance = np.abs(offset) if two_way else np.maximum(-offset, 0)
    exact = buckets // 2
    # On the host and in float32, as PyTorch does it: a device's log may round across an edge.
    growth = np.log(np.maximum(distance, 1).astype(np.float32) / exact)
    far = exact + (growth / math.log(max_distance / exact) * (buckets - exact)).astype(np.int32)
    bucket = np.where(distance < exact, distance, np.minimum(far, buckets - 1))
    return bucket + buckets * (two_way & (offset > 0))
