"""Chooses the few shapes that a run compiles, so that a sample of its batches costs the least.

What a micro-batch needs is a vector: its rows at each length of row, its nodes, and its tiles on
each ladder of widths. A shape takes one length and one ladder, so the maximum of several such
vectors gives the cheapest shape that holds them all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from fidicl_jax.fusion.batch import EpisodeGroup, LaidOut, Shape
from fidicl_jax.fusion.packing import place
from fidicl_jax.fusion.tiles import BLOCK, Tier
from fidicl_jax.model.config import T5Config
from fidicl_jax.training.cost import USUAL_ROW, Work

# Widths of tiles. The second is for long targets, where the first would project a token many times.
_LADDERS = np.array([(8, 32, 64, 128), (8, 48, 192, 512)])
_LOGIT_WEIGHT = 16  # cross-attention's small products and softmax cost more than their FLOPs
_ROUNDS, _PROPOSALS = 20, 32  # of the search, for each shape
_NEVER = 1 << 30  # rows, at a length that a segment exceeds
_TOO_DEAR = 1 << 60  # the price of a shape that does not fit
_OVERHEAD_TOKENS = 1024  # on each device; an estimate

Needs = Int[np.ndarray, "*batches needs"]


def round_up(size: Any, step: int) -> Any:
    return -(-size // step) * step


@dataclass(frozen=True)
class Shapes:
    """All the shapes that differ from `frame` in rows, nodes and tiles, and need no more memory."""

    config: T5Config
    frame: Shape
    lengths: Sequence[int]
    node_step: int

    def needs(self, joined: EpisodeGroup) -> Needs:
        longest = max(joined.sizes)
        rows = [place(joined.sizes, n)[1] if n >= longest else _NEVER for n in self.lengths]
        tiles = [joined.reading.by_block(widths).sum(1) for widths in _LADDERS]
        return self._vector(rows, joined.nodes, tiles)

    def bound(self, worst: LaidOut) -> Needs:
        """Enough for any episode with no more and no longer parts than `worst` has."""
        longest, segments = max(map(len, worst.segments)), len(worst.segments)
        rows = [-(-segments // (n // longest)) if n >= longest else _NEVER for n in self.lengths]
        shots = sum(map(len, worst.groups[0]))
        with_shots, others = -(-shots // BLOCK), -(-(worst.tokens - shots) // BLOCK)
        # A query's nodes read each block that it touches, and only one query spans an edge.
        readers = worst.nodes + others * max(map(len, worst.answers))
        widest, narrower = _LADDERS[:, -1:], np.pad(_LADDERS[:, :-1], [(0, 0), (1, 0)])
        of_shots = with_shots * -((narrower - worst.nodes) // widest)
        of_queries = np.minimum(others + readers // widest, readers // (narrower + 1))
        return self._vector(rows, worst.nodes, of_shots + of_queries * (narrower < worst.nodes))

    def is_possible(self, needs: Needs) -> Bool[np.ndarray, " batches"]:
        return (self._limits(needs)[1] < _TOO_DEAR) & (self._parts(needs)[1] <= self.frame.nodes)

    def cheapest(self, needs: Needs) -> Shape:
        limits = self._limits(needs[None])[0][0]
        rows, nodes, tiles = self._parts(limits)
        length, ladder = int(rows.argmin()), tiles[:, 0].argmin()
        counts = -np.diff(tiles[ladder], append=0)
        return self.frame._replace(
            rows=int(rows[length]),
            length=self.lengths[length],
            nodes=int(nodes),
            tiers=tuple(map(Tier, counts.tolist(), _LADDERS[ladder].tolist())),
        )

    def price(self, work: Work) -> Any:
        """In whole numbers, so that every host makes the same choices."""
        weighted = work._replace(cross_logits=work.cross_logits * _LOGIT_WEIGHT)
        return weighted.flops(self.config) // self.config.d_model

    @property
    def overhead(self) -> int:
        """The price of one more micro-batch: gathering the weights, and summing gradients."""
        return self.price(Work(_OVERHEAD_TOKENS * self.frame.shards))

    def choose(self, sample: Needs, required: Needs, count: int) -> list[Shape]:
        """At most `count`, cheapest first. One of them holds `required`.

        A local search: each round tries to replace one shape with a random neighbour of it.
        """
        sample = sample[self.is_possible(sample)]
        if not len(sample):
            return [self.cheapest(required)]
        count = min(count, len(sample) + 1)
        rng, own = np.random.default_rng(0), self._limits(sample)[1]
        unheld = own * 3 // 2 + self.overhead  # such a batch is cut in two, with more padding
        rank = np.argsort(np.argsort(own, kind="stable")) * max(1, count - 1) // len(sample)
        hulls = _hulls(sample, rank == np.arange(count)[:, None])
        hulls[-1] = np.maximum(hulls[-1], required)
        # Batches that each fit at some length of row may have none in common.
        hulls[~self.is_possible(hulls)] = required
        paid = self._paid(sample, hulls)
        for turn in range(_ROUNDS * count * (count > 1)):
            one = turn % count
            others = np.minimum(np.delete(paid, one, 0).min(0), unheld)
            tried = _hulls(sample, _neighbours(sample, paid[one] <= others, rng))
            tried = np.vstack([hulls[one], np.maximum(tried, required * (one == count - 1))])
            tried = tried[self.is_possible(tried)]
            prices = self._paid(sample, tried)
            best = np.minimum(prices, others).sum(1).argmin()
            hulls[one], paid[one] = tried[best], prices[best]
        used = {count - 1, *paid.argmin(0)[paid.min(0) < _TOO_DEAR].tolist()}
        shapes = {self.cheapest(hulls[one]) for one in used}
        return sorted(shapes, key=lambda shape: (self.price(Work.executed(shape)), shape))

    def _vector(self, rows: Sequence[int], nodes: int, tiles: Any) -> Needs:
        step = self.frame.shards
        vector = [round_up(np.array(rows), step), round_up(nodes, self.node_step)]
        return np.hstack([*vector, round_up(np.ravel(tiles), step)])

    def _parts(self, needs: Needs) -> tuple[Needs, Needs, Needs]:
        """Views of the rows, the nodes and the tiles."""
        at = len(self.lengths)
        tiles = needs[..., at + 1 :].reshape(*needs.shape[:-1], *_LADDERS.shape)
        return needs[..., :at], needs[..., at], tiles

    def _limits(self, needs: Needs) -> tuple[Needs, Int[np.ndarray, " batches"]]:
        """Each one's cheapest shape, as the most that it holds, and that shape's price."""
        rows, nodes, tiles = self._parts(needs)
        lengths = np.array(self.lengths)
        places = np.minimum(rows * lengths, self.frame.places + 1)
        by_length = self.price(Work(places, places * lengths))
        row = max(self.frame.length, USUAL_ROW)  # longer rows take more memory for each place
        by_length[places * np.maximum(lengths, row) > self.frame.places * row] = _TOO_DEAR
        logits = (tiles * np.diff(_LADDERS, prepend=0)).sum(-1)
        by_ladder = self.price(Work(projected=BLOCK * tiles[..., 0], cross_logits=BLOCK * logits))
        chosen = [
            by_length.argmin(1)[:, None] == np.arange(len(lengths)),
            np.ones((len(needs), 1), bool),
            np.repeat(by_ladder.argmin(1)[:, None] == np.arange(len(_LADDERS)), tiles.shape[-1], 1),
        ]
        prices = by_length.min(1) + by_ladder.min(1) + self.price(Work(nodes=nodes))
        return np.where(np.hstack(chosen), needs, 2 * _NEVER), prices

    def _paid(self, sample: Needs, hulls: Needs) -> Int[np.ndarray, "shapes batches"]:
        limits, prices = self._limits(hulls)
        return np.where((sample <= limits[:, None]).all(-1), prices[:, None], _TOO_DEAR)


def _hulls(sample: Needs, members: np.ndarray) -> Needs:
    return (members[..., None] * sample).max(1)


def _neighbours(sample: Needs, members: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sets of batches: `members` without the largest in one need, with one more, or a few anew."""
    needs = sample[:, rng.integers(sample.shape[1], size=_PROPOSALS)].T
    inside = np.sort(np.where(members, needs, -1), 1)
    dropped = (members.sum() * rng.random(_PROPOSALS) ** 3 / 2).astype(int)
    sets = members & (needs < inside[np.arange(_PROPOSALS), -1 - dropped][:, None])
    kind = np.arange(_PROPOSALS) % 4
    sets[kind == 0], sets[kind == 1] = members, False
    for wanted in (0, 1, 1, 1):
        sets[kind == wanted, rng.integers(len(sample), size=_PROPOSALS // 4)] = True
    return sets
