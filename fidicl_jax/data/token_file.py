"""One split of one task, as a memory-mapped Arrow file of examples."""

import bisect
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Int

from fidicl_jax.data.examples import Example

_BATCH_ROWS = 4096
_MAX_TOKENS = 1025  # one more than any layout reads, so that a cut can still be counted
_Column = Int[np.ndarray, " values"]


def write_examples(path: Path, examples: Iterable[Example], vocabulary: int) -> None:
    """Writes a token file. The same examples always give the same bytes."""
    ids = pa.list_(pa.uint16() if vocabulary <= 1 << 16 else pa.int32())
    columns = {"input": ids, "target": ids, "choices": pa.list_(ids)}
    schema = pa.schema(columns | {"gold": pa.int32(), "row": pa.int64()})
    waiting = iter(examples)
    with pa.ipc.new_file(str(path), schema) as writer:
        while batch := list(islice(waiting, _BATCH_ROWS)):
            values = [
                [example.input[:_MAX_TOKENS].tolist() for example in batch],
                [example.target[:_MAX_TOKENS] for example in batch],
                [[choice[:_MAX_TOKENS] for choice in example.choices] for example in batch],
                [-1 if example.gold is None else example.gold for example in batch],
                [example.row for example in batch],
            ]
            writer.write_batch(pa.record_batch(values, schema=schema))


class _Views(NamedTuple):
    """A record batch's buffers. Python's own views give numbers several times faster than NumPy."""

    inputs: _Column
    input_offsets: memoryview
    target_offsets: memoryview
    targets: memoryview
    list_offsets: memoryview
    choice_offsets: memoryview
    choices: memoryview
    gold: memoryview
    row: memoryview

    @classmethod
    def of(cls, batch: pa.RecordBatch) -> "_Views":
        inputs, targets, lists, gold, row = batch.columns
        arrays = [inputs.offsets, targets.offsets, targets.values, lists.offsets]
        arrays += [lists.values.offsets, lists.values.values, gold, row]
        return cls(inputs.values.to_numpy(), *(array.to_numpy().data for array in arrays))


class TokenFile:
    """A token file's examples, by index."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with pa.memory_map(str(path)) as mapped:
            reader = pa.ipc.open_file(mapped)
            self._views = [_Views.of(reader.get_batch(i)) for i in range(reader.num_record_batches)]
        self._starts = [0, *accumulate(len(views.row) for views in self._views)]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        """Pickles only the path, so that another process maps the same file."""
        return TokenFile, (self._path,)

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Example:
        batch = bisect.bisect(self._starts, index) - 1
        i = index - self._starts[batch]
        inputs, of_input, of_target, targets, lists, edges, choices, gold, row = self._views[batch]
        return Example(
            inputs[of_input[i] : of_input[i + 1]],
            tuple(targets[of_target[i] : of_target[i + 1]]),
            tuple([tuple(choices[edges[n] : edges[n + 1]]) for n in range(*lists[i : i + 2])]),
            None if gold[i] < 0 else gold[i],
            None,
            row[i],
        )

    @cached_property
    def gold(self) -> _Column:
        """Each row's gold choice, or -1 where the target is none of the choices."""
        return np.concatenate([views.gold for views in self._views])

    @cached_property
    def source_rows(self) -> _Column:
        return np.concatenate([views.row for views in self._views])
