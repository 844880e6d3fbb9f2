"""Reads a seqio task that someone else defined, as text."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

import seqio

from fidicl_jax.errors import InputError
from fidicl_jax.io.identity import key_of
from fidicl_jax.tasks.rows import RawRow
from fidicl_jax.tasks.source import Text, TextSource

# Only for preprocessors that ask; features are not trimmed.
_LENGTHS = {"inputs": 1024, "targets": 256}


class _StreamedSplit:
    """Streams a split. Its code could do anything, so only a pass tells its size and version."""

    def __init__(self, task: seqio.Task, split: str) -> None:
        self.task, self.split = task, split
        self.count, self.version = 0, ""
        for row in self:
            self.count, self.version = self.count + 1, key_of(self.version, row)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[RawRow]:
        dataset = self.task.get_dataset(
            _LENGTHS, self.split, shuffle=False, seed=0, trim_output_features=False
        )
        for example in dataset.as_numpy_iterator():
            choices = [choice.decode().strip() for choice in example.get("answer_choices", ())]
            yield {name: self._text(example, name) for name in _LENGTHS} | {"choices": choices}

    def _text(self, example: dict[str, Any], name: str) -> str:
        """Returns a feature as text, since the task's vocabulary need not be the model's."""
        if isinstance(text := example.get(f"{name}_pretokenized"), bytes):
            return text.decode().strip()
        return self.task.output_features[name].vocabulary.decode(example[name].tolist()).strip()


class ForeignSource(TextSource):
    def __init__(self, task: seqio.Task) -> None:
        splits = [split for split in ("train", "validation") if split in task.splits]
        if not splits or not _LENGTHS.keys() <= task.output_features.keys():
            raise InputError(f"{task.name} needs inputs, targets and a train or validation split")
        super().__init__(task.name, "seqio", splits=splits)
        self._task = task
        self._rows: dict[str, _StreamedSplit] = {}

    def version(self, split: str) -> str:
        return self.rows(split).version

    def rows(self, split: str) -> _StreamedSplit:
        if split not in self._rows:
            self._rows[split] = _StreamedSplit(self._task, split)
        return self._rows[split]

    def render(self, row: RawRow, rng: Random) -> Sequence[Text]:
        return [Text(row["inputs"], row["targets"], row["choices"])]
