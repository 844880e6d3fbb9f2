"""Show each task's route through a mixture of experts; score it, or export it as a plain T5."""

import argparse
from dataclasses import replace

from fidicl_jax.cli import gin_files, options, task_setup, terminal
from fidicl_jax.cli import run_setup as _  # noqa: F401  (for the names that a gin file may hold)
from fidicl_jax.crosstask.crossfit.downstream import Downstream
from fidicl_jax.crosstask.crossfit.partition import Partition, registered
from fidicl_jax.crosstask.crossfit.scoring import AnswerValidator
from fidicl_jax.crosstask.experts.trained import Trained
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.io.paths import as_path
from fidicl_jax.model import runtime
from fidicl_jax.model.checkpoint import export_checkpoint
from fidicl_jax.model.loading import open_model
from fidicl_jax.predict.journal import claimed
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
    # The lock lies beside the export, which is swapped in whole.
    with claimed(args.output and as_path(args.output)):
        _run(args)


def _run(args: argparse.Namespace) -> None:
    gin_files.parse(args.gin_file, args.gin_bindings)
    data, downstream = (gin_files.make(cls, args) for cls in (task_setup.Data, Downstream))
    if args.dtype == runtime.INT8:
        raise InputError("experts do not run in int8; export a task's T5 with --output, which does")
    dtype = args.dtype or ("float32" if args.output else "auto")
    checkpoint = open_model(args.model, dtype, whole=True)
    trained = Trained(checkpoint, args.disable)
    mixture, hard = trained.mixture, bool(args.output)
    if lacking := [name for name in args.tasks or () if not registered(name)]:
        raise InputError(f"CrossFit's {lacking[0]} has no registered task")
    names, members = [registered(name) or name for name in args.tasks or mixture.tasks], []
    if args.score or set(names) - set(mixture.tasks):
        store = data.open_store(
            checkpoint.tokenizer, names, build=data.can_build(), skip_absent=bool(args.skip_absent)
        )
        metrics = gin_files.bound(Partition).get("metrics", {})
        members = Partition(test=args.tasks or names, metrics=metrics).members(store, "test")
        shares = {one.name: trained.shares(one.task, store, hard=hard) for one in members}
    else:
        shares = {name: mixture.shares(name, hard=hard) for name in names}
    if args.output and len(shares) != 1:
        raise InputError("--output exports one task's experts; name it with --tasks")
    routes = Routes(mixture.layers, {name: one.tolist() for name, one in shares.items()})
    terminal.print_table("Each layer's expert", ["task", *routes.layers], routes.rows)
    if args.score:
        layout = replace(
            Layout.named(checkpoint.record.layout, checkpoint.tokenizer), zero_shot_input=512
        )
        scores = AnswerValidator(
            store,
            members,
            layout,
            args.limit,
            lambda _: lambda one: trained.model(shares[one.name]),
            downstream.search,
        )(checkpoint, lambda: None)
        rows = [[one.name, one.metric, f"{100 * scores[one.name]:.1f}"] for one in members]
        terminal.print_table("With no fine-tuning", ["task", "metric", "score"], rows)
    if args.output:
        record, model = replace(checkpoint.record, system=None), trained.model(*shares.values())
        export_checkpoint(
            replace(checkpoint, model=model, record=record, method_params={}), args.output
        )
        terminal.say(f"Wrote {args.output}.")
