"""Scores a training batch with nothing cached, so that gradients reach the shots."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from fidicl_jax.fusion import core
from fidicl_jax.fusion.batch import Batch, Matching
from fidicl_jax.fusion.matched import Shots
from fidicl_jax.model import attention, sharding
from fidicl_jax.model.dropout import Dropout
from fidicl_jax.model.kernels import Kernel
from fidicl_jax.model.t5 import T5, Attention, Remat, States

# Each block of nodes reads all the keys and adds to all their gradients, so small ones are slow.
NODE_BLOCK = 256
# A method's shot bias, with its parameters bound.
Lift = Callable[[Shots, Float[Array, " embed"]], Float[Array, " shots"]]


def _shot_biases(lift: Lift, states: States, matching: Matching) -> Float[Array, "nodes shots"]:
    count = matching.shots.size + matching.queries.size
    means = sharding.constrain(core.means(states, matching.token_text.reshape(-1), count))

    def of_episode(shots: Array, queries: Array, classes: Array) -> Array:
        known = Shots(means[shots], classes[:, None] == classes)
        return core.shot_biases(partial(lift, known), means[queries])

    biases = jax.vmap(of_episode)(matching.shots, matching.queries, matching.classes)
    return sharding.constrain(biases.reshape(-1, biases.shape[-1])[matching.node_query])


def batch_log_probs(
    model: T5,
    batch: Batch,
    key: Array | None = None,
    *,
    remat: Remat = Remat.NOTHING,
    lift: Lift | None = None,
    kernel: Kernel | None = None,
    smoothing: float = 0.0,
    mixes: tuple[Array | None, Array | None] = (None, None),
) -> Float[Array, " nodes"]:
    """Of each node's target. With a `key`, under the model's dropout.

    `smoothing` is the share of a target that is spread over the vocabulary. `mixes` are the
    experts' shares, for each token and for each node.
    """
    on_tokens, on_nodes = (
        Dropout() if key is None else Dropout.of(model.config.dropout_rate, key, numbers)
        for numbers in (batch.token_number, batch.node_number)
    )
    encoded = core.encode(model, batch.rows, on_tokens, remat=remat, kernel=kernel, mix=mixes[0])
    states = sharding.constrain(encoded.reshape(-1, encoded.shape[-1]), "batch")
    groups, node_groups = batch.token_group.reshape(-1), sharding.constrain(batch.node_groups)

    lifts = _shot_biases(lift, states, batch.matching) if lift and batch.matching else None

    def bias(block: Int[Array, " block"]) -> Float[Array, "1 block tokens"]:
        shots, own = jnp.asarray(node_groups)[block].T
        added = attention.mask((groups == shots[:, None]) | (groups == own[:, None]))
        if lifts is not None and batch.matching:
            member = jax.nn.one_hot(batch.matching.token_shot.reshape(-1), lifts.shape[1])
            # A shot hidden with minus infinity would turn the product's zeros into NaN.
            added += attention.product("ns,ts->nt", lifts[block].clip(attention.MASKED), member)
        return added[None]

    def cross(block: Attention, _: None, x: States, dropout: Dropout) -> States:
        # Every token is projected once, for all its readers. Doing so here, and not ahead in a
        # `Memory`, holds one layer's keys and values at a time under rematerialisation.
        source = attention.projected(block.keys_values(states), bias)
        # The nodes go to the devices that hold the tokens, which are many times more.
        everywhere = source._replace(
            match=lambda q: source.match(sharding.constrain(q, None, "heads"))
        )
        return block(x, dropout.over(everywhere, on_tokens.flat()), least_block=NODE_BLOCK)

    # Among themselves, nodes attend where they lie, so each device has a block of its own.
    block = NODE_BLOCK * sharding.batch_shards(jax.typeof(states).sharding.mesh)
    hidden = core.decode_nodes(
        model, batch.nodes, cross, None, on_nodes, remat=remat, least_block=block, mix=mixes[1]
    )
    logits = sharding.constrain(model.logits(hidden), "batch", "vocab")
    gold = jnp.where(jnp.arange(logits.shape[1]) == batch.targets[:, None], logits, 0).sum(1)
    if smoothing:
        gold += smoothing * (logits.mean(1) - gold)
    return gold - jax.nn.logsumexp(logits, 1)


def batch_loss(
    model: T5, batch: Batch, key: Array | None = None, **options: Any
) -> Float[Array, ""]:
    return -(batch_log_probs(model, batch, key, **options) * batch.weights).sum()
