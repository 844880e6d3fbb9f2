"""Accuracy by task. Rows share a table only if they cover the same tasks and templates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fidicl_jax.data import paper
from fidicl_jax.model.record import CAUSAL_LAYOUTS
from fidicl_jax.report import intervals, published
from fidicl_jax.report.intervals import Estimate
from fidicl_jax.report.scores import Coverage, FolderScores, in_order, same_checkpoint, tasks_of
from fidicl_jax.results.summary import Setting, mean_name

_Members = list[tuple[FolderScores, Setting]]


class TaskColumn(NamedTuple):
    """A column of one task, or of the mean over several."""

    name: str
    tasks: Sequence[str]
    is_mean: bool = False


@dataclass(frozen=True)
class AccuracyRow:
    """One model's accuracies in one setting, measured here or printed in the paper."""

    model: str
    label: str  # the least that tells this row from the others
    setting: Setting
    values: list[Estimate | None]  # by column
    # By task, then by template. The paper's rows have none.
    templates: dict[str, dict[str, float]] = field(default_factory=dict)
    is_published: bool = False

    @property
    def figures(self) -> list[str]:
        return [str(value or "-") for value in self.values]


class AccuracyTable(NamedTuple):
    title: str
    columns: list[TaskColumn]
    rows: list[AccuracyRow]


def headline(runs: Sequence[FolderScores], with_paper: bool = True) -> list[AccuracyTable]:
    """Returns tables of each method's headline setting, with the paper's figures below them."""
    found = []
    for members, title, columns in _groups([(run, s) for run in runs for s in run.headline]):
        rows = [_our_row(run, setting, columns, run.coverage[setting]) for run, setting in members]
        rows += _paper_rows(members, columns) if with_paper else []
        found.append(AccuracyTable(title, columns, rows))
    return found


def others(runs: Sequence[FolderScores]) -> list[AccuracyTable]:
    """Returns tables of the other settings, each below its headline over the same templates."""
    found = []
    rest = [(run, s) for run in runs for s in run.settings if s not in run.headline]
    for members, title, columns in _groups(rest):
        coverages: dict[tuple[FolderScores, Setting], Coverage] = {}
        for run, setting in members:
            for shown in (*run.headline, setting):
                if shown.fusion == setting.fusion and run.coverage[setting] <= run.coverage[shown]:
                    coverages[run, shown] = run.coverage[setting]
        rows = [_our_row(*member, columns, coverage) for member, coverage in coverages.items()]
        found.append(AccuracyTable(title, columns, rows))
    return found


def _groups(everything: _Members) -> Iterator[tuple[_Members, str, list[TaskColumn]]]:
    """Groups settings by what they cover, and yields each group with its title and columns."""
    runs = {run for run, _ in everything}
    groups: dict[tuple[tuple[str, ...], Coverage], _Members] = {}
    for run, setting in everything:
        tasks = tuple(in_order(run.cells[setting]))
        expected = frozenset().union(*(other.expected(tasks) for other in runs))
        lacking = expected - run.coverage[setting]
        groups.setdefault((tasks, lacking), []).append((run, setting))
    for (tasks, lacking), members in sorted(groups.items(), key=lambda item: -len(item[0][0])):
        yield members, *heading(tasks, tasks_of(lacking))


def heading(tasks: Sequence[str], partial: Sequence[str]) -> tuple[str, list[TaskColumn]]:
    """Returns a table's title and columns. The tasks in `partial` lack some templates."""
    title = mean_name(tasks, partial)
    columns = [
        TaskColumn(name, suite, is_mean=True)
        for name, suite in paper.SUITES.items()
        if set(suite) <= set(tasks) - set(partial)
    ]
    if title not in paper.SUITES and len(tasks) > 1:
        columns.insert(0, TaskColumn(f"mean of {len(tasks)}", tasks, is_mean=True))
    return title, columns + [TaskColumn(task, [task]) for task in tasks]


def _our_row(
    run: FolderScores, setting: Setting, columns: Sequence[TaskColumn], coverage: Coverage
) -> AccuracyRow:
    by_task = {task: run.estimate(setting, task, coverage) for task in tasks_of(coverage)}
    return AccuracyRow(
        run.name,
        f"{run.prefix}{setting}",
        setting,
        [intervals.of_tasks([by_task[task] for task in column.tasks]) for column in columns],
        {task: run.by_template(setting, task) for task in by_task},
    )


def _paper_rows(members: _Members, columns: Sequence[TaskColumn]) -> Iterator[AccuracyRow]:
    models = [
        model
        for run, setting in members
        if run.record.identity.get("layout") not in CAUSAL_LAYOUTS
        or published.has(run.record.model)
        # The paper's own method is the yardstick for any that it did not try.
        for model in published.nearest(run.record.model, [setting.fusion], published.MAIN)
        or published.nearest(run.record.model, ["fid"], published.MAIN)
    ]
    for model in dict.fromkeys([*models, published.BASELINE]):
        values = [model.mean(column.tasks, model.shots) for column in columns]
        name = f"paper: {model}"
        label = name if model == published.BASELINE else f"{name} {model.fusion}"
        if any(values):
            name += same_checkpoint(model, [run for run, _ in members])
            yield AccuracyRow(
                name, label, Setting(model.fusion, model.shots), values, is_published=True
            )
