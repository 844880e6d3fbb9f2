"""Each run's differences from a study's baseline, paired by template, seed and query."""

from collections.abc import Iterator

from fidicl_jax.report import intervals
from fidicl_jax.report.intervals import Outcomes
from fidicl_jax.report.scores import in_order, tasks_of
from fidicl_jax.report.study import RunScores, StudyReport
from fidicl_jax.report.tables import AccuracyRow, AccuracyTable, heading
from fidicl_jax.results.folder import Cell
from fidicl_jax.results.summary import Setting

_Pairs = dict[Cell, tuple[Outcomes, Outcomes]]


def differences(study: StudyReport) -> list[AccuracyTable]:
    """Returns a table for each set of tasks and templates that runs share with the baseline."""
    base = study.baseline_results
    found: dict[object, AccuracyTable] = {}
    for run in study.results:
        if not base or run is base:
            continue
        pairs = dict(_pairs(run, base))
        by_task = {task: gap for task in pairs if (gap := intervals.of_pairs(pairs[task]))}
        if tasks := tuple(by_task):
            shared = {cell[:2] for task in tasks for cell in pairs[task]}
            lacking = (run.expected(tasks) | base.expected(tasks)) - shared
            title, columns = heading(tasks, tasks_of(lacking))
            table = found.setdefault((tasks, lacking), AccuracyTable(title, columns, []))
            values = [intervals.of_tasks([by_task[t] for t in column.tasks]) for column in columns]
            table.rows.append(AccuracyRow(run.name, run.name, run.main_setting, [*values]))
    return sorted(found.values(), key=lambda table: -len(table.columns))


def _pairs(run: RunScores, base: RunScores) -> Iterator[tuple[str, _Pairs]]:
    """Yields each task of both runs, with their results matched by template and seed."""
    ours, theirs = run.cells[run.main_setting], base.cells[base.main_setting]
    for task in in_order(ours.keys() & theirs.keys()):
        pairs = {}
        # Zero-shot has no seeds, so its one result meets each of the other side's.
        for cell in ours[task] if run.main_setting.shots else theirs[task]:
            first = ours[task].get(_in_setting(cell, run.main_setting))
            second = theirs[task].get(_in_setting(cell, base.main_setting))
            if first and second:
                pairs[cell] = first, second
        yield task, pairs


def _in_setting(cell: Cell, setting: Setting) -> Cell:
    return cell._replace(**setting._asdict(), seed=cell.seed if setting.shots else 0)
