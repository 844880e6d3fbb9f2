"""Choose the rows of a file that are most worth labelling next."""

import argparse

from fidicl_jax.cli import options
from fidicl_jax.predict.suggestions import suggest_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--pool", metavar="FILE", required=True, help="the rows to choose from")
    add("--output", metavar="FILE", required=True, help="gets them, with a label to fill in")
    add("-n", type=options.positive, default=16, help="how many (default: 16)")
    add("--classifier", metavar="FILE", help="a saved one, with the rows labelled so far")
    add("--support", metavar="FILE", help="those rows, in its place; give neither to begin")

    group = parser.add_argument_group("method, as for predict")
    options.add_models(group)
    add = group.add_argument
    add("--template", help="Jinja over a row's columns, or a file that holds it")
    add("--choices", type=options.names, metavar="A,B", help="default: the support's labels")
    add("--multi-label", action="store_true", help="a row may have several labels")
    add("--max-tokens", type=options.positive, metavar="N", help="cut longer texts")
    options.add_reading(parser)


def run(args: argparse.Namespace) -> None:
    suggest_file(**options.arguments(args))
