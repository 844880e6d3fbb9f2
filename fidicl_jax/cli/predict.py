"""Classify the rows of a file from a few labelled rows."""

import argparse
import importlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from fidicl_jax.cli import answers, gin_files, hardware, options, results, terminal
from fidicl_jax.data.tables import ReadOptions, check_output
from fidicl_jax.data.tables.file import STDIN
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.beams import Search
from fidicl_jax.fusion.methods import AUTO, READOUT
from fidicl_jax.io import modules
from fidicl_jax.io.atomic import check_writable
from fidicl_jax.io.outputs import claimed
from fidicl_jax.io.paths import as_path, is_remote
from fidicl_jax.model.loading import DEFAULT_MODEL, open_model
from fidicl_jax.predict import storage
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.rows import RowReader, file_name, read_descriptions
from fidicl_jax.predict.settings import Settings
from fidicl_jax.predict.task import Item, Task
from fidicl_jax.training.tuning import BASELINES

# What a saved classifier has settled already.
_FITTING = [
    "support",
    "choices",
    "template",
    "fusion",
    "layout",
    "ensemble_rule",
    "length_normalize",
    "multi_label",
    "max_tokens",
    "keep_tail",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "files (CSV, TSV, JSON, Parquet or a workbook; - is standard input)"
    ).add_argument
    add("--support", type=Path, metavar="FILE", help="the labelled rows")
    add("--queries", type=Path, metavar="FILE", help="the rows to classify")
    add("--output", metavar="FILE", help=".csv, .jsonl or .parquet (default: a table)")
    add("--save-classifier", metavar="FILE", help="keep the fitted classifier")
    add("--classifier", metavar="FILE", help="a saved one, in place of --support")
    add("--add", type=Path, metavar="FILE", help="more labelled rows, for --classifier")
    add("--descriptions", type=Path, metavar="FILE", help="with the columns label and description")
    add("--limit", type=options.positive, metavar="N", help="classify only the first N rows")
    add("--top", type=options.positive, metavar="N", help="give only the N likeliest choices")

    group = parser.add_argument_group("method (by default, as the checkpoint records)")
    options.add_model(group)
    add = group.add_argument
    add("--fusion", help=options.FUSIONS)
    add("--template", help="Jinja over a row's columns, or a file that holds it")
    add("--choices", type=options.names, metavar="A,B", help="default: the support's labels")
    options.add_scoring(group)
    add("--module", action="append", default=[], help="adds a method: a module or .py file")

    add = parser.add_argument_group("deciding").add_argument
    add("--threshold", type=float, metavar="P", help="give no label with less probability")
    add("--priors", type=options.shares, metavar="A=9,B=1", help="the classes' shares, or uniform")
    add("--multi-label", action="store_true", default=None, help="a row may have several labels")
    explain = "give the N shots that weighed most (default: 3)"
    add("--explain", type=options.positive, nargs="?", const=3, metavar="N", help=explain)
    add("--max-tokens", type=options.positive, metavar="N", help="cut longer texts")
    add("--keep-tail", action="store_true", default=None, help="cut a text's middle, not its end")

    add = parser.add_argument_group("free-text answers").add_argument
    add("--generate", action="store_true", help="write an answer, in place of ranking choices")
    add("--beams", type=options.positive, metavar="N", help="default: 1, which is greedy")
    add("--max-new-tokens", type=options.positive, metavar="N", help="of an answer (default: 64)")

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
    add("--format", metavar="NAME", help="such as jsonl, for standard input or a misnamed file")
    add("--sheet", metavar="NAME", help="the workbook's sheet")
    add("--query-sheet", metavar="NAME", help="the same, for the queries alone")
    add("--separator", metavar="CHAR", help="default: found from the header")
    add("--no-quoting", action="store_true", help="read quote marks as ordinary text")
    add("--encoding", metavar="NAME", help="for text that is not Unicode or Windows-1252")
    options.add_devices(parser, hosts=False)
    options.add_gin(parser)


def run(args: argparse.Namespace) -> None:
    for name in ("output", "save_classifier", "classifier"):
        if getattr(args, name) is not None:  # argparse's `type` would hide an error's message
            setattr(args, name, as_path(getattr(args, name)))
    # All that can be checked without the model comes first, as loading it is slow.
    search = answers.search_of(args)
    _check_flags(args)
    with claimed(
        args.output, args.save_classifier and storage.classifier_file(args.save_classifier)
    ):
        _predict(args, search)


def _predict(args: argparse.Namespace, search: Search | None) -> None:
    modules.load(args.module)
    settings = _settings(args)
    # With --add, the priors may name classes that the saved classifier lacks so far.
    deciding = {"priors": None if args.add else args.priors, "threshold": args.threshold}
    saved = storage.read_classifier(args.classifier) if args.classifier else None
    if saved:
        changes: dict[str, Any] = {name: one for name, one in deciding.items() if one is not None}
        saved, prompt = saved._replace(settings=replace(saved.settings, **changes)), saved.prompt
    else:
        prompt = replace(
            Prompt.of(args.template), max_tokens=args.max_tokens, keep_tail=bool(args.keep_tail)
        )
    wording = {}
    if args.descriptions:
        wording = read_descriptions(args.descriptions, ReadOptions(encoding=args.encoding))
    if args.text_column:
        prompt = replace(prompt, text_columns=[args.text_column])
    if args.label_column:
        prompt = replace(prompt, label_columns=[args.label_column])
    several = saved.task.multi_label if saved else bool(args.multi_label)
    reader = RowReader(prompt, args.choices_column, several, verbatim=bool(search))
    reading = ReadOptions(
        encoding=args.encoding,
        separator=args.separator,
        columns=args.columns,
        quoting=not args.no_quoting,
        sheet=args.sheet,
    )
    shots: dict[int, Item] = {}
    queries, choices = None, saved.task.classes if saved else args.choices or ()
    if path := args.support or args.add:
        support, shots, choices = reader.support(path, _format(args, path, reading), choices)
        reader = reader.like(support)
    if args.queries:
        own = {
            "columns": args.query_columns or args.columns,
            "sheet": args.query_sheet or args.sheet,
        }
        reading = _format(args, args.queries, replace(reading, **own))
        queries = reader.open(args.queries, reading, labelled=False, limit=args.limit)
    own_choices = queries is not None and "choices" in queries.found

    mesh = hardware.Hardware(fsdp=args.fsdp, tensor=args.tensor, attention=args.attention)
    if search and queries:
        return answers.run(args, settings, search, reader, [*shots.values()], queries, mesh)
    if saved:
        predictor = saved.restore(open_model(args.model or saved.model, args.dtype or "auto", mesh))
        terminal.say(f"Using {predictor.settings.fusion}: {args.classifier} was fitted with it.")
        if args.add:
            task = predictor.task.extended([*shots.values()], file_name(args.add), rows=[*shots])
            predictor = predictor.extended(task, wording, args.priors)
        else:
            predictor.report()
    else:
        if not (shots or args.choices or own_choices):
            raise InputError("give labelled rows with --support, or --choices, or --classifier")
        task = Task.build(
            [*shots.values()],
            choices,
            source=file_name(args.support) if args.support else "--choices",
            rows=[*shots],
            queries_have_choices=own_choices,
            multi_label=reader.multi_label,
        )
        task.by_class(wording, "descriptions")
        settings.log_priors(task)
        checkpoint = open_model(args.model or DEFAULT_MODEL, args.dtype or "auto", mesh)
        prompt = replace(reader.prompt, wording=wording)
        predictor = Predictor.fit(checkpoint, task, prompt, settings)
    if args.save_classifier:
        values = predictor.task.values(saved.class_values if saved else ())
        storage.save_classifier(args.save_classifier, predictor, values)
        terminal.say(f"Saved the classifier to {args.save_classifier}.")
    if queries is not None:
        reader = reader.for_labels(queries, predictor.task.classes)
        if own_choices or prompt.template:  # a bad last row should not cost the whole run
            predictor.check(reader.items(queries))
        if args.explain:
            predictor.check_explains()
        results.Job(predictor, reader, queries, args.top, args.explain or 0).run(args.output)


def _format(args: argparse.Namespace, path: Path, reading: ReadOptions) -> ReadOptions:
    """Where one file is standard input, --format is for that one, and the other has its name."""
    piped = STDIN in (args.support, args.add, args.queries)
    return reading if piped and path != STDIN else replace(reading, format=args.format)


def _settings(args: argparse.Namespace) -> Settings:
    tuning = None
    if args.gin_file or args.gin_bindings:
        if args.fusion not in BASELINES:
            raise InputError(
                f"predict takes gin settings only for --fusion {' or '.join(BASELINES)}"
            )
        # Only now: it brings in all of evaluation, for the names that such a file may hold.
        importlib.import_module("fidicl_jax.cli.run_setup")
        gin_files.parse(args.gin_file, args.gin_bindings)
        tuning = gin_files.bound(BASELINES[args.fusion])
    settings = Settings(
        fusion=args.fusion or AUTO,
        layout=args.layout,
        ensemble_rule=args.ensemble_rule,
        length_normalize=args.length_normalize,
        tuning=tuning,
        priors=args.priors,
        threshold=args.threshold,
    )
    settings.check()
    if args.explain and settings.fusion not in (AUTO, READOUT):
        raise InputError(f"only the readout explains itself, not {settings.fusion}")
    return settings


def _check_flags(args: argparse.Namespace) -> None:
    if not args.queries and (args.output or not args.save_classifier):
        raise InputError("give the rows to classify with --queries")
    if args.add and not args.classifier:
        raise InputError("--add adds to a saved classifier; name one with --classifier")
    for name in [*_FITTING, *["descriptions"] * (not args.add)] if args.classifier else ():
        if getattr(args, name) is not None:
            raise InputError(f"--{name.replace('_', '-')} cannot change a saved classifier")
    inputs = args.support, args.add, args.queries, args.template, args.descriptions
    if inputs.count(STDIN) > 1:
        raise InputError("only one file can be standard input")
    taken = {_place(path) for path in inputs if path and path != STDIN}
    # With --add, the new classifier holds all of the old, and may take its place.
    replaced = args.add and args.save_classifier
    if args.classifier and not (replaced and _place(args.classifier) == _place(replaced)):
        taken.add(_place(args.classifier))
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
