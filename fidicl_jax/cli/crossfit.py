"""Fine-tune on a partition's held-out tasks, directly and after upstream learning. It resumes."""

import argparse
from functools import partial

from fidicl_jax.cli import gin_files, hardware, options, report, run_setup, task_setup, terminal
from fidicl_jax.crosstask.crossfit.comparison import Entrant, compare
from fidicl_jax.crosstask.crossfit.downstream import Downstream
from fidicl_jax.crosstask.crossfit.partition import TASKS, Partition
from fidicl_jax.crosstask.crossfit.upstream import CrossFit
from fidicl_jax.crosstask.experts.settings import EQUAL
from fidicl_jax.errors import InputError, quote, warn
from fidicl_jax.evaluation.gains import DIRECT
from fidicl_jax.evaluation.summary import listed
from fidicl_jax.io import hosts, lock
from fidicl_jax.io.paths import as_path
from fidicl_jax.model import runtime
from fidicl_jax.model.checkpoint import load_tokenizer
from fidicl_jax.model.files import locate
from fidicl_jax.model.loading import open_model
from fidicl_jax.model.record import Record
from fidicl_jax.training.config import Model, Training


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--list", action="store_true", help="print CrossFit's tasks, each with ours")
    add("--output", metavar="DIR", help="the result folder, or its URL")
    add("--model", help="to fine-tune directly (default: the gin files' Model.pretrained)")
    each = {"action": "append", "default": [], "metavar": "NAME=MODEL"}
    add("--upstream", **each, help="an upstream run's export, to fine-tune; repeatable")  # type: ignore[arg-type]
    add("--in-context", **each, help="a model that gets the samples as shots; repeatable")  # type: ignore[arg-type]
    add("--part", default="test", choices=("dev", "test"), help="of the partition (default: test)")
    add("--limit", type=options.positive, metavar="N", help="a seeded sample of the test rows")
    add("--dtype", help="auto (default), float32 or bfloat16")
    options.add_devices(parser)
    options.add_data(parser)


def run(args: argparse.Namespace) -> None:
    if args.list:
        rows = [[name, one.metric, one.task or "missing"] for name, one in TASKS.items()]
        found = sum(bool(one.task) for one in TASKS.values())
        return terminal.print_table(
            f"{found} of CrossFit's {len(rows)} tasks are registered.",
            ["name", "metric", "task"],
            rows,
        )
    gin_files.parse(args.gin_file, args.gin_bindings)
    partition, crossfit = gin_files.make(Partition), gin_files.make(CrossFit)
    settings, data, training = (
        gin_files.make(cls, args) for cls in (Downstream, task_setup.Data, Training)
    )
    if not args.output:
        raise InputError("name the result folder with --output")
    runtime.check_dtype(training.dtype, training=True)
    direct = args.model or gin_files.bound(Model).get("pretrained")
    if not direct:
        raise InputError("name the model to fine-tune directly with --model")
    entrants = [Entrant(DIRECT, direct), *map(_entrant, args.upstream)]
    entrants += [_entrant(text)._replace(in_context=True) for text in args.in_context]
    if len({one.name for one in entrants}) < len(entrants):
        raise InputError(f"each model needs a name of its own, other than {DIRECT}")
    tokenizer, *others = (load_tokenizer(one.model) for one in entrants)
    for one, other in zip(entrants[1:], others, strict=True):
        if other.fingerprint != tokenizer.fingerprint:
            raise InputError(f"{one.model} has another tokenizer than {direct}")
    for one in entrants:
        record = Record.from_files(locate(one.model))
        data.find_methods([record.fusion] * one.in_context)
        if (record.system or {}).get("settings", {}).get("selection") == EQUAL:
            raise InputError(
                f"{one.model} weighs its experts equally, so it has no route to fine-tune"
            )
    hardware.join(args)
    devices = run_setup.make_hardware(args)

    with lock.holding(output := as_path(args.output)):
        names = partition.to_build([args.part])
        store = data.open_store(
            tokenizer, names, build=data.can_build(), skip_absent=training.skip_absent
        )
        members = partition.members(store, args.part)
        left_out = [*partition.missing(args.part), *partition.absent(store, args.part)]
        if left_out:
            warn(f"going on without {listed(left_out)}")
        load = partial(open_model, dtype=training.dtype, hardware=devices, whole=True)
        compare(
            entrants,
            load,
            store,
            members,
            args.part,
            crossfit.seeds,
            settings,
            output,
            left_out,
        )
    if hosts.is_first():
        report.print_gains(output)
        terminal.say(f"Wrote {output}. For charts: fidicl report {output}")


def _entrant(text: str) -> Entrant:
    name, _, model = text.partition("=")
    if not (name and model):
        raise InputError(f"give a model as NAME=MODEL, unlike {quote(text)}")
    return Entrant(name, model)
