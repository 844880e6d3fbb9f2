"""Beam search for one query, by transformers' default rules. With one beam, it is greedy."""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from fidicl_jax.io.checked import (
    Checked,
    within,
)
from fidicl_jax.model.tokenizer import EOS, PAD

_OUT = -1e9


@dataclass(frozen=True)
class Search(Checked):
    beams: Annotated[int, within(1, 64)] = 1
    max_new_tokens: Annotated[int, within(1, 1024)] = 64


class Beams(NamedTuple):
    """A view is one pass against one memory. The ensembles have several."""

    ids: Int[Array, "beams length"]  # after the start token
    last: Int[Array, " beams"]
    # The cache has a place for each step and beam. Masking it spares reordering it.
    seen: Bool[Array, "beams places"]
    totals: Float[Array, "views beams"]
    handicap: Float[Array, " beams"]  # _OUT for a beam that is not running
    ended: Float[Array, " beams"]  # the best mean log-probabilities of those that have ended
    best: Int[Array, " length"]
    open: Bool[Array, ""]

    @classmethod
    def start(cls, search: Search, views: int, real: Bool[Array, ""]) -> "Beams":
        beams, length = search.beams, search.max_new_tokens
        return cls(
            jnp.full((beams, length), PAD),
            jnp.full(beams, PAD),
            jnp.eye(beams, beams * length, dtype=bool),
            jnp.zeros((views, beams)),
            jnp.where(jnp.arange(beams) == 0, 0.0, _OUT),
            jnp.full(beams, _OUT),
            jnp.full(length, PAD),
            real,
        )

    def advance(
        self, log_probs: Float[Array, "views beams vocab"], step: Int[Array, ""], rule: str
    ) -> "Beams":
        (views, beams, vocab), length = log_probs.shape, len(self.best)
        totals = self.totals[..., None] + log_probs
        mixed = (
            jax.nn.logsumexp(totals, 0) - math.log(views) if rule == "sum-prob" else totals.mean(0)
        )
        # Twice as many, so that enough go on even if every beam ends here.
        scores, places = jax.lax.top_k((mixed + self.handicap[:, None]).ravel(), 2 * beams)
        parent, token = jnp.divmod(places, vocab)
        ids = self.ids[parent].at[:, step].set(token)
        ends, means = (token == EOS) | (step == length - 1), scores / (step + 1)

        fresh = jnp.where(ends & self.open, means, _OUT)[:beams]
        ended = jax.lax.top_k(jnp.concatenate([self.ended, fresh]), beams)[0]
        running, kept = jax.lax.top_k(jnp.where(ends, _OUT, scores), beams)
        own = jax.nn.one_hot((step + 1) * beams + jnp.arange(beams), beams * length, dtype=bool)
        return Beams(
            ids[kept],
            token[kept],
            self.seen[parent[kept]] | own,
            totals[:, parent[kept], token[kept]],
            jnp.where(running <= _OUT / 2, _OUT, 0.0),
            ended,
            jnp.where(fresh.max() > self.ended[0], ids[fresh.argmax()], self.best),
            self.open & (step < length - 1) & (running[0] / (step + 1) > ended[-1]),
        )
