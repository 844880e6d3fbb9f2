"""CrossFit's few-shot samples of a task (Ye et al., 2021), and batches drawn from them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fidicl_jax.data.examples import Answer
from fidicl_jax.data.token_file import TokenFile
from fidicl_jax.errors import InputError
from fidicl_jax.model.tokenizer import Tokenizer

SEEDS = (13, 21, 42, 87, 100)
_PER_CLASS, _OTHERWISE = 16, 32
_MOST_CLASSES, _ROWS_A_CLASS = 200, 8


class Sample(NamedTuple):
    """One few-shot sample, as indices into the task's token file."""

    train: list[int]
    dev: list[int]

    @property
    def pooled(self) -> list[int]:
        return self.train + self.dev


def are_letters(choices: Iterable[Answer], tokenizer: Tokenizer) -> bool:
    return all(re.fullmatch("[A-Z]", tokenizer.decode(choice)) for choice in choices)


def classes_of(file: TokenFile, tokenizer: Tokenizer) -> list[Answer] | None:
    """Returns each row's target if those are a few recurring labels, other than option letters."""
    if (file.gold < 0).mean() > 0.5:
        return None
    targets = [example.target for example in file]
    few = len(labels := set(targets)) <= min(_MOST_CLASSES, len(file) // _ROWS_A_CLASS)
    return targets if few and not are_letters(labels, tokenizer) else None


def samples(name: str, file: TokenFile, tokenizer: Tokenizer, seeds: Sequence[int]) -> list[Sample]:
    """Returns a sample for each seed: 16 rows a class, or 32 rows, and as many for dev."""
    classes = classes_of(file, tokenizer)
    size, found = _PER_CLASS if classes else _OTHERWISE, []
    for seed in seeds:
        groups: dict[Answer, list[int]] = {}
        for row in np.random.RandomState(seed).permutation(len(file)).tolist():
            groups.setdefault(classes[row] if classes else (), []).append(row)
        train, dev = (
            [row for rows in groups.values() for row in rows[start : start + size]]
            for start in (0, size)
        )
        if not dev:
            raise InputError(f"{name} has {len(file)} training rows, too few for a dev sample")
        found.append(Sample(train, dev))
    return found


@dataclass(frozen=True)
class FewShot:
    """An episode's shots are from a sample's train rows, and its queries from its dev rows."""

    seeds: Sequence[int] = SEEDS
    pooled: bool = False  # both are from both
    by_rows: bool = False  # a task is drawn as often as its samples have rows

    def draw(
        self, sample: Sample, shots: int, queries: int, rng: np.random.Generator
    ) -> tuple[list[int], list[int]]:
        """Returns the indices of an episode's shots and queries."""

        def some(rows: list[int], count: int) -> list[int]:
            return rng.choice(rows, count, replace=len(rows) < count).tolist()

        if not self.pooled:
            return some(sample.train, shots), some(sample.dev, queries)
        rows = some(sample.pooled, shots + queries)
        return rows[:shots], rows[shots:]
