"""Picks the subcommand, and turns bad input into a message and an exit status."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version

from fidicl_jax.cli import terminal
from fidicl_jax.errors import InputError
from fidicl_jax.io import program

COMMANDS = {
    "demo": "classify a small built-in example, and time FiD against concatenation",
    "predict": "classify a file from a few labelled rows",
    "suggest": "choose the rows to label next",
    "check": "describe a saved classifier, score it, and calibrate its threshold",
    "serve": "serve a saved classifier over HTTP",
    "tasks": "list, show and build the registered tasks",
    "train": "meta-train a model from gin files",
    "export": "export a kept checkpoint of a training run",
    "evaluate": "run the paper's evaluation protocol",
    "study": "run many trainings and evaluations from one gin file",
    "crossfit": "fine-tune on CrossFit's held-out tasks, and compare upstream methods",
    "experts": "show, disable, score and export the routes of a mixture of experts",
    "heads": "classify with one task's head of a multi-task encoder",
    "forecast": "learn to predict scores from a table of experiments",
    "bench": "measure speed and memory on this machine",
    "plan": "check that a training run fits hardware that is absent",
    "launch": "run a command on a TPU pod, a GPU host or Slurm",
    "report": "tabulate and chart results and studies beside the paper's figures",
}
# The other commands check their own devices.
_WITHOUT_HARDWARE = ("demo", "suggest", "check", "serve", "experts", "heads", "forecast")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Returns the flags, with the command's function as `run`."""
    parser = argparse.ArgumentParser(prog="fidicl", description="Few-shot learning with FiD-ICL.")
    parser.add_argument("--version", action="version", version=version("fidicl-jax"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        # Abbreviated flags would break as soon as a later release added a similar one.
        command = commands.add_parser(name, help=summary, allow_abbrev=False)
        if argv and argv[0] == name:  # each command pays for its own imports only
            if name == "launch" and sys.platform == "win32":
                raise InputError("the launchers need Linux or macOS; on Windows, use WSL")
            module = importlib.import_module(f"fidicl_jax.cli.{name}")
            command.description = module.__doc__
            command.set_defaults(run=module.run, fidicl_command=name)
            module.add_arguments(command)
    # Gin's bindings have no fixed names, so argparse cannot know them.
    arguments, rest = parser.parse_known_args(argv)
    takes_gin = hasattr(arguments, "gin_file")
    if unknown := [word for word in rest if not (takes_gin and word.startswith("--gin."))]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    arguments.gin_bindings = [word.removeprefix("--gin.") for word in rest]
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a `fidicl` command in this process, from any thread, and returns its exit status."""
    return program.run(partial(_run, sys.argv[1:] if argv is None else argv), terminal.say)


def _run(argv: Sequence[str]) -> None:
    arguments = parse(argv)
    if argv[0] in _WITHOUT_HARDWARE and os.environ.get(program.PLATFORM):
        importlib.import_module("fidicl_jax.model.hardware").Hardware().check_platform()
    with terminal.messages():
        arguments.run(arguments)
