"""Accuracy by task. Rows share a table only if they cover the same tasks and templates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fidicl_jax.data import paper
from fidicl_jax.report import intervals, published
from fidicl_jax.report.intervals import Estimate
from fidicl_jax.report.measured import (
    Measured,
    Scope,
    in_order,
    same_checkpoint,
    tasks_of,
)
from fidicl_jax.results.summary import Setting, mean_name

_Members = list[tuple[Measured, Setting]]


class Column(NamedTuple):
    name: str
    tasks: Sequence[str]
    is_mean: bool = False


@dataclass(frozen=True)
class Row:
    model: str
    label: str  # the least that tells this row from the others
    setting: Setting
    values: list[Estimate | None]  # by column
    # By task, then by template. The paper's rows have none.
    templates: dict[str, dict[str, float]] = field(default_factory=dict)
    is_published: bool = False


class Table(NamedTuple):
    title: str
    columns: list[Column]
    rows: list[Row]


def headline(runs: Sequence[Measured], with_paper: bool = True) -> list[Table]:
    """One setting of each method, above the paper's figures."""
    found = []
    for members, title, columns in _groups([(run, one) for run in runs for one in run.headline]):
        rows = [_measured(run, setting, columns, run.scopes[setting]) for run, setting in members]
        rows += _published(members, columns) if with_paper else []
        found.append(Table(title, columns, rows))
    return found


def others(runs: Sequence[Measured]) -> list[Table]:
    """Shot sweeps and perturbations, each method's under its headline cut to the same scope."""
    found = []
    rest = [(run, one) for run in runs for one in run.settings if one not in run.headline]
    for members, title, columns in _groups(rest):
        scopes: dict[tuple[Measured, Setting], Scope] = {}
        for run, setting in members:
            for one in (*run.headline, setting):
                if one.fusion == setting.fusion and run.scopes[setting] <= run.scopes[one]:
                    scopes[run, one] = run.scopes[setting]
        rows = [_measured(*member, columns, scope) for member, scope in scopes.items()]
        found.append(Table(title, columns, rows))
    return found


def _groups(everything: _Members) -> Iterator[tuple[_Members, str, list[Column]]]:
    runs = {run for run, _ in everything}
    groups: dict[tuple[tuple[str, ...], Scope], _Members] = {}
    for run, setting in everything:
        tasks = tuple(in_order(run.cells[setting]))
        lacking = frozenset().union(*(one.wanted(tasks) for one in runs)) - run.scopes[setting]
        groups.setdefault((tasks, lacking), []).append((run, setting))
    for (tasks, lacking), members in sorted(groups.items(), key=lambda item: -len(item[0][0])):
        yield members, *heading(tasks, tasks_of(lacking))


def heading(tasks: Sequence[str], partial: Sequence[str]) -> tuple[str, list[Column]]:
    """A table's title and columns. The `partial` tasks are short of templates."""
    title = mean_name(tasks, partial)
    columns = [
        Column(name, suite, is_mean=True)
        for name, suite in paper.SUITES.items()
        if set(suite) <= set(tasks) - set(partial)
    ]
    if title not in paper.SUITES and len(tasks) > 1:
        columns.insert(0, Column(f"mean of {len(tasks)}", tasks, is_mean=True))
    return title, columns + [Column(task, [task]) for task in tasks]


def _measured(run: Measured, setting: Setting, columns: Sequence[Column], scope: Scope) -> Row:
    by_task = {task: run.estimate(setting, task, scope) for task in tasks_of(scope)}
    return Row(
        run.name,
        run.tagged(str(setting)),
        setting,
        [intervals.of_tasks([by_task[task] for task in column.tasks]) for column in columns],
        {task: run.by_template(setting, task) for task in by_task},
    )


def _published(members: _Members, columns: Sequence[Column]) -> Iterator[Row]:
    models = [
        model
        for run, setting in members
        # The paper's own method is the yardstick for any that it did not try.
        for model in published.beside(run.run.model, [setting.fusion], published.MAIN)
        or published.beside(run.run.model, ["fid"], published.MAIN)
    ]
    for model in dict.fromkeys([*models, published.BASELINE]):
        values = [model.mean(column.tasks, model.shots) for column in columns]
        name = f"paper: {model}"
        label = name if model == published.BASELINE else f"{name} {model.fusion}"
        if any(values):
            name += same_checkpoint(model, [run for run, _ in members])
            yield Row(name, label, Setting(model.fusion, model.shots), values, is_published=True)
