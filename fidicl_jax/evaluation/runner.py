"""Scores the protocol's cells with any learners."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, cast

from fidicl_jax.data.examples import Episode, Example
from fidicl_jax.data.perturbations import perturb
from fidicl_jax.data.store import Store, StoredTask
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.evaluation.protocol import TRAIN, Protocol
from fidicl_jax.evaluation.task_data import TaskData
from fidicl_jax.fusion.beams import Search
from fidicl_jax.fusion.generation import generate
from fidicl_jax.fusion.scorer import FusionScorer
from fidicl_jax.learners.base import Learner, Scorer
from fidicl_jax.results.folder import OTHER_TASK, Cell, Result


class CellPlan:
    """Every cell that can be measured, worked out before any is, with notes on the rest.

    Of the `fusions`, only the `generators` can answer a task that has no choices. With
    `needs_metrics`, they do so only if the task names its metrics.
    """

    def __init__(
        self,
        store: Store,
        protocol: Protocol,
        fusions: Sequence[str],
        generators: Collection[str] = (),
        *,
        needs_metrics: bool = False,
    ) -> None:
        self.store, self.protocol = store, protocol
        self._generators, self._needs_metrics = generators, needs_metrics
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
        self.data = {task.name: TaskData(store, task, protocol.split) for task in self.tasks}
        present = (one for one in self.data.values() if protocol.split in one.task.splits)
        self._ranked = {one.task.dataset for one in present if not one.generates}
        for data in self.data.values():
            self._add(data, fusions)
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
        if data.split not in task.splits:
            return self._skip(f"tasks with no {data.split} split", task.dataset)
        # A task's templates are averaged, so they must have the same metrics.
        generates = data.generates and (task.metrics or task.dataset not in self._ranked)
        if generates and self._needs_metrics and not task.metrics:
            return self._skip("tasks that have no choices and name no metrics", task.dataset)
        if not generates and (self.store.open(task, data.split).gold < 0).all():
            return self._skip("templates whose choices are missing or tokenise alike", task.name)
        targets = (
            [data.text(query.target) for query in data.queries(100)[0]] if data.metrics else []
        )
        for metric in data.metrics:
            metric(targets, targets)  # so that a user's function fails before any scoring
        for fusion in fusions:
            if generates and fusion not in self._generators:
                self._skip(f"tasks with no choices, as {fusion} cannot generate", task.dataset)
                continue
            for cell in self.protocol.cells(task, fusion):
                if generates and cell.perturbation in ("random_label", "wrong_label"):
                    self._skip(f"{cell.perturbation}, for want of choices", cell.task)
                elif self.supports(data, cell) is None:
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
            data, learner = self.plan.data[task.name], self.learners[fusion]
            queries, skipped = data.queries(self.plan.protocol.limit)
            held = queries if data.generates else learner.hold(queries)
            for _, cell in group:
                shots = self.plan.supports(data, cell) or []
                is_unseen = self._unseen_test(data, cell)
                pairs = zip(queries, self._outputs(data, cell, shots, held), strict=True)
                if not (kept := [pair for pair in pairs if is_unseen(pair[0])]):
                    raise InputError(f"every query of {task.name} is also one of its shots")
                yield (
                    task,
                    _result(data, cell, *zip(*kept, strict=True))._replace(
                        skipped=skipped + len(queries) - len(kept),
                        cut=learner.count_cuts(shots, queries),
                        dropped=learner.count_dropped(shots, queries),
                    ),
                )

    def _outputs(
        self, data: TaskData, cell: Cell, shots: Sequence[Example], queries: Sequence[Example]
    ) -> list[Any]:
        """Returns each query's scores, or its answer. The support cache goes with the scorer."""
        scorer, protocol = self._learn(data, cell, shots), self.plan.protocol
        if not data.generates:
            return [scores.tolist() for scores in scorer(queries)]
        search = Search(protocol.beams, protocol.max_new_tokens)
        return [*map(data.text, generate(cast(FusionScorer, scorer), queries, search))]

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


def _result(
    data: TaskData, cell: Cell, queries: Sequence[Example], outputs: Sequence[Any]
) -> Result:
    rows, answers = [query.row or 0 for query in queries], list(outputs)
    if data.generates:
        result = Result(cell, 0, rows, [], [], answers=answers)
    else:
        result = Result(cell, 0, rows, [query.gold or 0 for query in queries], list(outputs))
        if not data.metrics:
            return result
        chosen = zip(queries, result.predictions, strict=True)
        answers = [data.text(query.choices[place]) for query, place in chosen]
    targets = [data.text(query.target) for query in queries]
    values = {metric.name: metric.by_query(targets, answers, rows) for metric in data.metrics}
    return result._replace(metrics=values)
