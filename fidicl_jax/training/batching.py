"""Cuts an update into micro-batches of a few shapes. Every host gets the same answer."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from fidicl_jax.data.examples import Episode, Example
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.batch import Batch, EpisodeGroup, LaidOut, Shape, Texts, lay_out
from fidicl_jax.fusion.core import Rows
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.packing import bucket
from fidicl_jax.fusion.planner import MAX_SEQUENCE
from fidicl_jax.fusion.tiles import at_least
from fidicl_jax.model.config import T5Config
from fidicl_jax.training.config import Episodes
from fidicl_jax.training.cost import TOKENS_PER_NODE, Work
from fidicl_jax.training.shapes import Shapes, round_up

_LONGEST_ROW = 768  # unless a segment can be longer
_MOST_NODES = 4096  # in a micro-batch; each device holds the queries of all of them
_FULL = 0.96  # the share of a micro-batch's places that packing usually fills
_GROUPINGS = 256  # that are tried for each update


class Update(NamedTuple):
    """The data of one optimiser step: its episodes, packed into micro-batches."""

    episodes: list[LaidOut]  # left behind, if another process prepared it
    batches: list[Any]  # each a `Batch`, unless a recipe has its own kind
    loss_divisor: float  # for logging only: the loss is shown divided by it
    needed: Work
    shapes: Sequence[Shape] = ()  # of each `Batch`
    tasks: Sequence[str] = ()  # for logging only: the data set of each slot

    @property
    def places(self) -> int:
        """The number of positions in the encoder's rows, padding included."""
        leaves = jax.tree.leaves(self.batches, lambda node: isinstance(node, Rows))
        return sum(rows.ids.size for rows in leaves if isinstance(rows, Rows))


class Batcher:
    """Episodes are never split, so one of the shapes has room for the largest that there can be.

    Until `fit` has chosen the shapes, there is only the `largest`.
    """

    def __init__(
        self,
        config: T5Config,
        episodes: Episodes,
        layout: Layout,
        shards: int,
        tokens: int,
        tile: int = 32,
    ) -> None:
        """`tokens` is the budget of each of the `shards` that a batch is split into.

        The length of a row is a multiple of `tile`.
        """
        self._settings, self.layout = episodes, layout
        # Lay out the longest possible episode, and size the largest micro-batch to hold it.
        overlong = Example(np.zeros(1024, np.int32), (0,) * 1024)
        episode = Episode("", [overlong] * episodes.shots, [overlong] * episodes.queries)
        (worst,) = lay_out([episode], episodes.method, layout)
        length, segments = round_up(max(map(len, worst.segments)), tile), len(worst.segments)
        if length > MAX_SEQUENCE:
            raise InputError(
                f"{episodes.fusion} would encode up to {length:,} tokens as one sequence, "
                f"and the limit is {MAX_SEQUENCE:,}; lower Episodes.shots or Episodes.max_input"
            )
        rows = min(max(tokens // length * shards, segments), segments * episodes.count)
        nodes = min(tokens * shards // TOKENS_PER_NODE, _MOST_NODES)
        nodes = min(max(nodes, worst.nodes), worst.nodes * episodes.count)
        step = shards * round_up(max(1, 32 // shards), 8)
        texts = Texts(round_up(episodes.count, shards), episodes.shots, episodes.queries)
        frame = Shape(
            round_up(rows, shards),
            length,
            round_up(nodes, step),
            texts if episodes.method.weighs_shots else None,
            longest_target=max(map(len, worst.answers)),
            shards=shards,
        )
        # The other shapes are chosen from rows of these lengths.
        longest = max(length, _LONGEST_ROW)
        ladder = (bucket(size, max(tile, 64), 3) for size in range(1, longest, 32))
        lengths = sorted({length, *(n for n in ladder if n <= longest)})
        self._candidates = Shapes(config, frame, lengths, step)
        self._worst = self._candidates.bound(worst)
        full = self._candidates.cheapest(self._worst * (frame.nodes // worst.nodes))
        # The largest shape gets the tiles of a full batch, and narrow ones for any other tokens.
        narrowest, *wider = full.tiers
        spare = frame.tiling[0].tiles - sum(tier.tiles for tier in full.tiers)
        narrowest = narrowest._replace(tiles=narrowest.tiles + max(0, spare))
        self.largest = frame._replace(tiers=(narrowest, *wider))
        self._use([self.largest])

    def fit(self, sample: Iterable[Sequence[EpisodeGroup]], count: int) -> None:
        """Chooses at most `count` shapes. Each item is micro-batches that must share one."""
        needs = [np.max([self._candidates.needs(one) for one in alike], 0) for alike in sample]
        self._use(self._candidates.choose(np.array(needs), self._worst, count))

    def __call__(self, episodes: Sequence[Episode]) -> Update:
        laid = self._lay_out(episodes)
        whole = EpisodeGroup(laid)
        # Two micro-batches cost at least twice the cheapest shape, so this often spares a search.
        cut = _held(whole, compress(self.shapes, self._prices <= 2 * self._prices[0])) or [
            one for part in self._grouped(whole) for one in self._batches(part)
        ]
        weight = round(sum(one.weight * one.nodes for one in laid))
        batches, shapes = map(list, zip(*cut, strict=True))
        return Update(laid, batches, weight, Work.of(laid), shapes)

    def alike(self, episodes: Sequence[Episode]) -> Update:
        """A batch for each episode, all of one shape."""
        laid = lay_out(episodes, self._settings.method, self.layout, 1)
        parts = [EpisodeGroup([one]) for one in laid]
        tried = (([part.batch(shape) for part in parts], shape) for shape in self.shapes)
        batches, shape = next(pair for pair in tried if None not in pair[0])
        return Update(laid, batches, len(laid), Work.of(laid), [shape] * len(laid))

    def parts(self, episodes: Sequence[Episode]) -> list[EpisodeGroup]:
        """An update in as few like parts as there is room for, to `fit` to."""
        laid = self._lay_out(episodes)
        count = self._least_parts(laid)
        while True:
            parts = _dealt(laid, count)
            needs = np.array([self._candidates.needs(part) for part in parts])
            if count >= len(laid) or self._candidates.is_possible(needs).all():
                return parts
            count += 1 + count // 8

    def _use(self, shapes: list[Shape]) -> None:
        self.shapes, price = shapes, self._candidates.price
        self._prices = np.array(
            [price(Work.executed(x)) + self._candidates.overhead for x in shapes]
        )
        # A block on the edge between two episodes may count for a tile too many.
        self._rooms = [
            np.r_[x.places * _FULL, x.rows, x.rows, x.nodes, at_least(x.tiers) + 2] for x in shapes
        ]

    def _lay_out(self, episodes: Sequence[Episode]) -> list[LaidOut]:
        return lay_out(episodes, self._settings.method, self.layout, self._settings.loss_group)

    def _least_parts(self, laid: Sequence[LaidOut]) -> int:
        tokens, nodes = sum(one.tokens for one in laid), sum(one.nodes for one in laid)
        return math.ceil(max(tokens / self.largest.places / _FULL, nodes / self.largest.nodes))

    def _grouped(self, whole: EpisodeGroup) -> list[EpisodeGroup]:
        """The cheapest of many ways to group the episodes, by an estimate of what fits."""
        laid = whole.episodes
        members = _groupings(len(laid), self._least_parts(laid))
        demands = cache(whole.demands)
        each = [demands(x.length, tuple(tier.width for tier in x.tiers)) for x in self.shapes]
        fits = (np.tensordot(members, each, (2, 1)) <= self._rooms).all(-1)
        # A group that fits no shape is halved until it does, which is dear.
        fills = members @ [one.tokens for one in laid] / max(x.places for x in self.shapes)
        unheld = (2 + 2 * fills[..., None]) * self._prices.max()
        paid = np.where(fits, self._prices, unheld).min(-1) * members.any(-1)
        groups = [list(compress(laid, group)) for group in members[paid.sum(1).argmin()]]
        return [whole if len(one) == len(laid) else EpisodeGroup(one) for one in groups if one]

    def _batches(self, part: EpisodeGroup) -> list[tuple[Batch, Shape]]:
        """In the cheapest shape that holds it. If none does, it is halved."""
        if found := _held(part, self.shapes):
            return found
        assert len(part.episodes) > 1, "one of the shapes holds any episode"
        return [one for half in _dealt(part.episodes, 2) for one in self._batches(half)]


def _held(part: EpisodeGroup, shapes: Iterable[Shape]) -> list[tuple[Batch, Shape]]:
    """In the first shape that holds it, or in none."""
    return next(([(batch, shape)] for shape in shapes if (batch := part.batch(shape))), [])


@cache
def _groupings(episodes: int, least: int) -> Float[np.ndarray, "trials groups episodes"]:
    """Random ways to make `least` groups or one more. With many episodes, few are tried."""
    trials = np.arange(min(_GROUPINGS, 2 + _GROUPINGS * 32 // (episodes * least)))[:, None]
    draws = np.random.default_rng(0).random((len(trials), episodes))
    group = np.where(trials < 2, np.arange(episodes), draws * (1 << 30)).astype(int)
    return ((group % (least + trials % 2))[:, None] == np.arange(least + 1)[:, None]).astype(float)


def _dealt(episodes: Sequence[LaidOut], count: int) -> list[EpisodeGroup]:
    """Each episode, largest first, goes to the part that has least so far."""

    def size(one: LaidOut) -> int:
        return one.tokens + one.nodes * TOKENS_PER_NODE // 2

    parts: list[list[LaidOut]] = [[] for _ in range(count)]
    loads = [0] * count
    for episode in sorted(episodes, key=size, reverse=True):
        lightest = loads.index(min(loads))
        parts[lightest].append(episode)
        loads[lightest] += size(episode)
    return [EpisodeGroup(part) for part in parts if part]
