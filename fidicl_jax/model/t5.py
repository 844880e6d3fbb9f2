"""T5 1.0 and 1.1 in Flax NNX.

Parameters are Hugging Face's tensors one for one, with each stack's layers on a leading axis and
matrices as `[layer, in, out]`. Methods take one sequence. Residuals, norms and softmax are float32
whatever the weights' type.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float, Int

from fidicl_jax.model import attention, sharding
from fidicl_jax.model.attention import Bias, Heads, KeysValues, Source, product
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.dropout import Dropout
from fidicl_jax.model.int8 import Int8Matrix

States = Float[Array, "positions embed"]
# Makes a parameter from its spread at initialisation (None for all ones) and its logical axes.
NewParam = Callable[..., nnx.Param]
# A layer's self-attention or cross-attention, from its normed input.
Attend = Callable[[States, Dropout], States]
# Where each layer is several experts: their shares in each position's result.
Mix = Float[Array, "#positions layers experts"]


class Remat(IntEnum):
    """What the backward pass computes again, to save memory."""

    NOTHING = 0
    ATTENTION = 1  # and the cheap steps: all but the products with weights
    LAYERS = 2


_DENSE = "dense"
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
}


def kept(x: Array) -> Array:
    """Marks a result that `Remat.ATTENTION` does not compute again."""
    return checkpoint_name(x, _DENSE)


def dense(
    x: Float[Array, "positions fan_in"], weights: nnx.Param | Int8Matrix, *, widens: bool = False
) -> Array:
    if isinstance(weights, Int8Matrix):
        return weights(x)
    if widens and weights.dtype == jnp.float32:
        return kept(_widening(x, weights[...]))
    return kept(product("ni,io->no", x, weights[...]))


@jax.custom_vjp
def _widening(x: Array, weights: Array) -> Array:
    """Its weights' gradient transposes `x`. A CPU would transpose the wider gradient, slowly."""
    return product("ni,io->no", x, weights)


def _widening_gradients(inputs: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, weights = inputs
    return product("no,io->ni", grad, weights), jnp.matmul(x.T, grad, precision="highest")


_widening.defvjp(lambda *inputs: (_widening(*inputs), inputs), _widening_gradients)


class Norm(nnx.Module):
    def __init__(self, config: T5Config, new: NewParam) -> None:
        self.epsilon = config.norm_epsilon
        self.scale = new(None, "embed")

    def __call__(self, x: States) -> States:
        return (
            x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.epsilon) * self.scale[...]
        )


class Attention(nnx.Module):
    # Only once unrolled: `k` as [heads, head_size, embed], and `v` as [heads, embed, head_size].
    heads_first: tuple[nnx.Param, nnx.Param] | None = None

    def __init__(self, config: T5Config, new: NewParam) -> None:
        self.num_heads = config.num_heads
        self.norm = Norm(config, new)
        self.q = new((config.d_model * config.head_size) ** -0.5, "embed", "heads")
        self.k = new(config.d_model**-0.5, "embed", "heads")
        self.v = new(config.d_model**-0.5, "embed", "heads")
        self.o = new(config.d_heads**-0.5, "heads", "embed")

    def __call__(self, normed: States, *sources: Source) -> States:
        return self.output(attention.attend(self.queries(normed), sources))

    def among(self, normed: States, dropout: Dropout, bias: Bias) -> States:
        """Self-attention."""
        own = attention.projected(self.keys_values(normed), bias)
        return self(normed, dropout.at(1).over(own, dropout))

    def through(self, kernel: Callable[[Heads, Heads, Heads], Heads], normed: States) -> States:
        """Self-attention by a function of the queries, keys and values."""
        parts = (dense(normed, w).astype(w.dtype) for w in (self.q, self.k, self.v))
        return self.output(kernel(*map(self._split, parts)))

    def queries(self, normed: States) -> Heads:
        return self._split(dense(normed, self.q))

    def output(self, mixed: Heads) -> States:
        return dense(mixed.reshape(len(mixed), -1), self.o)

    def keys_values(self, states: States) -> KeysValues:
        keys, values = (
            self._split(dense(states, weights)).swapaxes(0, 1).astype(weights.dtype)
            for weights in (self.k, self.v)
        )
        return KeysValues(keys, values)

    def source(self, states: States, bias: Bias, readers: int) -> Source:
        """The cheaper of two exact ways for `readers` positions to attend to `states`."""
        (keys, embed), inner = states.shape, self.k.shape[-1]
        if readers * embed * (inner + self.num_heads * keys) < keys * inner * (embed + readers):
            return attention.folded(states, *self._weights_by_head(), bias)
        return attention.projected(self.keys_values(states), bias)

    def _weights_by_head(self) -> tuple[Heads, Heads]:
        if self.heads_first is None:
            return self._split(self.k[...]), self._split(self.v[...])
        keys, values = self.heads_first
        # The compiler cancels these transposes against its own.
        return keys[...].transpose(2, 0, 1), values[...].swapaxes(0, 1)

    def _split(self, x: Float[Array, "n joined"]) -> Float[Array, "n heads head_size"]:
        return x.reshape(len(x), self.num_heads, -1)


class FeedForward(nnx.Module):
    def __init__(self, config: T5Config, new: NewParam) -> None:
        self.activation = config.activation
        self.norm = Norm(config, new)
        self.wi = new(config.d_model**-0.5, "embed", "mlp")
        self.wi_linear = new(config.d_model**-0.5, "embed", "mlp") if config.gated else None
        self.wo = new(config.d_ff**-0.5, "mlp", "embed")

    def __call__(self, x: States, dropout: Dropout) -> States:
        normed = self.norm(x)
        hidden = ACTIVATIONS[self.activation](dense(normed, self.wi, widens=True))
        if self.wi_linear is not None:
            hidden *= dense(normed, self.wi_linear, widens=True)
        return dense(dropout(hidden), self.wo)


class Layer(nnx.Module):
    def __init__(self, config: T5Config, new: NewParam, *, decoder: bool) -> None:
        self.self_attention = Attention(config, new)
        if decoder:
            self.cross_attention = Attention(config, new)
        self.feed_forward = FeedForward(config, new)

    def __call__(
        self, x: States, dropout: Dropout, own: Attend, cross: Attend | None = None
    ) -> States:
        x += dropout.at(0)(own(self.self_attention.norm(x), dropout))
        if cross is not None:
            x += dropout.at(2)(cross(self.cross_attention.norm(x), dropout.at(3)))
        return x + dropout.at(4)(self.feed_forward(x, dropout.at(5)))


class Stack(nnx.Module):
    def __init__(self, config: T5Config, new: NewParam, *, decoder: bool) -> None:
        self.config, self.two_way = config, not decoder
        depth = config.decoder_layers if decoder else config.encoder_layers
        self.layers: Any = Layer(config, partial(new, layers=depth), decoder=decoder)
        self.position_table = new(config.d_model**-0.5, "buckets", "head_count")
        self.final_norm = Norm(config, new)
        self.mix: Any = None  # a parameter, if all positions mix the experts alike

    def __call__(
        self,
        layer_fn: Callable[[Layer, States, Dropout, Any], States],
        x: States,
        dropout: Dropout,
        per_layer: Any = None,
        *,
        remat: Remat = Remat.NOTHING,
        mix: Mix | None = None,
    ) -> States:
        def alone(*inputs: Any) -> tuple[States, None]:
            return layer_fn(*inputs), None

        return self.scan(alone, x, dropout, per_layer, remat=remat, mix=mix)[0]

    def scan(
        self,
        layer_fn: Callable[[Layer, States, Dropout, Any], tuple[States, Any]],
        x: States,
        dropout: Dropout,
        per_layer: Any = None,
        *,
        remat: Remat = Remat.NOTHING,
        mix: Mix | None = None,
    ) -> tuple[States, Any]:
        """`per_layer`, and the layers' second results, are arranged as those of `map`."""
        shares = mix if self.mix is None else self.mix[...][None]

        def step(x: States, inputs: tuple[Layer, Array | int, Any]) -> tuple[States, Any]:
            layer, number, extra = inputs

            def apply(layer: Layer, extra: Any) -> tuple[States, Any]:
                return layer_fn(sharding.gathered(layer), x, dropout.at(number), extra)

            if shares is None:
                return apply(layer, extra)
            each, kept = jax.vmap(apply)(layer, extra)
            return (each * shares[:, number].T[..., None]).sum(0), kept

        run, x = step, dropout.at(-1)(x)
        if remat:
            names = jax.checkpoint_policies.save_only_these_names(
                *[_DENSE] * (remat < Remat.LAYERS)
            )
            run = jax.checkpoint(step, prevent_cse=False, policy=names)
        if self.is_unrolled:
            traced_once, results = jax.jit(run), []
            for number, layer in enumerate(self.layers):
                x, result = traced_once(x, (layer, number, per_layer and per_layer[number]))
                results.append(result)
        else:  # so that compile time does not grow with depth
            depth = self.layers.feed_forward.norm.scale.shape[0]
            x, results = jax.lax.scan(run, x, (self.layers, jnp.arange(depth), per_layer))
        return dropout.at(-2)(sharding.gathered(self.final_norm)(x)), results

    @property
    def is_unrolled(self) -> bool:
        return isinstance(self.layers, tuple)

    @property
    def some_layer(self) -> Layer:
        """For the types of its weights, which may be stacked."""
        return self.layers[0] if self.is_unrolled else self.layers

    def map(self, function: Callable[[Layer], Any]) -> Any:
        """Each layer's result: stacked, or in a list, as the layers are."""
        function = function if self.mix is None else jax.vmap(function)
        if self.is_unrolled:
            return list(map(jax.jit(function), self.layers))
        return jax.lax.map(function, self.layers)

    def zip(self, *parts: Any) -> Any:
        """Results of `map`, or None, as one that has a tuple for each layer."""
        if not self.is_unrolled:
            return parts
        return [tuple(part and part[n] for part in parts) for n in range(len(self.layers))]

    def position_bias(
        self, queries: Int[Array, " positions"], keys: Int[Array, " keys"]
    ) -> Float[Array, "heads positions keys"]:
        reach, count = self.config.max_distance, self.config.position_buckets
        buckets = attention.distance_buckets(count, reach, two_way=self.two_way)
        # Each bucket is one run of offsets. A product with that test has a product for its
        # gradient, where a look-up in the table would have a slow scatter.
        span, member = np.arange(-reach, reach + 1), buckets == np.arange(count)[:, None]
        first, last = (
            np.where(member, span, reach + 1).min(1),
            np.where(member, span, -reach).max(1),
        )
        offset = jnp.clip(keys[None, :] - queries[:, None], -reach, reach)
        inside = (offset >= first[:, None, None]) & (offset <= last[:, None, None])
        return product("bnk,bh->hnk", inside, self.position_table[...])


class T5(nnx.Module):
    """A pytree: pass it through `jax.jit` and `jax.grad`. Each `Param.axes` has logical names."""

    def __init__(self, config: T5Config, rngs: nnx.Rngs, experts: int = 0) -> None:
        """With `experts`, each layer has so many copies, on an axis after the layers'."""
        sizes = {
            "vocab": config.vocab_size,
            "embed": config.d_model,
            "mlp": config.d_ff,
            "heads": config.d_heads,
            "head_count": config.num_heads,
            "buckets": config.position_buckets,
        }

        def new(spread: float | None, *axes: str, layers: int = 0) -> nnx.Param:
            shape = tuple(sizes[axis] for axis in axes)
            if layers and experts:
                axes, shape = ("expert", *axes), (experts, *shape)
            if layers:
                axes, shape = ("layer", *axes), (layers, *shape)
            if spread is None:
                return nnx.Param(jnp.ones(shape), axes=axes)
            return nnx.Param(spread * jax.random.normal(rngs.params(), shape), axes=axes)

        self.config = config
        self.embedding = new(1.0, "vocab", "embed")
        self.encoder = Stack(config, new, decoder=False)
        self.decoder = Stack(config, new, decoder=True)
        self.head = None if config.tied_head else new(config.d_model**-0.5, "embed", "vocab")

    def __call__(
        self,
        input_ids: Int[Array, "batch tokens"],
        decoder_input_ids: Int[Array, "batch positions"],
        mask: Int[Array, "batch tokens"] | None = None,
    ) -> Float[Array, "batch positions vocab"]:
        """Returns the next token's logits at each decoder position, in float32, with no dropout.

        Args:
            input_ids: the encoder's tokens.
            decoder_input_ids: the targets shifted right, behind the start token 0.
            mask: transformers' `attention_mask`, which is 1 for a token of `input_ids` and 0 for
                padding. Without it, every token is attended to.
        """

        def forward(ids: Array, decoder_ids: Array, real: Array) -> Array:
            tokens, steps = jnp.arange(len(ids)), jnp.arange(len(decoder_ids))
            padding = attention.mask(real != 0)[None, None]

            def two_way(at: Array) -> Array:
                return self.encoder.position_bias(at, tokens) + padding

            def causal(at: Array) -> Array:
                return self.decoder.position_bias(at, steps) + attention.mask(at[:, None] >= steps)

            def encoder_layer(layer: Layer, x: States, dropout: Dropout, _: None) -> States:
                return layer(x, dropout, partial(layer.self_attention.among, bias=two_way))

            def decoder_layer(layer: Layer, x: States, dropout: Dropout, _: None) -> States:
                own, cross = partial(layer.self_attention.among, bias=causal), layer.cross_attention
                source = cross.source(encoded, lambda _: padding, readers=len(x))
                return layer(x, dropout, own, lambda normed, _: cross(normed, source))

            encoded = self.encoder(encoder_layer, self.embed(ids), Dropout()).astype(self.dtype)
            return self.logits(self.decoder(decoder_layer, self.embed(decoder_ids), Dropout()))

        mask = jnp.ones_like(input_ids) if mask is None else mask
        return jax.vmap(forward)(input_ids, decoder_input_ids, mask)

    @property
    def dtype(self) -> jnp.dtype:
        """The type that matrix products run in, but for those in int8."""
        return self.encoder.some_layer.feed_forward.wo.dtype

    @property
    def dtype_name(self) -> str:
        """As `--dtype` has it."""
        rounded = isinstance(self.encoder.some_layer.feed_forward.wi, Int8Matrix)
        return "int8" if rounded else self.dtype.name

    def embed(self, ids: Int[Array, "*positions"]) -> Float[Array, "*positions embed"]:
        return sharding.gathered(self.embedding)[...][ids].astype(jnp.float32)

    def logits(self, hidden: States) -> Float[Array, "positions vocab"]:
        if self.config.rescale_output:
            hidden *= self.config.d_model**-0.5
        if self.head is None:
            table = sharding.gathered(self.embedding)[...]
            return product("ne,ve->nv", hidden, table.astype(self.dtype))
        return dense(hidden, sharding.gathered(self.head))


def stays_float32(param: nnx.Param) -> bool:
    """Norm scales and position tables feed no matrix product, so rounding them gains nothing."""
    return not {"vocab", "heads", "mlp"} & set(param.axes)
