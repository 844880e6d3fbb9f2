"""The seqio data source behind all our tasks: raw rows, capped, then rendered as text."""

import abc
import random
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextvars import copy_context
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
import seqio
import tensorflow as tf

from fidicl_jax.data.store import SupportSets
from fidicl_jax.errors import InputError
from fidicl_jax.tasks.hub import Cost, HubSet
from fidicl_jax.tasks.parquet import ParquetRows
from fidicl_jax.tasks.rows import RawRow, RawRows

_CAP_SEED = 42
_SIGNATURE = {
    "inputs": tf.TensorSpec([], tf.string),
    "targets": tf.TensorSpec([], tf.string),
    "answer_choices": tf.TensorSpec([None], tf.string),
    "row": tf.TensorSpec([], tf.int64),
}


class Text(NamedTuple):
    """A rendered example. If there are choices, the target is normally one of them."""

    input: str
    target: str
    choices: Sequence[str] = ()


class TextSource(seqio.DataSource):
    """Subclasses give `version`, `rows` and `render`, and read no data until one is called.

    `dataset` and `template` name the task in results. `caps` bounds a split's rows. With
    `symbols`, episodes replace the labels by arbitrary words, so inputs must not name them.
    """

    built_in = False  # so that its name alone says how its rows are rendered
    metrics: Sequence[str] = ()  # the default is accuracy or, with no choices, that of generation

    def __init__(
        self,
        dataset: str,
        template: str,
        *,
        splits: Sequence[str] = ("train", "validation"),
        caps: Mapping[str, int] = {},
        symbols: bool = False,
    ) -> None:
        super().__init__(splits)
        self.dataset, self.template, self.caps, self.symbols = dataset, template, caps, symbols
        self.sizes: dict[str, int] = {}  # filled by a build, which spares a second load

    @abc.abstractmethod
    def version(self, split: str) -> str:
        """Returns text that changes whenever the split's examples may. It may raise `Absent`."""

    @abc.abstractmethod
    def rows(self, split: str) -> RawRows:
        """Returns the split's raw rows. It may raise `Absent`."""

    @abc.abstractmethod
    def render(self, row: RawRow, rng: random.Random) -> Sequence[Text]:
        """Returns a row's examples, or none to skip it. `rng` is seeded by the row's number."""

    def is_mirrored(self) -> bool:
        """Whether the mirror holds the task, judged without opening a file."""
        return False

    def own_files(self) -> Sequence[Path] | None:
        """Returns the files that it reads outside the mirror, or None if they are not known."""
        return () if self.built_in else None

    def on_hub(self, split: str) -> Sequence[HubSet]:
        """Returns the Hub data sets that the split is read from, without a request."""
        return ()

    def costs(self, split: str, cap: int | None) -> dict[Hashable, Cost]:
        """Returns the cost of building the split. Tasks that share a download share its key."""
        return {data: data.cost() for data in self.on_hub(split)}

    def stored_splits(self) -> Sequence[str]:
        """Returns the splits that a token store holds."""
        return self.splits

    def support_sets(self) -> SupportSets | None:
        """Returns fixed sets of the `support` split's rows, or None if shots come from `train`."""
        return None

    def texts(
        self, split: str, cap: int | None = None, shard: seqio.ShardInfo | None = None
    ) -> Iterator[tuple[int, Sequence[Text]]]:
        """Yields each kept row's number and examples, in the source's order."""
        rows = self.rows(split)
        self.sizes[split] = len(rows)
        kept = self.kept(rows, split, cap)
        if shard:
            kept = kept[shard.index :: shard.num_shards]
        for number, row in select(rows, kept):
            try:
                texts = self.render(row, random.Random(f"{self.dataset} {split} {number}"))
            except InputError as error:
                raise InputError(f"row {number + 1}: {error}") from None
            yield number, texts

    def kept_count(self, count: int, split: str, cap: int | None) -> int:
        """Returns how many of `count` rows the caps leave."""
        return min(count, cap or count, self.caps.get(split, count))

    def kept(self, rows: RawRows, split: str, cap: int | None) -> Any:
        """Returns the sorted numbers of the rows that the caps leave."""
        if (keep := self.kept_count(len(rows), split, cap)) == len(rows):
            return range(keep)
        # A sample of all the rows would need every part of every file.
        pool = rows.pool(keep) if isinstance(rows, ParquetRows) else range(len(rows))
        chosen = np.sort(np.random.default_rng(_CAP_SEED).choice(len(pool), keep, replace=False))
        return chosen if isinstance(pool, range) else pool[chosen]

    @property
    def supports_arbitrary_sharding(self) -> bool:
        return True

    def list_shards(self, split: str) -> Sequence[str]:
        return [split]

    def num_input_examples(self, split: str) -> int:
        if split not in self.sizes:
            self.sizes[split] = len(self.rows(split))
        return min(self.sizes[split], self.caps.get(split, self.sizes[split]))

    def get_dataset(
        self,
        split: str = "train",
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: seqio.ShardInfo | None = None,
        **_: Any,
    ) -> tf.data.Dataset:
        self.version(split)  # a clear error now, and not one wrapped by TensorFlow later
        caller = copy_context()  # which has the mirror, and which TensorFlow's threads lack

        def generate() -> Iterator[dict[str, Any]]:
            rows, context = self.texts(split, shard=shard_info), caller.copy()
            for number, texts in iter(lambda: context.run(next, rows, None), None):
                for text in texts:
                    yield dict(zip(_SIGNATURE, (*text, number), strict=True))

        dataset = tf.data.Dataset.from_generator(generate, output_signature=_SIGNATURE)
        # Files are often sorted by label, which seqio's own small buffer would not undo.
        return dataset.shuffle(100_000, seed=seed) if shuffle else dataset


def select(rows: RawRows, kept: Sequence[int]) -> Iterator[tuple[int, RawRow]]:
    """Yields the rows with the sorted numbers `kept`, each with its number."""
    if isinstance(rows, ParquetRows):
        yield from rows.select(kept)
        return
    if isinstance(rows, datasets.Dataset):  # can skip rows without decoding them
        yield from zip(map(int, kept), rows.select(kept, keep_in_memory=True), strict=True)
        return
    numbered = enumerate(rows)
    for wanted in kept:
        yield next(pair for pair in numbered if pair[0] == wanted)
