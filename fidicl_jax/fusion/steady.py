"""For a service: batches in so few shapes that all of them can be compiled ahead."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import product

import numpy as np

from fidicl_jax.fusion.core import Memory
from fidicl_jax.fusion.engine import Encoded, Engine
from fidicl_jax.fusion.layout import Pass
from fidicl_jax.fusion.planner import FewShapesPlanner, Planner
from fidicl_jax.fusion.selection import Pool
from fidicl_jax.io.progress import track

_LEAST_NODES = 128  # of a full batch; fewer do not repay reading the decoder's weights


@dataclass(frozen=True, kw_only=True)
class SteadyPlanner(FewShapesPlanner):
    """Pads every batch to one of the listed encoder lengths, query widths and trie sizes."""

    lengths: Sequence[int]
    widths: Sequence[int]
    nodes: Mapping[int, int]  # by a pass's `num_probes`

    def pool_tokens(self, packed: int) -> int:
        # Rows are over half full, but for those of the last batch.
        batch = max(self.row_counts(length)[0] * length for length in self.lengths)
        return max(2 * (self._window_tokens + self.widths[-1]) + batch, packed)

    def row_counts(self, length: int) -> list[int]:
        return [count * self.devices for count in self._counts(self._most_rows(length))]

    @property
    def encoder_shapes(self) -> list[tuple[int, int]]:
        return [(count, length) for length in self.lengths for count in self.row_counts(length)]

    def query_counts(self, width: int, nodes: int, memory_tokens: int) -> set[int]:
        return {self.devices, self.devices * self._full_queries(width, nodes, memory_tokens)}

    def max_nodes(self, memory_tokens: int) -> int:
        return Planner.max_nodes(self, memory_tokens)

    def _decoder_shape(
        self, widths: Sequence[int], start: int, nodes: int, memory_tokens: int
    ) -> tuple[int, int]:
        width = self._width(max(widths[start:]))
        counts = [self._full_queries(width, nodes, memory_tokens), 1]
        return self._cheapest(counts, len(widths) - start, self.spare // nodes), width

    def _length(self, longest: int) -> int:
        return min(length for length in self.lengths if length >= longest)

    def _width(self, widest: int) -> int:
        return min(width for width in self.widths if width >= widest)

    def _node_counts(self, sizes: Collection[int], num_probes: int) -> dict[int, int]:
        return dict.fromkeys(sizes, max(self.nodes[num_probes], *sizes))


def planner_for(old: Planner, segment: int, widest: int, nodes: Mapping[int, int]) -> SteadyPlanner:
    """Returns a planner with the limits of `old`, for segments and passes up to these lengths."""
    limits = {field.name: getattr(old, field.name) for field in fields(Planner)}
    limits["batch_nodes"] = max(old.batch_nodes, _LEAST_NODES)
    return SteadyPlanner(
        **limits,
        lengths=_ladder(64, 2, segment),
        widths=_ladder(128, 4, widest),
        nodes=nodes,
    )


def warm(engine: Engine, longest: Sequence[Pass], memories: Sequence[Memory | None]) -> None:
    """Compiles all that `engine` needs for passes no longer than these, and keeps it to that."""
    if own := getattr(engine, "warm", None):  # a decoder-only model has other programs
        return own(longest, memories)
    if isinstance(pool := memories[0], Pool):
        # Its queries' widths depend on the shots that they select, so only the longest is compiled.
        engine.decode(longest, engine.encode([pass_.segments for pass_ in longest]), pool)
        return None
    old = engine.planner
    sizes = {0 if memory is None else len(memory.shot): memory for memory in memories}
    by_kind = {pass_.num_probes: pass_ for pass_ in longest}
    # Choices that share no prefix make the largest trie, short of the size at which it is split.
    nodes = {
        num_probes: min(
            1 + sum(len(label) - 1 for label in pass_.answers),
            max(Planner.max_nodes(old, min(sizes)), *map(len, pass_.answers)),
        )
        for num_probes, pass_ in by_kind.items()
    }
    segment = max(len(segment) for pass_ in longest for segment in pass_.segments)
    widest = max(sum(map(len, pass_.segments)) for pass_ in longest)
    engine.planner = planner = planner_for(old, segment, widest, nodes)
    dry, states = engine.compiling_only(), None
    for count, length in track(
        planner.encoder_shapes, len(planner.encoder_shapes), "encoder programs"
    ):
        states = dry.encode([[np.ones(length, np.int32)]] * count).states
    assert states is not None
    shapes = [
        (count, width, pass_, memory)
        for width, pass_, (size, memory) in product(planner.widths, by_kind.values(), sizes.items())
        for count in planner.query_counts(width, nodes[pass_.num_probes], size)
    ]
    for count, width, pass_, memory in track(shapes, len(shapes), "decoder programs"):
        few = pass_._replace(answers=pass_.answers[-max(1, pass_.num_probes) :], span=(0, 0))
        dry.decode([few] * count, Encoded(states, [np.arange(width)] * count), memory)


def _ladder(size: int, factor: int, most: int) -> list[int]:
    """Returns sizes that grow by `factor`, up to `most` rounded up to a multiple of 64."""
    steps, top = [], -(-most // 64) * 64
    while size * 1.25 < top:
        steps.append(size)
        size *= factor
    return [*steps, top]
