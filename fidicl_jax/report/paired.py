"""Each run's differences from a study's baseline, paired by template, seed and query."""

from collections.abc import Iterator

from fidicl_jax.report import intervals, tables
from fidicl_jax.report.intervals import Difference, Marks
from fidicl_jax.report.measured import in_order
from fidicl_jax.report.studied import Results, Study
from fidicl_jax.results.folder import Cell

_Pairs = dict[Cell, tuple[Marks, Marks]]


def differences(study: Study) -> list[tables.Table]:
    """Runs share a table only if they share the same tasks and templates with the baseline."""
    base = study.baseline.results if study.baseline else None
    found: dict[object, tables.Table] = {}
    for run in study.results:
        if not base or run is base:
            continue
        pairs = dict(_pairs(run, base))
        by_task: dict[str, Difference] = {
            task: one for task, cells in pairs.items() if (one := intervals.of_pairs(cells))
        }
        if by_task:
            tasks = tuple(by_task)
            shared = {cell[:2] for task in tasks for cell in pairs[task]}
            lacking = (run.wanted(tasks) | base.wanted(tasks)) - shared
            title, columns = tables.heading(tasks, in_order(task for task, _ in lacking))
            table = found.setdefault((tasks, lacking), tables.Table(title, columns, []))
            values = [intervals.of_tasks([by_task[t] for t in one.tasks]) for one in columns]
            table.rows.append(tables.Row(run.name, run.name, run.own, [*values]))
    return sorted(found.values(), key=lambda table: -len(table.columns))


def _pairs(run: Results, base: Results) -> Iterator[tuple[str, _Pairs]]:
    ours, theirs = run.cells[run.own], base.cells[base.own]
    for task in in_order(ours.keys() & theirs.keys()):
        sides = [
            {(cell.template, cell.seed): marks for cell, marks in side[task].items()}
            for side in (ours, theirs)
        ]
        pairs = {}
        # Zero-shot has no seeds, so its one result meets each of the other side's.
        for cell in ours[task] if run.own.shots else theirs[task]:
            first, second = (
                side.get((cell.template, cell.seed if one.own.shots else 0))
                for side, one in zip(sides, (run, base), strict=True)
            )
            if first and second:
                pairs[cell] = first, second
        yield task, pairs
