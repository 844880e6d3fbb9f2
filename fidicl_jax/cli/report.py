"""Tabulate result folders, and chart them beside the paper's figures in one HTML page."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from rich.cells import cell_len

from fidicl_jax.atomic import check_writable, replacing
from fidicl_jax.cli import terminal
from fidicl_jax.errors import InputError
from fidicl_jax.evaluation.report import measured, page, tables
from fidicl_jax.evaluation.report.intervals import Estimate
from fidicl_jax.evaluation.results import ResultFolder
from fidicl_jax.paths import as_path

_WIDEST = 40  # a column


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", metavar="FOLDER", help="written by fidicl evaluate")
    add("--output", metavar="FILE", help="default: report.html in the first folder")


def run(args: argparse.Namespace) -> None:
    folders = [as_path(name) for name in args.folders]
    for folder in folders:
        ResultFolder(folder).read_run()
    output = as_path(args.output) if args.output else folders[0] / "report.html"
    check_writable(output)
    # This also keeps a slip from replacing results.csv or run.json.
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{output}: the report's name must end in .html")
    runs = measured.read(folders)
    with replacing(output) as temporary:
        temporary.write_text(page.render(runs), encoding="utf-8", errors="replace")
    _print(runs)
    terminal.say(f"Wrote {output}")


def print_summary(folders: Sequence[Path]) -> None:
    _print(measured.read(folders))


def _print(runs: Sequence[measured.Measured]) -> None:
    for table in tables.headline(runs) + tables.others(runs):
        print(terminal.plain(f"Accuracy in percent, with 95% intervals: {table.title}"))
        _print_table(table)
    for one in runs:
        print(terminal.plain(one.tagged(f"{one.run.model}, in {one.path}")))
        differences = [f"{key} is {value}" for key, value in one.differences(runs).items()]
        for line in [*differences, *one.caveats()]:
            print(terminal.plain(f"  {line}"))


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
    return f"{value.mean:4.1f}" + ("" if value.margin is None else f" ±{value.margin:.1f}")
