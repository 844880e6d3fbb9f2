"""One decoder-only transformer for the GPT-2 and Llama families, for inference."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from fidicl_jax.model import sharding
from fidicl_jax.model.attention import Heads, KeysValues, product
from fidicl_jax.model.config import CausalConfig
from fidicl_jax.model.t5 import ACTIVATIONS, States, dense
from fidicl_jax.model.weights import Slot

# From a layer's queries, keys and values, and its part of a cache, to what the queries read.
Attend = Callable[[Heads, Heads, Heads, Any], Heads]


def _param(axes: tuple[str, ...], *shape: int) -> nnx.Param:
    return nnx.Param(jnp.zeros(shape), axes=axes)


class _Linear(nnx.Module):
    def __init__(self, config: CausalConfig, axes: str, fan_in: int, fan_out: int) -> None:
        depth = config.encoder_layers
        self.weight = _param(("layer", *axes.split()), depth, fan_in, fan_out)
        self.bias = _param(("layer", "bias"), depth, fan_out) if config.is_gpt2 else None

    def __call__(self, x: Float[Array, "positions fan_in"]) -> Float[Array, "positions fan_out"]:
        return dense(x, self.weight) + (0 if self.bias is None else self.bias[...])


class _Norm(nnx.Module):
    """Layer normalisation for GPT-2, and RMS normalisation for Llama."""

    def __init__(self, config: CausalConfig, *layers: int) -> None:
        axes, self.epsilon = ("layer",) * len(layers) + ("embed",), config.norm_epsilon
        self.weight = _param(axes, *layers, config.d_model)
        self.bias = _param(axes, *layers, config.d_model) if config.is_gpt2 else None

    def __call__(self, x: States) -> States:
        x = x if self.bias is None else x - x.mean(-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        return x * self.weight[...] + (0 if self.bias is None else self.bias[...])


class _Layer(nnx.Module):
    def __init__(self, config: CausalConfig) -> None:
        self.config, width, depth = config, config.d_model, config.encoder_layers
        shared = config.key_heads * config.head_size
        # GPT-2 stores the queries', keys' and values' weights as one matrix.
        sizes = [3 * width] if config.is_gpt2 else [config.d_heads, shared, shared]
        self.qkv = nnx.List(_Linear(config, "embed heads", width, size) for size in sizes)
        self.o = _Linear(config, "heads embed", config.d_heads, width)
        inner = (_Linear(config, "embed mlp", width, config.d_ff) for _ in range(1 + config.gated))
        self.wi, self.wo = nnx.List(inner), _Linear(config, "mlp embed", config.d_ff, width)
        self.attention_norm, self.mlp_norm = _Norm(config, depth), _Norm(config, depth)

    def __call__(
        self, x: States, angles: Array | None, attend: Callable[[Heads, Heads, Heads], Heads]
    ) -> tuple[States, KeysValues]:
        config, normed = self.config, self.attention_norm(x)
        parts = [linear(normed) for linear in self.qkv]
        parts = jnp.split(parts[0], 3, 1) if config.is_gpt2 else parts
        queries, keys, values = (part.reshape(len(x), -1, config.head_size) for part in parts)
        if angles is not None:
            queries, keys = _rotated(queries, angles), _rotated(keys, angles)
        keys, values = (part.astype(self.wo.weight.dtype) for part in (keys, values))
        x += self.o(attend(queries * config.head_size**-0.5, keys, values).reshape(len(x), -1))
        gate, *linear = (one(self.mlp_norm(x)) for one in self.wi)
        hidden = ACTIVATIONS[config.activation](gate) * (linear[0] if linear else 1)
        return x + self.wo(hidden), KeysValues(keys.swapaxes(0, 1), values.swapaxes(0, 1))


def _rotated(x: Heads, angles: Float[Array, "positions half"]) -> Heads:
    first, second = jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class CausalLM(nnx.Module):
    """Its parameters are zeros until `slots` are filled. Its layers are stacked, or unrolled."""

    def __init__(self, config: CausalConfig) -> None:
        self.config, table = config, (("vocab", "embed"), config.vocab_size, config.d_model)
        self.embedding = _param(*table)
        self.head = None if config.tied_head else _param(*table)
        learnt = ("position", "embed"), config.context, config.d_model
        self.positions = None if config.frequencies else _param(*learnt)
        self.layers: Any = _Layer(config)
        self.final_norm = _Norm(config)

    def __call__(
        self,
        ids: Int[Array, " positions"],
        positions: Int[Array, " positions"],
        attend: Attend,
        cache: Any = None,
    ) -> tuple[States, Any]:
        """Returns the final states, and each layer's keys and values, arranged as `cache` is."""
        x, angles = sharding.gathered(self.embedding)[...][ids].astype(jnp.float32), None
        if self.positions is None:
            angles = positions[:, None] * np.array(self.config.frequencies, np.float32)
        else:
            x += sharding.gathered(self.positions)[...][positions]

        def step(x: States, inputs: tuple[_Layer, Any]) -> tuple[States, KeysValues]:
            layer, cached = inputs
            return sharding.gathered(layer)(x, angles, lambda q, k, v: attend(q, k, v, cached))

        if isinstance(self.layers, tuple):
            traced_once, pairs = jax.jit(step), []
            for number, layer in enumerate(self.layers):
                x, own = traced_once(x, (layer, cache and cache[number]))
                pairs.append(own)
            return self.final_norm(x), pairs
        x, stacked = jax.lax.scan(step, x, (self.layers, cache))
        return sharding.gathered(self.final_norm)(x), stacked

    @property
    def output_table(self) -> nnx.Param:
        return self.embedding if self.head is None else self.head

    def logits(self, hidden: States) -> Float[Array, "positions vocab"]:
        return product("ne,ve->nv", hidden, sharding.gathered(self.output_table)[...])

    @property
    def dtype(self) -> jnp.dtype:
        return self.embedding.dtype

    @property
    def dtype_name(self) -> str:
        return self.dtype.name

    def slots(self) -> Iterator[Slot]:
        """Yields each parameter with its tensors' names, less `transformer.` or `model.`."""
        layer, is_gpt2 = self.layers, self.config.is_gpt2
        if is_gpt2:
            words, final, stack = "wte", "ln_f", "h"
            names = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]
        else:
            words, final, stack = "embed_tokens", "norm", "layers"
            names = ["input_layernorm", *(f"self_attn.{part}_proj" for part in "qkvo")]
            names += [
                "post_attention_layernorm",
                *(f"mlp.{n}_proj" for n in ("gate", "up", "down")),
            ]
        for name, table in (
            (words, self.embedding),
            ("lm_head", self.head),
            ("wpe", self.positions),
        ):
            if table is not None:
                yield Slot(table, [f"{name}.weight"])
        modules = layer.attention_norm, *layer.qkv, layer.o, layer.mlp_norm, *layer.wi, layer.wo
        depth = range(self.config.encoder_layers)
        stems = [[f"{stack}.{number}.{name}" for number in depth] for name in names]
        for own, module in (([final], self.final_norm), *zip(stems, modules, strict=True)):
            is_transposed = isinstance(module, _Linear) and not is_gpt2
            yield Slot(module.weight, [f"{stem}.weight" for stem in own], is_transposed)
            if module.bias is not None:
                yield Slot(module.bias, [f"{stem}.bias" for stem in own])
