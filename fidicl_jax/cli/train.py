"""Meta-train a T5, or train it as T0, from gin files. Run it again to resume."""

import argparse
import logging
import sys
from functools import partial

from fidicl_jax.cli import gin_files, hardware, run_setup, task_setup, terminal
from fidicl_jax.data.episodes import Sampler
from fidicl_jax.errors import InputError, warn
from fidicl_jax.evaluation.summary import listed
from fidicl_jax.evaluation.validation import StoreValidator
from fidicl_jax.model import runtime
from fidicl_jax.training.loop import Line
from fidicl_jax.training.origin import Origin
from fidicl_jax.training.run import Run
from fidicl_jax.training.stopping import Stopped
from fidicl_jax.training.summary import work_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", metavar="DIR", help="a folder or a gs:// URL for the run")
    parser.add_argument("--dtype", help="to compute in: auto (default), float32 or bfloat16")
    parser.add_argument("--dry-run", action="store_true", help="check and print the settings")
    hardware.add_arguments(parser)
    task_setup.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    gin_files.parse(args.gin_file, args.gin_bindings)
    config, data = run_setup.make_run(args), gin_files.make(task_setup.Data, args)
    devices = run_setup.make_hardware(args)
    runtime.check_dtype(config.training.dtype, training=True)
    if args.dry_run:
        print("\n".join(f"{name} = {value!r}" for name, value in config.settings().items()))
        return
    workdir = work_folder(config.training.workdir)
    hardware.join(args)
    devices.check()
    runtime.keep_compiled_programs()
    origin = Origin.of(config)
    mesh = devices.for_training(origin.shape)

    store = data.open_store(
        origin.tokenizer,
        run_setup.task_names(config),
        build=data.can_build(),
        skip_absent=config.training.skip_absent,
    )
    episodes = config.episodes
    sampler = Sampler(
        store,
        episodes.mixtures,
        shots=episodes.shots,
        queries=episodes.queries,
        seed=config.training.seed,
        rates=episodes.rates,
        exclude=episodes.exclude,
        symbol_tuning=episodes.symbol_tuning,
        classes=episodes.classes,
    )
    validator = StoreValidator(store, config) if config.validation.tasks else None
    if absent := listed([*sampler.absent, *(validator.absent if validator else ())]):
        if not config.training.skip_absent:
            raise InputError(f"the store was built without {absent}; to go on, pass --skip-absent")
        warn(f"going on without {absent}")
    _quiet_orbax()
    try:
        Run(config, origin, sampler, validator, mesh, workdir)(
            partial(terminal.progress, unit="steps", describe=_describe)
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
