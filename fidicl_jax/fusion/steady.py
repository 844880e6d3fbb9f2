"""For a service: batches in so few shapes that all of them can be compiled ahead."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fidicl_jax.fusion.core import Memory
from fidicl_jax.fusion.engine import Encoded, Engine
from fidicl_jax.fusion.layout import Pass
from fidicl_jax.fusion.packing import Packer
from fidicl_jax.fusion.planner import Planner

_ROWS, _QUERIES = 4, 8  # on each device, in a batch that is not the smallest
_SHORT = 256  # longer rows are a batch each
_WINDOW = 2048  # tokens


@dataclass(frozen=True, kw_only=True)
class SteadyPlanner(Planner):
    lengths: Sequence[int]
    widths: Sequence[int]
    nodes: Mapping[int, int]  # by a pass's `watched`

    def windows(self, passes: Iterable[Pass], memories: int) -> Iterator[list[Pass]]:
        window: list[Pass] = []
        tokens = 0
        for one in passes:
            window.append(one)
            if (tokens := tokens + sum(map(len, one.segments))) >= _WINDOW:
                yield window
                window, tokens = [], 0
        if window:
            yield window

    def pool_tokens(self, packed: int) -> int:
        # Rows are over half full, but for those of the last batch.
        batch = max(_ROWS * _SHORT, self.lengths[-1]) * self.devices
        return max(2 * (_WINDOW + self.widths[-1]) + batch, packed)

    def _encoder_shape(self, packer: Packer, spare: int) -> tuple[int, int]:
        length = min(length for length in self.lengths if length >= packer.longest)
        many = length <= _SHORT and packer.waiting_tokens > self.devices * length
        return self.devices * (_ROWS if many else 1), length

    def _width(self, widest: int) -> int:
        return min(width for width in self.widths if width >= widest)

    def _node_counts(self, sizes: Collection[int], watched: int) -> dict[int, int]:
        return dict.fromkeys(sizes, max(self.nodes[watched], *sizes))

    def _count(self, most: int, waiting: int, spare: int) -> int:
        return self.devices * (_QUERIES if waiting > self.devices else 1)


def warm(engine: Engine, longest: Sequence[Pass], memories: Sequence[Memory | None]) -> None:
    """Compiles all that `engine` needs for passes no longer than these, and keeps it to that."""
    old = engine.planner
    sizes = {0 if memory is None else len(memory.shot): memory for memory in memories}
    by_kind = {one.watched: one for one in longest}
    # Choices that share no prefix make the largest trie, short of the size at which it is split.
    nodes = {
        watched: min(
            1 + sum(len(label) - 1 for label in one.labels),
            max(old.max_nodes(min(sizes)), *map(len, one.labels)),
        )
        for watched, one in by_kind.items()
    }
    engine.planner = planner = SteadyPlanner(
        old.config,
        old.devices,
        old.batch_bytes,
        old.device_bytes,
        lengths=_ladder(64, 2, max(len(segment) for one in longest for segment in one.segments)),
        widths=_ladder(128, 4, max(sum(map(len, one.segments)) for one in longest)),
        nodes=nodes,
    )
    for length in planner.lengths:
        for count in {1, planner.devices + 1 if length <= _SHORT else 1}:
            pool = engine.encode([[np.ones(length, np.int32)]] * count).states
    for width in planner.widths:
        for count in (1, planner.devices + 1):
            encoded = Encoded(pool, [np.arange(width)] * count)
            for one in by_kind.values():
                few = one._replace(labels=one.labels[-max(1, one.watched) :], span=(0, 0))
                for memory in sizes.values():
                    engine.decode([few] * count, encoded, memory)


def _ladder(size: int, factor: int, most: int) -> list[int]:
    steps, top = [], -(-most // 64) * 64
    while size * 1.25 < top:
        steps.append(size)
        size *= factor
    return [*steps, top]
