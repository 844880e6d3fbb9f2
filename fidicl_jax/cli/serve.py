"""Serve a saved classifier over HTTP."""

import argparse
import os

from fidicl_jax.cli import options
from fidicl_jax.service.server import serve

_TOKEN = "FIDICL_TOKEN"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--classifier", metavar="FILE", required=True, help="it is loaded again when it changes")
    add("--host", default="127.0.0.1", help="default: 127.0.0.1, for this machine alone")
    add("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    add("--token", help=f"a bearer token to require (better given as ${_TOKEN})")

    add = parser.add_argument_group("limits").add_argument
    add("--max-rows", type=options.positive, default=256, metavar="N", help="of a request (256)")
    add("--max-bytes", type=options.positive, default=2**20, metavar="N", help="of a body (1 MiB)")
    add("--max-queue", type=options.positive, default=128, metavar="N", help="requests (128)")
    options.add_models(parser.add_argument_group("models, if they have moved"))


def run(args: argparse.Namespace) -> None:
    # Not the flag's default, which --help could show.
    args.token = os.environ.get(_TOKEN) if args.token is None else args.token
    serve(**options.arguments(args))
