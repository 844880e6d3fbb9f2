"""Cuts an update into micro-batches of a few shapes. Every host gets the same answer."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fidicl_jax.data.examples import Episode, Example
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.batch import LaidOut, Shape, Texts, build_batch, lay_out
from fidicl_jax.fusion.core import Rows
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.packing import rows_needed
from fidicl_jax.fusion.planner import MAX_SEQUENCE
from fidicl_jax.training.config import Batching, Episodes

_SHORTEST_ROW = 512  # unless no segment can be so long; shorter rows pack badly
# Nodes attend to each other densely. At twice this, XL's step overflows a v5e's on-chip memory.
_MOST_NODES = 4096
TOKENS_PER_NODE = 16  # in a full micro-batch; P3's inputs are longer still, on average


class Update(NamedTuple):
    episodes: list[LaidOut]
    batches: list[Any]  # each a `Batch`, unless a recipe has its own kind
    weight: float  # of the loss, which is shown divided by it

    @property
    def places(self) -> int:
        """In the encoder's rows."""
        leaves = jax.tree.leaves(self.batches, lambda node: isinstance(node, Rows))
        return sum(rows.ids.size for rows in leaves if isinstance(rows, Rows))


def _round_up(size: float, step: int) -> int:
    return int(-(-size // step) * step)


class Batcher:
    """Episodes are never split, so a micro-batch has room for the largest that there can be."""

    def __init__(
        self,
        episodes: Episodes,
        layout: Layout,
        batching: Batching,
        shards: int,
        tokens: int,
        tile: int = 32,
    ) -> None:
        """`tokens` is the budget of each of the `shards` that a batch is split into.

        The length of a row is a multiple of `tile`.
        """
        self._settings, self._layout = episodes, layout
        self._batching, self._shards = batching, shards
        endless = Example(np.zeros(1024, np.int32), (0,) * 1024)
        episode = Episode("", [endless] * episodes.shots, [endless] * episodes.queries)
        (worst,) = lay_out([episode], episodes.method, layout)
        self._longest = _round_up(max(map(len, worst.segments)), tile)
        if self._longest > MAX_SEQUENCE:
            raise InputError(
                f"{episodes.fusion} would encode up to {self._longest:,} tokens as one sequence, "
                f"and the limit is {MAX_SEQUENCE:,}; lower Episodes.shots or Episodes.max_input"
            )
        texts = Texts(_round_up(episodes.count, shards), episodes.shots, episodes.queries)
        self._texts = texts if episodes.method.shot_bias else None
        self._segments, self._tokens = len(worst.segments), tokens
        budget = tokens * shards
        nodes = min(budget // TOKENS_PER_NODE, _MOST_NODES)
        most = np.clip(nodes, worst.nodes, worst.nodes * episodes.count)
        # Fewer nodes than this would save next to nothing, beside the encoder's work.
        least = min(most, np.clip(budget, worst.tokens, worst.tokens * episodes.count) / 128)
        sizes = np.geomspace(most, least, batching.node_sizes)
        self._nodes = sorted(_round_up(size, math.lcm(8, shards)) for size in sizes)

    @property
    def largest(self) -> Shape:
        fullest = [Shape(self._rows(n), n, self._nodes[-1], self._texts) for n in self._lengths]
        return max(fullest, key=lambda shape: (shape.rows * shape.length, shape.length))

    def __call__(self, episodes: Sequence[Episode]) -> Update:
        settings = self._settings
        laid = lay_out(episodes, settings.method, self._layout, settings.loss_group)
        groups: list[list[LaidOut]] = []
        for episode in sorted(laid, key=lambda one: -one.tokens):
            if roomy := next((group for group in groups if self._fits([*group, episode])), None):
                roomy.append(episode)
            else:
                groups.append([episode])
        batches = [build_batch(group, self._shape(group)) for group in groups]
        return Update(laid, batches, round(sum(one.weight * one.nodes for one in laid)))

    def alike(self, episodes: Sequence[Episode]) -> Update:
        """A batch for each episode, all of one shape."""
        laid = lay_out(episodes, self._settings.method, self._layout, 1)
        shapes = [self._shape([one]) for one in laid]
        rows, length, nodes = np.max([shape[:3] for shape in shapes], 0).tolist()
        shape = Shape(rows, length, nodes, self._texts)
        return Update(laid, [build_batch([one], shape) for one in laid], len(laid))

    @property
    def _lengths(self) -> list[int]:
        return sorted({min(_SHORTEST_ROW << doubled, self._longest) for doubled in range(7)})

    def _rows(self, length: int) -> int:
        """In a full micro-batch."""
        budget = self._tokens // length * self._shards
        most = self._segments * self._settings.count
        return _round_up(np.clip(budget, self._segments, most), self._shards)

    def _needs(self, episodes: Sequence[LaidOut]) -> Shape:
        sizes = [len(segment) for episode in episodes for segment in episode.segments]
        length = next(length for length in self._lengths if length >= max(sizes))
        nodes = sum(one.nodes for one in episodes)
        return Shape(rows_needed(sizes, length), length, nodes, self._texts)

    def _fits(self, episodes: Sequence[LaidOut]) -> bool:
        needs = self._needs(episodes)
        return needs.rows <= self._rows(needs.length) and needs.nodes <= self._nodes[-1]

    def _shape(self, episodes: Sequence[LaidOut]) -> Shape:
        """The smallest that holds these episodes."""
        needs, steps = self._needs(episodes), self._batching.row_sizes
        full = self._rows(needs.length)
        rows = [_round_up(full * (n + 1) / steps, self._shards) for n in range(steps)]
        return needs._replace(
            rows=next(count for count in rows if count >= needs.rows),
            nodes=next(count for count in self._nodes if count >= needs.nodes),
        )
