"""Differences from a baseline, paired by template, seed and query."""

from collections.abc import Sequence
from typing import NamedTuple

from fidicl_jax.errors import unknown
from fidicl_jax.report import intervals
from fidicl_jax.report.intervals import Outcomes
from fidicl_jax.report.scores import FolderScores, in_order, tasks_of
from fidicl_jax.report.tables import Entry, ScoreRow, ScoreTable, heading
from fidicl_jax.results.folder import Cell
from fidicl_jax.results.summary import Setting, listed


class Differences(NamedTuple):
    tables: list[ScoreTable]
    unpaired: list[str]  # a sentence for each reason why some results are not in them


def find(runs: Sequence[FolderScores], name: str, study_runs: Sequence[str]) -> Entry:
    """Returns the baseline that a method, a folder or run, or the two as in `2:fid` names."""
    methods: dict[str, Entry] = {}
    folders: dict[str, Entry] = {}
    for run in reversed(runs):  # so that the first to have a name keeps it
        names = {run.tag, *(part.tag for part in run.parts)}
        names |= set() if study_runs else {str(run.path), run.path.name}
        folders |= {own: Entry(run, run.main_setting) for own in names - {""}}
        for setting in [*reversed(run.settings), *run.headline]:
            methods[setting.fusion] = Entry(run, setting)
            folders |= {f"{own}:{setting.fusion}": Entry(run, setting) for own in names - {""}}
    known = methods | folders if study_runs else folders | methods
    if (entry := known.get(name) or known.get(name.rstrip("/"))) is None:
        raise unknown("baseline", name, {*methods, *study_runs, *(run.tag for run in runs)} - {""})
    return entry


def differences(runs: Sequence[FolderScores], baseline: Entry) -> Differences:
    """Compares every other setting with the baseline's method, at the same shots if it has them."""
    found: dict[object, ScoreTable] = {}
    reasons: dict[tuple[FolderScores, str], set[str]] = {}
    for entry in (Entry(run, setting) for run in runs for setting in run.settings):
        base = Entry(baseline.run, entry.setting._replace(fusion=baseline.setting.fusion))
        if base == entry or base.setting not in base.run.cells:
            base = baseline
        if base == entry:
            continue
        gains, unpaired = gains_over(entry, base)
        for task, why in unpaired.items():
            reasons.setdefault((entry.run, why), set()).add(task)
        if tasks := tuple(gains):
            shared = {cell[:2] for task in tasks for cell in gains[task]}
            lacking = (entry.run.expected(tasks) | base.run.expected(tasks)) - shared
            title, columns = heading(tasks, tasks_of(lacking))
            table = found.setdefault((base, tasks, lacking), ScoreTable(title, columns, [], base))
            cells = (
                {c: g for task in one.tasks for c, g in gains[task].items()} for one in columns
            )
            values = [intervals.of_gains(own, base.run.sources) for own in cells]
            table.rows.append(ScoreRow(entry.run.name, str(entry), entry.setting, values, entry))

    def place(table: ScoreTable) -> tuple[bool, int, int]:
        setting = (table.baseline or baseline).setting
        return (
            setting != baseline.setting,
            baseline.run.settings.index(setting),
            -len(table.columns),
        )

    sentences = [
        _not_paired(run, baseline.run, listed(in_order(tasks)), why)
        for (run, why), tasks in reasons.items()
    ]
    return Differences(sorted(found.values(), key=place), sentences)


def lead(table: ScoreTable) -> tuple[Entry, str]:
    """Returns the best of a table's first column, and sentences on whether its lead is noise."""
    ranked = [(row.values[0], row.entry) for row in table.rows if row.entry and row.values[0]]
    (score, best), *rest = sorted(ranked, key=lambda pair: -pair[0].mean)
    if not rest:
        return best, ""
    second, column = rest[0][1], table.columns[0]
    where = f"the {column.name} tasks" if column.name.startswith("mean of") else column.name
    words = f"The highest {table.metric(column)} on {where} is {score.figure}"
    words += f", from {best}. "
    gains, unpaired = gains_over(best, second)
    for task, why in unpaired.items():
        return best, words + _not_paired(best.run, second.run, task, why)
    cells = {cell: gain for task in column.tasks for cell, gain in gains[task].items()}
    gap = intervals.of_gains(cells, best.run.sources)
    verdict = "more than noise" if gap.low > 0 else "within the noise"
    if abs(gap.mean - (score.mean - rest[0][0].mean)) > 0.05:
        verdict = f"{'reversed' if gap.high < 0 else verdict} on the results that both have"
    return best, words + (
        f"Its lead over the next, {second}, is {verdict}: {gap.figure} points, "
        f"with a paired 95% interval from {gap.low:+z.1f} to {gap.high:+z.1f}."
    )


def gains_over(ours: Entry, base: Entry) -> tuple[dict[str, dict[Cell, Outcomes]], dict[str, str]]:
    """Returns the gains on each task that both have, and why any such task has none."""
    gains: dict[str, dict[Cell, Outcomes]] = {}
    unpaired = {}
    first, second = (run.cells[setting] for run, setting in (ours, base))
    for task in in_order(first.keys() & second.keys()):
        why = why_unlike(ours.run, base.run, task)
        # Zero-shot has no seeds, so its one result meets each of the other side's.
        for cell in () if why else first[task] if ours.setting.shots else second[task]:
            here = first[task].get(_in_setting(cell, ours.setting))
            there = second[task].get(_in_setting(cell, base.setting))
            if here and there and (gain := intervals.gain(here, there)):
                gains.setdefault(task, {})[cell] = gain
        if task not in gains:
            unpaired[task] = why or "they share no template and seed"
    return gains, unpaired


def why_unlike(first: FolderScores, second: FolderScores, task: str) -> str | None:
    """Returns a clause on how two folders' queries of a task differ, if they do."""
    records = first.record, second.record
    if first.split != second.split:
        return f"their queries are the {first.split} split and the {second.split} split"
    counts = [record.query_rows.get(task, 0) for record in records]
    if all(counts) and len(set(counts)) > 1:
        return "their queries come from {:,} and {:,} rows".format(*counts)
    limits = [record.identity.get("limit") for record in records]
    if len({limit if limit and not 0 < counts[0] <= limit else None for limit in limits}) > 1:
        return "their queries differ, as --limit was {} and {}".format(
            *(limit or "not set" for limit in limits)
        )
    for key in sorted(first.queries.keys() & second.queries.keys()):
        ours, theirs = first.queries[key], second.queries[key]
        if key[0] == task and ours.hashes and theirs.hashes and not ours.hashes & theirs.hashes:
            if None not in (ours.sampled, theirs.sampled):
                return "their queries differ in text or labels"
            return (
                "their data or their tokenizers differ. If the queries are the same, repeat both "
                "evaluations, which records the queries and scores nothing again"
            )
    return None


def _not_paired(run: FolderScores, other: FolderScores, tasks: str, why: str) -> str:
    who = f"Some results of {run.label}" if run is other else f"{run.label} and {other.label}"
    return f"{who} are not paired on {tasks}: {why}."


def _in_setting(cell: Cell, setting: Setting) -> Cell:
    return cell._replace(**setting._asdict(), seed=cell.seed if setting.shots else 0)
