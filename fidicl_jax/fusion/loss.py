"""Scores a training batch with nothing cached, so that gradients reach the shots."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from fidicl_jax.fusion import core, tiles
from fidicl_jax.fusion.batch import Batch, DecoderInputs, Matching
from fidicl_jax.fusion.core import NONE
from fidicl_jax.fusion.matched import Shots
from fidicl_jax.model import attention, sharding
from fidicl_jax.model.dropout import Dropout
from fidicl_jax.model.t5 import T5, Attention, Layer, Remat, States

# A method's shot bias, with its parameters bound.
ShotBiasFn = Callable[[Shots, Float[Array, " embed"]], Float[Array, " shots"]]


def _shot_biases(
    shot_bias_fn: ShotBiasFn, states: States, matching: Matching
) -> Float[Array, "nodes shots"]:
    count = matching.shots.size + matching.queries.size
    means = sharding.constrain(core.means(states, matching.token_text.reshape(-1), count))

    def of_episode(shots: Array, queries: Array, classes: Array) -> Array:
        known = Shots(means[shots], classes[:, None] == classes)
        return core.shot_biases(partial(shot_bias_fn, known), means[queries])

    biases = jax.vmap(of_episode)(matching.shots, matching.queries, matching.classes)
    return sharding.constrain(biases.reshape(-1, biases.shape[-1])[matching.node_query])


def _tile_biases(
    batch: Batch, shot_biases: Float[Array, "nodes shots"] | None
) -> list[Float[Array, "shards tier width block"]]:
    """Lets each node of a tile see its episode's shots and its own query, with any shot bias."""
    tiled, node_groups = batch.tiles, sharding.constrain(batch.node_groups)

    def of_tokens(values: Array) -> Array:
        found = sharding.constrain(values).reshape(-1)[tiled.tokens]
        return jnp.where(tiled.tokens == NONE, NONE, found)

    def on_device(readers: Array, groups: Array, shots: Array | None) -> list[Array]:
        # A padded reader gets -2, so that it does not match padded tokens, which have -1.
        wanted = jnp.where(readers[:, None] == NONE, NONE - 1, node_groups[readers])
        biases = [
            attention.mask((pairs[:, :, None] == held[:, None, :, None]).any(-1))
            for pairs, held in zip(tiled.by_reader(wanted), tiled.by_tile(groups), strict=True)
        ]
        if shot_biases is None or shots is None:
            return biases
        # A shot hidden with minus infinity would turn the product's zeros into NaN.
        of_readers = tiled.by_reader(shot_biases[readers].clip(attention.MASKED))
        members = tiled.by_tile(jax.nn.one_hot(shots, shot_biases.shape[1]))
        return [
            bias + attention.product("pns,pks->pnk", own, member)
            for bias, own, member in zip(biases, of_readers, members, strict=True)
        ]

    shots = batch.matching and of_tokens(batch.matching.token_shot)
    return jax.vmap(on_device)(tiled.readers, of_tokens(batch.token_group), shots)


def _self_attention(
    model: T5, nodes: DecoderInputs
) -> Callable[[Attention, States, Dropout], States]:
    """A node sees only its own target, so a block of nodes needs only a window of the others."""
    window = nodes.window
    blocks, keys = window.shape
    size = len(nodes.id) // blocks
    column = jnp.arange(keys)
    behind = column[-size:, None] - column
    visible = (behind >= 0) & (behind <= nodes.depth.reshape(blocks, size, 1))
    position = model.decoder.position_bias(column[-size:], column)

    def attend_block(
        queries: Array, pairs: attention.KeysValues, visible: Array, own: Dropout, read: Dropout
    ) -> Array:
        source = attention.projected(
            pairs, lambda at: position[:, at] + attention.mask(visible[at])
        )
        return attention.attend(queries, [own.over(source, read)])

    def attend(weights: Attention, x: States, dropout: Dropout) -> States:
        def in_blocks(values: Array) -> Array:
            return values.reshape(blocks, size, *values.shape[1:])

        def in_windows(values: Array) -> Array:
            return sharding.constrain(values, "heads")[:, window].swapaxes(0, 1)

        mixed = jax.vmap(attend_block)(
            in_blocks(weights.queries(x)),
            jax.tree.map(in_windows, weights.keys_values(x)),
            visible,
            jax.tree.map(in_blocks, dropout.at(1)),
            jax.tree.map(lambda tokens: sharding.constrain(tokens)[window], dropout),
        )
        return weights.output(jax.lax.collapse(mixed, 0, 2))

    return attend


def batch_log_probs(
    model: T5,
    batch: Batch,
    key: Array | None = None,
    *,
    remat: Remat = Remat.NOTHING,
    shot_bias_fn: ShotBiasFn | None = None,
    smoothing: float = 0.0,
    mixes: tuple[Array | None, Array | None] = (None, None),
    **encoding: Any,
) -> Float[Array, " nodes"]:
    """Returns the log-probability of each target token, under dropout if there is a `key`.

    `smoothing` is the share of a target that is spread over the vocabulary. `mixes` are the
    experts' shares, for each token and for each node. Other options go to `core.encode`.
    """
    on_tokens, on_nodes = (
        Dropout() if key is None else Dropout.of(model.config.dropout_rate, key, numbers)
        for numbers in (batch.token_number, batch.node_number)
    )
    alone = attention.for_cpu() and jax.typeof(model.embedding[...]).sharding.mesh.size <= 1
    encoded = core.encode(
        model, batch.rows, on_tokens, remat=remat, mix=mixes[0], row_by_row=alone, **encoding
    )
    states = sharding.constrain(encoded.reshape(-1, encoded.shape[-1]), "batch")
    shot_biases = (
        _shot_biases(shot_bias_fn, states, batch.matching)
        if shot_bias_fn and batch.matching
        else None
    )
    memory, biases = tiles.gather(states, batch.tiles), _tile_biases(batch, shot_biases)
    on_tiles = jax.tree.map(lambda x: sharding.constrain(x)[batch.tiles.tokens], on_tokens.flat())
    self_attend = _self_attention(model, batch.nodes)

    def cross(weights: Attention, x: States, dropout: Dropout) -> States:
        # Projecting here, and not ahead in a `Memory`, holds one layer's keys and values at a
        # time under rematerialisation.
        keys, values = jax.vmap(jax.vmap(weights.keys_values))(memory)
        queries = weights.queries(x)
        return weights.output(
            tiles.attend(batch.tiles, queries, keys, values, biases, dropout, on_tiles)
        )

    def layer_fn(layer: Layer, x: States, dropout: Dropout, _: None) -> States:
        return layer(
            x,
            dropout,
            partial(self_attend, layer.self_attention),
            partial(cross, layer.cross_attention),
        )

    embedded = model.embed(batch.nodes.id)
    hidden = model.decoder(layer_fn, embedded, on_nodes, remat=remat, mix=mixes[1])
    logits = sharding.constrain(model.logits(hidden), "batch", "vocab")
    # A masked sum, and not an index, since the vocabulary may be sharded.
    target_logit = jnp.where(jnp.arange(logits.shape[1]) == batch.targets[:, None], logits, 0).sum(
        1
    )
    if smoothing:
        target_logit += smoothing * (logits.mean(1) - target_logit)
    return target_logit - jax.nn.logsumexp(logits, 1)


def batch_loss(
    model: T5, batch: Batch, key: Array | None = None, *, by_node: bool = False, **options: Any
) -> Float[Array, "*nodes"]:
    """Returns the weighted negative log-likelihood, or with `by_node` the terms that sum to it.

    The other options are `batch_log_probs`'s.
    """
    terms = -batch_log_probs(model, batch, key, **options) * batch.weights
    return terms if by_node else terms.sum()
