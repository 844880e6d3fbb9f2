"""Classify the rows of a file from a few labelled rows, with no training."""

import argparse
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from fidicl_jax.atomic import check_writable
from fidicl_jax.cli import hardware, options, results, terminal
from fidicl_jax.data.tables import ReadOptions, check_output
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.planner import MAX_SHOTS
from fidicl_jax.paths import as_path, is_remote
from fidicl_jax.predict import storage
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.rows import RowReader
from fidicl_jax.predict.settings import DEFAULT_MODEL, Settings, open_model
from fidicl_jax.predict.task import Task

# What a saved classifier has settled already.
_FITTING = [
    "support",
    "choices",
    "template",
    "fusion",
    "layout",
    "ensemble_rule",
    "length_normalize",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("files (CSV, TSV, JSON Lines, Parquet or xlsx)").add_argument
    add("--support", type=Path, metavar="FILE", help="the labelled rows")
    add("--queries", type=Path, metavar="FILE", help="the rows to classify")
    add("--output", metavar="FILE", help=".csv, .jsonl or .parquet (default: a table)")
    add("--save-classifier", metavar="FILE", help="keep the fitted classifier")
    add("--classifier", metavar="FILE", help="a saved one, in place of --support")
    add("--limit", type=options.positive, metavar="N", help="classify only the first N rows")
    add("--top", type=options.positive, metavar="N", help="give only the N likeliest choices")

    group = parser.add_argument_group("method (by default, as the checkpoint records)")
    options.add_model(group)
    add = group.add_argument
    add("--fusion", help=options.FUSIONS)
    add("--template", help="Jinja over a row's columns, or a file that holds it")
    add("--choices", type=options.names, metavar="A,B", help="default: the support's labels")
    options.add_scoring(group)

    add = parser.add_argument_group("reading").add_argument
    add("--text-column", metavar="NAME", help="default: text or input")
    add("--label-column", metavar="NAME", help="default: label or target")
    add("--choices-column", metavar="NAME", help="a list for each row (default: choices)")
    add(
        "--columns",
        type=options.names,
        metavar="A,B",
        help="column names, for files with no header",
    )
    add(
        "--query-columns", type=options.names, metavar="A,B", help="the same, for the queries alone"
    )
    add("--sheet", metavar="NAME", help="the workbook's sheet")
    add("--query-sheet", metavar="NAME", help="the same, for the queries alone")
    add("--separator", metavar="CHAR", help="default: found from the header")
    add("--no-quoting", action="store_true", help="read quote marks as ordinary text")
    add("--encoding", metavar="NAME", help="for text that is not Unicode or Windows-1252")
    hardware.add_arguments(parser, hosts=False)


def run(args: argparse.Namespace) -> None:
    for name in ("output", "save_classifier", "classifier"):
        if getattr(args, name) is not None:  # argparse's `type` would hide an error's message
            setattr(args, name, as_path(getattr(args, name)))
    # All that can be checked without the model comes first, as loading it is slow.
    _check_flags(args)
    settings = Settings(
        fusion=args.fusion or "auto",
        layout=args.layout,
        ensemble_rule=args.ensemble_rule,
        length_normalize=args.length_normalize,
    )
    settings.check()
    saved = storage.read_classifier(args.classifier) if args.classifier else None
    prompt = saved.prompt if saved else Prompt.of(args.template)
    if args.text_column:
        prompt = replace(prompt, text_columns=[args.text_column])
    if args.label_column:
        prompt = replace(prompt, label_columns=[args.label_column])
    reader = RowReader(prompt, args.choices_column)
    reading = ReadOptions(
        encoding=args.encoding,
        separator=args.separator,
        columns=args.columns,
        quoting=not args.no_quoting,
        sheet=args.sheet,
    )
    shots, queries = [], None
    if args.support:
        support = reader.open(args.support, reading, labelled=True, limit=MAX_SHOTS + 1)
        shots, reader = list(reader.items(support)), reader.like(support)
    if args.queries:
        own = {
            "columns": args.query_columns or args.columns,
            "sheet": args.query_sheet or args.sheet,
        }
        queries = reader.open(
            args.queries, replace(reading, **own), labelled=False, limit=args.limit
        )
    own_choices = queries is not None and "choices" in queries.found

    mesh = hardware.Hardware(fsdp=args.fsdp, tensor=args.tensor).for_inference()
    if saved:
        predictor = saved.restore(open_model(args.model or saved.model, args.dtype or "auto", mesh))
        terminal.say(f"Using {predictor.settings.fusion}: {args.classifier} was fitted with it.")
    else:
        if not (shots or args.choices or own_choices):
            raise InputError("give labelled rows with --support, or --choices, or --classifier")
        source = str(args.support or "--choices")
        task = Task.build(
            shots, args.choices or (), source=source, queries_have_choices=own_choices
        )
        checkpoint = open_model(args.model or DEFAULT_MODEL, args.dtype or "auto", mesh)
        track = partial(terminal.progress, total=len(shots), unit="shots")
        predictor = Predictor.fit(checkpoint, task, reader.prompt, settings, track)
    if args.save_classifier:
        storage.save_classifier(args.save_classifier, predictor)
        terminal.say(f"Saved the classifier to {args.save_classifier}.")
    if queries is not None:
        if own_choices or prompt.template:  # a bad last row should not cost the whole run
            predictor.check(reader.items(queries))
        results.classify(predictor, reader, queries, args.output, args.top)


def _check_flags(args: argparse.Namespace) -> None:
    if not args.queries and (args.output or not args.save_classifier):
        raise InputError("give the rows to classify with --queries")
    for name in _FITTING if args.classifier else ():
        if getattr(args, name) is not None:
            raise InputError(f"--{name.replace('_', '-')} cannot change a saved classifier")
    inputs = args.support, args.queries, args.classifier, args.template
    taken = {_place(path) for path in inputs if path}
    for path in filter(None, (args.output, args.save_classifier)):
        if _place(path) in taken:
            raise InputError(f"{path} is named twice, and writing it would lose its contents")
        taken.add(_place(path))
    if args.output:
        check_output(args.output)
    if args.save_classifier:
        check_writable(storage.classifier_file(args.save_classifier))


def _place(path: str | Path) -> str:
    return str(path) if is_remote(path) else os.path.realpath(path)
