"""Meta-train a T5, or train T0 or a cross-task system, from gin files. Repeat it to resume."""

import argparse
import logging
import sys
from functools import partial

from fidicl_jax.cli import gin_files, hardware, options, recipes, run_setup, task_setup, terminal
from fidicl_jax.io import progress
from fidicl_jax.model import runtime
from fidicl_jax.training.config import named
from fidicl_jax.training.loop import Line
from fidicl_jax.training.origin import Origin
from fidicl_jax.training.run import Run
from fidicl_jax.training.stopping import Stopped
from fidicl_jax.training.summary import work_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", metavar="DIR", help="a folder or a gs:// URL for the run")
    parser.add_argument("--dtype", help="to compute in: auto (default), float32 or bfloat16")
    parser.add_argument("--dry-run", action="store_true", help="check and print the settings")
    parser.add_argument(
        "--no-build", dest="build", action="store_false", help="use the store as is"
    )
    options.add_devices(parser)
    options.add_data(parser)


def run(args: argparse.Namespace) -> None:
    gin_files.parse(args.gin_file, args.gin_bindings)
    config, data = run_setup.make_run(args), gin_files.make(task_setup.Data, args)
    devices = run_setup.make_hardware(args)
    runtime.check_dtype(config.training.dtype, training=True)
    settings = config.settings()
    for part in run_setup.system(config).values():
        settings |= named(part)
    if args.dry_run:
        print("\n".join(f"{name} = {value!r}" for name, value in settings.items()))
        return
    workdir = work_folder(config.training.workdir)
    hardware.join(args)
    devices.announce()
    origin = Origin.of(config)
    mesh = devices.for_training(origin.shape)

    config, sampler, validator, recipe = recipes.prepare(config, data, origin, build=args.build)
    _quiet_orbax()
    try:
        Run(config, origin, sampler, validator, mesh, workdir, recipe)(
            partial(progress.track, unit="steps", describe=_describe),
            partial(progress.track, unit="programs compiled"),
            mark.touch if (mark := progress.launcher_mark()) else None,
        )
    except Stopped as stopped:
        terminal.say(str(stopped))
        sys.exit(128 + stopped.signal_number)


def _quiet_orbax() -> None:
    """A failed save is raised once. Each of its threads and writes would print a traceback too."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    show = sys.unraisablehook
    sys.unraisablehook = lambda lost: "loop is closed" in str(lost.exc_value) or show(lost)


def _describe(line: Line) -> str:
    return (
        f"step {line['step']:,}: loss {line['loss']:.3f}, rate {line['learning_rate']:.1e}, "
        f"gradient {line['grad_norm']:.2f}, {line['tokens_per_second']:,.0f} tokens/s, "
        f"padding {line['padding']:.0%}, wait {line['input_wait']:.0%}, "
        f"use {line['utilization']:.0%}"
    )
