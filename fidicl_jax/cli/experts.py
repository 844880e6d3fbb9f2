"""Show each task's route through a mixture of experts; score it, or export it as a plain T5."""

import argparse

from fidicl_jax.api.experts import route_tasks
from fidicl_jax.cli import options, terminal
from fidicl_jax.io.paths import as_path
from fidicl_jax.report.crosstask import Routes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a mixture's export")
    add("--tasks", type=options.names, help="registered tasks, seen or not (default: the seen)")
    add("--disable", type=options.names, default=(), metavar="A,B", help="such as encoder.3.1")
    add("--score", action="store_true", help="generate answers to each task's validation rows")
    add("--limit", type=options.positive, metavar="N", help="a seeded sample of those rows")
    add("--output", metavar="DIR", help="export one task's experts as a plain T5")
    add("--dtype", help="auto (default), float32 or bfloat16")
    options.add_data(parser)


def run(args: argparse.Namespace) -> None:
    config = options.config(args, "data", "training")
    given = {name: getattr(args, name) for name in ("disable", "score", "limit", "dtype")}
    output = as_path(args.output) if args.output else None
    layers, shares, scores = route_tasks(config, args.model, args.tasks, output=output, **given)
    terminal.print_table("Each layer's expert", ["task", *layers], Routes(layers, shares).rows)
    if rows := [[task, metric, f"{100 * score:.1f}"] for task, metric, score in scores]:
        terminal.print_table("With no fine-tuning", ["task", "metric", "score"], rows)
