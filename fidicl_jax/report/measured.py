"""Result folders as the report sees them: who was right, what was covered, and what to beware."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from fidicl_jax.data import paper
from fidicl_jax.errors import InputError
from fidicl_jax.report import intervals
from fidicl_jax.report.intervals import Estimate, Marks
from fidicl_jax.report.published import SHOTS, Model, model_name
from fidicl_jax.results.folder import Cell, ResultFolder
from fidicl_jax.results.summary import Setting, counted, listed, template_means

Scope = frozenset[tuple[str, str]]  # tasks with their templates

_TASK_ORDER = paper.SUITES["meta_test_11"]
_FUSION_ORDER = [
    "zero-shot",
    "concat",
    "fid",
    "ensemble",
    "fid-pairwise",
    "fid-ensemble",
    "fid-matched",
]


def in_order(names: Iterable[str], first: Sequence[str] = _TASK_ORDER) -> list[str]:
    """Those of `first` in its order, then the rest by name."""
    return sorted(set(names), key=lambda n: (first.index(n) if n in first else len(first), n))


def tasks_of(scope: Scope) -> list[str]:
    return in_order(task for task, _ in scope)


def seed_count(cells: Iterable[Cell]) -> int:
    """Of one task's template that has fewest."""
    return min(Counter(cell.template for cell in cells).values())


class Measured:
    """One folder. Its `tag` tells it from the report's other folders, if there are any."""

    def __init__(self, path: Path, tag: str = "") -> None:
        folder = ResultFolder(path)
        self.path, self.tag, self.run = path, tag, folder.read_run()
        self.like = self.run.model  # the name by which the paper's nearest model is found
        self.cells: dict[Setting, dict[str, dict[Cell, Marks]]] = {}
        for result in folder.results():
            cell = result.cell
            marks = Marks(np.array(result.rows, np.int32), np.array(result.correct))
            self.cells.setdefault(Setting.of(cell), {}).setdefault(cell.task, {})[cell] = marks
        self.fusions = in_order((setting.fusion for setting in self.cells), _FUSION_ORDER)
        self.settings = sorted(
            self.cells, key=lambda s: (self.fusions.index(s.fusion), s.perturbation != "none", s)
        )
        self.scopes: dict[Setting, Scope] = {
            setting: frozenset(cell[:2] for cells in tasks.values() for cell in cells)
            for setting, tasks in self.cells.items()
        }

    @property
    def name(self) -> str:
        return self.flagged(self.tagged(model_name(self.run.model).rpartition("/")[2]))

    @property
    def flags(self) -> list[str]:
        return ["sampled"] * bool(self._sampling) + ["unfinished"] * (not self.run.finished)

    def flagged(self, name: str) -> str:
        return f"{name} ({', '.join(self.flags)})" if self.flags else name

    def tagged(self, text: str) -> str:
        return f"[{self.tag}] {text}" if self.tag else text

    @cached_property
    def headline(self) -> list[Setting]:
        """For each method, the unperturbed setting that covers most, and is nearest the paper's."""
        plain = [setting for setting in self.settings if setting.perturbation == "none"]
        ranked = sorted(plain, key=lambda s: (len(self.scopes[s]), -abs(s.shots - SHOTS)))
        best = {setting.fusion: setting for setting in ranked}
        return [setting for setting in plain if setting in best.values()]

    def estimate(self, setting: Setting, task: str, scope: Scope) -> Estimate:
        cells = self.cells[setting][task].items()
        return intervals.of_task({c: marks for c, marks in cells if c[:2] in scope})

    def by_template(self, setting: Setting, task: str) -> dict[str, float]:
        """In percent."""
        cells = self.cells[setting][task].items()
        return template_means((cell, 100 * marks.accuracy) for cell, marks in cells)[task]

    def wanted(self, tasks: Iterable[str]) -> Scope:
        """The templates that every method is meant to cover."""
        # The paper's too, because a run that named one template's task knows of no others.
        known = self.run.templates, {task: one.templates for task, one in paper.HELD_OUT.items()}
        return frozenset((t, name) for t in tasks for lists in known for name in lists.get(t, []))

    def differences(self, runs: Sequence["Measured"]) -> dict[str, Any]:
        """The parts of its identity that some other run does not share."""
        own = self.run.identity.items()
        return {k: v for k, v in own if any(one.run.identity.get(k) != v for one in runs)}

    def caveats(self) -> Iterator[str]:
        if not self.run.finished:
            yield "Unfinished: the evaluation was stopped, or is still running."
        if self._sampling:
            yield f"Sampled: {'; '.join(self._sampling)}. The paper scores every query."
        for count, tasks in sorted(self._few_seeds().items()):
            yield (
                f"Some results rest on {counted(count, 'seed')}, "
                f"not the paper's {len(paper.SEEDS)}: {listed(in_order(tasks))}."
            )
        for task, how in self.run.absent.items():
            yield f"Absent: {task}. {how}"
        for setting in self.headline:
            for task in in_order(self.cells[setting]):
                means, wanted = self.by_template(setting, task), self.wanted([task])
                if wanted and wanted <= self.scopes[setting] and len(means) > len(wanted):
                    yield (
                        f"On {task}, {setting} averages {len(means)} templates, as in the paper. "
                        f"On the {len(wanted)} that have shots, "
                        f"it scores {fmean(means[name] for _, name in wanted):.1f}."
                    )
        yield from self.run.notes

    @cached_property
    def _sampling(self) -> list[str]:
        limit = self.run.identity.get("limit")
        return ([] if limit is None else [f"at most {limit} queries a task"]) + [
            f"the source of {task} has {rows:,} of its {paper.HELD_OUT[task].query_rows:,} rows"
            for task, rows in self.run.query_rows.items()
            if task in paper.HELD_OUT and rows < paper.HELD_OUT[task].query_rows
        ]

    def _few_seeds(self) -> dict[int, set[str]]:
        found: dict[int, set[str]] = {}
        for setting, tasks in self.cells.items():
            for task, cells in tasks.items():
                count = seed_count(cells)
                # The paper itself gives a BIG-bench task one set of shots.
                if setting.shots and count < len(paper.SEEDS) and task not in paper.BIGBENCH:
                    found.setdefault(count, set()).add(task)
        return found


def same_checkpoint(model: Model, runs: Iterable[Measured]) -> str:
    """What to add to the name of one of the paper's models if `runs` evaluated those weights."""
    tags = sorted({run.tag for run in runs if model.is_checkpoint(run.run.model)})
    whose = f" as [{', '.join(tags)}]" if any(tags) else ""
    return f" (same checkpoint{whose})" if tags else ""


def read(folders: Sequence[Path]) -> list[Measured]:
    """Folders are never merged: equal names may hide other weights, samples or data."""
    paths = list({path.resolve(): path for path in folders}.values())
    runs = [Measured(path, str(n) if len(paths) > 1 else "") for n, path in enumerate(paths, 1)]
    for run in runs:
        if not run.cells:
            raise InputError(f"{run.path} holds no results yet")
    return runs
