"""Tabulate, compare and chart result folders or a study, as one page or as LaTeX."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from fidicl_jax.cli import terminal
from fidicl_jax.report.writing import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", metavar="FOLDER", help="result folders, or one study or work folder")
    add(
        "--output", metavar="FILE", help="a .html or .tex; default: report.html in the first folder"
    )
    add("--baseline", metavar="NAME", help="the method, folder or run to compare the rest with")
    add("--metric", metavar="NAME", help="the metric to show; default: each task's first")
    add("--mean-over", metavar="NAME", help="average a study's runs that differ only in this")
    add("--no-examples", action="store_true", help="leave the queries' text off the page")
    add("--figures", metavar="DIR", help="also write each chart there, as PDF and SVG")


def run(args: argparse.Namespace) -> None:
    report = Report(
        args.folders,
        args.baseline,
        metric=args.metric,
        mean_over=args.mean_over,
        examples=not args.no_examples,
    )
    path = report.write(args.output, args.figures)
    _print(report)
    terminal.say(f"Wrote {path}" + (f", and the charts in {args.figures}" if args.figures else ""))


def print_summary(folders: Sequence[Path]) -> None:
    _print(Report(folders))


def _print(report: Report) -> None:
    for part in report.summary(terminal.width()):
        if isinstance(part, str):
            print(terminal.plain(part))
        else:
            terminal.print_table(*part)
