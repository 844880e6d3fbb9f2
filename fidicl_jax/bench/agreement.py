"""Checks a fused kernel against plain attention, on the device that is to run it."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from fidicl_jax.fusion import core
from fidicl_jax.model import sharding
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.kernels import Kernel
from fidicl_jax.model.t5 import T5
from fidicl_jax.training.params import Params, Skeleton, params_of

_SEGMENTS = 70, 50, 30, 10  # the last is padding


def kernel_errors(
    kernel: Kernel, model: T5Config, dtype: DTypeLike, mesh: Mesh
) -> dict[str, float]:
    """Returns the relative errors of one random layer's states and of two of its gradients."""
    skeleton = Skeleton(replace(model, encoder_layers=1, decoder_layers=1, vocab_size=128))
    made = T5(skeleton.config, nnx.Rngs(0))
    params = skeleton.cast(params_of(jax.device_put(made, sharding.of_model(made, mesh))), dtype)
    rng = np.random.default_rng(0)
    segment = np.tile(np.repeat([0, 1, 2, core.NONE], _SEGMENTS), (sharding.batch_shards(mesh), 1))
    rows = core.Rows(rng.integers(128, size=segment.shape), segment)
    weights = rng.standard_normal((*segment.shape, model.d_model), np.float32)
    real = (segment != core.NONE)[..., None]

    def loss(params: Params, kernel: Kernel | None) -> tuple[Array, Array]:
        states = core.encode(skeleton.model(params), rows, kernel=kernel) * real
        return (states * weights).sum(), states

    def results(kernel: Kernel | None) -> dict[str, Array]:
        grads, states = jax.jit(jax.grad(partial(loss, kernel=kernel), has_aux=True))(params)
        return {
            "states": states,
            "key_gradient": grads["encoder/layers/self_attention/k"].astype(jnp.float32),
            "position_gradient": grads["encoder/position_table"],
        }

    plain, fused = results(None), results(kernel)
    return {
        name: float(jnp.linalg.norm((fused[name] - value).ravel()) / jnp.linalg.norm(value.ravel()))
        for name, value in plain.items()
    }
