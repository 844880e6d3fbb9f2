"""Sizes batches in bytes, in a few fixed shapes, and states the engine's limits."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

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

# Where shapes are few. Under the paper's limits a query has up to 257 tokens, and a shot 328.
_ROW = 384
_WIDTHS = (128, 288)
_MEMORIES = (128, 384, 1152, 2304, 4608)
_COUNT_FACTOR = 8  # between one count of rows and the next
_FIXED_WINDOW_BATCHES = 4
# Rows are over half full, but for those of a window's last batch.
_POOL_BATCHES = 2 * _FIXED_WINDOW_BATCHES + 1
_ACCELERATOR_TOKENS = 16_384  # some 50 times those that repay reading the weights


def _token_bytes(config: T5Config, length: int) -> int:
    logits = config.num_heads * block_size(length, length)
    return 4 * (2 * config.d_ff + 2 * config.d_model + 2 * config.d_heads + 2 * logits)


def _bias_bytes(config: T5Config, length: int) -> int:
    """One block's position bias and its buckets, which all rows share."""
    return 4 * (config.num_heads + config.position_buckets) * block_size(length, length) * length


def _power_of_two(most: int) -> int:
    """The largest that is not over `most`, or 1."""
    return 1 << max(0, most.bit_length() - 1)


class DecoderBatch(NamedTuple):
    queries: Queries
    passes: list[int]  # for each real row of `queries`
    tries: list[Trie]


@dataclass(frozen=True)
class Planner:
    """Fits each batch's shape to its work. That suits one CPU device, where padding costs most."""

    # Whether the array of a window's encoder states has one size, whatever the window.
    has_fixed_pool: ClassVar[bool] = False

    config: T5Config
    devices: int  # that a batch is split over
    batch_bytes: int  # of activations, on each device
    device_bytes: int
    batch_tokens: int = 1 << 30  # of the encoder, on each device
    step: int = _LENGTH_STEP  # of lengths: an accelerator's tile
    spare: int = 1024  # positions of padding that cost no more than another batch would
    batch_nodes: int = 32  # of the decoder, on each device, where shapes are few

    @staticmethod
    def for_mesh(config: T5Config, mesh: Mesh) -> "Planner":
        shards = sharding.batch_shards(mesh)
        if limit := runtime.accelerator_bytes(mesh.local_devices[0]):
            return FewShapesPlanner.for_accelerators(config, shards, limit)
        batch_bytes = _CPU_TOKENS * _token_bytes(config, _LENGTH_STEP)
        # Several processes must plan alike, whatever cores each has.
        cores = runtime.cores() if jax.process_count() == 1 else 2
        memory, tokens = psutil.virtual_memory().total, _CORE_TOKENS * cores
        # Reading the weights takes as long as some 32 positions, and a dispatch as a GFLOP.
        spare = 32 + 10**9 // (2 * config.encoder_layers * config.layer_weights)
        if mesh.size == 1:
            return Planner(config, 1, batch_bytes, memory, tokens, 32, spare)
        return FewShapesPlanner(config, shards, batch_bytes, memory, tokens, spare=min(spare, _ROW))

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
        if arrangement.method.select or arrangement.method.memory is not None:
            # Only their states are held in full, with some working copies.
            cached = -(
                -cached * 4 * config.d_model // max(1, config.decoder_layers * config.d_heads)
            )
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
        token_bytes, most = _token_bytes(self.config, _LENGTH_STEP), self._window_tokens
        tokens = work = 0
        for one in passes:
            window.append(one)
            tokens += sum(map(len, one.segments))
            work += sum(map(len, one.answers)) * memories * self._node_bytes(0) // 4
            is_full = tokens >= most or len(window) >= _WINDOW_PASSES * self.devices
            if is_full or work + tokens * token_bytes >= budget:
                yield window
                window, tokens, work = [], 0, 0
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
            for trie in build_tries(one.answers, max_nodes)
        ]
        nodes_for = self._node_counts({trie.size for _, trie in rows}, passes[0].num_probes)
        rows.sort(key=lambda row: (nodes_for[row[1].size], len(tokens[row[0]])), reverse=True)
        widths, start = [len(tokens[index]) for index, _ in rows], 0
        while start < len(rows):
            nodes = nodes_for[rows[start][1].size]
            count, width = self._decoder_shape(widths, start, nodes, memory_tokens)
            taken, start = rows[start : start + count], start + count
            indices, tries = [index for index, _ in taken], [trie for _, trie in taken]
            own = [tokens[index] for index in indices]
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
            most = self._most_rows(length)
            fills = packer.trial(most * self.devices, length)
            count = self._count(most, len(fills), spare // length)
            tokens, places = sum(fills[:count]), count * length
            if not costs and tokens >= min(_WELL_FILLED * places, places - self.spare):
                return count, length
            attention = 2 * config.d_heads * length / config.layer_weights
            costs[count, length] = (places * (1 + attention) + self.spare) / tokens
        return min(costs, key=costs.__getitem__)

    def _decoder_shape(
        self, widths: Sequence[int], start: int, nodes: int, memory_tokens: int
    ) -> tuple[int, int]:
        """The count and the width of the batch that begins at `start` among a window's rows."""
        most = self._most_queries(self._width(max(widths[start:])), nodes, memory_tokens)
        # A lone query gets no spare rows, since its caller is waiting.
        count = self._count(most, len(widths) - start, self.spare // nodes * (len(widths) > 1))
        return count, self._width(max(widths[start : start + count]))

    def _most_rows(self, length: int) -> int:
        room = self.batch_bytes - _bias_bytes(self.config, length)
        fitting = room // (length * _token_bytes(self.config, length))
        return max(1, min(fitting, self.batch_tokens // length))

    def _most_queries(self, width: int, nodes: int, memory_tokens: int) -> int:
        row_bytes = nodes * self._node_bytes(memory_tokens + width) + width * self._state_bytes
        return self.batch_bytes // row_bytes

    @property
    def _window_tokens(self) -> float:
        return np.inf

    def _width(self, widest: int) -> int:
        return bucket(max(widest, min(self.spare, _LENGTH_STEP)), self.step, 3)

    def _node_counts(self, sizes: Collection[int], num_probes: int) -> dict[int, int]:
        # A fixed set of labels needs no padding to keep its shapes few.
        return {size: size if len(sizes) <= 4 else bucket(size, 8) for size in sizes}

    def _count(self, most: int, waiting: int, spare: int) -> int:
        """Rows in the next batch: a power of two a device, of which `spare` may be empty."""
        each = _power_of_two(most)
        while each > 1 and each * self.devices > waiting + spare:
            each //= 2
        return each * self.devices

    def _node_bytes(self, keys: int) -> int:
        return 4 * (self.config.vocab_size + 2 * self.config.num_heads * keys)

    @property
    def _state_bytes(self) -> int:
        """A token that the decoder reads: its state, and one layer's keys or values."""
        return 4 * (self.config.d_model + self.config.d_heads)


@dataclass(frozen=True)
class FewShapesPlanner(Planner):
    """For accelerators and meshes, where compiling a shape takes longer than any padding would."""

    has_fixed_pool: ClassVar[bool] = True

    @staticmethod
    def for_accelerators(config: T5Config, devices: int, device_bytes: int) -> "FewShapesPlanner":
        batch_bytes = device_bytes // 16
        # Every device holds the whole pool, which gets as many bytes as a batch.
        pooled = batch_bytes // (4 * config.d_model * _POOL_BATCHES * devices)
        tokens = min(_ACCELERATOR_TOKENS, pooled)
        # Under some 256 positions, a device takes as long as it does to read the weights. More
        # save dispatches, but a task's few hundred queries would not fill them on many devices.
        nodes = max(256, 1024 // devices)
        return FewShapesPlanner(
            config, devices, batch_bytes, device_bytes, tokens, batch_nodes=nodes
        )

    def memory_tokens(self, tokens: int) -> int:
        return next((size for size in _MEMORIES if size >= tokens), super().memory_tokens(tokens))

    def pool_tokens(self, packed: int) -> int:
        """Only very many shots, or a very long pass, need more than the least size."""
        return bucket(packed, _POOL_BATCHES * self._full_batch, 1)

    def max_nodes(self, memory_tokens: int) -> int:
        return _power_of_two(super().max_nodes(memory_tokens))

    def _encoder_shape(self, packer: Packer, spare: int) -> tuple[int, int]:
        length = self._length(packer.longest)
        most = self._most_rows(length)
        waiting = len(packer.trial(_power_of_two(most) * self.devices, length))
        return self._count(most, waiting, self.spare // length), length

    def _decoder_shape(
        self, widths: Sequence[int], start: int, nodes: int, memory_tokens: int
    ) -> tuple[int, int]:
        width = self._width(max(widths))
        each = self._full_queries(width, nodes, memory_tokens) if len(widths) > 1 else 1
        return each * self.devices, width

    def _full_queries(self, width: int, nodes: int, memory_tokens: int) -> int:
        most = self._most_queries(width, nodes, memory_tokens)
        return _power_of_two(min(most, self.batch_nodes // nodes))

    def _length(self, longest: int) -> int:
        return bucket(longest, _ROW, 3)

    def _width(self, widest: int) -> int:
        return next((width for width in _WIDTHS if width >= widest), bucket(widest, 512))

    def _node_counts(self, sizes: Collection[int], num_probes: int) -> dict[int, int]:
        return {size: bucket(size, 4, 1) for size in sizes}

    def _counts(self, most: int) -> list[int]:
        """The rows that a device may get, from the most to 1."""
        counts = [_power_of_two(most)]
        while counts[-1] > 1:
            counts.append(max(1, counts[-1] // _COUNT_FACTOR))
        return counts

    def _count(self, most: int, waiting: int, spare: int) -> int:
        return self._cheapest(self._counts(most), waiting, spare)

    def _cheapest(self, counts: Sequence[int], waiting: int, spare: int) -> int:
        """The largest batch that the rows fill, unless a larger one would be done sooner."""
        each = -(-waiting // self.devices)
        filled = max(count for count in counts if count <= each)
        larger = (count for count in counts if count >= filled)
        return self.devices * min(larger, key=lambda count: -(-each // count) * (count + spare))

    @property
    def _full_batch(self) -> int:
        """Its tokens, on all devices."""
        return self._most_rows(_ROW) * _ROW * self.devices

    @property
    def _window_tokens(self) -> int:
        return _FIXED_WINDOW_BATCHES * self._full_batch
