"""A report's summary for a terminal, as lines and tables of text. The command prints them."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from rich.cells import cell_len

from fidicl_jax.report import reproduction
from fidicl_jax.report.crosstask import GainsReport
from fidicl_jax.report.findings import Findings
from fidicl_jax.report.study import StudyReport
from fidicl_jax.report.tables import ScoreTable
from fidicl_jax.results.summary import listed

_BINDINGS = 3  # on a run's line
_GAP = 2  # spaces between columns


class TextTable(NamedTuple):
    title: str
    head: list[str]
    rows: list[list[str]]
    note: str = ""


Summary = Iterator[TextTable | str]


def of_folders(found: Findings, width: int) -> Summary:
    """Yields each task's figures, in tables of at most `width` characters, and the caveats."""
    runs = found.runs
    for table in found.headline + found.others + found.further_metrics:
        yield from _by_task(table, width)
    yield from _comparison(found, lambda table: _by_task(table, width))
    for run in runs:
        yield f"{run.prefix}{run.record.model}, in {run.path}"
        yield from (f"  {key} is {value}" for key, value in run.differences(runs).items())
        yield from (f"  {caveat}" for caveat in run.caveats())


def of_gains(gains: GainsReport) -> Summary:
    yield TextTable(gains.title, gains.head, gains.rows)
    yield from gains.notes


def of_study(study: StudyReport, found: Findings) -> Summary:
    """Yields the runs and their means alone. The page has each task's figures."""
    rows = [[r.name, r.status, *r.training, listed(r.bindings, _BINDINGS)] for r in study.runs]
    head = ["run", "status", "steps", "exported", "validation", "bindings that differ"]
    yield TextTable(study.progress, head, rows)
    notes = [f"{run.name}: {study.selection(run)}" for run in study.runs if run.candidates]
    if any(len(run.bindings) > _BINDINGS for run in study.runs):
        notes.insert(0, "The report's page lists every binding that differs.")
    elif study.usual_bindings:
        notes.insert(0, f"Where no other value is shown: {', '.join(study.usual_bindings)}")
    if notes:
        yield from [*notes, ""]
    for run in study.runs:
        if routes := run.history.routes:
            yield TextTable(f"Routes of {run.name}", ["task", *routes.layers], routes.rows)
    yield from map(_means, found.headline)
    yield from _comparison(found, lambda table: [_means(table)])
    yield from map(_beside_the_paper, reproduction.tables(study))
    yield from study.caveats


def _comparison(found: Findings, show: Callable[[ScoreTable], Iterable[TextTable]]) -> Summary:
    """Yields the differences if a baseline was named, and then the best method's lead."""
    sentences = [found.lead]
    if found.named_baseline:
        for table in found.differences.tables:
            yield from show(table)
        sentences = [*found.differences.unpaired, found.lead]
    for sentence in filter(None, sentences):
        yield from [sentence, ""]


def _beside_the_paper(table: reproduction.PaperTable) -> TextTable:
    rows = [
        [
            row.name,
            f"{ours.mean.theirs:.1f}",
            str(ours.mean.ours),
            str(ours.mean.difference),
            ours.name,
        ]
        for row in table.rows
        for ours in row.ours
    ]
    count = f"{len(table.filled)} of {len(table.rows)} rows have results"
    title = f"The paper's {table.title}, over the tasks that both have; {count}"
    return TextTable(title, ["row", "paper", "ours", "difference", "run"], rows, table.warning)


def _means(table: ScoreTable) -> TextTable:
    count = sum(column.is_mean for column in table.columns) or 1
    head = ["run", "method", *table.head[:count]]
    rows = [[row.model, str(row.setting), *row.figures[:count]] for row in table.rows]
    return TextTable(table.caption, head, rows)


def _by_task(table: ScoreTable, width: int) -> Iterator[TextTable]:
    """Yields the table in as many parts as `width` needs. A model's name heads its rows."""
    head = ["", *table.head]
    rows, model = [], None
    for row in table.rows:
        if not (row.entry or row.is_published):
            rows.append([row.label, *row.figures])
            continue
        if row.model != model:
            rows.append([model := row.model] + [""] * len(table.columns))
        rows.append([f"  {row.setting}", *row.figures])
    widths = [max(map(cell_len, cells)) for cells in zip(head, *rows, strict=True)]
    parts = [[0, 1]]  # the indices of their columns
    for index in range(2, len(head)):
        if sum(widths[i] + _GAP for i in parts[-1]) + widths[index] > width:
            parts.append([0])
        parts[-1].append(index)
    for part in parts:
        title = table.caption if part is parts[0] else ""
        yield TextTable(title, [head[i] for i in part], [[row[i] for i in part] for row in rows])
