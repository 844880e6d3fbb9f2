"""Draws episodes from a token store, each a pure function of (seed, step, slot)."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from fidicl_jax.data import strategies
from fidicl_jax.data.examples import Episode
from fidicl_jax.data.few_shot import FewShot, are_letters, samples
from fidicl_jax.data.perturbations import arbitrary_words
from fidicl_jax.data.store import Store, StoredTask
from fidicl_jax.data.strategies import TaskRows
from fidicl_jax.data.token_file import TokenFile
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.io.identity import key_of
from fidicl_jax.model.tokenizer import Tokenizer

RATES = ("mixture", "uniform", "size", "capped-size")


def capped_size(rows: int) -> float:
    """Returns tasksource's rate for a task: twice its rows, and at most 64,000."""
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


def _shares(weights: ArrayLike, what: str) -> Float[np.ndarray, " weights"]:
    values = np.array(weights, float)
    if not (values >= 0).all() or not 0 < values.sum() < np.inf:
        raise InputError(f"the rates of {what} must be zero or more, and not all zero")
    return values / values.sum()


def _has_classes(file: TokenFile, tokenizer: Tokenizer) -> bool:
    """Whether the rows share their choices. Multiple-choice options, even as letters, do not."""
    (choices, *others) = {file[row].choices for row in range(0, len(file), 1 + len(file) // 64)}
    lettered = are_letters(choices, tokenizer)
    return not (others or lettered) and len(np.unique(file.gold[file.gold >= 0])) > 1


class Sampler:
    """Picks each episode's task, and has one of `strategies` draw its rows. It has no state.

    Args:
        mixture: a task or a mixture in the store, or several with their shares.
        rates: how to weigh a mixture's tasks: one of RATES, or a rate for each task.
        exclude: tasks to leave out.
        symbol_tuning: the share of episodes that rename two to `classes` classes of a task.
        few_shot: keeps the episodes to a few small samples of each task.

    Attributes:
        tasks: those that can be drawn.
        chances: the probability of each.
        datasets: the data set of each, by the task's name.
        absent: how to get each data set that the store was built without.

    Raises:
        InputError: a name is unknown, or a task is damaged or has too few rows for an episode.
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
        self.tasks: list[StoredTask] = []
        self.chances: list[float] = []
        self._weigh_tasks({mixture: 1.0} if isinstance(mixture, str) else mixture, rates, exclude)
        self.datasets = {task.name: task.dataset for task in self.tasks}
        self._splits = [task.few_shot_split if few_shot else "train" for task in self.tasks]
        # Opening every file now finds a damaged or short one before the run, not hours into it.
        rows = [
            TaskRows(task.name, store.open(task, split), shots, queries)
            for task, split in zip(self.tasks, self._splits, strict=True)
        ]
        renames = symbol_tuning or (not few_shot and any(task.symbols for task in self.tasks))
        words = arbitrary_words(store.tokenizer) if renames else []

        self._strategies: list[Callable[[np.random.Generator], Episode]] = []  # one for each task
        if few_shot:
            sizes = []
            for task in rows:
                own = samples(task.name, task.file, store.tokenizer, few_shot.seeds)
                self._strategies.append(partial(strategies.from_samples, task, few_shot, own))
                sizes.append(sum(len(sample.pooled) for sample in own))
            if few_shot.by_rows:
                self.chances = _shares(np.multiply(self.chances, sizes), "the tasks").tolist()
        elif short := [task for task in rows if not task.take(range(len(task.file)))]:
            raise strategies.too_few(short)
        else:
            self._strategies = [
                partial(strategies.two_symbols, task, words)
                if stored.symbols
                else partial(strategies.random_rows, task)
                for stored, task in zip(self.tasks, rows, strict=True)
            ]
        self._edges, self._symbol_tuning = np.cumsum(self.chances), symbol_tuning
        if symbol_tuning:
            fit = [_has_classes(task.file, store.tokenizer) for task in rows]
            if not any(fit):
                raise InputError(
                    "Episodes.symbol_tuning needs a classification task: one whose rows all have "
                    "the same choices"
                )
            self._class_chances = _shares(np.multiply(self.chances, fit), "the tasks")
            self._renaming = [partial(strategies.renamed_classes, t, classes, words) for t in rows]

    @property
    def fingerprint(self) -> str:
        """A hash of everything in the store that decides the episodes."""
        drawn = zip(self.tasks, self._splits, self.chances, strict=True)
        return key_of([[t.splits[split].sha256, t.symbols, f"{p:.9g}"] for t, split, p in drawn])

    def episode(self, step: int, slot: int = 0) -> Episode:
        """Returns the episode in place `slot` of the update `step`."""
        rng = np.random.default_rng([self.seed, step, slot])
        if self._symbol_tuning and rng.random() < self._symbol_tuning:
            return self._renaming[rng.choice(len(self.tasks), p=self._class_chances)](rng)
        index = self._edges.searchsorted(rng.random() * self._edges[-1], "right")
        return self._strategies[index](rng)

    def _weigh_tasks(
        self,
        mixtures: Mapping[str, float],
        rates: str | Mapping[str, float],
        exclude: Collection[str],
    ) -> None:
        """Fills `tasks`, `chances` and `absent`."""
        selections = [self.store.select(name) for name in mixtures]
        self.absent = {name: why for found in selections for name, why in found.absent.items()}
        known = {task.name for found in selections for task in found.tasks}
        if misspelt := {*exclude, *(() if isinstance(rates, str) else rates)} - known:
            raise unknown("task", min(misspelt), known)
        shares = _shares([*mixtures.values()], "the mixtures")
        for name, share, (tasks, own, _) in zip(mixtures, shares, selections, strict=True):
            weights = [
                0.0 if task.name in exclude else _rate(task, rate, rates)
                for task, rate in zip(tasks, own, strict=True)
            ]
            for task, chance in zip(tasks, share * _shares(weights, name), strict=True):
                if chance:
                    self.tasks.append(task)
                    self.chances.append(float(chance))
