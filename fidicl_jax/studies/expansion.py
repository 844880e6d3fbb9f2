"""Turns a study's gin files into its runs, and checks every one before any is started."""

import argparse
import graphlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from fidicl_jax.cli import gin_files, run_setup, task_setup
from fidicl_jax.cli.hardware import Hardware
from fidicl_jax.cli.run_setup import Evaluation, Run, Study
from fidicl_jax.crosstask.crossfit.downstream import Downstream
from fidicl_jax.crosstask.crossfit.partition import Partition
from fidicl_jax.data import paper
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.evaluation.protocol import Protocol
from fidicl_jax.evaluation.study_folder import StudyRun
from fidicl_jax.io.identity import settings_of
from fidicl_jax.model.runtime import check_dtype
from fidicl_jax.training.config import named

MAX_RUNS = 1000
# These say where and how fast, and never what comes out.
_UNSHOWN = ("Data.store", "Data.workers", "Training.workdir", "Evaluation.output")
TRAIN, EVALUATE = "train", "evaluate"
MODEL_NAMES = {TRAIN: "Model.pretrained", EVALUATE: "Evaluation.model"}


@dataclass
class Job:
    """A run, with what its commands are given."""

    record: StudyRun
    files: dict[str, list[str]]  # by command, in the order that they run
    bindings: list[str]
    model: str | None
    devices: int = 1
    tasks: list[str] = field(default_factory=list)  # that it reads from the store
    data: dict[str, task_setup.Data] = field(default_factory=dict)  # by command
    hardware: dict[str, Hardware] = field(default_factory=dict)  # by command
    identity: dict[str, Any] = field(default_factory=dict)  # its settings, as they are compared

    @property
    def needs(self) -> list[str]:
        return [*filter(None, [self.record.start]), *self.record.candidates]


def expand(args: argparse.Namespace) -> tuple[dict[str, Job], str | None]:
    """The jobs, each after those that it needs, and the baseline. It leaves gin reconfigured."""
    gin_files.parse(args.gin_file, args.gin_bindings)
    study = gin_files.make(Study)
    if not study.runs:
        raise InputError("name a study with --gin_file; it must set Study.runs")
    defined = {name: gin_files.make(Run, scope=name) for name in gin_files.scopes(Run)}
    members = {name: dict(_members(name, run)) for name, run in _ordered(study.runs, defined)}
    jobs: dict[str, Job] = {}
    for name, grid in members.items():
        run = defined[name]
        for member, bindings in grid.items():
            record = StudyRun(name=member, start=run.start, paper=run.paper)
            record.candidates = [one for group in run.best_of for one in members[group]]
            try:
                if member.lower() in map(str.lower, jobs):
                    raise InputError("another run has that name")
                jobs[member] = _job(record, run, bindings, args, jobs)
            except InputError as error:
                raise InputError(f"run {member}: {error}") from None
    # A study that is cut down to some of its runs may lose its baseline.
    known = [member for name, run in defined.items() for member, _ in _members(name, run)]
    if study.baseline is not None and study.baseline not in known:
        raise unknown("baseline run", study.baseline, known)
    return jobs, study.baseline


def first_model(job: Job, jobs: Mapping[str, Job]) -> str:
    """The published model that a job's own descends from, and so has its tokenizer."""
    if job.needs:
        return first_model(jobs[job.needs[0]], jobs)
    names = MODEL_NAMES[TRAIN], "Model.tokenizer", MODEL_NAMES[EVALUATE]
    return next(filter(None, map(job.record.settings.get, names)))


def _ordered(wanted: Sequence[str], defined: Mapping[str, Run]) -> Iterator[tuple[str, Run]]:
    graph = {name: [*filter(None, [run.start]), *run.best_of] for name, run in defined.items()}
    for name in [*wanted, *(need for needs in graph.values() for need in needs)]:
        if name not in defined:
            raise unknown("run", name, defined)
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        raise InputError(f"the runs form a cycle: {' -> '.join(error.args[1])}") from None
    order: dict[str, Run] = {}

    def visit(name: str) -> None:
        if name not in order:
            for need in graph[name]:
                visit(need)
            order[name] = defined[name]

    for name in wanted:
        visit(name)
    return iter(order.items())


def _members(name: str, run: Run) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each point of the grid, named after its values."""
    if not 0 < math.prod(map(len, run.grid.values())) <= MAX_RUNS:
        raise InputError(f"run {name}: a grid has from 1 to {MAX_RUNS:,} points")
    seen = set()
    for values in product(*run.grid.values()):
        words = [re.sub(r"[^\w.+-]+", "_", str(one), flags=re.ASCII).strip("_") for one in values]
        if (member := "-".join([name, *(word[-40:] for word in words)])) in seen:
            raise InputError(f"run {name}: two points of its grid are both named {member}")
        seen.add(member)
        yield member, {**run.bindings, **dict(zip(run.grid, values, strict=True))}


def _job(
    record: StudyRun,
    run: Run,
    bindings: Mapping[str, Any],
    args: argparse.Namespace,
    earlier: Mapping[str, Job],
) -> Job:
    # The study's own files come after a run's, so that their bindings hold for every run.
    files = {
        command: [*([own] if isinstance(own, str) else own), *args.gin_file]
        for command, own in ((TRAIN, run.train), (EVALUATE, run.evaluate))
        if own is not None
    }
    given = [f"{name}={value!r}" for name, value in bindings.items()]
    job = Job(record, files, [*args.gin_bindings, *given], run.model)
    _check(job, earlier)
    source = run.model or (f"run:{record.start}" if record.start else None)
    source = source or ("run:" + "|".join(record.candidates) if record.candidates else None)
    parts: list[Any] = []
    for command, names in files.items():
        override = [f"{MODEL_NAMES[command]}={source!r}"] if source else []
        gin_files.parse(names, [*job.bindings, *override])
        hardware, data = run_setup.make_hardware(args), gin_files.make(task_setup.Data, args)
        least = (hardware.fsdp or 1) * (hardware.tensor or 1)
        job.devices = max(job.devices, hardware.devices or least)
        job.data[command], job.hardware[command] = data, hardware
        parts.append(data)
        if command == TRAIN:
            config = run_setup.make_run(args)
            check_dtype(config.training.dtype, training=True)
            system = run_setup.system(config)
            parts += [*vars(config).values(), *system.values()]
            parts += [gin_files.make(Downstream)] if Partition in system else []
            job.tasks += run_setup.task_names(config)
            source = f"run:{record.name}"
        else:
            evaluation, protocol = (gin_files.make(cls, args) for cls in (Evaluation, Protocol))
            evaluation.check(data)
            parts += [evaluation, protocol, *evaluation.tunings.values()]
            job.tasks += protocol.task_names
    settings = {name: value for part in parts for name, value in named(part).items()}
    job.identity = settings_of(*parts)
    for name in _UNSHOWN:
        settings.pop(name, None)
        job.identity.pop(name, None)
    record.settings = json.loads(json.dumps(settings, default=lambda value: type(value).__name__))
    return job


def _check(job: Job, earlier: Mapping[str, Job]) -> None:
    record = job.record
    if bool(job.model) + bool(record.start) + bool(record.candidates) > 1:
        raise InputError("give only one of Run.model, Run.start and Run.best_of")
    if not job.files and not record.candidates:
        raise InputError("it has nothing to do; set Run.train or Run.evaluate")
    if record.start is not None and record.start not in earlier:
        raise InputError(f"{record.start} is a grid; choose among its runs with Run.best_of")
    for name in record.candidates:
        if not earlier[name].record.settings.get("Validation.tasks"):
            raise InputError(f"{name} has no validation score to be chosen by")
    if record.paper is not None and record.paper not in paper.starting_points():
        raise unknown("Run.paper", record.paper, paper.starting_points())
