"""Scores the protocol's cells with any learners."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from fidicl_jax.data.examples import Episode, Example
from fidicl_jax.data.perturbations import perturb
from fidicl_jax.data.store import Store, StoredTask
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.evaluation.protocol import Protocol, TaskData
from fidicl_jax.fusion.learner import Fusion, Learner, Scorer
from fidicl_jax.fusion.methods import ZERO_SHOT
from fidicl_jax.predict.readout.learner import Readout
from fidicl_jax.results.folder import OTHER_TASK, Cell, Result
from fidicl_jax.training.finetuning import FineTuner
from fidicl_jax.training.params import Params


class Plan:
    """Every cell that can be measured, worked out before any is, with notes on the rest."""

    def __init__(self, store: Store, protocol: Protocol, fusions: Sequence[str]) -> None:
        self.store, self.protocol = store, protocol
        selections = [store.select(name) for name in protocol.task_names]
        self.absent = {name: why for one in selections for name, why in one.absent.items()}
        if self.absent and not protocol.skip_absent:
            raise InputError(
                f"the store was built without {', '.join(self.absent)}; "
                "to go on without them, pass --skip-absent"
            )
        self.all_tasks = list({t.name: t for one in selections for t in one.tasks}.values())
        templates = {task.template for task in self.all_tasks}
        if strangers := set(protocol.templates) - templates:
            raise unknown("template", min(strangers), templates)
        self.tasks = [t for t in self.all_tasks if t.template in (protocol.templates or templates)]
        self._skipped: dict[str, dict[str, None]] = {}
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
        if not cell.shots:
            return []
        if cell.perturbation == OTHER_TASK:
            return TaskData(self.store, self.donor(data.task)).supports(cell.shots, cell.seed)
        shots = data.supports(cell.shots, cell.seed)
        if shots is None:
            return None
        return perturb(Episode(data.task.name, shots, []), cell.perturbation, cell.seed).supports

    def wordings(self, data: TaskData, cell: Cell) -> list[list[Example]]:
        """Each of the cell's shots, in every template of its data set."""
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
        """The next task of the run that is worded otherwise, as one ANLI round is not another."""
        own = {one.template for one in self.all_tasks if one.dataset == task.dataset}
        shared = own if len(own) > 1 else set()
        after = self.all_tasks.index(task)
        for other in self.all_tasks[after:] + self.all_tasks[:after]:
            unlike = other.dataset != task.dataset and other.template not in shared
            if unlike and other.support_sets != {}:
                return other
        raise InputError(f"{OTHER_TASK} needs a task unlike {task.dataset} among the tasks")


@dataclass(frozen=True)
class Runner:
    plan: Plan
    learners: Mapping[str, Learner]  # by the name in the `fusion` column
    _tuned: dict[Any, Params] = field(default_factory=dict)  # T-Few's, for one data set

    def run(self, cells: Sequence[tuple[StoredTask, Cell]]) -> Iterator[tuple[StoredTask, Result]]:
        for (task, fusion), group in groupby(cells, lambda pair: (pair[0], pair[1].fusion)):
            data, learner = TaskData(self.plan.store, task), self.learners[fusion]
            queries, skipped = data.queries(self.plan.protocol.limit)
            held = learner.hold(queries) if isinstance(learner, Fusion) else queries
            for _, cell in group:
                shots = self.plan.supports(data, cell) or []
                # The scorer, and with it the support cache, is gone before the next is made.
                scores = list(self._learn(data, cell, shots)(held))
                fair = self._fair(data, cell)
                kept = [(q, s) for q, s in zip(queries, scores, strict=True) if fair(q)]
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
                        _count_cuts(learner, shots, queries),
                    ),
                )

    def _learn(self, data: TaskData, cell: Cell, shots: Sequence[Example]) -> Scorer:
        learner = self.learners[cell.fusion]
        if not (isinstance(learner, FineTuner) and learner.is_t_few):
            return learner(shots)
        # One model learns from all the templates, and serves them all.
        key = cell._replace(template=""), *(shot.row for shot in shots)
        if key not in self._tuned:
            for old in [old for old in self._tuned if old[0].task != cell.task]:
                del self._tuned[old]
            self._tuned[key] = learner.train(self.plan.wordings(data, cell))
        return learner.scorer(self._tuned[key])

    def _fair(self, data: TaskData, cell: Cell) -> Callable[[Example], bool]:
        """A query is not scored if it is one of the task's shots, however they were perturbed."""
        unseen = self.plan.protocol.keep_overlap or not cell.shots
        shown = {
            shot.identity for shot in ([] if unseen else data.supports(cell.shots, cell.seed) or [])
        }
        return lambda query: query.identity not in shown


def _count_cuts(learner: Learner, shots: Sequence[Example], queries: Sequence[Example]) -> int:
    if isinstance(learner, Readout):  # it reads shots as it does queries
        return _count_cuts(learner.zero_shot.fusion, [], [*shots, *queries])
    if isinstance(learner, FineTuner):
        plain = Fusion(learner.engine, ZERO_SHOT, learner.layout)
        return _count_cuts(plain, [], [*shots, *queries])
    if not isinstance(learner, Fusion):
        return 0
    layout = learner.layout
    cuts = [len(s.input) > layout.shot_input or len(s.target) >= layout.shot_target for s in shots]
    return sum(cuts) + sum(len(q.input) > layout.input_limit(learner.method) for q in queries)
