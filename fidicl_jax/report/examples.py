"""What lies behind each number on the page: templates, seeds, and a sample of wrong answers."""

from collections.abc import Sequence
from dataclasses import astuple
from math import isfinite
from typing import Any

import numpy as np

from fidicl_jax.report import paired
from fidicl_jax.report.reading import Shown, Template
from fidicl_jax.report.scores import FolderScores, in_order
from fidicl_jax.results.folder import Cell, ResultFolder
from fidicl_jax.results.sample import Query
from fidicl_jax.results.summary import Setting

_BYTES = 2_400_000  # for all the examples on a page
_SCORE_BYTES, _ANSWER_LENGTH = 11, 400
_BEST = 5  # choices whose scores are shown, besides the right one


class Breakdown:
    """The page's data. A mean over runs has no examples, so its runs follow it."""

    def __init__(self, runs: Sequence[FolderScores]) -> None:
        self._runs: list[FolderScores] = []
        for run in runs:
            self._runs += [run, *(part.by(run.metrics) for part in run.parts if run.parts[1:])]
        entries = ((run, setting) for run in self._runs for setting in run.settings)
        self._methods = {(run.tag, s): f"{run.prefix}{s}" for run, s in entries}
        self._numbers = {key: number for number, key in enumerate(self._methods)}
        self._tasks = in_order(task for run in self._runs for task in run.metrics)
        self._samples: dict[str, dict[Template, list[Query]]] = {}

    def place(self, run: FolderScores, setting: Setting, task: str) -> str:
        """Returns the numbers by which the page's script finds a method's results on a task."""
        return f"{self._tasks.index(task)} {self._numbers[run.tag, setting]}"

    def data(self) -> dict[str, Any]:
        found: dict[Template, dict[FolderScores, list[Cell]]] = {}
        for run in self._runs:
            for cell in sorted(cell for cell in run.results if cell.task in run.metrics):
                found.setdefault(cell[:2], {}).setdefault(run, []).append(cell)
        tasks: dict[str, Any] = {task: {"name": task, "templates": []} for task in self._tasks}
        for key, cells in sorted(found.items()):
            tasks[key[0]]["metric"] = next(iter(cells)).metrics[key[0]]
            tasks[key[0]]["templates"].append(self._template(key, cells, _BYTES / len(found)))
        return {"methods": [*self._methods.values()], "tasks": [*tasks.values()]}

    def _template(
        self, key: Template, cells: dict[FolderScores, list[Cell]], budget: float
    ) -> dict[str, Any]:
        """Folders with the same queries form a group, which has one sample of them."""
        groups: dict[FolderScores, list[FolderScores]] = {}
        for run in cells:
            alike = (first for first in groups if _share_a_sample(first, run, key))
            groups.setdefault(next(alike, run), []).append(run)
        samples = []
        methods: dict[int, dict[str, Any]] = {}
        for number, (first, runs) in enumerate(groups.items()):
            shown = [one for run in runs for c in cells[run] if (one := run.results[c].shown)]
            queries = self._sample(first, key) if shown else []
            kept = _chosen(queries, shown, budget / len(groups))
            samples.append([astuple(queries[index]) for index in kept])
            for run, cell in [(one, cell) for one in runs for cell in cells[one]]:
                rows, values, own = run.results[cell]
                score = 100 * float(values[run.metrics[cell.task]].mean())
                outputs = [_output(own, index, queries[index]) for index in kept] if own else []
                place = self._numbers[run.tag, Setting.of(cell)]
                method = methods.setdefault(place, {"sample": number, "seeds": []})
                seed = cell.seed if cell.shots else None
                method["seeds"].append([seed, round(score, 4), len(rows), outputs])
        return {"name": key[1], "samples": samples, "methods": methods}

    def _sample(self, run: FolderScores, key: Template) -> list[Query]:
        if run.tag not in self._samples:
            found = ResultFolder(run.path).samples()
            self._samples[run.tag] = {(one.task, one.template): one.queries for one in found}
        return self._samples[run.tag].get(key, [])


def _share_a_sample(first: FolderScores, second: FolderScores, key: Template) -> bool:
    same_rows = first.queries[key].sampled == second.queries[key].sampled
    return same_rows and not paired.why_unlike(first, second, key[0])


def _chosen(queries: Sequence[Query], shown: Sequence[Shown], budget: float) -> list[int]:
    """Returns the queries that fit: each result's first mistake, then its second, and so on."""
    if not queries:
        return []
    wrong = np.stack([one.wrong for one in shown])
    turn = np.where(wrong, wrong.cumsum(1), np.inf).min(0)
    kept = []
    for index in np.argsort(turn, kind="stable")[: np.isfinite(turn).sum()].tolist():
        query = queries[index]
        budget -= len(str(astuple(query)).encode())
        for one in shown:
            budget -= 8 + len(str(one.answers[index])[:_ANSWER_LENGTH].encode())
            budget -= _SCORE_BYTES * min(len(query.choices), _BEST + 1)
        if budget < 0:
            break
        kept.append(index)
    return kept


def _output(shown: Shown, index: int, query: Query) -> list[Any] | None:
    """Returns whether the answer is wrong, the answer, and some choices' scores by their index."""
    if (answer := shown.answers[index]) is None:
        return None
    if isinstance(answer, str):
        return [int(shown.wrong[index]), answer[:_ANSWER_LENGTH]]
    scores = shown.scores[index].tolist()
    ranked = sorted((n for n, one in enumerate(scores) if isfinite(one)), key=lambda n: -scores[n])
    kept = ranked[:_BEST] + [n for n in ranked[_BEST:] if query.choices[n] == query.target]
    return [int(shown.wrong[index]), answer, {n: round(scores[n], 2) for n in kept}]
