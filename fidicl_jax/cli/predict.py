"""Classify the rows of a file from a few labelled rows."""

import argparse
import re
from dataclasses import asdict
from typing import Any

from fidicl_jax.cli import options
from fidicl_jax.cli.predictions import TablePrinter, print_answer, print_summary
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.methods import FINETUNE, T_FEW
from fidicl_jax.predict.files import predict_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "files (CSV, TSV, JSON, Parquet or a workbook; - is standard input)"
    ).add_argument
    add("--support", metavar="FILE", help="the labelled rows")
    add("--queries", metavar="FILE", help="the rows to classify")
    add("--output", metavar="FILE", help=".csv, .jsonl or .parquet (default: a table)")
    add("--save-classifier", metavar="FILE", help="keep the fitted classifier")
    add("--include-model", action="store_true", help="save it as a folder, with the weights")
    add("--classifier", metavar="FILE", help="a saved one, in place of --support")
    add("--add", metavar="FILE", help="more or corrected labelled rows, for --classifier")
    add("--remove", type=_shots, metavar="FILE|N,N", help="its shots to drop, by text or number")
    add("--descriptions", metavar="FILE", help="with the columns label and description")
    add("--limit", type=options.positive, metavar="N", help="classify only the first N rows")
    add("--top", type=options.positive, metavar="N", help="give only the N likeliest choices")
    add("--unlabelled", metavar="FILE", help="rows that may refine the fit, such as the queries")

    add = parser.add_argument_group("large files").add_argument
    either = argparse.BooleanOptionalAction
    add("--fast", action=either, help="a quick student answers the rows that it is sure of")
    add("--agreement", type=float, metavar="P", help="of --fast with the full one (default: 0.95)")
    add("--estimate", action="store_true", help="only say how much time and memory it would take")
    add("--shard", type=_shard, metavar="I/N", help="classify the Ith of N parts, from 1")

    group = parser.add_argument_group("method (by default, as the checkpoint records)")
    options.add_models(group)
    add = group.add_argument
    add("--fusion", help=options.FUSIONS)
    add("--template", help="Jinja over a row's columns, or a file that holds it")
    add("--choices", type=options.names, metavar="A,B", help="default: the support's labels")
    options.add_scoring(group)

    add = parser.add_argument_group("deciding").add_argument
    add(
        "--threshold",
        type=threshold,
        metavar="P",
        help="give no label with less probability; A=0.9,B=0.6 for each class",
    )
    add("--none-label", metavar="LABEL", help="the label of queries that ought to get none")
    add("--priors", type=options.shares, metavar="A=9,B=1", help="the classes' shares, or uniform")
    add("--multi-label", action="store_true", help="a row may have several labels")
    explain = "give N shots for the prediction, and N for the runner-up (default: 3)"
    add("--explain", type=options.positive, nargs="?", const=3, metavar="N", help=explain)
    add("--max-tokens", type=options.positive, metavar="N", help="cut longer texts")
    add("--keep-tail", action="store_true", help="cut a text's middle, not its end")

    add = parser.add_argument_group("free-text answers").add_argument
    add("--generate", action="store_true", help="write an answer, in place of ranking choices")
    add("--beams", type=options.positive, metavar="N", help="default: 1, which is greedy")
    add("--max-new-tokens", type=options.positive, metavar="N", help="of an answer (default: 64)")

    add = options.add_reading(parser).add_argument
    add("--choices-column", metavar="NAME", help="a list for each row (default: choices)")
    add("--query-columns", type=options.names, metavar="A,B", help="--columns, for queries alone")
    add("--query-sheet", metavar="NAME", help="--sheet, for queries alone")
    options.add_devices(parser, hosts=False)
    options.add_gin(parser)


def run(args: argparse.Namespace) -> None:
    flags = options.arguments(args, "gin_file")
    printer = print_answer if args.generate else TablePrinter(args.top)
    on_row = None if args.output else printer
    print_summary(predict_file(**flags, tuning=_tuning(args), on_row=on_row))


def threshold(text: str) -> float | str | dict[str, float]:
    return options.shares(text) if "=" in text else float(text)


def _shots(text: str) -> str | tuple[int, ...]:
    return options.numbers(text) if re.fullmatch(r"[0-9]+(, ?[0-9]+)*", text) else text


def _shard(text: str) -> tuple[int, int]:
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shard; write one as in 3/16")
    return int(number), int(count)


def _tuning(args: argparse.Namespace) -> dict[str, Any] | None:
    """Returns the settings that gin gives to the fine-tuning baseline in use."""
    if not (args.gin_file or args.gin_bindings):
        return None
    if args.fusion not in (FINETUNE, T_FEW):
        raise InputError(f"predict takes gin settings only for --fusion {FINETUNE} or {T_FEW}")
    config = options.config(args)
    section = config.finetune if args.fusion == FINETUNE else config.t_few
    values, prefix = asdict(section), type(section).__name__
    return {name: value for name, value in values.items() if f"{prefix}.{name}" in config.bound}
