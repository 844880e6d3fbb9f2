"""The paper's tables in full, with a study's results under the rows that they stand for."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from fidicl_jax.data import paper
from fidicl_jax.report import intervals, published
from fidicl_jax.report.intervals import Difference, Estimate
from fidicl_jax.report.measured import in_order, seed_count
from fidicl_jax.report.studied import Results, Run, Study
from fidicl_jax.report.tables import Column
from fidicl_jax.results.study_folder import FINISHED
from fidicl_jax.results.summary import Setting, counted, listed

_TITLES = {
    7: "main results",
    8: "other fusion methods",
    9: "number of shots",
    10: "perturbed shots, Large",
    11: "perturbed shots, XL",
}
_NOT_OFFERED = ("hypert5-prefix", "hypert5-lora")


class Comparison(NamedTuple):
    ours: Estimate
    theirs: float

    @property
    def difference(self) -> Difference:
        return Difference(self.ours.mean - self.theirs)


class Ours(NamedTuple):
    run: str
    is_checkpoint: bool
    mean: Comparison  # over the tasks that both have
    values: list[Comparison | None]  # by column
    shortfalls: list[str]  # from the paper's protocol


class Row(NamedTuple):
    name: str
    size: str
    mean: float  # the widest that the paper prints
    suite: str  # of that mean, if not the table's
    values: list[float | None]  # by column
    ours: list[Ours]  # all of them, since picking one would be a choice by test score
    why_none: str


class Table(NamedTuple):
    title: str
    suite: str
    columns: list[Column]
    rows: list[Row]

    @property
    def filled(self) -> list[Row]:
        return [row for row in self.rows if row.ours]

    @property
    def warning(self) -> str:
        every = [ours.shortfalls for row in self.rows for ours in row.ours]
        if reasons := list(dict.fromkeys(reason for one in every for reason in one)):
            return (
                f"Not a reproduction: the paper's protocol is not met in {sum(map(bool, every))} "
                f"of our {counted(len(every), 'row')} ({listed(reasons, 6)})."
            )
        return ""


def tables(study: Study) -> list[Table]:
    """Table 7, and any other that has a result which Table 7 has no row for. The fullest first."""
    if not any(run.paper for run in study.runs):
        return []
    main, *others = (_table(number, study) for number in _TITLES)
    known = {row.name for row in main.rows}
    shown = [table for table in others if any(row.name not in known for row in table.filled)]
    return sorted([main, *shown], key=lambda table: -len(table.filled) / len(table.rows))


def _table(number: int, study: Study) -> Table:
    printed = {key: figures for key, figures in published.rows().items() if key[0].table == number}
    names = list(dict.fromkeys(name for figures in printed.values() for name in figures))
    suite, *narrower = (name for name in paper.SUITES if f"avg_{name}" in names)
    columns = [Column(name, paper.SUITES[name], is_mean=True) for name in narrower]
    columns += [Column(task, [task]) for task in paper.SUITES[suite]]
    rows = []
    for (model, shots, perturbation), figures in printed.items():
        setting = Setting(model.fusion, shots, perturbation)
        runs = [run for run in study.runs if run.paper == f"{model.size}/{model.init}"]
        ours = [
            one
            for run in runs
            if run.results
            for one in _ours(run.results, model, setting, figures, columns)
        ]
        if model == published.BASELINE:
            why = "needs no run"
        elif model.fusion in _NOT_OFFERED:
            why = "method not offered"
        else:
            meant = [run for run in runs if run.status != FINISHED and _is_for(run, model)]
            why = listed([f"{run.name} {run.status}" for run in meant], 3) or "not run"
        widest = next(name for name in names if name.startswith("avg_") and name in figures)
        other = "" if widest == f"avg_{suite}" else widest.removeprefix("avg_")
        values = [figures.get("avg_" * column.is_mean + column.name) for column in columns]
        rows.append(
            Row(f"{model} {setting}", model.size, figures[widest], other, values, ours, why)
        )
    return Table(f"Table {number}: {_TITLES[number]}", suite, columns, rows)


def _is_for(run: Run, model: published.Model) -> bool:
    evaluated = str(run.settings.get("Evaluation.model"))
    return model.fusion in run.fusions or model.is_checkpoint(evaluated)


def _ours(
    run: Results,
    model: published.Model,
    setting: Setting,
    figures: dict[str, float],
    columns: Sequence[Column],
) -> Iterator[Ours]:
    cells = run.cells.get(setting, {})
    wanted = in_order(figures.keys() & paper.HELD_OUT.keys())
    by_task = {task: intervals.of_task(cells[task]) for task in wanted if task in cells}
    if not by_task:
        return

    def compare(tasks: Sequence[str]) -> Comparison | None:
        if not by_task.keys() >= set(tasks):
            return None
        # A printed average was taken before rounding, so it beats one of the printed figures.
        suite = next((name for name, its in paper.SUITES.items() if its == list(tasks)), "")
        theirs = figures.get(f"avg_{suite}", fmean(figures[task] for task in tasks))
        return Comparison(intervals.of_tasks([by_task[task] for task in tasks]), theirs)

    shortfalls = run.flags
    if lacking := [task for task in wanted if task not in by_task]:
        shortfalls.append(f"lacks {counted(len(lacking), 'task') if lacking[1:] else lacking[0]}")
    templates = set(run.wanted(by_task))
    if not setting.shots:
        templates |= {(t, name) for t in by_task for name in paper.HELD_OUT[t].zero_shot_templates}
    if templates - run.scopes[setting]:
        shortfalls.append("lacks templates")
    if setting.shots and (seeds := min(seed_count(cells[t]) for t in by_task)) < len(paper.SEEDS):
        shortfalls.append(counted(seeds, "seed"))
    if mean := compare(list(by_task)):
        values = [compare(column.tasks) for column in columns]
        yield Ours(run.tag, model.is_checkpoint(run.run.model), mean, values, shortfalls)
