"""Draws episodes from a token store, each a pure function of (seed, step, slot)."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice

import numpy as np
from jaxtyping import Bool, Float, Int

from fidicl_jax.data.examples import Answer, Episode, Example
from fidicl_jax.data.few_shot import FewShot, are_letters, samples
from fidicl_jax.data.perturbations import arbitrary_words, rename_classes, symbol_tune
from fidicl_jax.data.store import Store, StoredTask
from fidicl_jax.data.token_file import TokenFile
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.io.identity import key_of

RATES = ("mixture", "uniform", "size", "capped-size")


def capped_size(rows: int) -> float:
    """tasksource's rule: small tasks count double, and none counts more than 64,000."""
    return min(2 * rows, 64_000)


def _rate(task: StoredTask, own: float, rule: str | Mapping[str, float]) -> float:
    if not isinstance(rule, str):
        return rule.get(task.name, 0.0)
    if rule not in RATES:
        raise unknown("rate rule", rule, RATES)
    if (train := task.splits.get("train")) is None:
        return 1.0  # so that it is refused by name
    sizes = {"size": train.rows, "capped-size": capped_size(train.source_rows)}
    return ({"mixture": own, "uniform": 1.0} | sizes)[rule]


def _shares(weights: Sequence[float], what: str) -> Float[np.ndarray, " weights"]:
    values = np.array(weights, float)
    if not (values >= 0).all() or not 0 < values.sum() < np.inf:
        raise InputError(f"the rates of {what} must be zero or more, and not all zero")
    return values / values.sum()


class Sampler:
    """Draws from a mixture, or from several by their shares. There is no state to checkpoint.

    `rates` weighs a mixture's tasks: one of RATES, or a rate for each task. A share of the
    episodes, `symbol_tuning`, holds two to `classes` classes of a classification task, renamed.
    With `few_shot`, episodes keep to a few small samples of each task.
    """

    def __init__(
        self,
        store: Store,
        mixture: str | Mapping[str, float],
        *,
        shots: int,
        queries: int,
        seed: int,
        rates: str | Mapping[str, float] = "mixture",
        exclude: Collection[str] = (),
        symbol_tuning: float = 0.0,
        classes: int = 4,
        few_shot: FewShot | None = None,
    ) -> None:
        self.store, self.shots, self.queries, self.seed = store, shots, queries, seed
        mixtures = {mixture: 1.0} if isinstance(mixture, str) else mixture
        selections = {name: store.select(name) for name in mixtures}
        self.absent = {name: why for one in selections.values() for name, why in one.absent.items()}
        known = {task.name for one in selections.values() for task in one.tasks}
        if strangers := {*exclude, *(() if isinstance(rates, str) else rates)} - known:
            raise unknown("task", min(strangers), known)

        self.tasks: list[StoredTask] = []
        self.chances: list[float] = []
        for name, share in zip(
            mixtures, _shares([*mixtures.values()], "the mixtures"), strict=True
        ):
            tasks, own, _ = selections[name]
            weights = [
                0.0 if task.name in exclude else _rate(task, rate, rates)
                for task, rate in zip(tasks, own, strict=True)
            ]
            for task, chance in zip(tasks, share * _shares(weights, name), strict=True):
                if chance:
                    self.tasks.append(task)
                    self.chances.append(float(chance))
        # Opening every file now finds a damaged or short one before the run, not hours into it.
        self._splits = [task.few_shot_split if few_shot else "train" for task in self.tasks]
        self._files = list(map(store.open, self.tasks, self._splits))
        self._few_shot, self._samples = few_shot, []
        if few_shot:
            for task, file in zip(self.tasks, self._files, strict=True):
                self._samples.append(samples(task.name, file, store.tokenizer, few_shot.seeds))
            if few_shot.by_rows:
                sizes = [sum(len(one.pooled) for one in of_task) for of_task in self._samples]
                self.chances = _shares(
                    np.multiply(self.chances, sizes).tolist(), "the tasks"
                ).tolist()
        self._edges = np.cumsum(self.chances)
        if not few_shot and (
            short := [
                task.name
                for task, file in zip(self.tasks, self._files, strict=True)
                if len(list(islice(distinct(file), shots + queries))) < shots + queries
            ]
        ):
            raise self._too_few(short)
        self._symbol_tuning, self._classes = symbol_tuning, classes
        if symbol_tuning:
            fit = [self._has_classes(file) for file in self._files]
            if not any(fit):
                raise InputError(
                    "Episodes.symbol_tuning needs a classification task: one whose rows all have "
                    "the same choices"
                )
            self._class_chances = _shares(np.multiply(self.chances, fit).tolist(), "the tasks")

    @property
    def fingerprint(self) -> str:
        """Of all in the store that decides the episodes."""
        drawn = zip(self.tasks, self._splits, self.chances, strict=True)
        return key_of([[t.splits[split].sha256, t.symbols, f"{p:.9g}"] for t, split, p in drawn])

    def episode(self, step: int, slot: int = 0) -> Episode:
        rng = np.random.default_rng([self.seed, step, slot])
        if self._symbol_tuning and rng.random() < self._symbol_tuning:
            return self._renamed(rng)
        index = int(self._edges.searchsorted(rng.random() * self._edges[-1], "right"))
        task, file, count = self.tasks[index], self._files[index], self.shots + self.queries
        if self._few_shot:
            sample = self._samples[index][rng.integers(len(self._few_shot.seeds))]
            halves = self._few_shot.draw(sample, self.shots, self.queries, rng)
            return Episode(task.name, *([file[row] for row in rows] for rows in halves))
        order = (
            self._half_one_label(file, rng) if task.symbols else _shuffled(len(file), count, rng)
        )
        examples = list(islice(distinct(map(file.__getitem__, order)), count))
        if len(examples) < count:
            raise self._too_few([task.name])
        if not task.symbols:
            return Episode(task.name, examples[: self.shots], examples[self.shots :])
        return symbol_tune(self._mixed(task, examples, rng), examples[0].target, self._words, rng)

    def _renamed(self, rng: np.random.Generator) -> Episode:
        index = rng.choice(len(self.tasks), p=self._class_chances)
        task, file, count = self.tasks[index], self._files[index], self.shots + self.queries
        labels = rng.permutation(np.unique(file.gold[file.gold >= 0]))
        wanted = rng.integers(2, min(self._classes, self.shots, len(labels)) + 1)
        for size in range(wanted, len(labels) + 1):  # more classes, if these have too few rows
            order = self._in_turn([file.gold == label for label in labels[:size]], rng)
            examples = list(islice(distinct(map(file.__getitem__, order)), count))
            if len(examples) == count:
                return rename_classes(self._mixed(task, examples, rng), self._words, rng)
        raise self._too_few([task.name])

    def _has_classes(self, file: TokenFile) -> bool:
        """Not multiple choice, whose options change from row to row or stand behind letters."""
        (choices, *others) = {file[row].choices for row in range(0, len(file), 1 + len(file) // 64)}
        lettered = are_letters(choices, self.store.tokenizer)
        return not (others or lettered) and len(np.unique(file.gold[file.gold >= 0])) > 1

    def _mixed(
        self, task: StoredTask, examples: list[Example], rng: np.random.Generator
    ) -> Episode:
        halves = examples[: self.shots], examples[self.shots :]
        return Episode(
            task.name, *([half[i] for i in rng.permutation(len(half))] for half in halves)
        )

    def _half_one_label(self, file: TokenFile, rng: np.random.Generator) -> list[int]:
        has = file.gold == file.gold[rng.integers(len(file))]
        return self._in_turn([has, ~has], rng)

    def _in_turn(
        self, groups: Sequence[Bool[np.ndarray, " rows"]], rng: np.random.Generator
    ) -> list[int]:
        """Random rows of each group, in turn for as long as they last."""
        count = 4 * (self.shots + self.queries)  # with spares, as some may be duplicates
        sides = [_sample(np.flatnonzero(side), count, rng) for side in groups]
        turns = np.concatenate([np.arange(len(side)) for side in sides])
        return np.concatenate(sides)[np.argsort(turns, kind="stable")].tolist()

    @cached_property
    def _words(self) -> list[Answer]:
        return arbitrary_words(self.store.tokenizer)

    def _too_few(self, names: Sequence[str]) -> InputError:
        more = f" (as do {', '.join(names[1:])})" if names[1:] else ""
        return InputError(
            f"{names[0]} has fewer than {self.shots + self.queries} different training rows{more}; "
            "use fewer shots or queries, or leave it out with Episodes.exclude"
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
