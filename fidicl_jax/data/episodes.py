"""Draws episodes from a token store, each a pure function of (seed, step, slot)."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from itertools import islice

import numpy as np
from jaxtyping import Int

from fidicl_jax.data.examples import Answer, Episode, Example
from fidicl_jax.data.perturbations import arbitrary_words, symbol_tune
from fidicl_jax.data.store import Selection, Store, StoredTask
from fidicl_jax.data.token_file import TokenFile
from fidicl_jax.errors import InputError, unknown

RATES = ("mixture", "uniform", "capped-size")


def capped_size(rows: int) -> float:
    """tasksource's rule: small tasks count double, and none counts more than 64,000."""
    return min(2 * rows, 64_000)


def _rates(selection: Selection, rule: str | Mapping[str, float]) -> list[float]:
    names = [task.name for task in selection.tasks]
    if not isinstance(rule, str):
        if strangers := rule.keys() - set(names):
            raise unknown("task", min(strangers), names)
        return [rule.get(name, 0.0) for name in names]
    if rule == "capped-size":
        return [capped_size(task.splits["train"].source_rows) for task in selection.tasks]
    if rule not in RATES:
        raise unknown("rate rule", rule, RATES)
    return [1.0] * len(names) if rule == "uniform" else selection.rates


class Sampler:
    """`rates` is one of RATES, or a rate for each task. There is no state to checkpoint."""

    def __init__(
        self,
        store: Store,
        mixture: str,
        *,
        shots: int,
        queries: int,
        seed: int,
        rates: str | Mapping[str, float] = "mixture",
    ) -> None:
        selection = store.select(mixture)
        self.store, self.tasks = store, selection.tasks
        self.shots, self.queries, self.seed = shots, queries, seed
        self._file = cache(lambda index: store.open(self.tasks[index], "train"))
        for task in self.tasks:
            if "train" not in task.splits or task.splits["train"].rows < shots + queries:
                raise self._too_few(task)
        weights = np.array(_rates(selection, rates), float)
        if not (weights >= 0).all() or not 0 < weights.sum() < np.inf:
            raise InputError(f"the rates of {mixture} must be zero or more, and not all zero")
        self._edges = np.cumsum(weights / weights.sum())

    def episode(self, step: int, slot: int = 0) -> Episode:
        rng = np.random.default_rng([self.seed, step, slot])
        index = int(self._edges.searchsorted(rng.random() * self._edges[-1], "right"))
        task, file, count = self.tasks[index], self._file(index), self.shots + self.queries
        order = (
            self._half_one_label(file, rng) if task.symbols else _shuffled(len(file), count, rng)
        )
        examples = list(islice(distinct(map(file.__getitem__, order)), count))
        if len(examples) < count:
            raise self._too_few(task)
        if not task.symbols:
            return Episode(task.name, examples[: self.shots], examples[self.shots :])
        halves = examples[: self.shots], examples[self.shots :]
        episode = Episode(
            task.name, *([half[i] for i in rng.permutation(len(half))] for half in halves)
        )
        return symbol_tune(episode, examples[0].target, self._words, rng)

    def _half_one_label(self, file: TokenFile, rng: np.random.Generator) -> list[int]:
        """Rows with and without one label, in turn for as long as both last."""
        has = file.gold == file.gold[rng.integers(len(file))]
        count = 4 * (self.shots + self.queries)  # with spares, as some may be duplicates
        sides = [_sample(np.flatnonzero(side), count, rng) for side in (has, ~has)]
        turns = np.concatenate([np.arange(len(side)) for side in sides])
        return np.concatenate(sides)[np.argsort(turns, kind="stable")].tolist()

    @cached_property
    def _words(self) -> list[Answer]:
        return arbitrary_words(self.store.tokenizer)

    def _too_few(self, task: StoredTask) -> InputError:
        return InputError(
            f"{task.name} has fewer than {self.shots + self.queries} different training rows; "
            "use fewer shots or queries, or leave it out"
        )


def distinct(examples: Iterable[Example]) -> Iterator[Example]:
    """Data sets repeat rows, and a repeat among the shots would give a query's answer away."""
    inputs, rows = set(), set()
    for example in examples:
        if (text := example.identity) not in inputs and example.row not in rows:
            inputs.add(text)
            rows.add(example.row)
            yield example


def _sample(
    values: Int[np.ndarray, " values"], count: int, rng: np.random.Generator
) -> Int[np.ndarray, " count"]:
    return rng.choice(values, min(count, len(values)), replace=False)


def _shuffled(size: int, count: int, rng: np.random.Generator) -> Iterator[int]:
    """Random rows. The whole file is shuffled only if the first few hold too many repeats."""
    yield from rng.choice(size, min(size, 2 * count), replace=False).tolist()
    yield from rng.permutation(size).tolist()
