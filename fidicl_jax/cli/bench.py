"""Measure the paper's run-time table, and a training step, on this machine."""

import argparse
import gc
import platform
from contextlib import nullcontext
from dataclasses import fields, replace
from pathlib import Path

import jax
from jax.sharding import Mesh

from fidicl_jax.bench import display
from fidicl_jax.bench.rounds import Figures
from fidicl_jax.bench.suite import FORMAT_VERSION, PARTS, TRAINING, Suite
from fidicl_jax.bench.workload import Workload
from fidicl_jax.cli import gin_files, options, run_setup, task_setup, terminal
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.methods import FINETUNE
from fidicl_jax.io import lock
from fidicl_jax.io.atomic import check_writable, replacing
from fidicl_jax.io.paths import as_path, make_folder
from fidicl_jax.io.versioned import write_versioned
from fidicl_jax.model import derived, runtime
from fidicl_jax.model.checkpoint import load_tokenizer
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.files import locate
from fidicl_jax.model.hf_config import read_config
from fidicl_jax.model.loading import DEFAULT_MODEL, open_model
from fidicl_jax.model.t5 import T5
from fidicl_jax.training.config import Episodes, Model, RunConfig
from fidicl_jax.training.origin import Origin
from fidicl_jax.training.params import Skeleton

RECORD, CHART = "bench.json", "bench.svg"
SHAPES = "tiny", "small", "base", "large", "xl", "xxl"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to time (lists are separated by commas)")
    options.add_model(group)
    add = group.add_argument
    add("--shape", choices=SHAPES, help="random weights in place of --model: nothing is downloaded")
    add("--task", help="a registered task, such as rte (default: random tokens of RTE's lengths)")
    add("--template", help="promptsource's name (default: GPT-3 style, or the first)")
    add("--parts", type=options.names, help=f"default: {','.join(PARTS)}")
    add("--fusion", type=options.names, help="default: every method, and auto")
    add("--shots", type=options.numbers, help="default: 2 to 16, and for fid up to 512")
    add("--queries", type=options.positive, metavar="N", help="default: 48 on a CPU, else 2048")
    add("--rounds", type=options.positive, metavar="N", help="to take medians over (default: 3)")
    add("--output", metavar="DIR", help=f"a folder for {RECORD} and {CHART}")
    options.add_devices(parser, hosts=False)
    options.add_data(parser)


def run(args: argparse.Namespace) -> None:
    output = args.output and as_path(args.output)
    with lock.holding(output) if output else nullcontext():
        _measure(args, output)


def _measure(args: argparse.Namespace, output: Path | None) -> None:
    if args.shape and args.model:
        raise InputError("give --model or --shape, not both")
    if args.template and not args.task:
        raise InputError("--template needs --task")
    dtype, name = args.dtype or "auto", args.model or DEFAULT_MODEL
    float_type = runtime.resolve_dtype(dtype)
    if args.shape:
        gin_files.parse([f"models/{args.shape}.gin"], [])
    shape = gin_files.make(T5Config) if args.shape else read_config(locate(name))[0]
    gin_files.parse(args.gin_file, args.gin_bindings)
    data, devices = gin_files.make(task_setup.Data, args), run_setup.make_hardware(args)
    devices.announce()
    data.find_methods(args.fusion or ())
    given = {field.name: getattr(args, field.name) for field in fields(Suite)}
    suite = Suite(**{name: value for name, value in given.items() if value is not None})
    if dtype == runtime.INT8 and args.parts is None:
        suite = replace(suite, parts=[part for part in PARTS if part not in (FINETUNE, TRAINING)])
    runtime.check_dtype(dtype, training=bool({FINETUNE, TRAINING} & {*suite.parts}))
    training = _training_run(args, shape)
    if output:
        make_folder(output)
        check_writable(output / RECORD)
    workload = Workload.random()
    if args.task:
        store = data.open_store(
            load_tokenizer(name), [args.task], build=data.can_build(), skip_absent=False
        )
        workload = Workload.stored(store, args.task, args.template)

    record: Figures = {
        "model": f"random weights of the {args.shape} shape" if args.shape else name,
        "dtype": dtype if dtype == runtime.INT8 else float_type.name,
        "hardware": _hardware(),
        "jax": jax.__version__,
        "workload": workload.name,
        "queries": len(workload.queries),
        "rounds": suite.rounds,
    }
    try:
        if set(suite.parts) != {TRAINING}:
            mesh = devices.for_inference()
            model = (
                _random(shape, dtype, mesh)
                if args.shape
                else open_model(name, dtype, devices).model
            )
            suite.prediction(model, workload, record)
            del model
            gc.collect()
        if TRAINING in suite.parts:
            trained = training.model.shape or Origin.of(training).shape
            mesh = devices.for_training(trained)
            record[TRAINING] = suite.training(training, trained, workload, mesh, float_type)
    finally:  # so that a training step too large for the device does not lose the rest
        print("\n".join(map(terminal.plain, display.lines(record))))
        if output and record.keys() & PARTS:
            _write(record, output)


def _training_run(args: argparse.Namespace, shape: T5Config) -> RunConfig:
    """That of the gin files, if they name a model."""
    if gin_files.bound(Model).keys() & {"pretrained", "shape"}:
        return run_setup.make_run(args)
    count = 1 if jax.default_backend() == "cpu" else Episodes.count
    return run_setup.make_run(args, Model={"shape": shape}, Episodes={"count": count})


def _random(shape: T5Config, dtype: str, mesh: Mesh | None) -> T5:
    skeleton, float_type = Skeleton(shape), runtime.resolve_dtype(dtype)
    params = skeleton.random(0, mesh or runtime.mesh_for(skeleton.abstract, float_type))
    model = skeleton.model(skeleton.cast(params, float_type))
    return derived.quantized(model) if dtype == runtime.INT8 else model


def _hardware() -> str:
    if jax.default_backend() != "cpu":
        return f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    return f"{runtime.cores()} CPU cores ({platform.machine()})"


def _write(record: Figures, output: Path) -> None:
    write_versioned(output / RECORD, FORMAT_VERSION, record, indent=1)
    if chart := display.chart(record):
        with replacing(output / CHART) as temporary:
            temporary.write_text(chart, encoding="utf-8")
    elif (output / CHART).exists():  # of an earlier run
        (output / CHART).unlink()
    terminal.say(f"Wrote {output}.")
