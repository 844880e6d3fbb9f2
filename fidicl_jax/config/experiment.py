"""One frozen value with every setting of a training run, an evaluation or a study."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, get_type_hints

from fidicl_jax.config import gin_files
from fidicl_jax.config.data import Data, Task
from fidicl_jax.config.sections import Evaluation, Run, Study
from fidicl_jax.crosstask.crossfit.downstream import Downstream
from fidicl_jax.crosstask.crossfit.partition import Partition
from fidicl_jax.crosstask.crossfit.upstream import CrossFit
from fidicl_jax.crosstask.experts.settings import Experts
from fidicl_jax.crosstask.heads.recipe import Heads
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.evaluation.protocol import Protocol
from fidicl_jax.fusion.methods import FINETUNE, T_FEW, ZERO_SHOT
from fidicl_jax.io import modules
from fidicl_jax.learners.tuning import FineTune, TFew
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.hardware import Hardware
from fidicl_jax.model.runtime import check_dtype
from fidicl_jax.training.config import (
    Batching,
    Episodes,
    Model,
    Optimizer,
    RunConfig,
    Training,
    Validation,
    named,
)

File = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """Every setting, with defaults filled in. `load_config` makes one, and nothing changes it.

    Each section is a frozen dataclass whose name is its gin name, so the binding
    `Training.steps` is `config.training.steps`. The configuration reference explains them.
    """

    model: Model
    episodes: Episodes
    optimizer: Optimizer
    batching: Batching
    validation: Validation
    training: Training
    data: Data
    hardware: Hardware
    evaluation: Evaluation
    protocol: Protocol
    finetune: FineTune
    t_few: TFew
    crossfit: CrossFit
    partition: Partition
    downstream: Downstream
    experts: Experts
    heads: Heads
    study: Study
    runs: Mapping[str, Run] = field(default_factory=dict)  # a study's, by their gin scopes
    bound: frozenset[str] = frozenset()  # the gin names that were given a value
    # What it was made from. A study applies these to each of its runs.
    files: tuple[str, ...] = field(default=(), compare=False)
    bindings: tuple[gin_files.Binding, ...] = field(default=(), compare=False)
    overrides: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def override(self, values: Mapping[str, Any]) -> "Experiment":
        """Returns a copy with other values for some gin names, as in `{"Training.seed": 1}`.

        Raises:
            InputError: a name is unknown, or its value is not allowed.
        """
        values = {name: _plain(value) for name, value in values.items()}
        changes: dict[str, dict[str, Any]] = {}
        for name, value in values.items():
            if name not in _NAMES:
                raise unknown("gin name", name, _NAMES)
            section, setting = _NAMES[name]
            changes.setdefault(section, {})[setting] = value
        sections = {name: replace(getattr(self, name), **new) for name, new in changes.items()}
        overrides = {**self.overrides, **values}
        return replace(self, **sections, bound=self.bound | {*values}, overrides=overrides)

    def binds(self, cls: type) -> bool:
        """Whether any setting of the section `cls` was given a value."""
        return any(name.startswith(f"{cls.__name__}.") for name in self.bound)

    def run_config(self) -> RunConfig:
        """Returns the sections of a training run, once they are checked against each other."""
        check_dtype(self.training.dtype, training=True)
        sections = {part.name: getattr(self, part.name) for part in fields(RunConfig)}
        with modules.lock:
            self.data.find_methods([self.episodes.fusion])
            # A copy of the episodes, in which `RunConfig` pins the method that is registered now.
            sections["episodes"] = replace(self.episodes)
            return RunConfig(**sections)

    def crosstask_sections(self) -> dict[type, Any]:
        """Returns the sections of the cross-task system that the bindings select, if any."""
        sections = self.crossfit, self.partition, self.experts, self.heads
        chosen = {type(section) for section in sections if self.binds(type(section))}
        if Heads in chosen and len(chosen) > 1:
            raise InputError("Heads does not go with CrossFit, Partition or Experts")
        if chosen and self.episodes.fusion != ZERO_SHOT.name:
            raise InputError(
                'CrossFit, Experts and Heads need Episodes.fusion="zero-shot", as in methods/'
            )
        if chosen - {Heads}:
            chosen |= {CrossFit, Partition}
            self.partition.check_named()
        return {type(section): section for section in sections if type(section) in chosen}

    def training_settings(self) -> dict[str, Any]:
        """Returns each setting of the training run by its gin name, as `--dry-run` prints them."""
        settings = self.run_config().settings()
        for section in self.crosstask_sections().values():
            settings |= named(section)
        return settings

    def training_tasks(self) -> list[str]:
        """Returns the tasks and mixtures that the training run reads from its store."""
        validation = self.validation.tasks
        if Partition in self.crosstask_sections():
            return self.partition.to_build(["train", *validation])
        suites = Protocol(tasks=validation).task_names if validation else []
        return [*self.episodes.mixtures, *suites]

    def tunings(self) -> dict[str, FineTune]:
        """Returns the settings of the fine-tuning baselines among the methods to evaluate."""
        baselines = {FINETUNE: self.finetune, T_FEW: self.t_few}
        normalize = self.evaluation.length_normalize
        changes: dict[str, Any] = {} if normalize is None else {"length_normalize": normalize}
        wanted = [name for name in self.evaluation.fusions if name in baselines]
        return {name: replace(baselines[name], **changes) for name in wanted}


_SECTIONS: dict[str, Any] = {
    name: cls for name, cls in get_type_hints(Experiment).items() if is_dataclass(cls)
}
_NAMES = {
    f"{cls.__name__}.{setting.name}": (section, setting.name)
    for section, cls in _SECTIONS.items()
    for setting in fields(cls)
}
_ALL = {cls.__name__ for cls in _SECTIONS.values()}
_OF_EVALUATION = {"Evaluation", "Protocol", "FineTune", "TFew"}
_UNREAD = {
    "train": _OF_EVALUATION,
    "evaluate": _ALL - _OF_EVALUATION - {"Data", "Hardware"},
    "predict": _ALL - {"FineTune", "TFew"},
    "study": _ALL - {"Study"},
    **dict.fromkeys(["bench", "crossfit", "experts", "heads", "plan"], _OF_EVALUATION),
}
gin_files.register(*_SECTIONS.values(), T5Config, Task, Run)


def load_config(
    files: File | Sequence[File] = (),
    bindings: Mapping[str, Any] | Sequence[gin_files.Binding] = (),
) -> Experiment:
    """Reads gin files into an `Experiment`. Gin's global bindings are neither read nor changed.

    Args:
        files: a gin file, or several, of which later ones win. A name that is not a file in the
            working folder is one of the packaged files, such as "runs/smoke.gin".
        bindings: values by gin name, as in `{"Training.steps": 100}`, or lines in gin's syntax.
            They win over the files.

    Raises:
        InputError: a file or a name is unknown, or a value is not allowed.
    """
    return load_for(None, files, bindings)


def load_for(
    command: str | None,
    files: File | Sequence[File],
    bindings: Mapping[str, Any] | Sequence[gin_files.Binding],
) -> Experiment:
    """As `load_config`, but the sections that `command` does not read may be incomplete.

    So one file can serve several commands, and a study's can use macros that its runs define.
    """
    names = tuple(map(str, [files] if isinstance(files, str | os.PathLike) else files))
    if isinstance(bindings, Mapping):
        bindings = [(name, _plain(value)) for name, value in bindings.items()]
    given = (bindings,) if isinstance(bindings, str) else tuple(bindings or ())
    found, failures = gin_files.read(names, given)
    unread = _UNREAD.get(command or "", ())
    # A study's file may use macros that only its runs define.
    may_lack_macros = _ALL - {"Study"} if "Study" in found else set()
    may_lack_macros |= _ALL - {"Data"} if command == "tasks" else set()
    for key, failure in failures.items():
        # A `T5Config` or a `Task` counts only through the section that refers to it.
        if key.rpartition("/")[2] not in (*unread, *may_lack_macros, "T5Config", "Task"):
            raise failure
    sections = {}
    for name, cls in _SECTIONS.items():
        try:
            sections[name] = cls(**found.get(cls.__name__, {}))
        except InputError:
            if cls.__name__ not in (*unread, *failures):
                raise
            sections[name] = cls()
    runs = {key.removesuffix("/Run"): Run(**found[key]) for key in found if key.endswith("/Run")}
    return Experiment(
        **sections,
        runs=runs,
        bound=frozenset(f"{cls}.{name}" for cls, values in found.items() for name in values),
        files=names,
        bindings=given,
    )


def as_config(config: Experiment | File | Sequence[File] | None) -> Experiment:
    """Loads `config` if it names gin files. None gives the defaults."""
    return config if isinstance(config, Experiment) else load_config(config or ())


def _plain(value: Any) -> Any:
    """Converts the paths, ranges and NumPy values that Python callers pass into gin's own types."""
    if isinstance(value, os.PathLike):
        return str(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value
