"""Export a kept checkpoint of a training run, as a folder that evaluate and transformers load."""

import argparse

from fidicl_jax.api.training_run import load_run
from fidicl_jax.cli import options, terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workdir", required=True, metavar="DIR", help="the run's work folder")
    add("--step", required=True, type=options.positive, metavar="N", help="a kept step")
    add("--output", metavar="DIR", help="default: exports/N in the work folder")


def run(args: argparse.Namespace) -> None:
    terminal.say(f"Wrote {load_run(args.workdir).at(args.step, args.output)}.")
