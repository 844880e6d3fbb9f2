"""List or score a multi-task encoder's heads, or classify a file with one of them."""

import argparse
from pathlib import Path

from fidicl_jax.api.heads import describe_heads
from fidicl_jax.cli import options, terminal
from fidicl_jax.crosstask.heads.classify import Cells, classify_file
from fidicl_jax.data.tables import ReadOptions, Row
from fidicl_jax.errors import InputError
from fidicl_jax.io.paths import as_path
from fidicl_jax.predict.task import Item
from fidicl_jax.results.summary import listed

_STYLES = {
    **dict.fromkeys(["task", "kind"], ""),
    **dict.fromkeys(["micro_f1", "macro_f1", "accuracy", "majority"], ".1%"),
    "pearson": ".3f",
    **dict.fromkeys(["rmse", "rmse_of_mean"], ".4g"),
    "decisions": ",",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a multi-task encoder's export")
    add("--task", help="whose head to use")
    add("--labels", type=options.names, metavar="A,B", help="new labels, ranked by entailment")
    add("--queries", type=Path, metavar="FILE", help="the rows to classify")
    add("--output", metavar="FILE", help=".csv, .jsonl or .parquet (default: a table)")
    add("--score", action="store_true", help="each task's validation scores")
    add("--limit", type=options.positive, metavar="N", help="of the rows")
    add("--template", help="Jinja over a row's columns, or a file that holds it")
    add("--text-column", metavar="NAME", help="default: text or input")
    add("--format", metavar="NAME", help="such as jsonl, for standard input or a misnamed file")
    add("--encoding", metavar="NAME", help="for text that is not Unicode or Windows-1252")
    add("--dtype", default="auto", help="auto (default), float32, bfloat16 or int8")
    options.add_data(parser)


def run(args: argparse.Namespace) -> None:
    config = options.config(args, "data", "training")
    given = {"task": args.task, "limit": args.limit, "dtype": args.dtype}
    if args.queries and args.score:
        raise InputError("--queries takes either --task or --labels, and no --score")
    if args.queries:
        given |= {name: getattr(args, name) for name in ("labels", "template", "text_column")}
        given["reading"] = ReadOptions(encoding=args.encoding, format=args.format)
        output, on_row = (as_path(args.output), None) if args.output else (None, _print_row)
        return classify_file(args.model, args.queries, output, on_row=on_row, **given)
    if args.labels or args.output:
        raise InputError("give the rows to classify with --queries")
    heads = describe_heads(config, args.model, score=args.score, **given)
    if not args.score:
        rows = [[head["task"], head["kind"], listed(head["labels"])] for head in heads]
        return terminal.print_table("Heads", ["task", "kind", "labels"], rows)
    rows = [
        [format(head[name], style) if name in head else "" for name, style in _STYLES.items()]
        for head in heads
    ]
    return terminal.print_table("Validation", list(_STYLES), rows)


def _print_row(_: Row, item: Item, cells: Cells) -> None:
    text, prediction = " | ".join(map(str, item.fields.values())), cells.get("prediction", "")
    if isinstance(prediction, list):  # labels, which have scores and may hold spaces, or tags
        prediction = ("; " if "scores" in cells else " ").join(prediction)
    shown = prediction if isinstance(prediction, str) else f"{prediction:.6g}"
    terminal.print_row([text, shown], [terminal.width() // 2 - 1] * 2)
