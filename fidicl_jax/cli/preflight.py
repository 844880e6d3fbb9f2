"""Checks a command for a launcher, on any machine: python -m ...preflight FILE COMMAND...

It writes to FILE what the command asks of its machines, as a JSON list of `Need`s.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from fidicl_jax.cli import evaluate, gin_files, main, run_setup, terminal
from fidicl_jax.cli.hardware import Hardware
from fidicl_jax.config.data import Data
from fidicl_jax.errors import InputError
from fidicl_jax.launch.launches import Need
from fidicl_jax.studies.expansion import expand
from fidicl_jax.training.config import Training

_WITH_HARDWARE = ("train", "evaluate", "bench", "crossfit")


def needs(command: Sequence[str]) -> list[Need]:
    args, name = main.parse(command), command[0]
    if name == "study":
        return [replace(need, workdir=args.workdir) for need in _of_study(args)]
    if not hasattr(args, "gin_file"):
        return []
    gin_files.parse(args.gin_file, args.gin_bindings)
    if name == "train":
        args.dry_run = True
        args.run(args)
        _check_named(gin_files.make(Training, args).workdir)
    elif name == "evaluate":
        evaluate.settings(args)
    if name not in _WITH_HARDWARE:
        return []
    return [_need(run_setup.make_hardware(args), gin_files.make(Data, args))]


def _of_study(args: argparse.Namespace) -> Iterator[Need]:
    jobs = expand(args)[0]
    _check_named(args.workdir)
    for name, job in jobs.items():
        if not job.files:
            yield Need(run=name, after=job.needs)
        for command, data in job.data.items():
            with suppress(InputError):  # as the study will; two runs' modules may add one name
                data.load_modules()
            yield _need(job.hardware[command], data, name, job.needs)


def _check_named(workdir: str | None) -> None:
    if not workdir:
        raise InputError("name the work folder with --workdir")


def _need(hardware: Hardware, data: Data, run: str = "", after: Sequence[str] = ()) -> Need:
    for module in data.modules:
        if module.endswith(".py") and not Path(module).is_file():
            raise InputError(f"{module}: no such file")
    return Need(
        platform=hardware.platform,
        devices=hardware.devices,
        divisor=(hardware.fsdp or 1) * (hardware.tensor or 1),
        reads_store=True,
        store=data.store,
        imports_tasks="fidicl_jax.tasks" in sys.modules,
        run=run,
        after=after,
    )


if __name__ == "__main__":
    try:
        with terminal.messages():
            found = needs(sys.argv[2:])
    except (InputError, OSError) as error:
        sys.exit(str(error))
    Path(sys.argv[1]).write_text(json.dumps([asdict(one) for one in found]))
