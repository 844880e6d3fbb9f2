"""A result folder as the report reads it: which queries were right, and what it covers."""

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
from fidicl_jax.report.intervals import Estimate, Outcomes
from fidicl_jax.report.published import SHOTS, PaperModel, model_name
from fidicl_jax.results.folder import Cell, ResultFolder
from fidicl_jax.results.summary import Setting, counted, listed, template_means

Coverage = frozenset[tuple[str, str]]  # pairs of a task and one of its templates

_TASK_ORDER = paper.SUITES["meta_test_11"]
_FUSION_ORDER = "zero-shot concat fid ensemble fid-pairwise fid-ensemble fid-matched"


def in_order(names: Iterable[str], first: Sequence[str] = _TASK_ORDER) -> list[str]:
    """Returns the distinct names: those in `first` in its order, and then the others by name."""
    return sorted(set(names), key=lambda n: (first.index(n) if n in first else len(first), n))


def tasks_of(coverage: Coverage) -> list[str]:
    return in_order(task for task, _ in coverage)


def seed_count(cells: Iterable[Cell]) -> int:
    """Returns the fewest seeds that any template has among one task's `cells`."""
    return min(Counter(cell.template for cell in cells).values())


class FolderScores:
    """One result folder. Its `tag` tells it from the report's other folders, if there are any."""

    def __init__(self, path: Path, tag: str = "") -> None:
        folder = ResultFolder(path)
        self.path, self.tag, self.record = path, tag, folder.read_record()
        self.prefix = f"[{tag}] " if tag else ""  # of any text that is about this folder
        self.label = self.prefix + model_name(self.record.model).rpartition("/")[2]
        self.lookup_name = self.record.model  # by which the paper's nearest model is found
        self.cells: dict[Setting, dict[str, dict[Cell, Outcomes]]] = {}  # the middle key is a task
        for result in folder.results():
            cell = result.cell
            outcomes = Outcomes(np.array(result.rows, np.int32), np.array(result.correct))
            self.cells.setdefault(Setting.of(cell), {}).setdefault(cell.task, {})[cell] = outcomes
        self.fusions = in_order((setting.fusion for setting in self.cells), _FUSION_ORDER.split())
        self.settings = sorted(
            self.cells, key=lambda s: (self.fusions.index(s.fusion), s.perturbation != "none", s)
        )
        self.coverage: dict[Setting, Coverage] = {
            setting: frozenset(cell[:2] for cells in tasks.values() for cell in cells)
            for setting, tasks in self.cells.items()
        }

    @property
    def name(self) -> str:
        return f"{self.label} ({', '.join(self.flags)})" if self.flags else self.label

    @property
    def flags(self) -> list[str]:
        """The words that warn a reader wherever this folder is named."""
        conditions = {"sampled": self._sampling, "unfinished": not self.record.finished}
        conditions["not the published shots"] = "pool" in self.record.identity
        return [flag for flag, holds in conditions.items() if holds]

    @cached_property
    def headline(self) -> list[Setting]:
        """For each method, the unperturbed setting that covers most, and is nearest the paper's."""
        plain = [setting for setting in self.settings if setting.perturbation == "none"]
        ranked = sorted(plain, key=lambda s: (len(self.coverage[s]), -abs(s.shots - SHOTS)))
        best = {setting.fusion: setting for setting in ranked}
        return [setting for setting in plain if setting in best.values()]

    def estimate(self, setting: Setting, task: str, coverage: Coverage) -> Estimate:
        """Returns the accuracy on `task`, over those of its templates that are in `coverage`."""
        cells = self.cells[setting][task]
        return intervals.of_task({cell: cells[cell] for cell in cells if cell[:2] in coverage})

    def by_template(self, setting: Setting, task: str) -> dict[str, float]:
        """Returns each template's accuracy in percent, averaged over seeds."""
        cells = self.cells[setting][task]
        return template_means((cell, 100 * cells[cell].accuracy) for cell in cells)[task]

    def expected(self, tasks: Iterable[str]) -> Coverage:
        """Returns the templates of `tasks` that every method is meant to cover."""
        # The paper's too, because a run that named one template's task knows of no others.
        known = self.record.templates, {t: facts.templates for t, facts in paper.HELD_OUT.items()}
        return frozenset((t, name) for t in tasks for lists in known for name in lists.get(t, []))

    def differences(self, runs: Sequence["FolderScores"]) -> dict[str, Any]:
        """Returns the parts of its identity that some of `runs` do not share."""
        own = self.record.identity.items()
        return {k: v for k, v in own if any(run.record.identity.get(k) != v for run in runs)}

    def caveats(self) -> Iterator[str]:
        """Yields a sentence for each way that the results fall short of the paper's protocol."""
        if not self.record.finished:
            yield "Unfinished: the evaluation was stopped, or is still running."
        if self._sampling:
            yield f"Sampled: {'; '.join(self._sampling)}. The paper scores every query."
        for count, tasks in sorted(self._short_of_seeds().items()):
            yield (
                f"Some results rest on {counted(count, 'seed')}, "
                f"not the paper's {len(paper.SEEDS)}: {listed(in_order(tasks))}."
            )
        for task, remedy in self.record.absent.items():
            yield f"Absent: {task}. {remedy}"
        for setting in self.headline:
            for task in in_order(self.cells[setting]):
                means, expected = self.by_template(setting, task), self.expected([task])
                if expected and expected <= self.coverage[setting] and len(means) > len(expected):
                    yield (
                        f"On {task}, {setting} averages {len(means)} templates, as in the paper. "
                        f"On the {len(expected)} that have shots, "
                        f"it scores {fmean(means[name] for _, name in expected):.1f}."
                    )
        yield from self.record.notes

    @cached_property
    def _sampling(self) -> list[str]:
        """A phrase for each reason why fewer queries were scored than in the paper."""
        limit = self.record.identity.get("limit")
        return ([] if limit is None else [f"at most {limit} queries a task"]) + [
            f"the source of {task} has {rows:,} of its {paper.HELD_OUT[task].query_rows:,} rows"
            for task, rows in self.record.query_rows.items()
            if task in paper.HELD_OUT and rows < paper.HELD_OUT[task].query_rows
        ]

    def _short_of_seeds(self) -> dict[int, set[str]]:
        """Returns the tasks with fewer seeds than the paper's, by how many they have."""
        found: dict[int, set[str]] = {}
        for setting, tasks in self.cells.items():
            for task, cells in tasks.items():
                count = seed_count(cells)
                # The paper itself gives a BIG-bench task one set of shots.
                if setting.shots and count < len(paper.SEEDS) and task not in paper.BIGBENCH:
                    found.setdefault(count, set()).add(task)
        return found


def same_checkpoint(model: PaperModel, runs: Iterable[FolderScores]) -> str:
    """Returns a suffix for the name of the paper's `model`, if `runs` evaluated its weights."""
    tags = sorted({run.tag for run in runs if model.is_checkpoint(run.record.model)})
    whose = f" as [{', '.join(tags)}]" if any(tags) else ""
    return f" (same checkpoint{whose})" if tags else ""


def read(folders: Sequence[Path]) -> list[FolderScores]:
    """Reads each folder once. None is merged, as equal names may hide other weights or data."""
    paths = list({path.resolve(): path for path in folders}.values())
    runs = [FolderScores(path, str(n) if paths[1:] else "") for n, path in enumerate(paths, 1)]
    for run in runs:
        if not run.cells:
            raise InputError(f"{run.path} holds no results yet")
    return runs
