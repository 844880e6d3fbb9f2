"""The pure, differentiable functions behind scoring, and their arrays.

Scoring is `encode`, `project` (for the shots only), `decode` and `target_log_probs`. Training
shares `encode`, and has its own decoder in `loss.py`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from fidicl_jax.model import attention, kernels
from fidicl_jax.model.attention import Heads, KeysValues
from fidicl_jax.model.dropout import NO_DROPOUT, Dropout
from fidicl_jax.model.t5 import T5, Attention, Layer, Remat, States, kept

# The planner fills these types with NumPy arrays, and compiled functions see JAX's. Static
# checkers can follow only one of the two.
AnyArray = Any
NONE = -1  # padding, wherever an index is expected


class Rows(NamedTuple):
    """Segments packed side by side. A token attends to its own segment only.

    There are no positions: T5 uses only their differences, which within a segment are those of the
    columns. So all rows share one position bias.
    """

    ids: Int[AnyArray, "rows length"]
    segment: Int[AnyArray, "rows length"]


class Nodes(NamedTuple):
    """The decoder's positions: a trie of the choices, in depth-first order."""

    id: Int[AnyArray, "*queries nodes"]
    parent: Int[AnyArray, "*queries nodes"]
    depth: Int[AnyArray, "*queries nodes"]


class Targets(NamedTuple):
    """The tokens to score, each with the node that predicts it."""

    node: Int[AnyArray, "*queries targets"]
    id: Int[AnyArray, "*queries targets"]


class Memory(NamedTuple):
    """The support cache: the shots' cross-attention keys and values in every layer."""

    pairs: KeysValues | list[KeysValues]
    shot: Int[AnyArray, " tokens"]
    # From a query's mean state to its shot bias. A `jax.tree_util.Partial`, so it holds arrays.
    shot_bias_fn: Callable[[Float[Array, " embed"]], Float[Array, " shots"]] | None = None


def encode(
    model: T5,
    rows: Rows,
    dropout: Dropout = NO_DROPOUT,
    *,
    remat: Remat = Remat.NOTHING,
    kernel: kernels.Kernel | None = None,
    mix: Float[Array, "rows length layers experts"] | None = None,
    added: Float[Array, "rows length embed"] | None = None,
    attention_dropout: bool = True,
    row_by_row: bool = False,
) -> Float[Array, "rows length embed"]:
    """Runs the encoder on packed rows.

    A `kernel` serves where no attention weights are dropped, and the rows are not too long.
    `added` goes on top of the tokens' embeddings. `row_by_row` attends within one row at a time and
    keeps no logits for the backward pass, so that a CPU's stay in its caches.
    """
    embedded = model.embed(rows.ids) + (0 if added is None else added)
    length = rows.ids.shape[1]
    columns = jnp.arange(length)
    drops = attention_dropout and dropout.tokens is not None
    if drops or mix is not None or length > kernels.LONGEST_ROW:
        kernel = None
    # One block's bias is built once, outside the layers. A longer row's would not fit.
    whole = kernel or attention.block_size(length, length) == length
    shared = model.encoder.position_bias(columns, columns) if whole else None

    def attend_row(row: tuple[Heads, Heads, Heads, Dropout, Int[Array, " length"]]) -> Heads:
        queries, keys, values, dropout, segment = row

        def bias(block: Int[Array, " block"]) -> Float[Array, "heads block length"]:
            position = model.encoder.position_bias(block, columns) if shared is None else shared
            return position + attention.mask(segment[block, None] == segment)

        own = attention.projected(KeysValues(keys.swapaxes(0, 1), values.swapaxes(0, 1)), bias)
        return attention.attend(queries, [dropout.at(1).over(own, dropout)])

    def attend(dropout: Dropout, *parts: Heads) -> Heads:
        flat = (*parts, dropout if drops else NO_DROPOUT)
        each = jax.tree.map(lambda x: x.reshape(*rows.ids.shape, *x.shape[1:]), flat)
        if kernel and shared is not None:
            mixed = kernel(each[0], each[1], each[2], shared, rows.segment)
        elif row_by_row:
            mixed = kept(jax.lax.map(jax.checkpoint(attend_row), (*each, rows.segment)))
        else:
            mixed = jax.vmap(attend_row)((*each, rows.segment))
        return jax.lax.collapse(mixed, 0, 2)

    def layer_fn(layer: Layer, x: States, dropout: Dropout, _: None) -> States:
        def own(normed: States, dropout: Dropout) -> States:
            return layer.self_attention.through(partial(attend, dropout), normed)

        return layer(x, dropout, own)

    x, dropout, mix = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (embedded, dropout, mix))
    return model.encoder(layer_fn, x, dropout, remat=remat, mix=mix).reshape(embedded.shape)


def gather(
    states: Float[Array, "*rows embed"], tokens: Int[AnyArray, "*shape"]
) -> Float[Array, "*shape embed"]:
    """Finds tokens by their index in the flattened rows. Padding gets some state, to be masked."""
    return states.reshape(-1, states.shape[-1])[jnp.maximum(tokens, 0)]


def means(
    states: Float[Array, "tokens embed"], text: Int[AnyArray, " tokens"], count: int
) -> Float[Array, "count embed"]:
    """Returns the mean state of each of `count` texts. A text with no tokens gets zeros."""
    member = text == jnp.arange(count)[:, None]
    total = attention.product("ct,te->ce", member, states.astype(jnp.float32))
    return total / jnp.maximum(member.sum(1, keepdims=True), 1)


def shot_biases(
    shot_bias_fn: Callable[[Float[Array, " embed"]], Float[Array, " shots"]],
    queries: Float[Array, "queries embed"],
) -> Float[Array, "queries shots"]:
    # A solve magnifies the rounding that accelerators would otherwise apply.
    with jax.default_matmul_precision("highest"):
        return jax.vmap(shot_bias_fn)(queries)


def project(
    model: T5, states: Float[Array, "tokens embed"], shot: Int[AnyArray, " tokens"]
) -> Memory:
    """Turns the shots' encoder states into every decoder layer's keys and values."""
    return Memory(model.decoder.map(lambda layer: layer.cross_attention.keys_values(states)), shot)


def token_bias(
    shot: Int[AnyArray, " tokens"], shot_bias: Float[Array, " shots"] | None
) -> Float[Array, "1 1 tokens"]:
    """What the decoder adds to its attention logits on a memory's tokens."""
    bias = 0.0 if shot_bias is None else shot_bias[shot]
    return jnp.where(shot == NONE, attention.MASKED, bias)[None, None]


def span_means(
    states: Float[Array, "queries tokens embed"], spans: Int[AnyArray, "queries 2"]
) -> Float[Array, "queries embed"]:
    column = jnp.arange(states.shape[1])
    return masked_means(states, (spans[:, :1] <= column) & (column < spans[:, 1:]))


def masked_means(
    states: Float[Array, "queries tokens embed"], within: Bool[AnyArray, "queries tokens"]
) -> Float[Array, "queries embed"]:
    total = (states.astype(jnp.float32) * within[..., None]).sum(1)
    return total / jnp.maximum(within.sum(1, keepdims=True), 1)


def decode(
    model: T5,
    memory: Memory | None,
    states: Float[Array, "queries tokens embed"],
    real: Bool[AnyArray, "queries tokens"],
    nodes: Nodes,
    shot_bias: Float[Array, "queries shots"] | None = None,
    dropout: Dropout = NO_DROPOUT,
) -> Float[Array, "queries nodes embed"]:
    """Decodes each query's trie against its own `states` and the `memory` that all share.

    `shot_bias` is added to the cross-attention logits of each shot's tokens. `dropout` has a
    mask for each node, and spares the cross-attention's weights.
    """

    def decode_query(
        own: States, real: Array, nodes: Nodes, shot_bias: Array | None, dropout: Dropout
    ) -> States:
        own_bias = attention.mask(real)[None, None]
        if memory is not None:
            memory_bias = token_bias(memory.shot, shot_bias)

        def cross(block: Attention, cached: KeysValues | None, x: States, _: Dropout) -> States:
            sources = [block.source(own, lambda _: own_bias, readers=len(x))]
            if cached is not None:
                sources.append(attention.projected(cached, lambda _: memory_bias))
            return block(x, *sources)

        return decode_nodes(model, nodes, cross, None if memory is None else memory.pairs, dropout)

    return jax.vmap(decode_query)(states.astype(model.dtype), real, nodes, shot_bias, dropout)


def decode_nodes(
    model: T5,
    nodes: Nodes,
    cross: Callable[[Attention, Any, States, Dropout], States],
    per_layer: Any = None,
    dropout: Dropout = NO_DROPOUT,
) -> Float[Array, "nodes embed"]:
    """Decodes one or more tries, laid end to end. `cross` gets its layer's part of `per_layer`."""
    depth, ancestors = nodes.depth, _ancestors(nodes.parent)

    def bias(block: Int[Array, " block"]) -> Float[Array, "heads block nodes"]:
        return model.decoder.position_bias(depth[block], depth) + attention.mask(ancestors[block])

    def layer_fn(layer: Layer, x: States, dropout: Dropout, extra: Any) -> States:
        own = partial(layer.self_attention.among, bias=bias)
        return layer(x, dropout, own, partial(cross, layer.cross_attention, extra))

    return model.decoder(layer_fn, model.embed(nodes.id), dropout, per_layer)


def target_log_probs(
    model: T5, hidden: Float[Array, "queries nodes embed"], targets: Targets
) -> Float[Array, "queries targets"]:
    """Returns the log-probability of each target token at the node that predicts it."""

    def score_query(hidden: States, targets: Targets) -> Float[Array, " targets"]:
        logits = model.logits(hidden)
        return logits[targets.node, targets.id] - jax.nn.logsumexp(logits, -1)[targets.node]

    return jax.vmap(score_query)(hidden, targets)


def misses(
    model: T5, hidden: Float[Array, "queries nodes embed"], targets: Targets
) -> Bool[Array, "queries targets"]:
    """Returns whether another token is likelier than each target."""
    best = jax.vmap(model.logits)(hidden).argmax(-1)
    return jnp.take_along_axis(best, targets.node, 1) != targets.id


def _ancestors(parent: Int[Array, " nodes"]) -> Bool[Array, "nodes nodes"]:
    """[i, j] holds if j is i or above it."""
    node = jnp.arange(len(parent))
    later = node[:, None] > node
    # In depth-first order, j's subtree ends at the first later node whose parent precedes j.
    end = jnp.where(later & (parent[:, None] < node), node[:, None], len(parent)).min(0)
    return (node[:, None] >= node) & (node[:, None] < end)
