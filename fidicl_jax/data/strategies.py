"""The four ways to make an episode of one task's rows. All their randomness comes from `rng`."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool
from numpy.random import Generator

from fidicl_jax.data.examples import Answer, Episode, Example
from fidicl_jax.data.few_shot import FewShot, Sample
from fidicl_jax.data.perturbations import rename_classes, symbol_tune
from fidicl_jax.data.token_file import TokenFile
from fidicl_jax.errors import InputError


class TaskRows(NamedTuple):
    """A task's training examples, and how many of them an episode takes."""

    name: str
    file: TokenFile
    shots: int
    queries: int

    @property
    def size(self) -> int:
        return self.shots + self.queries

    def take(self, order: Iterable[int]) -> Episode | None:
        """Returns the first distinct examples in `order`, or None if there are too few."""
        examples = list(islice(distinct(map(self.file.__getitem__, order)), self.size))
        episode = Episode(self.name, examples[: self.shots], examples[self.shots :])
        return episode if len(examples) == self.size else None

    def in_turn(self, groups: Sequence[Bool[np.ndarray, " rows"]], rng: Generator) -> list[int]:
        """Returns random rows of each group, in turn for as long as they last."""
        count = 4 * self.size  # with spares, as some may be duplicates
        drawn = [
            rng.choice(rows, min(count, len(rows)), replace=False)
            for rows in map(np.flatnonzero, groups)
        ]
        turns = np.concatenate([np.arange(len(rows)) for rows in drawn])
        return np.concatenate(drawn)[np.argsort(turns, kind="stable")].tolist()


def random_rows(task: TaskRows, rng: Generator) -> Episode:
    """Draws the shots and queries uniformly."""

    def order() -> Iterator[int]:
        # The whole file is shuffled only if the first few rows hold too many repeats.
        rows = len(task.file)
        yield from rng.choice(rows, min(rows, 2 * task.size), replace=False).tolist()
        yield from rng.permutation(rows).tolist()

    if episode := task.take(order()):
        return episode
    raise too_few([task])


def two_symbols(task: TaskRows, words: Sequence[Answer], rng: Generator) -> Episode:
    """Draws half of the rows from one class, and names it and the rest by two random words."""
    chosen = task.file.gold == task.file.gold[rng.integers(len(task.file))]
    if episode := task.take(task.in_turn([chosen, ~chosen], rng)):
        label = (episode.supports or episode.queries)[0].target
        return symbol_tune(_shuffled(episode, rng), label, words, rng)
    raise too_few([task])


def renamed_classes(task: TaskRows, most: int, words: Sequence[Answer], rng: Generator) -> Episode:
    """Draws evenly from two to `most` of the task's classes, and gives them new names."""
    gold = task.file.gold
    labels = rng.permutation(np.unique(gold[gold >= 0]))
    wanted = rng.integers(2, min(most, task.shots, len(labels)) + 1)
    for size in range(wanted, len(labels) + 1):  # more classes, if these have too few rows
        if episode := task.take(task.in_turn([gold == label for label in labels[:size]], rng)):
            return rename_classes(_shuffled(episode, rng), words, rng)
    raise too_few([task])


def from_samples(
    task: TaskRows, few_shot: FewShot, samples: Sequence[Sample], rng: Generator
) -> Episode:
    """Draws from one of the task's fixed few-shot samples."""
    sample = samples[int(rng.integers(len(samples)))]
    halves = few_shot.draw(sample, task.shots, task.queries, rng)
    return Episode(task.name, *([task.file[row] for row in rows] for rows in halves))


def distinct(examples: Iterable[Example]) -> Iterator[Example]:
    """Drops repeated inputs and source rows, since one among the shots gives a query away."""
    inputs, rows = set(), set()
    for example in examples:
        if (text := example.identity) not in inputs and example.row not in rows:
            inputs.add(text)
            rows.add(example.row)
            yield example


def too_few(tasks: Sequence[TaskRows]) -> InputError:
    """Returns the error for tasks whose rows do not fill an episode."""
    first, *others = tasks
    more = f" (as do {', '.join(task.name for task in others)})" if others else ""
    return InputError(
        f"{first.name} has fewer than {first.size} different training rows{more}; "
        "use fewer shots or queries, or leave it out with Episodes.exclude"
    )


def _shuffled(episode: Episode, rng: Generator) -> Episode:
    halves = episode.supports, episode.queries
    return Episode(
        episode.task, *([half[i] for i in rng.permutation(len(half))] for half in halves)
    )
