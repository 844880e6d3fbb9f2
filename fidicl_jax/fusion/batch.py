"""Episodes as one batch, scored with nothing cached, so that gradients reach the shots."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from fidicl_jax.data.examples import Episode
from fidicl_jax.errors import InputError
from fidicl_jax.fusion import core
from fidicl_jax.fusion.core import NONE, AnyArray, Rows
from fidicl_jax.fusion.layout import Arrangement, Layout
from fidicl_jax.fusion.methods import Method
from fidicl_jax.fusion.packing import Packer, Queries, bucket, padded, shot_numbers, stack_queries
from fidicl_jax.fusion.trie import build_tries
from fidicl_jax.model.t5 import T5


class Batch(NamedTuple):
    rows: Rows
    support_tokens: Int[AnyArray, "episodes tokens"]  # no columns if the method caches nothing
    support_shot: Int[AnyArray, "episodes tokens"]
    queries: Queries  # with leading axes [episodes, queries]
    weights: Float[AnyArray, "episodes queries targets"]


def build_batch(episodes: Sequence[Episode], method: Method, layout: Layout) -> Batch:
    """A batch of the queries' targets, weighted so that the loss is their mean over tokens."""
    if method.pass_per_shot and any(len(episode.supports) != 1 for episode in episodes):
        raise InputError(f"{method.name} has a pass for each shot, so its episodes have one shot")
    arrangements = [Arrangement(method, layout, episode.supports) for episode in episodes]
    sets = [[shot for shots in one.cached for shot in shots] for one in arrangements]
    passes = [
        [arrangement.passes(query, [query.target])[0] for query in episode.queries]
        for arrangement, episode in zip(arrangements, episodes, strict=True)
    ]
    groups = [*sets, *(one.segments for of_episode in passes for one in of_episode)]
    packer = Packer([segment for group in groups for segment in group])
    length, taken = bucket(packer.longest, 32), []
    while packer.longest:
        taken.append(packer.take(1, length))
    tokens = packer.tokens(groups)
    support, own = tokens[: len(sets)], iter(tokens[len(sets) :])

    width = bucket(max(map(len, support)), 32) if any(sets) else 0
    count = max(map(len, passes))
    own_width = bucket(max(map(len, tokens[len(sets) :])), 32)
    nodes = bucket(max(len(one.labels[0]) for of_episode in passes for one in of_episode), 4)
    queries, real = [], []
    for of_episode in passes:
        tries = [build_tries(one.labels, nodes)[0] for one in of_episode]
        queries.append(stack_queries([next(own) for _ in tries], tries, count, own_width, nodes))
        real.append(padded([trie.target for trie in tries], *queries[-1].targets.id.shape) != NONE)
    return Batch(
        jax.tree.map(lambda *parts: np.concatenate(parts), *taken),
        padded(support, len(sets), width),
        padded([shot_numbers(shots) for shots in sets], len(sets), width),
        jax.tree.map(lambda *parts: np.stack(parts), *queries),
        (np.stack(real) / np.sum(real)).astype(np.float32),
    )


def batch_log_probs(model: T5, batch: Batch) -> Float[Array, "episodes queries targets"]:
    states = core.encode(model, batch.rows)

    def score_episode(tokens: Array, shot: Array, queries: Queries) -> Array:
        memory = core.project(model, core.gather(states, tokens), shot) if len(shot) else None
        own = core.gather(states, queries.tokens)
        hidden = core.decode(model, memory, own, queries.tokens != NONE, queries.nodes)
        return core.target_log_probs(model, hidden, queries.targets)

    return jax.vmap(score_episode)(batch.support_tokens, batch.support_shot, batch.queries)


def batch_loss(model: T5, batch: Batch) -> Float[Array, ""]:
    return -(batch_log_probs(model, batch) * batch.weights).sum()
