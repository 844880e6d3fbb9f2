"""What a training run's work folder has logged and exported, thinned for drawing."""

import json
from dataclasses import dataclass
from math import ceil, isfinite
from pathlib import Path
from statistics import fmean
from typing import Any

from fidicl_jax.errors import InputError
from fidicl_jax.io.paths import reaching
from fidicl_jax.io.versioned import read_record
from fidicl_jax.report.crosstask import Routes

_SUMMARY, _FORMAT_VERSION = "training.json", 1
_POINTS = 200  # in a loss curve

Curve = list[tuple[float, float]]  # steps with their values


@dataclass
class _Export:
    step: int
    validation: float | None
    system: dict[str, Any] | None = None  # of experts or heads


@dataclass
class _Summary:
    """The parts of `training.json` that the report reads."""

    settings: dict[str, Any]
    exported: _Export | None


def is_work_folder(path: Path) -> bool:
    with reaching(path):
        return (path / _SUMMARY).exists()


class History:
    """A run's curves and its export, all empty if it has not started. Scores are in percent."""

    def __init__(self, path: Path) -> None:
        losses = _curve(path / "metrics.jsonl", "loss")
        self.validation = [(s, 100 * v) for s, v in _curve(path / "validation.jsonl", "accuracy")]
        self.steps = int(max((step for step, _ in losses + self.validation), default=0))
        size = ceil(len(losses) / _POINTS) or 1
        windows = (losses[start : start + size] for start in range(0, len(losses), size))
        self.loss = [(window[-1][0], fmean(loss for _, loss in window)) for window in windows]

        summary = _Summary({}, None)
        if is_work_folder(path):
            summary = read_record(path / _SUMMARY, _FORMAT_VERSION, _Summary)
        self.settings, export = summary.settings, summary.exported
        self.exported_step = export.step if export else None
        self.score = 100 * export.validation if export and export.validation is not None else None
        system = (export.system if export else None) or {}
        self.routes = Routes(system["layers"], system["routes"]) if "routes" in system else None


def _curve(path: Path, name: str) -> Curve:
    """Returns the finite values of the metric `name` in a log of JSON lines."""
    with reaching(path):
        data = path.read_bytes() if path.exists() else b""
    try:
        lines = map(json.loads, data.splitlines())
        points = [(float(line["step"]), float(line[name])) for line in lines]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged; delete it to report without it") from None
    return [point for point in points if all(map(isfinite, point))]
