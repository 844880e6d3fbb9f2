"""List or score a multi-task encoder's heads, or classify a file with one of them."""

import argparse
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from fidicl_jax.cli import gin_files, options, task_setup, terminal
from fidicl_jax.cli import run_setup as _  # noqa: F401  (for the names that a gin file may hold)
from fidicl_jax.crosstask.heads.classify import by_entailment, by_head
from fidicl_jax.crosstask.heads.tasks import TAGS
from fidicl_jax.crosstask.heads.trained import Trained
from fidicl_jax.data.tables import ReadOptions, check_output, write_predictions
from fidicl_jax.errors import InputError
from fidicl_jax.evaluation.summary import listed
from fidicl_jax.io import progress
from fidicl_jax.io.paths import as_path
from fidicl_jax.model.loading import open_model
from fidicl_jax.predict.journal import claimed
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.rows import RowReader
from fidicl_jax.predict.task import clean_choices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a multi-task encoder's export")
    add("--task", help="whose head to use")
    add("--labels", type=options.names, metavar="A,B", help="new labels, ranked by entailment")
    add("--queries", type=Path, metavar="FILE", help="the rows to classify")
    add("--output", metavar="FILE", help=".csv, .jsonl or .parquet (default: a table)")
    add("--score", action="store_true", help="each task's validation accuracy")
    add("--limit", type=options.positive, metavar="N", help="of the rows")
    add("--template", help="Jinja over a row's columns, or a file that holds it")
    add("--text-column", metavar="NAME", help="default: text or input")
    add("--format", metavar="NAME", help="such as jsonl, for standard input or a misnamed file")
    add("--encoding", metavar="NAME", help="for text that is not Unicode or Windows-1252")
    add("--dtype", help="auto (default), float32, bfloat16 or int8")
    options.add_data(parser)


def run(args: argparse.Namespace) -> None:
    gin_files.parse(args.gin_file, args.gin_bindings)
    if args.queries:
        return _classify(args)
    if args.labels or args.output:
        raise InputError("give the rows to classify with --queries")
    trained = _open(args)
    heads = [trained.table[args.task]] if args.task else list(trained.table.heads.values())
    if not args.score:
        rows = [[head.task, head.kind, listed(head.labels)] for head in heads]
        return terminal.print_table("Heads", ["task", "kind", "labels"], rows)
    data, names, rows = gin_files.make(task_setup.Data, args), [head.task for head in heads], []
    store = data.open_store(
        trained.tokenizer, names, build=data.can_build(), skip_absent=bool(args.skip_absent)
    )
    for head in heads:
        for task in store.select(head.task).tasks:
            rows.append(
                [
                    head.task,
                    head.kind,
                    *"{accuracy:.1%} {majority:.1%} {decisions:,}".format(
                        **trained.score(store, task, args.limit)
                    ).split(),
                ]
            )
    return terminal.print_table(
        "Validation", ["task", "kind", "accuracy", "majority", "decisions"], rows
    )


def _open(args: argparse.Namespace) -> Trained:
    return Trained(open_model(args.model, args.dtype or "auto", whole=True))


def _classify(args: argparse.Namespace) -> None:
    if bool(args.task) == bool(args.labels) or args.score:
        raise InputError("--queries takes either --task or --labels, and no --score")
    if output := args.output and as_path(args.output):
        check_output(output)
        if output.exists() and args.queries.exists() and output.resolve() == args.queries.resolve():
            raise InputError(f"{output} is named twice, and writing it would lose its contents")
    with claimed(output):
        _write(args, output)


def _write(args: argparse.Namespace, output: Path | None) -> None:
    prompt = Prompt.of(args.template)
    reader = RowReader(
        replace(prompt, text_columns=[args.text_column]) if args.text_column else prompt
    )
    reading = ReadOptions(encoding=args.encoding, format=args.format)
    table = reader.open(args.queries, reading, labelled=False, limit=args.limit)
    labels, trained = args.labels and clean_choices(args.labels, "--labels"), _open(args)
    if labels:
        found = by_entailment(trained, labels, prompt, reader.items(table))
    else:
        found = by_head(trained, args.task, prompt, reader.items(table))
    tags = not labels and trained.table[args.task].kind == TAGS
    with ExitStack() as stack:
        write = output and stack.enter_context(write_predictions(output, table, multi_label=tags))
        for answer, row in zip(progress.track(found, len(table), "rows"), table, strict=True):
            if write:
                write(row, *answer)
            else:
                text = " | ".join(map(str, reader.item(table, row).fields.values()))
                shown = " ".join(answer.prediction or ()) if tags else answer.prediction or ""
                terminal.print_row([text, str(shown)], [terminal.width() // 2 - 1] * 2)
    if output:
        terminal.say(f"Wrote {output}.")
