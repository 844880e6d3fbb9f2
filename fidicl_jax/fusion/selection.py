"""A pool of encoded shots, from which each query attends to its own few.

The pool keeps encoder states, and not keys and values: they are far smaller to gather, and the
decoder reads them as it does the query's own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Float, Int

from fidicl_jax.data.examples import Ids
from fidicl_jax.fusion import core, lanes
from fidicl_jax.fusion.matched import Shots
from fidicl_jax.fusion.methods import Method
from fidicl_jax.fusion.packing import bucket, padded
from fidicl_jax.model import sharding
from fidicl_jax.model.t5 import T5

_QUERIES = 32  # that select at once


@dataclass(frozen=True)
class Pool:
    states: Float[Array, "pooled embed"]
    tokens: list[Ids]  # of each shot, in `states`
    method: Method
    params: Mapping[str, np.ndarray]
    shots: Shots

    @classmethod
    def of(
        cls,
        states: Array,
        index: Ids,
        shot: Ids,
        method: Method,
        params: Mapping[str, np.ndarray],
        shots: Shots,
    ) -> "Pool":
        """`shot` has the shot of each token that `index` finds in `states`."""
        order = np.argsort(shot, kind="stable")
        edges = np.searchsorted(shot[order], np.arange(len(shots.states) + 1))
        shots = shots._replace(
            same_target=sharding.upload(
                np.asarray(shots.same_target), cast(Any, shots.states.sharding)
            )
        )
        return cls(states, np.split(index[order], edges)[1:-1], method, params, shots)

    def with_selected(
        self, own: Array, indices: Sequence[Ids], spans: Sequence[tuple[int, int]]
    ) -> list[Ids]:
        """Returns each query's tokens in `own`, and then its shots', which count on from there."""
        found = []
        for at in range(0, len(indices), _QUERIES):
            some = indices[at : at + _QUERIES]
            texts = [ids[slice(*span)] for ids, span in zip(some, spans[at:], strict=False)]
            table = padded(texts, _QUERIES, bucket(max(map(len, texts)), 256))
            with lanes.DISPATCH:
                chosen = _select(self.method, self.params, self.shots, own, table)
            for ids, row in zip(some, sharding.download(chosen), strict=False):
                shots = np.unique(row[(row >= 0) & (row < len(self.tokens))])
                found.append(np.concatenate([ids, *(len(own) + self.tokens[n] for n in shots)]))
        return found

    def gather(
        self, own: Array, tokens: Int[Array, "queries tokens"]
    ) -> Float[Array, "queries tokens embed"]:
        return _gather(own, self.states, tokens)

    def as_memory(self, model: T5) -> core.Memory:
        """Returns all the shots' keys and values, with a bias that hides the unselected."""
        shot = np.repeat(np.arange(len(self.tokens)), [len(ids) for ids in self.tokens])
        memory = jax.jit(core.project)(model, self.states[np.concatenate(self.tokens)], shot)
        return memory._replace(
            shot_bias_fn=Partial(self.method.shot_bias_fn, self.params, self.shots)
        )


@partial(jax.jit, static_argnums=0)
def _select(
    method: Method, params: Mapping[str, Array], shots: Shots, own: Array, texts: Array
) -> Array:
    means = core.masked_means(core.gather(own, texts), texts != core.NONE)
    return sharding.constrain(core.shot_biases(partial(method.select_fn, params, shots), means))


@jax.jit
def _gather(own: Array, pool: Array, tokens: Array) -> Array:
    of_pool = core.gather(pool, tokens - len(own)).astype(own.dtype)
    return jnp.where((tokens < len(own))[..., None], core.gather(own, tokens), of_pool)
