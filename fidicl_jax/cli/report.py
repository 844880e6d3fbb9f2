"""Tabulate result folders or a study, and chart them beside the paper's figures in one page."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from rich.cells import cell_len

from fidicl_jax.cli import terminal
from fidicl_jax.errors import InputError
from fidicl_jax.io.atomic import check_writable, replacing
from fidicl_jax.io.paths import as_path
from fidicl_jax.report import measured, page, paired, reproduction, studied, tables
from fidicl_jax.report.crosstask import Gains
from fidicl_jax.report.intervals import Estimate
from fidicl_jax.results import gains
from fidicl_jax.results.folder import ResultFolder
from fidicl_jax.results.summary import listed

_WIDEST = 40  # a column
_BINDINGS = 3  # on a run's line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", metavar="FOLDER", help="result folders, or one study or work folder")
    add("--output", metavar="FILE", help="default: report.html in the first folder")
    add("--baseline", metavar="NAME", help="the run to compare a study's others with")


def run(args: argparse.Namespace) -> None:
    folders = [as_path(name) for name in args.folders]
    is_crossfit = any(map(gains.is_in, folders))
    if is_crossfit and len(folders) > 1:
        raise InputError("report on a CrossFit folder alone")
    if not (is_study := _is_study(folders)):
        for folder in [] if is_crossfit else folders:
            ResultFolder(folder).read_run()
        if args.baseline is not None:
            raise InputError(f"--baseline names a study's run, and {folders[0]} is not a study")
    output = as_path(args.output) if args.output else folders[0] / "report.html"
    check_writable(output)
    # This also keeps a slip from replacing results.csv or run.json.
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{output}: the report's name must end in .html")
    if is_crossfit:
        _write(page.render_gains(Gains(folders[0])), output)
        print_gains(folders[0])
    elif is_study:
        study = studied.read(folders[0], args.baseline)
        _write(page.render_study(study), output)
        _print_study(study)
    else:
        runs = measured.read(folders)
        _write(page.render(runs), output)
        _print(runs)
    terminal.say(f"Wrote {output}")


def print_summary(folders: Sequence[Path]) -> None:
    if _is_study(folders):
        _print_study(studied.read(folders[0]))
    else:
        _print(measured.read(folders))


def print_gains(folder: Path) -> None:
    found = Gains(folder)
    terminal.print_table(
        "Test scores, with the gain over direct fine-tuning", found.head, found.rows
    )
    print(*map(terminal.plain, found.notes), sep="\n")


def _is_study(folders: Sequence[Path]) -> bool:
    found = [folder for folder in folders if studied.can_read(folder)]
    if found and len(folders) > 1:
        raise InputError(f"{found[0]} is a study or a work folder, so report on it alone")
    return bool(found)


def _write(html: str, output: Path) -> None:
    with replacing(output) as temporary:
        temporary.write_text(html, encoding="utf-8", errors="replace")


def _print(runs: Sequence[measured.Measured]) -> None:
    for table in tables.headline(runs) + tables.others(runs):
        print(terminal.plain(f"Accuracy in percent, with 95% intervals: {table.title}"))
        _print_table(table)
    for one in runs:
        print(terminal.plain(one.tagged(f"{one.run.model}, in {one.path}")))
        differences = [f"{key} is {value}" for key, value in one.differences(runs).items()]
        for line in [*differences, *one.caveats()]:
            print(terminal.plain(f"  {line}"))


def _print_study(study: studied.Study) -> None:
    """Means alone, a line to a result. The page has each task's figures."""
    rows = [[r.name, r.status, *r.training, listed(r.bindings, _BINDINGS)] for r in study.runs]
    head = ["run", "status", "steps", "exported", "validation", "bindings that differ"]
    terminal.print_table(study.progress, head, rows)
    usual = [f"Where no other value is shown: {', '.join(study.usual)}"] if study.usual else []
    if any(len(run.bindings) > _BINDINGS for run in study.runs):
        usual = ["The report's page lists every binding that differs."]
    chosen = [f"{run.name}: {study.selection(run)}" for run in study.runs if run.candidates]
    if lines := [*usual, *chosen]:
        print(*map(terminal.plain, lines), sep="\n", end="\n\n")

    for one in study.runs:
        if one.routes:
            terminal.print_table(
                f"Routes of {one.name}", ["task", *one.routes.layers], one.routes.rows
            )
    for table in tables.headline(study.results, with_paper=False):
        _print_means("Accuracy in percent, with 95% intervals", table)
    if base := study.baseline:
        title = f"Difference from {base.name}" + (f" ({base.results.own})" if base.results else "")
        for table in (differences := paired.differences(study)):
            _print_means(f"{title}, with paired 95% intervals", table)
        if not differences:
            print(terminal.plain(f"{title}: no run shares a result with it yet."), end="\n\n")
    for beside in reproduction.tables(study):
        rows = [
            [
                row.name,
                f"{ours.mean.theirs:.1f}",
                _figure(ours.mean.ours),
                _figure(ours.mean.difference),
                ours.run + (f" ({', '.join(ours.shortfalls)})" if ours.shortfalls else ""),
            ]
            for row in beside.rows
            for ours in row.ours
        ]
        count = f"{len(beside.filled)} of {len(beside.rows)} rows have results"
        title = f"The paper's {beside.title}, over the tasks that both have; {count}"
        terminal.print_table(
            title, ["row", "paper", "ours", "difference", "run"], rows, beside.warning
        )
    for line in study.caveats:
        print(terminal.plain(line))


def _print_means(title: str, table: tables.Table) -> None:
    count = sum(column.is_mean for column in table.columns) or 1
    head = ["run", "method", *(column.name for column in table.columns[:count])]
    rows = [[row.model, str(row.setting), *map(_figure, row.values[:count])] for row in table.rows]
    terminal.print_table(f"{title}: {table.title}", head, rows)


def _print_table(table: tables.Table) -> None:
    """In as many blocks as the terminal's width needs. A model's name heads its rows."""
    head = ["", *(column.name for column in table.columns)]
    rows = [[f"  {row.setting}", *map(_figure, row.values)] for row in table.rows]
    widths = [min(max(map(cell_len, cells)), _WIDEST) for cells in zip(head, *rows, strict=True)]
    blocks = [[0, 1]]
    for index in range(2, len(head)):
        if sum(widths[i] + 2 for i in blocks[-1]) + widths[index] > terminal.width():
            blocks.append([0])
        blocks[-1].append(index)
    for block in blocks:
        sizes, model = [widths[i] for i in block], None
        terminal.print_row([head[i] for i in block], sizes)
        for row, cells in zip(table.rows, rows, strict=True):
            if row.model != model:
                print(terminal.plain(model := row.model))
            terminal.print_row([cells[i] for i in block], sizes)
        print()


def _figure(value: Estimate | None) -> str:
    if not value:
        return "-"
    return f"{value.figure:>4}" + ("" if value.margin is None else f" ±{value.margin:.1f}")
