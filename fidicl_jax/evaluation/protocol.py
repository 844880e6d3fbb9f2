"""What the paper's protocol measures: which shots, which queries, and which cells."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Annotated

from fidicl_jax.data import paper
from fidicl_jax.data.perturbations import PERTURBATIONS
from fidicl_jax.data.store import ANY_SEED, StoredTask
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.fusion.methods import ZERO_SHOT
from fidicl_jax.fusion.planner import MAX_SHOTS
from fidicl_jax.io.checked import Checked, within
from fidicl_jax.results.folder import OTHER_TASK, Cell

PUBLISHED, TRAIN = "published", "train"
VALIDATION, TEST = "validation", "test"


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
    split: str = VALIDATION  # of the queries
    # For a task with no choices, whose answers are generated:
    beams: Annotated[int, within(1, 64)] = 1
    max_new_tokens: Annotated[int, within(1, 1024)] = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("tasks", "shots", "seeds", "perturbations"):
            if not getattr(self, name):
                raise InputError(f"the list of {name} is empty")
        if self.pool not in (PUBLISHED, TRAIN):
            raise unknown("pool", self.pool, (PUBLISHED, TRAIN))
        if self.split not in (VALIDATION, TEST):
            raise unknown("split", self.split, (VALIDATION, TEST))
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
            sets = {} if draws_from_train(task) else task.support_sets or {}
            single_set = any(ANY_SEED in by_seed for by_seed in sets.values())
            settings = product(self.shots, [0] if single_set else self.seeds, self.perturbations)
            for setting in dict.fromkeys(settings):
                yield Cell(task.dataset, task.template, fusion, *setting)


def draws_from_train(task: StoredTask) -> bool:
    """A task with published shots has its train split only in the store of `Protocol.pool`."""
    return bool(task.support_sets) and TRAIN in task.splits
