"""Run the paper's evaluation protocol. Run it again to resume, or to add tasks and methods."""

import argparse
from dataclasses import replace
from pathlib import Path

from fidicl_jax.cli import gin_files, hardware, options, report, run_setup, task_setup, terminal
from fidicl_jax.cli.run_setup import Evaluation
from fidicl_jax.errors import InputError, warn
from fidicl_jax.evaluation.evaluate import evaluate, make_learners
from fidicl_jax.evaluation.protocol import Protocol
from fidicl_jax.evaluation.results import ResultFolder
from fidicl_jax.fusion.methods import AUTO, OTHER_NAMES, READOUT
from fidicl_jax.io import hosts, lock
from fidicl_jax.io.paths import as_path
from fidicl_jax.model.checkpoint import load_tokenizer
from fidicl_jax.model.hardware import Hardware
from fidicl_jax.model.loading import open_model
from fidicl_jax.predict.settings import layout_note, own_method


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("protocol (lists are separated by commas)").add_argument
    add("--output", metavar="DIR", help="the result folder, or its URL")
    add("--tasks", type=options.names, help="suites, tasks or mixtures (default: meta_test_11)")
    add("--templates", type=options.names, help="promptsource's names (default: all)")
    add("--seeds", type=options.numbers, help="default: 0,1,32,42,1024")
    add("--shots", type=options.numbers, help="default: 16")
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


def settings(args: argparse.Namespace) -> tuple[Evaluation, Protocol, task_setup.Data]:
    """Checked, with no device."""
    gin_files.parse(args.gin_file, args.gin_bindings)
    config, protocol, data = (
        gin_files.make(cls, args) for cls in (Evaluation, Protocol, task_setup.Data)
    )
    if not config.output:
        raise InputError("name the result folder with --output")
    config.check(data)
    return config, protocol, data


def run(args: argparse.Namespace) -> None:
    config, protocol, data = settings(args)
    output, devices = as_path(str(config.output)), run_setup.make_hardware(args)
    hardware.join(args)
    devices.announce()
    with lock.holding(output):
        _evaluate(config, protocol, data, output, devices)
    if hosts.is_first():
        report.print_summary([output])
        terminal.say(f"Wrote {output / 'results.csv'}. For charts: fidicl report {output}")


def _evaluate(
    config: Evaluation, protocol: Protocol, data: task_setup.Data, output: Path, mesh: Hardware
) -> None:
    fusions, tunings = config.fusions, config.tunings
    store = data.open_store(
        load_tokenizer(config.model),
        protocol.task_names,
        build=config.build and data.can_build(),
        skip_absent=protocol.skip_absent,
    )
    checkpoint = open_model(config.model, config.dtype, mesh)
    record = checkpoint.record
    if record.is_inferred and not config.layout:
        record = record.continuing(output, hosts.from_first(ResultFolder(output).layout))
    checkpoint = replace(checkpoint, record=replace(record, **config.rules))
    own = record.fusion
    note = f"It is read in the {checkpoint.record.layout} layout"
    note = note if own else layout_note(checkpoint, None)
    if AUTO in fusions:
        data.find_methods([own])
        own = own and own_method(checkpoint)
        why = "was trained for it" if own else "was not trained for fusion, which would harm it"
        terminal.say(f"auto is {own or READOUT}: {checkpoint.name} {why}. {note}.")
    if others := [name for name in fusions if name not in (*OTHER_NAMES, "zero-shot", own)]:
        warn(f"{checkpoint.name} was not trained for {', '.join(others)}. {note}")
    named = [(own or READOUT) if name == AUTO else name for name in fusions]
    learners = make_learners(checkpoint, named, tunings=tunings)
    evaluate(checkpoint, learners, store, protocol, output)
