"""Checks a command for a launcher, on any machine: python -m ...preflight FILE COMMAND...

It writes to FILE what the command asks of its machines, as a JSON list of `Need`s.
"""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from fidicl_jax.cli import evaluate, main, options, study, terminal
from fidicl_jax.errors import InputError
from fidicl_jax.launch.launches import Need
from fidicl_jax.studies.needs import command_need, study_needs


def needs(command: Sequence[str]) -> list[Need]:
    args, name = main.parse(command), command[0]
    if name == "evaluate":
        return [command_need(evaluate.settings(args))]
    if name not in ("train", "study"):
        config = options.config(args, "data", "hardware") if hasattr(args, "gin_file") else None
        return [command_need(config)] if config and name in ("bench", "crossfit") else []
    config = study.settings(args)  # its flags include train's
    if not (workdir := args.workdir if name == "study" else config.training.workdir):
        raise InputError("name the work folder with --workdir")
    if name == "study":
        return study_needs(config, workdir)
    config.training_settings()  # checks them
    return [command_need(config)]


if __name__ == "__main__":
    try:
        with terminal.messages():
            found = needs(sys.argv[2:])
    except (InputError, OSError) as error:
        sys.exit(str(error))
    Path(sys.argv[1]).write_text(json.dumps([asdict(need) for need in found]))
