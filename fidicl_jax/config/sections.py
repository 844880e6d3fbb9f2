"""The gin names that choose what to evaluate, and what a study runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fidicl_jax.io.checked import Checked, Count
from fidicl_jax.model.loading import DEFAULT_MODEL


@dataclass(frozen=True, kw_only=True)
class Evaluation(Checked):
    """The model and methods to evaluate. None stands for the checkpoint's own setting."""

    model: str = DEFAULT_MODEL
    dtype: str = "auto"
    fusion: str | Sequence[str] = ("auto",)
    layout: str | None = None
    ensemble_rule: str | None = None
    length_normalize: bool | None = None
    windows: Count | None = None
    output: str | None = None
    build: bool = True

    @property
    def fusions(self) -> Sequence[str]:
        """The names in `fusion`, as a list."""
        return [self.fusion] if isinstance(self.fusion, str) else self.fusion

    @property
    def rules(self) -> dict[str, Any]:
        """The scoring settings that replace the checkpoint's own."""
        names = ("layout", "ensemble_rule", "length_normalize", "windows")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


@dataclass(frozen=True, kw_only=True)
class Run(Checked):
    """One of a study's runs, or a grid of them. Its gin scope is its name."""

    train: str | Sequence[str] | None = None
    evaluate: str | Sequence[str] | None = None
    model: str | None = None
    start: str | None = None
    best_of: Sequence[str] = ()
    bindings: Mapping[str, Any] = field(default_factory=dict)
    grid: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    paper: str | None = None


@dataclass(frozen=True, kw_only=True)
class Study(Checked):
    """The runs to do, by their names, and the one that the others are compared with."""

    runs: Sequence[str] = ()
    baseline: str | None = None
