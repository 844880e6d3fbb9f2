"""The paper's average, unweighted at each level: over seeds, then templates, then tasks."""

from collections.abc import Collection, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from fidicl_jax.data import paper
from fidicl_jax.errors import InputError
from fidicl_jax.results.folder import Cell


class Setting(NamedTuple):
    """A method with its shots. Only results of the same setting are averaged together."""

    fusion: str
    shots: int
    perturbation: str = "none"

    @classmethod
    def of(cls, cell: Cell) -> "Setting":
        return cls(cell.fusion, cell.shots, cell.perturbation)

    def __str__(self) -> str:
        shots = f", {counted(self.shots, 'shot')}" if self.shots else ""
        return (
            self.fusion + shots + ("" if self.perturbation == "none" else f", {self.perturbation}")
        )


def template_means(accuracies: Iterable[tuple[Cell, float]]) -> dict[str, dict[str, float]]:
    """Averages one setting's accuracies over seeds, and returns them by task and template."""
    found: dict[str, dict[str, list[float]]] = {}
    settings = set()
    for cell, accuracy in accuracies:
        settings.add(Setting.of(cell))
        found.setdefault(cell.task, {}).setdefault(cell.template, []).append(accuracy)
    if len(settings) > 1:
        raise InputError(f"cannot average {' with '.join(map(str, sorted(settings)[:2]))}")
    return {
        task: {template: fmean(seeds) for template, seeds in templates.items()}
        for task, templates in found.items()
    }


def task_means(accuracies: Iterable[tuple[Cell, float]]) -> dict[str, float]:
    """Averages one setting's accuracies over seeds and then templates, for each task."""
    return {task: fmean(means.values()) for task, means in template_means(accuracies).items()}


def mean_name(tasks: Collection[str], partial: Collection[str] = ()) -> str:
    """Names the mean over `tasks`, of which those in `partial` lack some templates.

    It gets a suite's name only if it covers all of that suite's tasks and templates, and no more.
    """
    name = f"mean of {counted(len(tasks), 'task')}"
    gaps = [f"some templates of {listed(sorted(partial))}"] if partial else []
    for suite, members in sorted(paper.SUITES.items(), key=lambda item: len(item[1])):
        lacking = [task for task in members if task not in tasks]
        # With half of a suite or less, a mean is no attempt at that suite.
        if set(tasks) <= set(members) and len(lacking) < len(tasks):
            gaps = [listed(lacking), *gaps] if lacking else gaps
            return f"{name} ({suite} lacks {' and '.join(gaps)})" if gaps else suite
    return f"{name} (without {gaps[0]})" if gaps else name


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, as in "1 seed" or "5 seeds"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int = 11) -> str:
    """Joins up to `most` names with commas, and counts the others."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
