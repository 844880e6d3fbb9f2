"""List, show and build the registered tasks."""

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from fidicl_jax.cli import gin_files, options, run_setup, task_setup, terminal
from fidicl_jax.cli.run_setup import Evaluation
from fidicl_jax.data import transfer
from fidicl_jax.data.store import Store
from fidicl_jax.errors import InputError, unknown, warn
from fidicl_jax.fusion.layout import Arrangement, Layout
from fidicl_jax.fusion.methods import get_method
from fidicl_jax.model.checkpoint import load_tokenizer
from fidicl_jax.model.files import locate
from fidicl_jax.model.record import Record
from fidicl_jax.model.tokenizer import Tokenizer
from fidicl_jax.studies.expansion import expand, first_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    listing, show, build = (
        actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for name, summary in (
            ("list", "name the tasks, without reading any data"),
            ("show", "print a task's rows, and the tokens that the model sees"),
            ("build", "tokenise tasks into a store"),
        )
    )
    listing.add_argument("--mixture", metavar="NAME", help="only this mixture's tasks")
    listing.add_argument("--mixtures", action="store_true", help="name the mixtures instead")
    show.add_argument("task")
    show.add_argument("--split", help="default: the first that the store would hold")
    show.add_argument("--rows", type=options.positive, default=3, metavar="N")
    show.add_argument("--fusion", default="fid", help="whose tokens to show (default: fid)")
    show.add_argument("--layout", help="paper or t5 (default: the checkpoint's)")
    build.add_argument(
        "--tasks",
        "--mixture",
        type=options.names,
        metavar="NAMES",
        help="default: all that the --gin_file run or study reads",
    )
    build.add_argument("--publish", metavar="URL", help="copy the store to a folder or a bucket")
    build.add_argument(
        "--refresh", action="store_true", help="move to the Hub data sets' latest commits"
    )
    for action, handler in ((listing, _list), (show, _show), (build, _build)):
        action.set_defaults(action=handler)
        if action is not listing:
            action.add_argument("--model", help="whose tokenizer to use; no weights are fetched")
        options.add_data(action, store=action is build)


def run(args: argparse.Namespace) -> None:
    gin_files.parse(args.gin_file, args.gin_bindings)
    args.action(args, gin_files.make(task_setup.Data, args))


def _list(args: argparse.Namespace, data: task_setup.Data) -> None:
    catalog = data.registries().catalog
    if args.mixtures:
        print("\n".join(catalog.mixture_names()))
        return
    tasks = catalog.tasks_of(args.mixture) if args.mixture else catalog.all_tasks()
    width = max(len(task.name) for task in tasks)
    for task in tasks:
        template = getattr(task.source, "template", "") if sys.stdout.isatty() else ""
        print(terminal.plain(f"{task.name:{width}}  {template}").rstrip())


def _show(args: argparse.Namespace, data: task_setup.Data) -> None:
    tasks, model = data.registries(), gin_files.make(Evaluation, args).model
    task, *others = tasks.catalog.tasks_of(args.task)
    if others:
        terminal.say(f"{args.task} is a mixture of {len(others) + 1} tasks; showing {task.name}.")
    source, tokenizer = tasks.catalog.source_of(task), load_tokenizer(model)
    split = args.split or source.stored_splits()[0]
    if split not in source.splits:
        raise unknown(f"split of {task.name}", split, source.splits)
    layout = Layout.named(args.layout or Record.from_files(locate(model)).layout, tokenizer)
    rendered = ((row, text) for row, texts in source.texts(split) for text in texts)
    with tasks.hub.Pins(revisions=data.revisions).in_use():
        shown = list(islice(rendered, args.rows))
    if not shown:
        raise InputError(f"{task.name} has no rows in {split} that its template applies to")
    method = get_method(args.fusion)
    for row, text in shown:
        example = tasks.build.to_example(text, row, tokenizer.encode)
        arrangement = Arrangement(method, layout, [example])
        (one,) = arrangement.passes(example, example.choices or [example.target])
        print(f"\n{task.name}, {split}, row {row}")
        lines = [("input", text.input), ("target", text.target)]
        lines += [("choice", choice) for choice in text.choices]
        sequences = [("as a shot", ids) for shots in arrangement.cached for ids in shots]
        sequences += [("as a query", ids) for ids in one.segments]
        sequences += [("decoded", np.array(ids)) for ids in one.labels]
        for role, ids in sequences:
            lines += [(role, tokenizer.decode(ids)), ("", " ".join(map(str, ids)))]
        for role, line in lines:
            print(f"  {role:<11}{terminal.plain(line)}")


def _build(args: argparse.Namespace, data: task_setup.Data) -> None:
    if data.store and "://" in data.store:
        raise InputError("a store is built in a folder; copy it to a URL with --publish")
    if args.publish:
        transfer.check_target(args.publish)
    data = replace(data, workers=data.workers or min(os.cpu_count() or 1, 16))
    wanted, skip_absent = _wanted(args)
    by_tokenizer: dict[str, tuple[Tokenizer, dict[str, None]]] = {}
    for model, names in wanted:
        tokenizer = load_tokenizer(args.model or model)
        by_tokenizer.setdefault(tokenizer.fingerprint, (tokenizer, {}))[1].update(
            dict.fromkeys(names)
        )
    for tokenizer, unique in by_tokenizer.values():
        store = data.build_store(
            tokenizer, list(unique), skip_absent=skip_absent, refresh=args.refresh
        )
        for name in unique:
            _print_built(store, name)
        if args.publish:
            transfer.publish(store, list(unique), args.publish)
    print(f"The store is {store.root}" + (f", published to {args.publish}" if args.publish else ""))


def _wanted(args: argparse.Namespace) -> tuple[list[tuple[str, Sequence[str]]], bool]:
    """Each model with the tasks to build for it, and whether absent ones may be skipped."""
    if args.tasks:
        return [(gin_files.make(Evaluation, args).model, args.tasks)], bool(args.skip_absent)
    if gin_files.make(run_setup.Study).runs:
        jobs = expand(args)[0]
        settings = [job.record.settings for job in jobs.values()]
        skipping = ("Training.skip_absent", "Protocol.skip_absent")
        skip = any(one.get(name) for one in settings for name in skipping)
        return [(first_model(job, jobs), job.tasks) for job in jobs.values()], skip
    if not args.gin_file:
        raise InputError("name the tasks with --tasks, or a run or a study with --gin_file")
    run = run_setup.make_run(args)
    model = run.model.pretrained or run.model.tokenizer
    return [(model, run_setup.task_names(run))], run.training.skip_absent


def _print_built(store: Store, name: str) -> None:
    selection = store.select(name)
    receipts = [receipt for task in selection.tasks for receipt in task.splits.values()]
    rows, skipped = sum(one.rows for one in receipts), sum(one.skipped for one in receipts)
    print(f"{name}: {len(selection.tasks):,} tasks, {rows:,} rows, {skipped:,} skipped")
    if selection.absent:
        warn(f"{name} was built without {', '.join(selection.absent)}")
