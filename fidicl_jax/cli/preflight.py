"""python -m ...preflight COMMAND... checks a command, and prints its `Need`s for a launcher."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict

from fidicl_jax.cli import evaluate, main, options, study, terminal
from fidicl_jax.errors import InputError
from fidicl_jax.launch.launches import Need
from fidicl_jax.studies.needs import command_need, study_needs, training_need


def needs(command: Sequence[str]) -> list[Need]:
    args, name = main.parse(command), command[0]
    if name == "evaluate":
        return [command_need(evaluate.settings(args))]
    if name in ("bench", "crossfit"):
        return [command_need(options.config(args, "data", "hardware"))]
    if name not in ("train", "study"):
        if hasattr(args, "gin_file"):
            options.config(args)  # which checks the gin files
        return []
    config = study.settings(args)  # its flags include train's
    if not (args.workdir if name == "study" else config.training.workdir):
        raise InputError("name the work folder with --workdir")
    return study_needs(config, args.workdir) if name == "study" else [training_need(config)]


if __name__ == "__main__":
    try:
        with terminal.messages():
            found = needs(sys.argv[1:])
    except (InputError, OSError) as error:
        sys.exit(str(error))
    print("\nneeds:", json.dumps([asdict(need) for need in found]))  # after any module's output
