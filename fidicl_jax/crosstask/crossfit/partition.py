"""Which tasks are for upstream learning, for tuning, and for the test.

`published.json` has the task names, metrics and partitions of INK-USC/CrossFit. The choice of a
registered task for each name is ours, and model-made.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np

from fidicl_jax.data.examples import Example
from fidicl_jax.data.few_shot import SEEDS, classes_of, samples
from fidicl_jax.data.metrics import METRICS
from fidicl_jax.data.store import Store, StoredTask
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.io.checked import Checked, within

PARTS = ("train", "dev", "test")
_SPARE_ROWS = 1000


class CrossFitTask(NamedTuple):
    metric: str
    task: str | None  # the registered one


_FACTS = json.loads(Path(__file__).with_name("published.json").read_text(encoding="utf-8"))
TASKS = {name: CrossFitTask(*facts) for name, facts in _FACTS["tasks"].items()}
PARTITIONS: dict[str, dict[str, list[str]]] = _FACTS["partitions"]


class Member(NamedTuple):
    """A task of a partition, as it is stored, with its metric."""

    name: str  # CrossFit's, if it was given by that
    task: StoredTask
    metric: str

    def test_rows(
        self, store: Store, limit: int | None, seeds: Sequence[int] = SEEDS
    ) -> list[Example]:
        """Returns validation rows or, failing those, training rows outside the seeds' samples."""
        has_split = "validation" in self.task.splits
        file = store.open(self.task, "validation" if has_split else self.task.few_shot_split)
        order = np.random.default_rng(0).permutation(len(file)).tolist()
        if not has_split:
            drawn = samples(self.name, file, store.tokenizer, seeds)
            taken = {row for sample in drawn for row in sample.pooled}
            if not (order := [row for row in order if row not in taken][:_SPARE_ROWS]):
                raise InputError(f"{self.name} has no validation split, and no train row to spare")
        return [file[row] for row in sorted(order[:limit])]


def registered(name: str) -> str | None:
    """Maps one of CrossFit's names to our task, or to None. Any other name is already ours."""
    return TASKS[name].task if name in TASKS else name


def default_metric(store: Store, task: StoredTask) -> str:
    file = store.open(task, "validation" if "validation" in task.splits else "train")
    if classes_of(store.open(task, task.few_shot_split), store.tokenizer):
        return "macro-f1"
    return "accuracy" if (file.gold >= 0).any() else "rouge-l"


@dataclass(frozen=True, kw_only=True)
class Partition(Checked):
    """A split of tasks: a published one by `name`, three lists, or a random split of `pool`."""

    name: str | None = None
    train: Sequence[str] = ()
    dev: Sequence[str] = ()
    test: Sequence[str] = ()
    pool: Sequence[str] = ()
    shares: Sequence[float] = (6, 1, 1)
    seed: Annotated[int, within(0, 2**32)] = 0
    metrics: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name and self.name not in PARTITIONS:
            raise unknown("partition", self.name, PARTITIONS)
        if len(self.shares) != len(PARTS) or min(self.shares) < 0 or not sum(self.shares):
            raise InputError("Partition.shares is three numbers, such as [6, 1, 1]")
        if bad := set(self.metrics.values()) - set(METRICS):
            raise unknown("metric", min(bad), METRICS)
        _check_apart({part: getattr(self, part) for part in PARTS}, "the task")

    def check_named(self) -> None:
        """Raises an `InputError` unless the tasks are named in exactly one way."""
        if sum(map(bool, (self.name, self.train or self.dev or self.test, self.pool))) != 1:
            raise InputError(
                "give one of Partition.name, Partition.pool, and lists such as Partition.train"
            )

    def names(self, part: str) -> Sequence[str]:
        """Returns the tasks that `part` may draw on. With no test tasks, dev stands in for test."""
        self.check_named()
        if part not in PARTS:
            raise unknown("part of a partition", part, PARTS)
        lists = PARTITIONS[self.name] if self.name else vars(self)
        if part == "train" and not self.pool:  # one published partition has a task on both sides
            return [name for name in lists[part] if name not in (*lists["dev"], *lists["test"])]
        return self.pool or lists[part] or (lists["dev"] if part == "test" else ())

    def missing(self, part: str) -> list[str]:
        """Returns the part's tasks that have no registered counterpart."""
        return [name for name in self.names(part) if not registered(name)]

    def absent(self, store: Store, part: str) -> list[str]:
        """Returns the part's tasks whose data was absent when the store was built."""
        sources = filter(None, map(registered, self.names(part)))
        return [name for source in sources for name in store.select(source).absent]

    def to_build(self, parts: Sequence[str]) -> list[str]:
        """Returns the registered tasks that the store needs for `parts`.

        A user's partition needs all its parts, as only built tasks show if two share a data set.
        """
        names = (name for part in (parts if self.name else PARTS) for name in self.names(part))
        return list(dict.fromkeys(filter(None, map(registered, names))))

    def members(self, store: Store, part: str) -> list[Member]:
        named = self._stored(store, part)
        if self.pool:
            # Whole data sets are dealt, so that no task has a twin in another part.
            sets = sorted({task.dataset for _, task in named})
            edges = np.round(np.cumsum(self.shares) / sum(self.shares) * len(sets)).astype(int)
            dealt = np.split(np.random.default_rng(self.seed).permutation(sets), edges[:-1])
            named = [pair for pair in named if pair[1].dataset in dealt[PARTS.index(part)]]
        elif not self.name:
            given = [each for each in PARTS if getattr(self, each)]
            sets_of = {p: [task.dataset for _, task in self._stored(store, p)] for p in given}
            _check_apart(sets_of, "the data set")
        if not named:
            raise InputError(f"the partition has no {part} task that is registered and has data")
        return [Member(name, task, self._metric(store, name, task)) for name, task in named]

    def _stored(self, store: Store, part: str) -> list[tuple[str, StoredTask]]:
        found = {
            task.name: (name if name in TASKS else task.name, task)
            for name in self.names(part)
            if (source := registered(name))
            for task in store.select(source).tasks
        }
        return list(found.values())

    def _metric(self, store: Store, name: str, task: StoredTask) -> str:
        published = TASKS[name].metric if name in TASKS else None
        return self.metrics.get(name) or published or default_metric(store, task)


def _check_apart(parts: Mapping[str, Sequence[str]], what: str) -> None:
    for (first, names), (other, others) in combinations(parts.items(), 2):
        if shared := set(names) & set(others):
            raise InputError(f"{what} {min(shared)} is in both Partition.{first} and .{other}")
