"""The paper's tables in full, with a study's results under the rows that they stand for."""

from collections.abc import Sequence
from itertools import chain
from statistics import fmean
from typing import NamedTuple

from fidicl_jax.data import paper
from fidicl_jax.report import published
from fidicl_jax.report.intervals import Difference, Estimate
from fidicl_jax.report.scores import FolderScores, in_order, seed_count
from fidicl_jax.report.sheets import Sheet
from fidicl_jax.report.study import RunReport, StudyReport
from fidicl_jax.report.tables import TaskColumn
from fidicl_jax.results.study_folder import FINISHED
from fidicl_jax.results.summary import Setting, counted, listed

_TITLES = {
    7: "main results",
    8: "other fusion methods",
    9: "number of shots",
    10: "perturbed shots, Large",
    11: "perturbed shots, XL",
    12: "decoder-only models",
}
_NOT_OFFERED = ("hypert5-prefix", "hypert5-lora")


class ScorePair(NamedTuple):
    """Our accuracy and the paper's, on the same tasks."""

    ours: Estimate
    theirs: float

    @property
    def difference(self) -> Difference:
        return Difference(self.ours.mean - self.theirs)


class OurRow(NamedTuple):
    """One run's results, under the row of the paper that it stands for."""

    run: str
    is_checkpoint: bool
    mean: ScorePair  # over the tasks that both have
    values: list[ScorePair | None]  # by column
    shortfalls: list[str]  # from the paper's protocol

    @property
    def name(self) -> str:
        return self.run + (f" ({', '.join(self.shortfalls)})" if self.shortfalls else "")


class PaperRow(NamedTuple):
    """A row as the paper prints it, with our results for it."""

    name: str
    size: str
    mean: float  # the widest that the paper prints
    suite: str  # of that mean, if not the table's
    values: list[float | None]  # by column
    ours: list[OurRow]  # all of them, since picking one would be a choice by test score
    why_none: str  # shown if `ours` is empty


class PaperTable(NamedTuple):
    title: str
    suite: str
    columns: list[TaskColumn]
    rows: list[PaperRow]

    @property
    def filled(self) -> list[PaperRow]:
        return [row for row in self.rows if row.ours]

    @property
    def sheet(self) -> Sheet:
        """The rows that have results, each of the paper's above ours."""
        rows: list[list[str | Estimate | None]] = []
        for row in self.filled:
            theirs = (None if value is None else Estimate(value) for value in row.values)
            rows.append([row.name, "the paper", Estimate(row.mean), None, *theirs])
            for ours in row.ours:
                values = (pair and pair.ours for pair in ours.values)
                rows.append([row.name, ours.name, ours.mean.ours, ours.mean.difference, *values])
        head = ["row", "run", "mean", "difference", *(column.name for column in self.columns)]
        title = f"The paper's {self.title}. Our means are over the tasks that both have"
        return Sheet(title, head, rows, labels=2)

    @property
    def warning(self) -> str:
        """A sentence on where our rows fall short of the paper's protocol, if any do."""
        every = [ours.shortfalls for row in self.rows for ours in row.ours]
        if reasons := list(dict.fromkeys(chain(*every))):
            return (
                f"Not a reproduction: the paper's protocol is not met in {sum(map(bool, every))} "
                f"of our {counted(len(every), 'row')} ({listed(reasons, 6)})."
            )
        return ""


def tables(study: StudyReport) -> list[PaperTable]:
    """Returns Table 7, and any other with a result that it has no row for, the fullest first."""
    if not any(run.paper for run in study.runs):
        return []
    main, *others = (_table(number, study) for number in _TITLES)
    known = {row.name for row in main.rows}
    shown = [table for table in others if any(row.name not in known for row in table.filled)]
    shown = [main, *shown] if main.filled or not shown else shown
    return sorted(shown, key=lambda table: -len(table.filled) / len(table.rows))


def _table(number: int, study: StudyReport) -> PaperTable:
    printed = {key: figures for key, figures in published.rows().items() if key[0].table == number}
    names = list(dict.fromkeys(name for figures in printed.values() for name in figures))
    suite, *narrower = (name for name in paper.SUITES if f"avg_{name}" in names)
    columns = [TaskColumn(name, paper.SUITES[name], is_mean=True) for name in narrower]
    columns += [TaskColumn(task, [task]) for task in paper.SUITES[suite]]
    rows = []
    for (model, shots, perturbation), figures in printed.items():
        setting = Setting(model.fusion, shots, perturbation)
        runs = [run for run in study.runs if run.paper == f"{model.size}/{model.init}"]
        results = [run for run in study.results if run.paper == f"{model.size}/{model.init}"]
        ours = [row for r in results if (row := _our_row(r, model, setting, figures, columns))]
        if model == published.BASELINE:
            why = "needs no run"
        elif model.fusion in _NOT_OFFERED:
            why = "method not offered"
        else:
            meant = [run for run in runs if run.status != FINISHED and _is_for(run, model)]
            why = listed([f"{run.name} {run.status}" for run in meant], 3) or "not run"
        widest = next(name for name in names if name.startswith("avg_") and name in figures)
        other = "" if widest == f"avg_{suite}" else widest.removeprefix("avg_")
        values = [figures.get(f"avg_{c.name}" if c.is_mean else c.name) for c in columns]
        rows.append(
            PaperRow(f"{model} {setting}", model.size, figures[widest], other, values, ours, why)
        )
    return PaperTable(f"Table {number}: {_TITLES[number]}", suite, columns, rows)


def _is_for(run: RunReport, model: published.PaperModel) -> bool:
    """Returns whether `run` is meant to give a result for the paper's `model`."""
    evaluated = str(run.settings.get("Evaluation.model"))
    return model.fusion in run.fusions or model.is_checkpoint(evaluated)


def _our_row(
    run: FolderScores,
    model: published.PaperModel,
    setting: Setting,
    figures: dict[str, float],
    columns: Sequence[TaskColumn],
) -> OurRow | None:
    """Compares a run with one row of `figures`. It returns None if they share no task."""
    cells = run.cells.get(setting, {})
    wanted = in_order(figures.keys() & paper.HELD_OUT.keys())
    shared = [task for task in wanted if task in cells]

    def compare(tasks: Sequence[str]) -> ScorePair | None:
        if not set(shared) >= set(tasks):
            return None
        # A printed average was taken before rounding, so it beats one of the printed figures.
        suite = next((name for name in paper.SUITES if paper.SUITES[name] == list(tasks)), "")
        theirs = figures.get(f"avg_{suite}", fmean(figures[task] for task in tasks))
        return ScorePair(run.estimate(setting, tasks), theirs)

    if not (shared and (mean := compare(shared))):
        return None
    shortfalls = run.flags
    if lacking := [task for task in wanted if task not in shared]:
        shortfalls.append(f"lacks {counted(len(lacking), 'task') if lacking[1:] else lacking[0]}")
    templates = set(run.expected(shared))
    if not setting.shots:
        templates |= {(t, name) for t in shared for name in paper.HELD_OUT[t].zero_shot_templates}
    if templates - run.coverage[setting]:
        shortfalls.append("lacks templates")
    if setting.shots and (seeds := min(seed_count(cells[t]) for t in shared)) < len(paper.SEEDS):
        shortfalls.append(counted(seeds, "seed"))
    values = [compare(column.tasks) for column in columns]
    return OurRow(run.tag, model.is_checkpoint(run.record.model), mean, values, shortfalls)
