"""Measure the paper's run-time table, and a training step, on this machine."""

import argparse
from dataclasses import fields

from fidicl_jax.api.bench import CHART, RECORD, benchmark
from fidicl_jax.bench import display
from fidicl_jax.bench.rounds import Figures
from fidicl_jax.bench.suite import PARTS, Suite
from fidicl_jax.cli import options, terminal
from fidicl_jax.io.paths import as_path

SHAPES = "tiny", "small", "base", "large", "xl", "xxl"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to time (lists are separated by commas)")
    options.add_model(group)
    add = group.add_argument
    add("--shape", choices=SHAPES, help="random weights in place of --model: nothing is downloaded")
    add("--task", help="a registered task, such as rte (default: random tokens of RTE's lengths)")
    add("--template", help="promptsource's name (default: GPT-3 style, or the first)")
    add("--parts", type=options.names, help=f"default: {','.join(PARTS)}")
    add("--fusion", type=options.names, help="default: every method, and auto")
    add("--shots", type=options.numbers, help="default: 2 to 16, and for fid up to 512")
    add("--queries", type=options.positive, metavar="N", help="default: 48 on a CPU, else 2048")
    add("--rounds", type=options.positive, metavar="N", help="to take medians over (default: 3)")
    add("--output", metavar="DIR", help=f"a folder for {RECORD} and {CHART}")
    options.add_devices(parser, hosts=False)
    options.add_data(parser)


def run(args: argparse.Namespace) -> None:
    names = ["model", "shape", "dtype", "task", "template", *(f.name for f in fields(Suite))]
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    output = as_path(args.output) if args.output else None
    benchmark(options.config(args, "data", "hardware"), output=output, on_end=_print, **given)


def _print(record: Figures) -> None:
    print(terminal.plain(display.caption(record)), end="\n\n")
    for table in display.tables(record):
        terminal.print_table(*table)
    for note in display.notes(record):
        print(terminal.plain(note))
