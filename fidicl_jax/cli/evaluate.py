"""Run the paper's evaluation protocol. Run it again to resume, or to add tasks and methods."""

import argparse

from fidicl_jax.api.evaluate import check_evaluation, evaluate
from fidicl_jax.cli import options, report, terminal
from fidicl_jax.config.experiment import Experiment
from fidicl_jax.io import hosts
from fidicl_jax.io.paths import as_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("protocol (lists are separated by commas)").add_argument
    add("--output", metavar="DIR", help="the result folder, or its URL")
    add("--tasks", type=options.names, help="suites, tasks or mixtures (default: meta_test_11)")
    add("--templates", type=options.names, help="promptsource's names (default: all)")
    add("--seeds", type=options.numbers, help="default: 0,1,32,42,1024")
    add("--shots", type=options.numbers, help="default: 16")
    add("--pool", help="published (default), or train: any number of shots from the train split")
    add("--split", help="of the queries: validation (default) or test")
    changes = "none (default), random_label, wrong_label, no_label, no_input, other_task"
    add("--perturbations", type=options.names, help=changes)
    add(
        "--limit", type=options.positive, metavar="N", help="a seeded sample of each task's queries"
    )
    add("--keep-overlap", action="store_true", default=None, help="score queries that are shots")
    add("--no-build", dest="build", action="store_false", default=None, help="use the store as is")

    group = parser.add_argument_group("method (by default, as the checkpoint records)")
    options.add_model(group)
    group.add_argument("--fusion", type=options.names, help=f"one or more of {options.FUSIONS}")
    options.add_scoring(group)
    options.add_devices(parser)
    options.add_data(parser)


def settings(args: argparse.Namespace) -> Experiment:
    """Reads the flags and gin files, and checks them without touching a device."""
    config = options.config(args, "evaluation", "protocol", "data", "hardware")
    check_evaluation(config)
    return config


def run(args: argparse.Namespace) -> None:
    config = settings(args)
    hosts.join(args.coordinator, args.processes, args.process_id)
    evaluate(config=config)
    if hosts.is_first():
        output = as_path(str(config.evaluation.output))
        report.print_summary([output])
        terminal.say(f"Wrote {output / 'results.csv'}. For charts: fidicl report {output}")
