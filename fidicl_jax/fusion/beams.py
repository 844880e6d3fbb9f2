"""Beam search for one query, by transformers' default rules. With one beam, it is greedy."""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from fidicl_jax.io.checked import Checked, within
from fidicl_jax.model.tokenizer import EOS, PAD

_EXCLUDED = -1e9


@dataclass(frozen=True)
class Search(Checked):
    """The settings of a beam search."""

    beams: Annotated[int, within(1, 64)] = 1
    max_new_tokens: Annotated[int, within(1, 1024)] = 64


class Beams(NamedTuple):
    """The state of the search. A view is one pass against one memory; ensembles have several."""

    ids: Int[Array, "beams length"]  # after the start token
    last_token: Int[Array, " beams"]
    # The decoder's cache has a slot for each step and beam. Masking it spares reordering it.
    cache_mask: Bool[Array, "beams slots"]
    log_probs: Float[Array, "views beams"]  # summed over each beam's tokens
    penalty: Float[Array, " beams"]  # _EXCLUDED for a beam that is not running, or else 0
    finished_scores: Float[Array, " beams"]  # the best mean log-probabilities of finished beams
    best: Int[Array, " length"]  # the best finished answer so far
    searching: Bool[Array, ""]

    @classmethod
    def start(cls, search: Search, views: int, real: Bool[Array, ""]) -> "Beams":
        """Returns the state before the first token. `real` is False for a batch's padding."""
        beams, length = search.beams, search.max_new_tokens
        return cls(
            jnp.full((beams, length), PAD),
            jnp.full(beams, PAD),
            jnp.eye(beams, beams * length, dtype=bool),
            jnp.zeros((views, beams)),
            jnp.where(jnp.arange(beams) == 0, 0.0, _EXCLUDED),
            jnp.full(beams, _EXCLUDED),
            jnp.full(length, PAD),
            real,
        )

    def advance(
        self, log_probs: Float[Array, "views beams vocab"], step: Int[Array, ""], rule: str
    ) -> "Beams":
        """Extends the beams by one token. `rule` is how an ensemble joins its views."""
        (views, beams, vocab), length = log_probs.shape, len(self.best)
        totals = self.log_probs[..., None] + log_probs
        mixed = (
            jax.nn.logsumexp(totals, 0) - math.log(views) if rule == "sum-prob" else totals.mean(0)
        )
        # Twice as many, so that enough go on even if every beam ends here.
        scores, indices = jax.lax.top_k((mixed + self.penalty[:, None]).ravel(), 2 * beams)
        parent, token = jnp.divmod(indices, vocab)
        ids = self.ids[parent].at[:, step].set(token)
        ends, means = (token == EOS) | (step == length - 1), scores / (step + 1)

        ending = jnp.where(ends & self.searching, means, _EXCLUDED)[:beams]
        finished = jax.lax.top_k(jnp.concatenate([self.finished_scores, ending]), beams)[0]
        running, kept = jax.lax.top_k(jnp.where(ends, _EXCLUDED, scores), beams)
        slot = jax.nn.one_hot((step + 1) * beams + jnp.arange(beams), beams * length, dtype=bool)
        return Beams(
            ids[kept],
            token[kept],
            self.cache_mask[parent[kept]] | slot,
            totals[:, parent[kept], token[kept]],
            jnp.where(running <= _EXCLUDED / 2, _EXCLUDED, 0.0),
            finished,
            jnp.where(ending.max() > self.finished_scores[0], ids[ending.argmax()], self.best),
            self.searching & (step < length - 1) & (running[0] / (step + 1) > finished[-1]),
        )
