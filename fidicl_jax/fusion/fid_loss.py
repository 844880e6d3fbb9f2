"""The FiD-ICL loss on padded arrays, for a training loop of your own."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from fidicl_jax.errors import InputError
from fidicl_jax.fusion import core
from fidicl_jax.model.t5 import T5
from fidicl_jax.model.tokenizer import PAD


def fid_loss(
    model: T5,
    shots: Int[Array, "episodes shots shot_length"],
    queries: Int[Array, "episodes queries query_length"],
    targets: Int[Array, "episodes queries target_length"],
) -> Float[Array, ""]:
    """Returns the mean cross-entropy of all the target tokens, under fusion in the decoder.

    Each shot and each query is encoded alone, and the decoder attends to a query's states and to
    those of all its episode's shots. It works under `jit` and `grad`, and gradients reach the
    shots. `train` minimises the same loss, but packs its batches and can apply dropout.

    Args:
        model: the T5, such as `load_checkpoint(name).model`.
        shots: token ids, each shot with its input and its target. All three arrays are padded on
            the right with 0. A shot or a target that is all padding is ignored.
        queries: the token ids of the queries' inputs.
        targets: what the decoder is to produce for each query, with its end token 1.

    Raises:
        InputError: the arrays' shapes do not agree.
    """
    shots, queries, targets = arrays = [jnp.asarray(ids) for ids in (shots, queries, targets)]
    three_axes = all(ids.ndim == 3 for ids in arrays)
    if not three_axes or len(shots) != len(queries) or queries.shape[:2] != targets.shape[:2]:
        raise InputError(
            "shots must be [episodes, shots, length], and queries and targets [episodes, queries, "
            f"length], not {shots.shape}, {queries.shape} and {targets.shape}"
        )

    def rows(ids: Array) -> core.Rows:
        return core.Rows(ids, jnp.where(ids == PAD, core.NONE, 0))

    def episode_log_probs(shots: Array, queries: Array, targets: Array) -> Array:
        memory = None
        if shots.size:
            states = jax.lax.collapse(core.encode(model, rows(shots)), 0, 2)
            memory = core.project(model, states, rows(shots).segment.ravel())
        # With teacher forcing, a target is a chain of nodes, and each predicts the next token.
        depth = jnp.broadcast_to(jnp.arange(targets.shape[1]), targets.shape)
        shifted = jnp.where(depth == 0, PAD, jnp.roll(targets, 1, axis=1))
        nodes = core.Nodes(shifted, parent=depth - 1, depth=depth)
        encoded = core.encode(model, rows(queries))
        hidden = core.decode(model, memory, encoded, queries != PAD, nodes)
        return core.target_log_probs(model, hidden, core.Targets(depth, targets))

    log_probs, real = jax.vmap(episode_log_probs)(shots, queries, targets), targets != PAD
    return -(log_probs * real).sum() / jnp.maximum(real.sum(), 1)
