"""Scores a training run's checkpoints, by the evaluation's own protocol."""

from collections.abc import Callable

from fidicl_jax.data.store import Store
from fidicl_jax.errors import warn
from fidicl_jax.evaluation.protocol import Protocol
from fidicl_jax.evaluation.runner import CellPlan, Runner
from fidicl_jax.io.identity import data_hash, key_of
from fidicl_jax.learners.registry import fusion_learner
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.results.summary import task_means
from fidicl_jax.training.config import RunConfig


class StoreValidator:
    """Scores checkpoints on the run's validation tasks, with its own method and seed 0."""

    def __init__(self, store: Store, run: RunConfig) -> None:
        settings, self._method = run.validation, run.episodes.method
        protocol = Protocol(
            tasks=settings.tasks,
            shots=[settings.shots],
            seeds=[0],
            limit=settings.limit,
            skip_absent=True,
        )
        names = [self._method.name]
        self._plan = CellPlan(store, protocol, names, names, needs_metrics=True)
        for note in self._plan.notes:
            warn(f"in validation: {note}")
        self.absent = self._plan.absent
        self.query_hashes = {
            task.name: task.splits[protocol.split].sha256 for task, _ in self._plan.cells
        }
        # A task's first metric is its score, so another would change which step is best.
        scores = [task.metrics[0] for task in self._plan.tasks if task.metrics]
        self.fingerprint = key_of([data_hash(task) for task in self._plan.tasks], *scores)

    def __call__(self, checkpoint: Checkpoint, between: Callable[[], None]) -> dict[str, float]:
        """Returns each task's score, and calls `between` after each template."""
        learners = {self._method.name: fusion_learner(self._method, checkpoint)}
        runner, scores = Runner(self._plan, learners), []
        for _, result in runner.run(self._plan.cells):
            scores.append((result.cell, result.score))
            between()
        return task_means(scores)
