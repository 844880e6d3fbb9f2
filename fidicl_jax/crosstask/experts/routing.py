"""From a task's vector to each layer's shares of its experts."""

import zlib
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from fidicl_jax.crosstask.experts import settings as kinds
from fidicl_jax.crosstask.experts.settings import Experts
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.fusion.core import AnyArray
from fidicl_jax.model.config import T5Config

RouterLogits = Float[AnyArray, "*tasks layers experts"]
_DISABLED = 1e10


def layer_names(config: T5Config) -> list[str]:
    depths = {"encoder": config.encoder_layers, "decoder": config.decoder_layers}
    return [f"{side}.{number}" for side, depth in depths.items() for number in range(depth)]


def router_shapes(experts: Experts, width: int, layers: int) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the router's parameters: one MLP for each layer, or one for all."""
    networks = layers if experts.router == kinds.PER_LAYER else 1
    outputs = layers * experts.count // networks
    return {
        "router/hidden/weight": (networks, width, experts.hidden),
        "router/hidden/bias": (networks, experts.hidden),
        "router/out/weight": (networks, experts.hidden, outputs),
        "router/out/bias": (networks, outputs),
    }


def router_logits(
    params: Mapping[str, AnyArray], vectors: Float[AnyArray, "tasks width"], count: int
) -> RouterLogits:
    hidden = jnp.einsum("tw,nwh->tnh", vectors, params["router/hidden/weight"])
    hidden = jax.nn.gelu(hidden + params["router/hidden/bias"], approximate=False)
    logits = jnp.einsum("tnh,nho->tno", hidden, params["router/out/weight"])
    logits += params["router/out/bias"]
    return logits.reshape(len(vectors), -1, count)


def fixed_logits(experts: Experts, tasks: Sequence[str], layers: int) -> RouterLogits:
    """Returns a baseline's logits. A random route is seeded by the task's name, so any has one."""
    rngs = (np.random.default_rng(zlib.crc32(task.encode())) for task in tasks)
    draws = [rng.random((layers, experts.count), np.float32) for rng in rngs]
    return np.stack(draws) * (experts.selection != kinds.EQUAL)


def temperature(experts: Experts, step: Array | int) -> Array:
    cooled = experts.temperature * jnp.exp(-experts.cooling * step)
    return jnp.maximum(experts.least_temperature, cooled)


def _hard(logits: RouterLogits) -> RouterLogits:
    return jax.nn.one_hot(logits.argmax(-1), logits.shape[-1])


def in_training(
    experts: Experts, logits: RouterLogits, gumbel: RouterLogits, step: Array
) -> RouterLogits:
    """Returns the experts' shares for one example, given its Gumbel noise."""
    if experts.selection in (kinds.RANDOM_EXAMPLE, kinds.RANDOM_TASK):
        return _hard(gumbel if experts.selection == kinds.RANDOM_EXAMPLE else logits)
    is_noisy = experts.selection in (kinds.GUMBEL, kinds.STRAIGHT_THROUGH)
    noisy = logits + gumbel if is_noisy else logits
    soft = jax.nn.softmax(noisy / temperature(experts, step))
    if experts.selection != kinds.STRAIGHT_THROUGH:
        return soft
    return _hard(noisy) + (soft - jax.lax.stop_gradient(soft))


def in_use(
    experts: Experts,
    logits: RouterLogits,
    step: int,
    disabled: Bool[np.ndarray, "layers experts"],
    *,
    hard: bool = False,
) -> RouterLogits:
    """Returns the experts' shares after training. Only softmax and equal weights still mix."""
    logits = np.asarray(logits) - _DISABLED * disabled
    if hard and experts.selection == kinds.EQUAL:
        raise InputError("this mixture weighs its experts equally, so it has no route to follow")
    if hard or experts.selection not in (kinds.SOFTMAX, kinds.EQUAL):
        return np.asarray(_hard(logits))
    return np.asarray(jax.nn.softmax(logits / temperature(experts, step)))


def disabled_mask(
    names: Sequence[str], layers: Sequence[str], count: int
) -> Bool[np.ndarray, "layers experts"]:
    """Returns a mask of the experts in `names`, such as "encoder.3.1"."""
    every = [f"{layer}.{expert}" for layer in layers for expert in range(count)]
    if bad := [name for name in names if name not in every]:
        raise unknown("expert", bad[0], every)
    disabled = np.isin(every, names).reshape(len(layers), count)
    if empty := [layer for layer, row in zip(layers, disabled, strict=True) if row.all()]:
        raise InputError(f"that disables every expert of {empty[0]}; leave it one")
    return disabled
