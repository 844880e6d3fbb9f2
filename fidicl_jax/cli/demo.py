"""Route a few help-desk messages, then time FiD's cache against concatenation."""

import argparse
from pathlib import Path

from fidicl_jax.cli import options
from fidicl_jax.cli.predictions import TablePrinter, print_summary
from fidicl_jax.model.hardware import Hardware
from fidicl_jax.model.loading import DEFAULT_MODEL, open_model
from fidicl_jax.predict.demo import QUERIES, SUPPORT, copy_files, seconds_per_query
from fidicl_jax.predict.files import predict_file

_METHODS = {
    "fid": "encodes the examples once, and caches them",
    "concat": "encodes them again with every query",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--copy", type=Path, metavar="DIR", help="only copy its tables here")


def run(args: argparse.Namespace) -> None:
    if args.copy:
        print(f"Copied {', '.join(copy_files(args.copy))} (all model-written and model-labelled).")
        return
    about = "Routing help-desk messages from a few examples (all model-written and model-labelled)."
    print(about, flush=True)
    checkpoint = open_model(args.model or DEFAULT_MODEL, args.dtype or "auto", Hardware())
    print_summary(predict_file(QUERIES, support=SUPPORT, model=checkpoint, on_row=TablePrinter()))

    print("\nThe time a query takes with the examples in context, once compiled:", flush=True)
    seconds = {}
    for fusion, how in _METHODS.items():
        seconds[fusion] = seconds_per_query(checkpoint, fusion)
        print(f"  {fusion:<7}{1000 * seconds[fusion]:>7,.0f} ms  {how}", flush=True)
    print(f"FiD ran at {seconds['concat'] / seconds['fid']:.1f} times the speed of concatenation.")
    print("\nOn your own files: fidicl predict --support labelled.csv --queries rows.csv")
