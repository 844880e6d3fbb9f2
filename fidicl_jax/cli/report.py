"""Tabulate result folders or a study, and chart them beside the paper's figures in one page."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from fidicl_jax.cli import terminal
from fidicl_jax.report.writing import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", metavar="FOLDER", help="result folders, or one study or work folder")
    add("--output", metavar="FILE", help="default: report.html in the first folder")
    add("--baseline", metavar="NAME", help="the run to compare a study's others with")


def run(args: argparse.Namespace) -> None:
    report = Report(args.folders, args.baseline, terminal.width())
    path = report.write(args.output)
    _print(report)
    terminal.say(f"Wrote {path}")


def print_summary(folders: Sequence[Path]) -> None:
    _print(Report(folders, width=terminal.width()))


def _print(report: Report) -> None:
    for part in report.summary:
        if isinstance(part, str):
            print(terminal.plain(part))
        else:
            terminal.print_table(*part)
