"""Scores the protocol's cells with any learners."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from fidicl_jax.data.examples import Episode, Example
from fidicl_jax.data.perturbations import perturb
from fidicl_jax.data.store import Store, StoredTask
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.evaluation.protocol import TRAIN, Protocol, TaskData
from fidicl_jax.learners.base import Learner, Scorer
from fidicl_jax.results.folder import OTHER_TASK, Cell, Result


class CellPlan:
    """Every cell that can be measured, worked out before any is, with notes on the rest."""

    def __init__(self, store: Store, protocol: Protocol, fusions: Sequence[str]) -> None:
        self.store, self.protocol = store, protocol
        selections = [store.select(name) for name in protocol.task_names]
        self.absent = {name: why for found in selections for name, why in found.absent.items()}
        if self.absent and not protocol.skip_absent:
            raise InputError(
                f"the store was built without {', '.join(self.absent)}; "
                "to go on without them, pass --skip-absent"
            )
        self.all_tasks = list({t.name: t for found in selections for t in found.tasks}.values())
        templates = {task.template for task in self.all_tasks}
        if unknown_templates := set(protocol.templates) - templates:
            raise unknown("template", min(unknown_templates), templates)
        self.tasks = [t for t in self.all_tasks if t.template in (protocol.templates or templates)]
        self._skipped: dict[str, dict[str, None]] = {}
        if protocol.pool == TRAIN:
            for task in [
                task for task in self.tasks if task.support_sets and TRAIN not in task.splits
            ]:
                self._skip("tasks with no train split to draw from", task.dataset)
                self.tasks.remove(task)
        elif any(task.support_sets and TRAIN in task.splits for task in self.tasks):
            raise InputError(f"{store.root} was built for --pool train; name the folder above it")
        self.cells: list[tuple[StoredTask, Cell]] = []
        for task in self.tasks:
            self._add(TaskData(store, task), fusions)
        if not self.cells:
            raise InputError(
                f"there is nothing to evaluate: {' '.join(self.notes) or 'no task is left'}"
            )

    @property
    def notes(self) -> list[str]:
        return [f"Skipped {what}: {', '.join(tasks)}." for what, tasks in self._skipped.items()]

    def supports(self, data: TaskData, cell: Cell) -> Sequence[Example] | None:
        """Returns the cell's shots, perturbed, or None if the task has too few."""
        if not cell.shots:
            return []
        if cell.perturbation == OTHER_TASK:
            return TaskData(self.store, self.donor(data.task)).supports(cell.shots, cell.seed)
        shots = data.supports(cell.shots, cell.seed)
        if shots is None:
            return None
        return perturb(Episode(data.task.name, shots, []), cell.perturbation, cell.seed).supports

    def wordings(self, data: TaskData, cell: Cell) -> list[list[Example]]:
        """Returns each of the cell's shots, in every template of its data set."""
        found: dict[int | None, list[Example]] = {
            s.row: [] for s in self.supports(data, cell) or ()
        }
        for task in self.all_tasks:
            if task.dataset == data.task.dataset and task.support_sets != {}:
                for shot in self.supports(TaskData(self.store, task), cell) or ():
                    found.get(shot.row, []).append(shot)
        return list(found.values())

    def _add(self, data: TaskData, fusions: Sequence[str]) -> None:
        task = data.task
        if "validation" not in task.splits:
            return self._skip("tasks with no validation split", task.dataset)
        if (self.store.open(task, "validation").gold < 0).all():
            return self._skip("templates whose choices are missing or tokenise alike", task.name)
        for fusion in fusions:
            for cell in self.protocol.cells(task, fusion):
                if self.supports(data, cell) is None:
                    self._skip(f"{cell.shots} shots, for want of so large a support set", cell.task)
                else:
                    self.cells.append((task, cell))
        return None

    def _skip(self, what: str, task: str) -> None:
        self._skipped.setdefault(what, {})[task] = None

    def donor(self, task: StoredTask) -> StoredTask:
        """Returns the task whose shots stand in for those of `task`, under `other_task`.

        It is the next of another data set with other templates: ANLI's rounds share theirs.
        """
        own = {other.template for other in self.all_tasks if other.dataset == task.dataset}
        shared = own if len(own) > 1 else set()
        after = self.all_tasks.index(task)
        for other in self.all_tasks[after:] + self.all_tasks[:after]:
            unlike = other.dataset != task.dataset and other.template not in shared
            if unlike and other.support_sets != {}:
                return other
        raise InputError(f"{OTHER_TASK} needs a task unlike {task.dataset} among the tasks")


@dataclass(frozen=True)
class Runner:
    """Fits a learner to each cell's shots, and scores the task's queries with it."""

    plan: CellPlan
    learners: Mapping[str, Learner]  # by the name in the `fusion` column
    # What was learnt from all the templates of the current data set.
    _pooled: dict[Any, Callable[[], Scorer]] = field(default_factory=dict)

    def run(self, cells: Sequence[tuple[StoredTask, Cell]]) -> Iterator[tuple[StoredTask, Result]]:
        """Yields each cell's result, in order."""
        for (task, fusion), group in groupby(cells, lambda pair: (pair[0], pair[1].fusion)):
            data, learner = TaskData(self.plan.store, task), self.learners[fusion]
            queries, skipped = data.queries(self.plan.protocol.limit)
            held = learner.hold(queries)
            for _, cell in group:
                shots = self.plan.supports(data, cell) or []
                # The scorer, and with it the support cache, is gone before the next is made.
                scores = list(self._learn(data, cell, shots)(held))
                is_unseen = self._unseen_test(data, cell)
                kept = [(q, s) for q, s in zip(queries, scores, strict=True) if is_unseen(q)]
                if not kept:
                    raise InputError(f"every query of {task.name} is also one of its shots")
                yield (
                    task,
                    Result(
                        cell,
                        skipped + len(queries) - len(kept),
                        [query.row or 0 for query, _ in kept],
                        [query.gold or 0 for query, _ in kept],
                        [row.tolist() for _, row in kept],
                        learner.count_cuts(shots, queries),
                        learner.count_dropped(shots, queries),
                    ),
                )

    def _learn(self, data: TaskData, cell: Cell, shots: Sequence[Example]) -> Scorer:
        learner = self.learners[cell.fusion]
        if not learner.pools_templates:
            return learner(shots)
        # One model learns from all the templates, and serves them all.
        key = cell._replace(template=""), *(shot.row for shot in shots)
        if key not in self._pooled:
            for old in [old for old in self._pooled if old[0].task != cell.task]:
                del self._pooled[old]
            self._pooled[key] = learner.learn_pooled(self.plan.wordings(data, cell))
        return self._pooled[key]()

    def _unseen_test(self, data: TaskData, cell: Cell) -> Callable[[Example], bool]:
        """Returns a test that a query is none of the task's shots, before any perturbation."""
        keep_all = self.plan.protocol.keep_overlap or not cell.shots
        shots = None if keep_all else data.supports(cell.shots, cell.seed)
        shown = {shot.identity for shot in shots or ()}
        return lambda query: query.identity not in shown
