"""The paper's optimisers and schedules, on stacked parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax
from jax import Array

from fidicl_jax.training.config import Optimizer
from fidicl_jax.training.params import Params

Axes = Mapping[str, tuple[str, ...]]


def learning_rate(settings: Optimizer, steps: int, step: int) -> float:
    """Returns the rate of the update that follows `step` others. A warm-up starts from 0.

    Optax's schedules would compute it on a device, in float32, which rounds early rates by 1e-4.
    """
    warmup = round(settings.warmup * steps)
    if step < warmup:
        return settings.learning_rate * step / warmup
    decayed = (step - warmup) / (steps - warmup) if settings.schedule == "linear" else 0
    return settings.learning_rate * (1 - decayed)


def make_optimizer(
    settings: Optimizer, axes: Axes, factors: Mapping[str, float] = {}
) -> optax.GradientTransformation:
    """Returns an optimiser that gives directions, with no learning rate and no minus sign.

    `Step` subtracts the rate times the direction, so that the rate can be its argument.
    `factors` multiply the rates of some parameters.
    """
    if settings.name == "adamw":
        scale = optax.scale_by_adam(b1=0.9, b2=0.999, eps=1e-8)
    else:
        factored = optax.scale_by_factored_rms(min_dim_size_to_factor=0)
        rules = factored, optax.clip_by_block_rms(1.0), optax.scale_by_param_block_rms(1e-3)
        scale = _by_tensor(optax.chain(*rules), axes)
    clip = settings.clip_norm
    own_rates = optax.stateless(
        lambda updates, _: {name: x * factors.get(name, 1) for name, x in updates.items()}
    )
    return optax.chain(
        optax.clip_by_global_norm(clip) if clip else optax.identity(),
        scale,
        # The position tables, whose axis is "buckets", and a router's biases do not decay.
        optax.add_decayed_weights(
            settings.weight_decay,
            mask=lambda params: {
                name: "buckets" not in axes[name] and not name.endswith("/bias") for name in params
            },
        ),
        *([own_rates] if factors else []),  # only then, since a saved state keeps its structure
    )


def _by_tensor(inner: optax.GradientTransformation, axes: Axes) -> optax.GradientTransformation:
    """Runs `inner` on each layer's tensor alone. Optax would take a whole stack for one tensor."""

    def each(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(function) if "layer" in axes[name] else function

    def init(params: Params) -> dict[str, Any]:
        return {name: each(name, inner.init)(value) for name, value in params.items()}

    def update(grads: Params, state: dict[str, Any], params: Params) -> tuple[Params, Any]:
        updates: dict[str, Array] = {}
        new = {}
        for name, grad in grads.items():
            updates[name], new[name] = each(name, inner.update)(grad, state[name], params[name])
        return updates, new

    return optax.GradientTransformation(init, update)
