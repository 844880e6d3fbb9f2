"""BERT and its relatives, for inference. Like T5's, the layers' weights are stacked and scanned."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from fidicl_jax.model import attention
from fidicl_jax.model.attention import Heads, KeysValues
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.int8 import Int8Matrix
from fidicl_jax.model.t5 import ACTIVATIONS, States, dense
from fidicl_jax.model.weights import Slot

# JAX's own exact GELU goes through erfc, which makes the whole encoder a fifth slower on a CPU.
_ACTIVATIONS = ACTIVATIONS | {"gelu": lambda x: x / 2 * (1 + jax.lax.erf(x * 0.5**0.5))}


@dataclass(frozen=True, kw_only=True)
class BertConfig(T5Config):
    """It is a T5's config with no decoder, so that the planner can size its batches."""

    kind: str
    positions: int  # rows of the table of absolute positions
    first_position: int  # all but BERT itself count on from the padding token's id
    token_types: int


def _param(*shape: int, axes: tuple[str, ...]) -> nnx.Param:
    return nnx.Param(jnp.zeros(shape), axes=axes)


class _Affine(nnx.Module):
    def __init__(self, layers: int, fan_in: int, fan_out: int) -> None:
        self.weight: nnx.Param | Int8Matrix = _param(
            layers, fan_in, fan_out, axes=("layer", "embed", "mlp")
        )
        self.bias = _param(layers, fan_out, axes=("layer", "embed"))

    def __call__(self, x: Float[Array, "positions fan_in"]) -> Float[Array, "positions fan_out"]:
        return dense(x, self.weight) + self.bias[...]


class _LayerNorm(nnx.Module):
    def __init__(self, config: BertConfig, *layers: int) -> None:
        axes = ("layer",) * len(layers) + ("embed",)
        self.epsilon = config.norm_epsilon
        self.weight = _param(*layers, config.d_model, axes=axes)
        self.bias = _param(*layers, config.d_model, axes=axes)

    def __call__(self, x: States) -> States:
        x -= x.mean(-1, keepdims=True)
        scale = jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        return x * scale * self.weight[...] + self.bias[...]


class _Layer(nnx.Module):
    def __init__(self, config: BertConfig) -> None:
        self.config, depth, width = config, config.encoder_layers, config.d_model
        self.q, self.k, self.v, self.o = (_Affine(depth, width, width) for _ in range(4))
        self.wi, self.wo = _Affine(depth, width, config.d_ff), _Affine(depth, config.d_ff, width)
        self.attention_norm, self.output_norm = _LayerNorm(config, depth), _LayerNorm(config, depth)

    def __call__(self, x: States, attend: Callable[[States, States, States], States]) -> States:
        mixed = attend(self.q(x) * self.config.head_size**-0.5, self.k(x), self.v(x))
        x = self.attention_norm(x + self.o(mixed))
        return self.output_norm(x + self.wo(_ACTIVATIONS[self.config.activation](self.wi(x))))


class Bert(nnx.Module):
    """Its parameters are zeros until `slots` are filled."""

    def __init__(self, config: BertConfig) -> None:
        self.config = config
        table = partial(_param, axes=("row", "embed"))  # looked up, and so never rounded
        self.words = table(config.vocab_size, config.d_model)
        self.positions = table(config.positions, config.d_model)
        is_mpnet = config.kind == "mpnet"
        self.types = None if is_mpnet else table(config.token_types, config.d_model)
        self.position_table = table(config.position_buckets, config.num_heads) if is_mpnet else None
        self.norm, self.layers = _LayerNorm(config), _Layer(config)

    def __call__(
        self, ids: Int[Array, "rows length"], segment: Int[Array, "rows length"]
    ) -> Float[Array, "rows length embed"]:
        """Encodes texts that are packed side by side. A token attends within its own segment."""
        config, columns = self.config, jnp.arange(ids.shape[1])
        starts = jax.lax.cummax(jnp.where(jnp.diff(segment, prepend=-2) != 0, columns, 0), 1)
        # Only a run of padding can be longer than the table.
        position = jnp.minimum(columns - starts + config.first_position, config.positions - 1)
        x = self.words[...][ids] + self.positions[...][position]
        x += 0 if self.types is None else self.types[0]
        relative = self._relative_bias(columns)

        def attend_row(queries: Heads, keys: Heads, values: Heads, segment: Array) -> Heads:
            def bias(block: Int[Array, " block"]) -> Float[Array, "#heads block length"]:
                masked = attention.mask(segment[block, None] == segment)[None]
                return masked if relative is None else masked + relative[:, block]

            pairs = KeysValues(keys.swapaxes(0, 1), values.swapaxes(0, 1))
            return attention.attend(queries, [attention.projected(pairs, bias)])

        def attend(*parts: States) -> States:
            q, k, v = (
                x.astype(self.dtype).reshape(*ids.shape, config.num_heads, -1) for x in parts
            )
            return jax.vmap(attend_row)(q, k, v, segment).reshape(ids.size, -1)

        first = self.norm(x.reshape(ids.size, -1))
        last, _ = jax.lax.scan(lambda x, layer: (layer(x, attend), None), first, self.layers)
        return last.reshape(x.shape)

    @property
    def dtype(self) -> jnp.dtype:
        """The type that matrix products run in, but for those in int8."""
        return self.layers.wo.weight.dtype

    def quantize(self) -> None:
        """Rounds the matrices to int8, but for each layer's last, whose input has outliers."""
        layers = self.layers
        for affine in (layers.q, layers.k, layers.v, layers.o, layers.wi):
            assert isinstance(affine.weight, nnx.Param)
            affine.weight = Int8Matrix(affine.weight)

    def slots(self) -> Iterator[Slot]:
        """Yields each parameter with the names of its tensors in Hugging Face's format."""
        for name, table in (
            ("embeddings.word_embeddings.weight", self.words),
            ("embeddings.position_embeddings.weight", self.positions),
            ("embeddings.token_type_embeddings.weight", self.types),
            ("encoder.relative_attention_bias.weight", self.position_table),
            ("embeddings.LayerNorm.weight", self.norm.weight),
            ("embeddings.LayerNorm.bias", self.norm.bias),
        ):
            if table is not None:
                yield Slot(table, [name])
        names = ["self.query", "self.key", "self.value", "output.dense", "output.LayerNorm"]
        if self.config.kind == "mpnet":
            names = ["attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm"]
        names = [f"attention.{name}" for name in names]
        names += ["intermediate.dense", "output.dense", "output.LayerNorm"]
        parts = "q", "k", "v", "o", "attention_norm", "wi", "wo", "output_norm"
        for name, part in zip(names, parts, strict=True):
            module = getattr(self.layers, part)
            layers = [f"encoder.layer.{n}.{name}" for n in range(self.config.encoder_layers)]
            yield Slot(module.weight, [f"{n}.weight" for n in layers], isinstance(module, _Affine))
            yield Slot(module.bias, [f"{n}.bias" for n in layers])

    def _relative_bias(
        self, columns: Int[Array, " length"]
    ) -> Float[Array, "heads length length"] | None:
        """MPNet adds T5's position bias to BERT's absolute positions."""
        if self.position_table is None:
            return None
        reach, count = self.config.max_distance, self.config.position_buckets
        buckets = attention.distance_buckets(count, reach, two_way=True)
        offset = jnp.clip(columns - columns[:, None], -reach, reach)
        return self.position_table[...][buckets].T[:, offset + reach]
