"""The gin names of runs, evaluations and studies. One file may hold them all, for any command."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_type_hints

from fidicl_jax.cli import gin_files
from fidicl_jax.config.data import Data
from fidicl_jax.crosstask.crossfit.downstream import Downstream
from fidicl_jax.crosstask.crossfit.partition import Partition
from fidicl_jax.crosstask.crossfit.upstream import CrossFit
from fidicl_jax.crosstask.experts.settings import Experts
from fidicl_jax.crosstask.heads.recipe import Heads
from fidicl_jax.errors import InputError
from fidicl_jax.evaluation.protocol import Protocol
from fidicl_jax.fusion.methods import ZERO_SHOT
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.hardware import Hardware
from fidicl_jax.model.loading import DEFAULT_MODEL
from fidicl_jax.model.runtime import check_dtype
from fidicl_jax.predict.settings import Settings
from fidicl_jax.training.config import Episodes, RunConfig
from fidicl_jax.training.tuning import BASELINES, FineTune

_SYSTEMS = CrossFit, Partition, Experts, Heads
_PARTS = {name: gin_files.configurable(cls) for name, cls in get_type_hints(RunConfig).items()}
for _cls in (T5Config, Hardware, Protocol, *BASELINES.values(), *_SYSTEMS, Downstream):
    gin_files.configurable(_cls)


@gin_files.configurable
@dataclass(frozen=True, kw_only=True)
class Evaluation:
    model: str = DEFAULT_MODEL
    dtype: str = "auto"
    fusion: str | Sequence[str] = ("auto",)
    layout: str | None = None
    ensemble_rule: str | None = None
    length_normalize: bool | None = None
    output: str | None = None
    build: bool = True

    @property
    def fusions(self) -> Sequence[str]:
        return [self.fusion] if isinstance(self.fusion, str) else self.fusion

    @property
    def rules(self) -> dict[str, Any]:
        """Those that are given, in place of the checkpoint's own."""
        names = ("layout", "ensemble_rule", "length_normalize")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @property
    def tunings(self) -> dict[str, FineTune]:
        """Of the baselines among its methods, from the gin files that have been parsed."""
        flags = argparse.Namespace(length_normalize=self.length_normalize)
        return {n: gin_files.make(BASELINES[n], flags) for n in self.fusions if n in BASELINES}

    def check(self, data: Data) -> None:
        check_dtype(self.dtype, training=any(name in BASELINES for name in self.fusions))
        data.find_methods(self.fusions)
        for fusion in self.fusions:
            Settings(fusion=fusion, **self.rules).check()


@gin_files.configurable
@dataclass(frozen=True, kw_only=True)
class Run:
    """One of a study's runs, or a grid of them. Its gin scope is its name."""

    train: str | Sequence[str] | None = None
    evaluate: str | Sequence[str] | None = None
    model: str | None = None
    start: str | None = None
    best_of: Sequence[str] = ()
    bindings: Mapping[str, Any] = field(default_factory=dict)
    grid: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    paper: str | None = None


@gin_files.configurable
@dataclass(frozen=True, kw_only=True)
class Study:
    runs: Sequence[str] = ()
    baseline: str | None = None


def make_run(args: argparse.Namespace, **defaults: Mapping[str, Any]) -> RunConfig:
    """From the parsed gin files, and the flags of `Training`. `defaults` go by gin's names."""
    gin_files.make(Data, args).find_methods([gin_files.bound(Episodes).get("fusion")])
    parts = {
        name: gin_files.make(
            cls, args if name == "training" else None, **defaults.get(cls.__name__, {})
        )
        for name, cls in _PARTS.items()
    }
    return RunConfig(**parts)


def make_hardware(args: argparse.Namespace) -> Hardware:
    return gin_files.make(Hardware, args)


def system(run: RunConfig) -> dict[type, Any]:
    """The settings of any cross-task system, which a binding of its own selects."""
    named = {cls for cls in _SYSTEMS if gin_files.bound(cls)}
    if Heads in named and len(named) > 1:
        raise InputError("Heads does not go with CrossFit, Partition or Experts")
    if named and run.episodes.method is not ZERO_SHOT:
        raise InputError(
            'CrossFit, Experts and Heads need Episodes.fusion="zero-shot", as in methods/'
        )
    named |= {CrossFit, Partition} if named - {Heads} else set()
    return {cls: gin_files.make(cls) for cls in _SYSTEMS if cls in named}


def task_names(run: RunConfig) -> list[str]:
    """All that the run reads from its store."""
    if partition := system(run).get(Partition):
        return partition.to_build(["train", *run.validation.tasks])
    suites = Protocol(tasks=run.validation.tasks).task_names if run.validation.tasks else []
    return [*run.episodes.mixtures, *suites]
