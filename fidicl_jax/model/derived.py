"""Forms of a model that run faster than the stored one."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from fidicl_jax.model import sharding
from fidicl_jax.model.causal import CausalLM
from fidicl_jax.model.int8 import Int8Matrix
from fidicl_jax.model.t5 import T5, Attention


def is_one_cpu(mesh: Mesh) -> bool:
    return mesh.size == 1 and sharding.platform(mesh) == "cpu"


def unrolled(model: T5) -> T5:
    """With each layer's weights apart. A CPU would copy them out of a scanned stack at each use."""
    model = jax.tree.map(lambda leaf: leaf, model)
    for stack in (model.encoder, model.decoder):
        _unroll(stack)
    for one in model.decoder.layers:
        one.cross_attention.heads_first = nnx.data(_heads_first(one.cross_attention))
    return model


def unrolled_causal(model: CausalLM) -> CausalLM:
    _unroll(model := jax.tree.map(lambda leaf: leaf, model))
    return model


def _unroll(stack: Any) -> None:
    leaves, layer = jax.tree.flatten(stack.layers)
    parts = zip(*map(_layers_of, leaves), strict=True)
    stack.layers = nnx.data(tuple(jax.tree.unflatten(layer, part) for part in parts))


def _heads_first(block: Attention) -> tuple[nnx.Param, nnx.Param]:
    """Copies for folded attention. Making them at each use took a fifth of a lone decoding."""
    where = block.k.get_value().sharding
    keys, values = (
        np.asarray(one.get_value()).reshape(*one.shape[:-1], block.num_heads, -1)
        for one in (block.k, block.v)
    )

    def param(value: np.ndarray) -> nnx.Param:
        return nnx.Param(jax.device_put(value, where), axes=(None,) * value.ndim)

    return param(np.moveaxis(keys, -3, -1)), param(values.swapaxes(-3, -2))


def _layers_of(stacked: Any) -> Sequence[Array]:
    """Views of the stack's own memory."""
    where = sharding.along(stacked.sharding.mesh)
    return jax.device_put(list(np.asarray(stacked)), where, may_alias=True)


def quantized(model: T5) -> T5:
    """The output head stays float32, and so do the weights that may be folded into attention."""
    model = jax.tree.map(lambda leaf: leaf, model)
    encoder, decoder = model.encoder.layers, model.decoder.layers
    for module, names in (
        (encoder.self_attention, "q k v o"),
        (encoder.feed_forward, "wi wi_linear wo"),
        (decoder.self_attention, "q k v o"),
        (decoder.cross_attention, "q o"),
        # The last product here has outliers, which alone would double the error.
        (decoder.feed_forward, "wi wi_linear"),
    ):
        for name in names.split():
            if (weights := getattr(module, name)) is not None:
                setattr(module, name, Int8Matrix(weights))
    return model
