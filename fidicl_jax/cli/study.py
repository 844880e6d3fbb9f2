"""Run a study: trainings, selections and evaluations from one gin file. Run it again to resume."""

import argparse

from fidicl_jax.cli import options, report, terminal
from fidicl_jax.config.experiment import Experiment
from fidicl_jax.io.paths import as_path
from fidicl_jax.studies.expansion import expand
from fidicl_jax.studies.run import UnfinishedRuns, run_study


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workdir", metavar="DIR", help="a folder or a gs:// URL for the study")
    add("--dry-run", action="store_true", help="check and list the runs, and start none")
    add("--only", metavar="RUN", help="do this one run, beside others that are started alike")
    add("--dtype", help="for every run: auto (default), float32 or bfloat16")
    options.add_devices(parser)
    options.add_data(parser)


def settings(args: argparse.Namespace) -> Experiment:
    return options.config(args, "data", "hardware", "training", "evaluation", "protocol")


def run(args: argparse.Namespace) -> None:
    if args.dry_run:
        for name, planned in expand(settings(args), args.only).items():
            print(terminal.plain(f"{name}: {planned.describe()}"))
        return
    hosts = args.coordinator, args.processes, args.process_id
    try:
        run_study(settings(args), args.workdir, only=args.only, hosts=hosts)
    except UnfinishedRuns:
        _print_results(args)
        raise
    _print_results(args)


def _print_results(args: argparse.Namespace) -> None:
    if not args.only and not args.process_id:
        path = as_path(args.workdir)
        report.print_summary([path])
        terminal.say(f"Wrote {path / 'results.csv'}. For charts: fidicl report {path}")
