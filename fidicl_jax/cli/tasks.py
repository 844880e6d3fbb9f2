"""List, show, build and export the registered tasks."""

import argparse
import sys

from fidicl_jax.api.tasks import (
    build_tasks,
    export_tasks,
    list_left_out,
    list_mixtures,
    list_tasks,
    show_task,
)
from fidicl_jax.cli import options, terminal
from fidicl_jax.errors import InputError
from fidicl_jax.studies.expansion import tasks_by_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    listing, show, build, export = (
        actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for name, summary in (
            ("list", "name the tasks, without reading any data"),
            ("show", "print a task's rows, and the tokens that the model sees"),
            ("build", "tokenise tasks into a store"),
            ("export", "write tasks as text, for other tools"),
        )
    )
    listing.add_argument("--mixture", metavar="NAME", help="only this mixture's tasks")
    listing.add_argument("--mixtures", action="store_true", help="name the mixtures instead")
    listing.add_argument(
        "--left-out", action="store_true", help="say why tasksource's other annotations are missing"
    )
    show.add_argument("task")
    show.add_argument("--split", help="default: the first that the store would hold")
    show.add_argument("--rows", type=options.positive, default=3, metavar="N")
    show.add_argument("--fusion", default="fid", help="whose tokens to show (default: fid)")
    show.add_argument("--layout", help="paper, t5, space or newline (default: the model's)")
    add, default = build.add_argument, "default: all that the --gin_file run or study reads"
    add("--tasks", "--mixture", type=options.names, metavar="NAMES", help=default)
    add("--publish", metavar="URL", help="copy the store to a folder or a bucket")
    add("--refresh", action="store_true", help="move to the Hub data sets' latest commits")
    add = export.add_argument
    add("tasks", nargs="+", metavar="NAME", help="a task or a mixture")
    add("--output", required=True, metavar="FILE", help=".jsonl or .parquet")
    add("--split", help="default: all that the store would hold")
    add("--max-rows", type=options.positive, metavar="N", help="cap each train split")
    add("--skip-absent", action="store_true", default=None, help="go on without absent data")
    for action, handler in ((listing, _list), (show, _show), (build, _build), (export, _export)):
        action.set_defaults(action=handler)
        if action in (show, build):
            action.add_argument("--model", help="whose tokenizer to use; no weights are fetched")
        options.add_data(action, store=action is build)


def run(args: argparse.Namespace) -> None:
    args.action(args)


def _list(args: argparse.Namespace) -> None:
    config = options.config(args, "data")
    if args.left_out:
        if args.mixture or args.mixtures:
            raise InputError("--left-out goes with neither --mixture nor --mixtures")
        for cells in list_left_out(config):
            print(*map(terminal.plain, cells), sep="\t")
        return
    if args.mixtures:
        print("\n".join(list_mixtures(config)))
        return
    tasks = list_tasks(config, args.mixture)
    width = max(map(len, tasks))
    for name, template in tasks.items():
        print(terminal.plain(f"{name:{width}}  {template}" if sys.stdout.isatty() else name))
    if not args.mixture:
        count = len(list_left_out(config))
        sys.stdout.flush()  # so that this line comes last where the streams are joined
        terminal.say(f"{count:,} of tasksource's annotations are left out; --left-out says why.")


def _show(args: argparse.Namespace) -> None:
    config = options.config(args, "data", "evaluation")
    for title, lines in show_task(config, args.task, args.split, args.rows, args.fusion):
        print(f"\n{title}")
        for role, line in lines:
            print(f"  {role:<11}{terminal.plain(line)}")


def _build(args: argparse.Namespace) -> None:
    config, wanted = options.config(args, "data", "training", "protocol"), None
    is_pool = config.protocol.pool == "train"
    if args.tasks:
        wanted = [(config.evaluation.model, args.tasks, bool(args.skip_absent), is_pool)]
    elif config.study.runs:
        wanted = list(tasks_by_model(config))
    elif not args.gin_file:
        raise InputError("name the tasks with --tasks, or a run or a study with --gin_file")
    flags = {"model": args.model, "refresh": args.refresh, "publish": args.publish}
    for store, names in build_tasks(config, wanted, **flags):
        for name in names:
            print(f"{name}: {store.select(name).summary()}")
    print(f"The store is {store.root}" + (f", published to {args.publish}" if args.publish else ""))


def _export(args: argparse.Namespace) -> None:
    config = options.config(args, "data", "training")
    counts = export_tasks(args.tasks, args.output, split=args.split, config=config, progress=True)
    print(f"{args.output}: {len(counts):,} tasks, {sum(counts.values()):,} examples")
