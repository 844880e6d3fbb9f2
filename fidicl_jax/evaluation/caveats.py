"""Warnings about an evaluation that will run, but whose figures could mislead."""

import math
from collections.abc import Iterator

from fidicl_jax.data.store import StoredTask
from fidicl_jax.evaluation.protocol import VALIDATION
from fidicl_jax.evaluation.runner import CellPlan
from fidicl_jax.io.paths import as_path
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.results.summary import listed
from fidicl_jax.training import logs, summary


def of(checkpoint: Checkpoint, plan: CellPlan) -> Iterator[str]:
    """Yields a sentence for each. The result folder keeps them, and its report repeats them."""
    tasks, protocol = {task.name: task for task, _ in plan.cells}, plan.protocol
    chose, hashes = _validation(checkpoint.name)

    def has_chosen(task: StoredTask) -> bool:
        queries = task.splits[protocol.split].sha256
        if queries in hashes.values() or task.name in hashes:
            return queries in hashes.values()
        # The run did not have this template, or recorded no hashes, so the task's name must do.
        usual = task.splits.get(VALIDATION)
        return task.dataset in chose and usual is not None and usual.sha256 == queries

    if reused := {task.dataset for task in tasks.values() if has_chosen(task)}:
        yield (
            f"These rows of {listed(sorted(reused))} chose the checkpoint, so its scores on them "
            "are too high. Report on other rows, with --split test."
        )
    if long := {
        data.task.dataset
        for data in map(plan.data.__getitem__, tasks)
        if data.generates
        and any(len(q.target) > protocol.max_new_tokens for q in data.queries(protocol.limit)[0])
    }:
        yield (
            f"Some targets of {listed(sorted(long))} are longer than the "
            f"{protocol.max_new_tokens} tokens that Protocol.max_new_tokens allows an answer."
        )


def _validation(model: str) -> tuple[set[str], dict[str, str]]:
    """Returns a run's validation tasks and their queries' hashes, if `model` is its export."""
    path = as_path(model)
    workdir = path.parent.parent if path.parent.name == summary.EXPORTS else path.parent
    if path.name != summary.EXPORT and path.parent.name != summary.EXPORTS:
        return set(), {}
    lines = logs.read_lines(workdir / logs.VALIDATION, math.inf)
    hashes = summary.read(workdir).get("validation_queries", {}) if lines else {}
    return {task for line in lines for task in line["tasks"]}, hashes
