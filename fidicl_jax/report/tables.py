"""Scores by task. Rows share a table only if they cover the same tasks and templates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fidicl_jax.data import paper
from fidicl_jax.data.metrics import ACCURACY
from fidicl_jax.report import published
from fidicl_jax.report.intervals import Difference, Estimate
from fidicl_jax.report.scores import Coverage, FolderScores, in_order, same_checkpoint, tasks_of
from fidicl_jax.results.summary import Setting, mean_name

LEVELS = {"chance": "a random choice", "majority": "always the same answer"}


def capitalised(metric: str) -> str:
    """Returns a metric's name as it begins a title."""
    return {"macro-f1": "Macro-F1", "rouge-l": "ROUGE-L"}.get(metric, metric.capitalize())


class Entry(NamedTuple):
    """One setting of one folder."""

    run: FolderScores
    setting: Setting

    def __str__(self) -> str:
        return f"{self.run.prefix}{self.setting}"


class TaskColumn(NamedTuple):
    """A column of one task, or of the mean over several."""

    name: str
    tasks: Sequence[str]
    is_mean: bool = False


@dataclass(frozen=True)
class ScoreRow:
    """Scores that were measured here, or that the paper printed, or one of the `LEVELS`."""

    model: str
    label: str  # the least that tells this row from the others
    setting: Setting
    values: Sequence[Estimate | None]  # by column
    entry: Entry | None = None  # if it was measured
    is_published: bool = False

    @property
    def figures(self) -> list[str]:
        return [str(value or "-") for value in self.values]


class ScoreTable(NamedTuple):
    title: str
    columns: list[TaskColumn]
    rows: list[ScoreRow]
    baseline: Entry | None = None  # if the rows are differences from it

    @property
    def measured(self) -> list[ScoreRow]:
        return [row for row in self.rows if row.entry]

    def metric(self, column: TaskColumn | None = None) -> str:
        """Names the metric of a column, or of the whole table."""
        run = next(row.entry.run for row in self.rows if row.entry)
        return run.metric_of(t for one in ([column] if column else self.columns) for t in one.tasks)

    @property
    def head(self) -> list[str]:
        """The columns' names. Where tasks differ in their metric, each names its own."""
        mixed = self.metric() == "score"
        return [
            f"{one.name} ({self.metric(one)})" if mixed and not one.is_mean else one.name
            for one in self.columns
        ]

    @property
    def caption(self) -> str:
        if self.baseline is None:
            return f"{capitalised(self.metric())} in percent, with 95% intervals: {self.title}"
        metric = "" if self.metric() == ACCURACY else f" in {self.metric()}"
        return f"Difference{metric} from {self.baseline}, with paired 95% intervals: {self.title}"

    def is_best(self, row: ScoreRow, index: int) -> bool:
        """Returns whether `row` has the highest of several measured figures in that column."""
        rivals = [value for other in self.measured if (value := other.values[index])]
        if not (row.entry and (own := row.values[index])) or isinstance(own, Difference):
            return False
        return len(rivals) > 1 and own.figure == max(rivals, key=lambda one: one.mean).figure


def headline(runs: Sequence[FolderScores], with_paper: bool = True) -> list[ScoreTable]:
    """Returns tables of each method's headline setting, with the levels and the paper's figures."""
    found = []
    for entries, title, columns in _groups([Entry(run, s) for run in runs for s in run.headline]):
        rows = [_our_row(entry, columns) for entry in entries]
        rows += _level_rows(entries, columns)
        rows += _paper_rows(entries, columns) if with_paper else []
        found.append(ScoreTable(title, columns, rows))
    return found


def others(runs: Sequence[FolderScores]) -> list[ScoreTable]:
    """Returns tables of the other settings, with their headlines over the same templates."""
    found = []
    rest = [Entry(run, s) for run in runs for s in run.settings if s not in run.headline]
    for entries, title, columns in _groups(rest):
        coverages: dict[Entry, Coverage] = {}
        for run, setting in entries:
            for shown in (*run.headline, setting):
                if shown.fusion == setting.fusion and run.coverage[setting] <= run.coverage[shown]:
                    coverages[Entry(run, shown)] = run.coverage[setting]
        order = sorted(coverages, key=lambda e: (runs.index(e.run), e.run.settings.index(e[1])))
        rows = [_our_row(entry, columns, coverages[entry]) for entry in order]
        found.append(ScoreTable(title, columns, rows))
    return found


def _groups(everything: list[Entry]) -> Iterator[tuple[list[Entry], str, list[TaskColumn]]]:
    """Groups settings by what they cover, and yields each group with its title and columns."""
    runs = {run for run, _ in everything}
    groups: dict[tuple[tuple[str, ...], Coverage, str], list[Entry]] = {}
    for run, setting in everything:
        tasks = tuple(in_order(run.cells[setting]))
        expected = frozenset().union(*(other.expected(tasks) for other in runs))
        lacking = expected - run.coverage[setting]
        groups.setdefault((tasks, lacking, run.split), []).append(Entry(run, setting))
    for (tasks, lacking, _), entries in sorted(groups.items(), key=lambda item: -len(item[0][0])):
        yield entries, *heading(tasks, tasks_of(lacking))


def heading(tasks: Sequence[str], partial: Sequence[str]) -> tuple[str, list[TaskColumn]]:
    """Returns a table's title and columns. The tasks in `partial` lack some templates."""
    title = mean_name(tasks, partial) if tasks[1:] or partial else tasks[0]
    columns = [
        TaskColumn(name, suite, is_mean=True)
        for name, suite in paper.SUITES.items()
        if set(suite) <= set(tasks) - set(partial)
    ]
    if title not in paper.SUITES and len(tasks) > 1:
        columns.insert(0, TaskColumn(f"mean of {len(tasks)}", tasks, is_mean=True))
    return title, columns + [TaskColumn(task, [task]) for task in tasks]


def _our_row(
    entry: Entry, columns: Sequence[TaskColumn], coverage: Coverage | None = None
) -> ScoreRow:
    run, setting = entry
    values = [run.estimate(setting, column.tasks, coverage) for column in columns]
    return ScoreRow(run.name, str(entry), setting, values, entry)


def _level_rows(entries: Sequence[Entry], columns: Sequence[TaskColumn]) -> Iterator[ScoreRow]:
    """Yields the levels of the first folder, and of any other whose queries give other levels."""
    for name, meaning in LEVELS.items():
        found: dict[tuple[Estimate | None, ...], FolderScores] = {}
        for run, setting in dict(entries).items():
            values = (run.level(name, one.tasks, run.coverage[setting]) for one in columns)
            found.setdefault(tuple(v and Estimate(round(v.mean, 1)) for v in values), run)
        for levels, run in found.items():
            whose = run.prefix if len(found) > 1 else ""
            if any(levels):
                yield ScoreRow(whose + meaning, whose + name, Setting(name, 0), levels)


def _paper_rows(entries: Sequence[Entry], columns: Sequence[TaskColumn]) -> Iterator[ScoreRow]:
    models = [
        model
        for run, setting in entries
        if run.has_counterpart
        # The paper's own method is the yardstick for any that it did not try.
        for model in published.nearest(run.record.model, [setting.fusion], published.MAIN)
        or published.nearest(run.record.model, ["fid"], published.MAIN)
    ]
    for model in dict.fromkeys([*models, published.BASELINE] if models else []):
        values = [model.mean(column.tasks, model.shots) for column in columns]
        name = f"paper: {model}"
        label = name if model == published.BASELINE else f"{name} {model.fusion}"
        if any(values):
            name += same_checkpoint(model, [run for run, _ in entries])
            setting = Setting(model.fusion, model.shots)
            yield ScoreRow(name, label, setting, values, is_published=True)
