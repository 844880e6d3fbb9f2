"""Turns a study's settings into its runs, and checks every run before any is started."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from fidicl_jax.api.evaluate import check_evaluation
from fidicl_jax.config.experiment import Experiment, load_for
from fidicl_jax.config.sections import Run
from fidicl_jax.crosstask.crossfit.partition import Partition
from fidicl_jax.data import paper
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.io.identity import settings_of
from fidicl_jax.results.study_folder import StudyRun
from fidicl_jax.training.config import named

MAX_RUNS = 1000
TRAIN, EVALUATE = "train", "evaluate"
MODEL_NAMES = {TRAIN: "Model.pretrained", EVALUATE: "Evaluation.model"}
# These choose folders and speed, and change no result, so a study does not record them.
_UNRECORDED = ("Data.store", "Data.workers", "Training.workdir", "Evaluation.output")


@dataclass
class PlannedRun:
    """One of a study's runs, with the settings of its commands.

    Attributes:
        record: the run's entry in study.json.
        model: the model that `Run.model` names, if any.
        configs: the settings of TRAIN, EVALUATE or both, in that order. A model that another
            command has yet to make stands in them as `run:NAME`.
        identity: the settings in the form in which they are compared with a finished run's.
    """

    record: StudyRun
    model: str | None
    configs: dict[str, Experiment] = field(default_factory=dict)
    identity: dict[str, Any] = field(default_factory=dict)

    @property
    def dependencies(self) -> list[str]:
        """The names of the runs whose models this run needs."""
        return [self.record.start] if self.record.start else self.record.candidates

    @property
    def devices(self) -> int:
        """The number of GPUs to set aside for this run."""
        hardware = [config.hardware for config in self.configs.values()]
        return max((hw.devices or (hw.fsdp or 1) * (hw.tensor or 1) for hw in hardware), default=1)

    def tasks(self, command: str) -> Sequence[str]:
        """Returns the tasks and mixtures that `command` reads from the store."""
        config = self.configs[command]
        return config.training_tasks() if command == TRAIN else config.protocol.task_names

    def describe(self) -> str:
        """Returns the run's steps in words, as `--dry-run` prints them."""
        candidates, source = self.record.candidates, self.record.start or self.model
        steps = [f"select among {', '.join(candidates)}"] if candidates else []
        steps += [f"{command} {config.files[0]}" for command, config in self.configs.items()]
        return ", then ".join(steps) + (f", from {source}" if source else "")


def expand(config: Experiment, only: str | None = None) -> dict[str, PlannedRun]:
    """Returns the study's runs by name, each after its dependencies, with grids expanded.

    Raises:
        InputError: the study names no runs, they form a cycle, a run's settings are refused, or
            `only` is not among the runs.
    """
    if not config.study.runs:
        raise InputError("name a study with --gin_file; it must set Study.runs")
    grids = {name: _grid(name, run) for name, run in config.runs.items()}
    runs: dict[str, PlannedRun] = {}
    for group in _in_order(config.study.runs, config.runs):
        run = config.runs[group]
        candidates = [name for other in run.best_of for name in grids[other]]
        for name, bindings in grids[group].items():
            record = StudyRun(name=name, start=run.start, candidates=candidates, paper=run.paper)
            try:
                _check(record, run, runs)
                runs[name] = _plan(record, run, bindings, config)
            except InputError as error:
                raise InputError(f"run {name}: {error}") from None
    # The baseline need not be among the wanted runs, so that a study can be cut down.
    defined = [name for grid in grids.values() for name in grid]
    if config.study.baseline not in (None, *defined):
        raise unknown("baseline run", str(config.study.baseline), defined)
    if only is not None and only not in runs:
        raise unknown("run", only, runs)
    return runs


def tasks_by_model(config: Experiment) -> Iterator[tuple[str, Sequence[str], bool, bool]]:
    """Yields what to build for each command of a study.

    Each item is the model whose tokenizer the command uses, the tasks that it reads, whether it
    may go on without those whose data is absent, and whether it draws shots from train splits.
    """
    runs = expand(config)
    for run in runs.values():
        ancestor = run
        while ancestor.dependencies:
            ancestor = runs[ancestor.dependencies[0]]
        names = MODEL_NAMES[TRAIN], "Model.tokenizer", MODEL_NAMES[EVALUATE]
        model = next(filter(None, map(ancestor.record.settings.get, names)))
        for command, own in run.configs.items():
            section = own.training if command == TRAIN else own.protocol
            yield (
                model,
                run.tasks(command),
                section.skip_absent,
                command != TRAIN and own.protocol.pool == "train",
            )


def _in_order(wanted: Sequence[str], defined: Mapping[str, Run]) -> list[str]:
    """Returns the wanted runs in their own order, each preceded by the runs that it needs."""
    order: list[str] = []

    def visit(names: Iterable[str], path: list[str]) -> list[str]:
        for name in names:
            if name not in defined:
                raise unknown("run", name, defined)
            if name in path:
                raise InputError(f"the runs form a cycle: {' -> '.join([*path, name])}")
            if name not in order:
                visit([*filter(None, [defined[name].start]), *defined[name].best_of], [*path, name])
                order.append(name)
        return order.copy()

    needed = visit(wanted, [])
    visit(defined, [])  # a mistake in a run that is left out is reported too
    return needed


def _grid(name: str, run: Run) -> dict[str, dict[str, Any]]:
    """Returns the bindings of each point of the run's grid, under a name made from its values."""
    if not 0 < math.prod(map(len, run.grid.values())) <= MAX_RUNS:
        raise InputError(f"run {name}: a grid has from 1 to {MAX_RUNS:,} points")
    points = {}
    for values in product(*run.grid.values()):
        words = (re.sub(r"[^\w.+-]+", "_", str(value), flags=re.ASCII) for value in values)
        if (point := "-".join([name, *(word.strip("_")[-40:] for word in words)])) in points:
            raise InputError(f"run {name}: two points of its grid are both named {point}")
        points[point] = {**run.bindings, **dict(zip(run.grid, values, strict=True))}
    return points


def _check(record: StudyRun, run: Run, earlier: Mapping[str, PlannedRun]) -> None:
    if record.name.lower() in map(str.lower, earlier):  # some file systems ignore case
        raise InputError("another run has that name")
    if bool(run.model) + bool(run.start) + bool(run.best_of) > 1:
        raise InputError("give only one of Run.model, Run.start and Run.best_of")
    if run.train is None and run.evaluate is None and not run.best_of:
        raise InputError("it has nothing to do; set Run.train or Run.evaluate")
    if run.start is not None and run.start not in earlier:
        raise InputError(f"{run.start} is a grid; choose among its runs with Run.best_of")
    for name in record.candidates:
        if not earlier[name].record.settings.get("Validation.tasks"):
            raise InputError(f"{name} has no validation score to be chosen by")
    if run.paper is not None and run.paper not in paper.starting_points():
        raise unknown("Run.paper", run.paper, paper.starting_points())


def _plan(record: StudyRun, run: Run, bindings: Mapping[str, Any], study: Experiment) -> PlannedRun:
    planned, model = PlannedRun(record, run.model), run.model
    if planned.dependencies:
        model = "run:" + "|".join(planned.dependencies)
    sections: list[Any] = []
    for command, files in ((TRAIN, run.train), (EVALUATE, run.evaluate)):
        if files is None:
            continue
        # From weakest to strongest: the run's files, the study's files, the study's bindings,
        # the run's bindings, the study's overrides (which flags make), and the run's model.
        config = planned.configs[command] = load_for(
            command,
            [*([files] if isinstance(files, str) else files), *study.files],
            [*study.bindings, *bindings.items()],
        ).override({**study.overrides, **({MODEL_NAMES[command]: model} if model else {})})
        sections += [config.data, *_checked_sections(config, command)]
        model = f"run:{record.name}"
    settings = {name: value for section in sections for name, value in named(section).items()}
    planned.identity = settings_of(*sections)
    for name in _UNRECORDED:
        settings.pop(name, None)
        planned.identity.pop(name, None)
    record.settings = json.loads(json.dumps(settings, default=lambda value: type(value).__name__))
    return planned


def _checked_sections(config: Experiment, command: str) -> list[Any]:
    """Checks the settings of `command`, and returns the sections that describe its work."""
    if command == EVALUATE:
        check_evaluation(config, needs_output=False)
        return [config.evaluation, config.protocol, *config.tunings().values()]
    sections = [*vars(config.run_config()).values(), *config.crosstask_sections().values()]
    return [*sections, config.downstream] if Partition in config.crosstask_sections() else sections
