"""Meta-train a T5, or train T0 or a cross-task system, from gin files. Repeat it to resume."""

import argparse

from fidicl_jax.api.train import train
from fidicl_jax.cli import options
from fidicl_jax.io import hosts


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
    config = options.config(args, "data", "hardware", "training")
    settings = config.training_settings()
    if args.dry_run:
        print("\n".join(f"{name} = {value!r}" for name, value in settings.items()))
        return
    hosts.join(args.coordinator, args.processes, args.process_id)
    train(config, build=args.build)
