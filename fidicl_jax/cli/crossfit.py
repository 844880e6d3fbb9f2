"""Fine-tune on a partition's held-out tasks, directly and after upstream learning. It resumes."""

import argparse
from typing import Any

from fidicl_jax.api.crossfit import Entrant, compare
from fidicl_jax.cli import options, report, terminal
from fidicl_jax.crosstask.crossfit.partition import TASKS
from fidicl_jax.errors import InputError, quote
from fidicl_jax.io import hosts
from fidicl_jax.io.paths import as_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--list", action="store_true", help="print CrossFit's tasks, each with ours")
    add("--output", metavar="DIR", help="the result folder, or its URL")
    add("--model", help="to fine-tune directly (default: the gin files' Model.pretrained)")
    each: Any = {"action": "append", "default": [], "metavar": "NAME=MODEL"}
    add("--upstream", **each, help="an upstream run's export, to fine-tune; repeatable")
    add("--in-context", **each, help="a model that gets the samples as shots; repeatable")
    add("--part", default="test", choices=("dev", "test"), help="of the partition (default: test)")
    add("--limit", type=options.positive, metavar="N", help="a seeded sample of the test rows")
    add("--dtype", help="auto (default), float32 or bfloat16")
    options.add_devices(parser)
    options.add_data(parser)


def run(args: argparse.Namespace) -> None:
    if args.list:
        rows = [[name, metric, task or "missing"] for name, (metric, task) in TASKS.items()]
        found = sum(bool(task) for _, task in TASKS.values())
        title = f"{found} of CrossFit's {len(rows)} tasks are registered."
        return terminal.print_table(title, ["name", "metric", "task"], rows)
    config = options.config(args, "downstream", "data", "training", "hardware")
    config = config.override({"Model.pretrained": args.model} if args.model else {})
    if not args.output:
        raise InputError("name the result folder with --output")
    entrants = [Entrant(*_named(text)) for text in args.upstream]
    entrants += [Entrant(*_named(text), in_context=True) for text in args.in_context]
    hosts.join(args.coordinator, args.processes, args.process_id)
    compare(config, output := as_path(args.output), entrants, args.part)
    if hosts.is_first():
        report.print_summary([output])
        terminal.say(f"Wrote {output}. For charts: fidicl report {output}")


def _named(text: str) -> tuple[str, str]:
    name, _, model = text.partition("=")
    if not (name and model):
        raise InputError(f"give a model as NAME=MODEL, unlike {quote(text)}")
    return name, model
