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

Logits = Float[AnyArray, "*tasks layers experts"]
_DISABLED = 1e10


def layer_names(config: T5Config) -> list[str]:
    depths = {"encoder": config.encoder_layers, "decoder": config.decoder_layers}
    return [f"{side}.{number}" for side, depth in depths.items() for number in range(depth)]


def router_shapes(experts: Experts, width: int, layers: int) -> dict[str, tuple[int, ...]]:
    """One network for each layer, or one for all."""
    networks = layers if experts.router == kinds.PER_LAYER else 1
    outputs = layers * experts.count // networks
    return {
        "router/hidden/weight": (networks, width, experts.hidden),
        "router/hidden/bias": (networks, experts.hidden),
        "router/out/weight": (networks, experts.hidden, outputs),
        "router/out/bias": (networks, outputs),
    }


def router_logits(
    own: Mapping[str, AnyArray], vectors: Float[AnyArray, "tasks width"], count: int
) -> Logits:
    hidden = jnp.einsum("tw,nwh->tnh", vectors, own["router/hidden/weight"])
    hidden = jax.nn.gelu(hidden + own["router/hidden/bias"], approximate=False)
    logits = jnp.einsum("tnh,nho->tno", hidden, own["router/out/weight"]) + own["router/out/bias"]
    return logits.reshape(len(vectors), -1, count)


def fixed_logits(experts: Experts, tasks: Sequence[str], layers: int) -> Logits:
    """For the baselines. A task's random route follows from its name, so any task has one."""
    shape = layers, experts.count
    draws = [
        np.random.default_rng(zlib.crc32(task.encode())).random(shape, np.float32) for task in tasks
    ]
    return np.stack(draws) * (experts.selection != kinds.EQUAL)


def temperature(experts: Experts, step: Array | int) -> Array:
    return jnp.maximum(
        experts.least_temperature, experts.temperature * jnp.exp(-experts.cooling * step)
    )


def _hard(logits: Logits) -> Logits:
    return jax.nn.one_hot(logits.argmax(-1), logits.shape[-1])


def in_training(experts: Experts, logits: Logits, gumbel: Logits, step: Array) -> Logits:
    if experts.selection in (kinds.RANDOM_EXAMPLE, kinds.RANDOM_TASK):
        return _hard(gumbel if experts.selection == kinds.RANDOM_EXAMPLE else logits)
    noisy = (
        logits + gumbel if experts.selection in (kinds.GUMBEL, kinds.STRAIGHT_THROUGH) else logits
    )
    soft = jax.nn.softmax(noisy / temperature(experts, step))
    if experts.selection != kinds.STRAIGHT_THROUGH:
        return soft
    return _hard(noisy) + (soft - jax.lax.stop_gradient(soft))


def in_use(
    experts: Experts,
    logits: Logits,
    step: int,
    disabled: Bool[np.ndarray, "layers experts"],
    *,
    hard: bool = False,
) -> Logits:
    """With no noise. Only softmax and equal weights go on mixing experts."""
    logits = np.asarray(logits) - _DISABLED * disabled
    if hard and experts.selection == kinds.EQUAL:
        raise InputError("this mixture weighs its experts equally, so it has no route to follow")
    if hard or experts.selection not in (kinds.SOFTMAX, kinds.EQUAL):
        return np.asarray(_hard(logits))
    return np.asarray(jax.nn.softmax(logits / temperature(experts, step)))


def disabling(
    names: Sequence[str], layers: Sequence[str], count: int
) -> Bool[np.ndarray, "layers experts"]:
    every = [f"{layer}.{expert}" for layer in layers for expert in range(count)]
    if strangers := [name for name in names if name not in every]:
        raise unknown("expert", strangers[0], every)
    disabled = np.isin(every, names).reshape(len(layers), count)
    if (empty := disabled.all(1)).any():
        raise InputError(
            f"that disables every expert of {layers[int(empty.argmax())]}; leave it one"
        )
    return disabled
