"""What the paper's protocol measures: which shots, which queries, and which cells."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from typing import Annotated

import numpy as np

from fidicl_jax.data import paper
from fidicl_jax.data.examples import Example
from fidicl_jax.data.perturbations import PERTURBATIONS
from fidicl_jax.data.store import ANY_SEED, Store, StoredTask
from fidicl_jax.data.strategies import distinct
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.fusion.methods import ZERO_SHOT
from fidicl_jax.fusion.planner import MAX_SHOTS
from fidicl_jax.io.checked import Checked, within
from fidicl_jax.results.folder import OTHER_TASK, Cell

PUBLISHED, TRAIN = "published", "train"


@dataclass(frozen=True, kw_only=True)
class Protocol(Checked):
    """The tasks, templates, shots and seeds to evaluate. The defaults are the paper's."""

    tasks: Sequence[str] = ("meta_test_11",)
    templates: Sequence[str] = ()  # all of them
    shots: Sequence[Annotated[int, within(1, MAX_SHOTS)]] = (16,)
    seeds: Sequence[Annotated[int, within(0, 2**32)]] = paper.SEEDS
    perturbations: Sequence[str] = ("none",)
    limit: Annotated[int, within(1, 2**32)] | None = None
    keep_overlap: bool = False
    skip_absent: bool = False
    pool: str = PUBLISHED  # where a held-out task's shots come from

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("tasks", "shots", "seeds", "perturbations"):
            if not getattr(self, name):
                raise InputError(f"the list of {name} is empty")
        if self.pool not in (PUBLISHED, TRAIN):
            raise unknown("pool", self.pool, (PUBLISHED, TRAIN))
        for name in self.perturbations:
            if name not in (*PERTURBATIONS, OTHER_TASK):
                raise unknown("perturbation", str(name), [*PERTURBATIONS, OTHER_TASK])

    @property
    def task_names(self) -> list[str]:
        """The names in `tasks`, with each suite replaced by its tasks."""
        return list(
            dict.fromkeys(task for name in self.tasks for task in paper.SUITES.get(name, [name]))
        )

    def cells(self, task: StoredTask, fusion: str) -> Iterator[Cell]:
        """Yields the cells to measure for one template of a task, and one method."""
        if fusion == ZERO_SHOT.name:
            yield Cell(task.dataset, task.template, fusion, 0, 0, "none")
        elif task.support_sets != {}:
            sets = {} if _draws_from_train(task) else task.support_sets or {}
            single_set = any(ANY_SEED in by_seed for by_seed in sets.values())
            settings = product(self.shots, [0] if single_set else self.seeds, self.perturbations)
            for setting in dict.fromkeys(settings):
                yield Cell(task.dataset, task.template, fusion, *setting)


class TaskData:
    """Reads the queries and shots of one template of one task from the token store."""

    def __init__(self, store: Store, task: StoredTask) -> None:
        self.store, self.task = store, task

    def queries(self, limit: int | None) -> tuple[list[Example], int]:
        """Returns the queries that can be ranked, or a sample, and how many cannot be."""
        file = self.store.open(self.task, "validation")
        usable = np.flatnonzero(file.gold >= 0).tolist()
        skipped = self.task.splits["validation"].skipped + len(file) - len(usable)
        if limit is not None:
            # By source row, so that all templates get the same sample, and a larger one holds it.
            usable = sorted(sorted(usable, key=lambda i: _sample_rank(file.source_rows[i]))[:limit])
        return [file[index] for index in usable], skipped

    def supports(self, shots: int, seed: int) -> list[Example] | None:
        """Returns the shots for `seed`, or None if the task has no set so large.

        They come from the task's published sets if it has any, and from its train split if not.
        A smaller set is the start of a larger one.
        """
        sets = self.task.support_sets
        if sets is None or _draws_from_train(self.task):
            if "train" not in self.task.splits:
                return None
            file = self.store.open(self.task, "train")
            order = np.random.default_rng(seed).permutation(len(file)).tolist()
            found = list(islice(distinct(map(file.__getitem__, order)), shots))
        else:
            size = min((int(size) for size in sets if int(size) >= shots), default=None)
            if size is None:
                return None
            rows = sets[str(size)].get(ANY_SEED) or sets[str(size)].get(str(seed))
            if rows is None:
                seeds = ", ".join(sets[str(size)])
                raise InputError(f"{self.task.dataset} has supports for seeds {seeds}, not {seed}")
            found = [self._by_row[row] for row in rows[:shots] if row in self._by_row]
        return found if len(found) == shots else None

    @cached_property
    def _by_row(self) -> dict[int | None, Example]:
        return {shot.row: shot for shot in self.store.open(self.task, "support")}


def _draws_from_train(task: StoredTask) -> bool:
    """A task with published shots has its train split only in the store of `Protocol.pool`."""
    return bool(task.support_sets) and TRAIN in task.splits


def _sample_rank(row: int) -> bytes:
    return hashlib.blake2s(str(row).encode(), digest_size=8).digest()
