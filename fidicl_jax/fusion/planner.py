"""Sizes batches in bytes, in a few fixed shapes, and states the engine's limits."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
import psutil
from jax.sharding import Mesh

from fidicl_jax.data.examples import Ids
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.core import Rows
from fidicl_jax.fusion.layout import Arrangement, Pass
from fidicl_jax.fusion.packing import Packer, Queries, bucket, stack_queries
from fidicl_jax.fusion.trie import Trie, build_tries
from fidicl_jax.model import runtime, sharding
from fidicl_jax.model.attention import block_size
from fidicl_jax.model.config import T5Config

MAX_SHOTS = 10_000
MAX_CHOICES = 10_000
MAX_SEQUENCE = 32_768  # tokens encoded together; attention's time grows with the square

_LENGTH_STEP = 128
_MAX_NODES = 256  # in one trie; the decoder's self-attention is dense
_CPU_TOKENS = 4096  # a batch's bytes are those of so many
_CORE_TOKENS = 512  # repay reading the weights; more would only fall out of the caches
_ROW_LENGTHS = (32, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512)
_WELL_FILLED = 0.96
_WINDOW_BATCHES = 6
_WINDOW_PASSES = 1024


def _token_bytes(config: T5Config, length: int) -> int:
    logits = config.num_heads * block_size(length, length)
    return 4 * (2 * config.d_ff + 2 * config.d_model + 2 * config.d_heads + 2 * logits)


class DecoderBatch(NamedTuple):
    queries: Queries
    passes: list[int]  # for each real row of `queries`
    tries: list[Trie]


@dataclass(frozen=True)
class Planner:
    config: T5Config
    devices: int  # that a batch is split over
    batch_bytes: int  # of activations, on each device
    device_bytes: int
    batch_tokens: int = 1 << 30  # of the encoder, on each device
    step: int = _LENGTH_STEP  # of lengths: an accelerator's tile
    spare: int = 1024  # positions of padding that cost no more than another batch would

    @classmethod
    def for_mesh(cls, config: T5Config, mesh: Mesh) -> "Planner":
        shards = sharding.batch_shards(mesh)
        if limit := runtime.accelerator_bytes(mesh.local_devices[0]):
            return cls(config, shards, limit // 16, limit)
        batch_bytes = _CPU_TOKENS * _token_bytes(config, _LENGTH_STEP)
        # Several processes must plan alike, whatever cores each has.
        cores = runtime.cores() if jax.process_count() == 1 else 2
        memory, tokens = psutil.virtual_memory().total, _CORE_TOKENS * cores
        # Reading the weights takes as long as some 32 positions, and a dispatch as a GFLOP.
        spare = 32 + 10**9 // (2 * config.encoder_layers * config.layer_weights)
        return cls(config, shards, batch_bytes, memory, tokens, 32, spare)

    def check(self, arrangement: Arrangement, itemsize: int) -> None:
        """Refuses shots that this method cannot hold, before anything is allocated for them."""
        name, config = arrangement.method.name, self.config
        query = arrangement.layout.query_input + 1
        longest = max(len(prefix) for group in arrangement.prefixes for prefix in group) + query
        if longest > MAX_SEQUENCE:
            raise InputError(
                f"{name} would encode up to {longest:,} tokens as one sequence, and the limit is "
                f"{MAX_SEQUENCE:,}; use fewer shots, or fid"
            )
        cached = sum(self.memory_tokens(sum(map(len, shots))) for shots in arrangement.cached)
        own = max(sum(len(prefix) + query for prefix in group) for group in arrangement.prefixes)
        needed = cached * 2 * config.decoder_layers * config.d_heads * itemsize
        needed += own * self._state_bytes * self.devices
        if needed > self.device_bytes // 2:
            raise InputError(
                f"{name} needs {needed / 1e9:.1f} GB for these shots, and the limit is half of the "
                f"device's {self.device_bytes / 1e9:.1f} GB; use fewer shots"
            )

    def windows(self, passes: Iterable[Pass], memories: int) -> Iterator[list[Pass]]:
        """Runs of passes, each a few batches of work: all that is sorted or held at once."""
        budget = _WINDOW_BATCHES * self.batch_bytes * self.devices
        window: list[Pass] = []
        work = 0
        for one in passes:
            window.append(one)
            work += sum(map(len, one.segments)) * _token_bytes(self.config, _LENGTH_STEP)
            work += sum(map(len, one.labels)) * memories * self._node_bytes(0) // 4
            if work >= budget or len(window) >= _WINDOW_PASSES * self.devices:
                yield window
                window, work = [], 0
        if window:
            yield window

    def encoder_batches(self, packer: Packer) -> Iterator[Rows]:
        spare = self.spare * self.devices + packer.waiting_tokens // 100
        while packer.longest:
            yield packer.take(*self._encoder_shape(packer, spare))

    def memory_tokens(self, tokens: int) -> int:
        return bucket(tokens, self.step, 3)

    def pool_tokens(self, packed: int) -> int:
        """The size of the array that holds a window's encoder states."""
        return bucket(packed, 2048)

    def max_nodes(self, memory_tokens: int) -> int:
        return int(np.clip(self.batch_bytes // self._node_bytes(memory_tokens), 8, _MAX_NODES))

    def decoder_batches(
        self, passes: Sequence[Pass], tokens: Sequence[Ids], memory_tokens: int
    ) -> Iterator[DecoderBatch]:
        """A pass with many choices takes several rows, which all read the same states."""
        max_nodes = self.max_nodes(memory_tokens)
        rows = [
            (index, trie)
            for index, one in enumerate(passes)
            for trie in build_tries(one.labels, max_nodes)
        ]
        nodes_for = self._node_counts({trie.size for _, trie in rows}, passes[0].watched)
        rows.sort(key=lambda row: (nodes_for[row[1].size], len(tokens[row[0]])), reverse=True)
        while rows:
            nodes = nodes_for[rows[0][1].size]
            widest = self._width(max(len(tokens[index]) for index, _ in rows))
            row_bytes = (
                nodes * self._node_bytes(memory_tokens + widest) + widest * self._state_bytes
            )
            count = self._count(self.batch_bytes // row_bytes, len(rows), self.spare // nodes)
            taken, rows = rows[:count], rows[count:]
            indices, tries = [index for index, _ in taken], [trie for _, trie in taken]
            own = [tokens[index] for index in indices]
            width = self._width(max(map(len, own)))
            yield DecoderBatch(stack_queries(own, tries, count, width, nodes), indices, tries)

    def generation_batches(
        self, widths: Sequence[int], passes: int, memories: int, beams: int, length: int
    ) -> Iterator[tuple[list[int], int, int]]:
        """Queries by their index, with the count and the width that they are padded to."""
        config = self.config
        waiting = sorted(range(len(widths)), key=lambda index: -widths[index])
        cached = 8 * config.decoder_layers * config.d_heads  # bytes for a token
        while waiting:
            width = self._width(widths[waiting[0]])
            growing = memories * beams * (2 * length * cached + 16 * config.vocab_size)
            row_bytes = passes * (width * cached + growing)
            if row_bytes > self.device_bytes // 4:
                raise InputError(
                    f"generating for one query would need {row_bytes / 1e9:.1f} GB; "
                    "use fewer shots, beams or tokens"
                )
            # Every step reads all the weights, so batches are larger than in scoring.
            most = 4 * self.batch_bytes // row_bytes
            count = self._count(most, len(waiting), self.spare // (passes * memories * beams))
            yield waiting[:count], count, width
            del waiting[:count]

    def _encoder_shape(self, packer: Packer, spare: int) -> tuple[int, int]:
        """The usual one, unless it wastes much: each new shape has to be compiled."""
        config, longest = self.config, packer.longest
        usual = bucket(longest, _LENGTH_STEP, 4)
        others = [n for n in _ROW_LENGTHS if n >= longest and n % self.step == 0]
        costs: dict[tuple[int, int], float] = {}
        for length in (usual, *others):
            fitting = self.batch_bytes // (length * _token_bytes(config, length))
            most = max(1, min(fitting, self.batch_tokens // length))
            fills = packer.trial(most * self.devices, length)
            count = self._count(most, len(fills), spare // length)
            tokens, places = sum(fills[:count]), count * length
            if not costs and tokens >= min(_WELL_FILLED * places, places - self.spare):
                return count, length
            attention = 2 * config.d_heads * length / config.layer_weights
            costs[count, length] = (places * (1 + attention) + self.spare) / tokens
        return min(costs, key=costs.__getitem__)

    def _width(self, widest: int) -> int:
        return bucket(max(widest, min(self.spare, _LENGTH_STEP)), self.step, 3)

    def _node_counts(self, sizes: Collection[int], watched: int) -> dict[int, int]:
        # A fixed set of labels needs no padding to keep its shapes few.
        return {size: size if len(sizes) <= 4 else bucket(size, 8) for size in sizes}

    def _count(self, most: int, waiting: int, spare: int) -> int:
        """Rows in the next batch: a power of two a device, of which `spare` may be empty."""
        each = 1 << max(0, most.bit_length() - 1)
        while each > 1 and each * self.devices > waiting + spare:
            each //= 2
        return each * self.devices

    def _node_bytes(self, keys: int) -> int:
        return 4 * (self.config.vocab_size + 2 * self.config.num_heads * keys)

    @property
    def _state_bytes(self) -> int:
        """A token that the decoder reads: its state, and one layer's keys or values."""
        return 4 * (self.config.d_model + self.config.d_heads)
