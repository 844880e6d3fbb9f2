"""What a training work folder has logged, thinned for drawing."""

import json
from math import ceil, isfinite
from pathlib import Path
from statistics import fmean
from typing import Any

from fidicl_jax.errors import InputError
from fidicl_jax.io.paths import reaching
from fidicl_jax.io.versioned import read_versioned

_FORMAT_VERSION = 1  # of training.json
_POINTS = 200  # in a loss curve

Curve = list[tuple[float, float]]  # steps with their values


def is_work_folder(path: Path) -> bool:
    with reaching(path):
        return (path / "training.json").exists()


class History:
    """Empty if the run has not started. Validation scores are in percent."""

    def __init__(self, path: Path) -> None:
        losses = _curve(path / "metrics.jsonl", "loss")
        self.validation = [(s, 100 * v) for s, v in _curve(path / "validation.jsonl", "accuracy")]
        self.steps = int(max((step for step, _ in losses + self.validation), default=0))
        size = ceil(len(losses) / _POINTS) or 1
        windows = (losses[start : start + size] for start in range(0, len(losses), size))
        self.loss = [(window[-1][0], fmean(loss for _, loss in window)) for window in windows]

        self.settings: dict[str, Any] = {}
        self.exported_step: int | None = None
        self.score: float | None = None  # of the exported step
        if is_work_folder(path):
            summary = read_versioned(path / "training.json", _FORMAT_VERSION)
            try:
                self.settings = dict(summary["settings"])
                if exported := summary["exported"]:
                    self.exported_step, score = int(exported["step"]), exported["validation"]
                    self.score = None if score is None else 100 * float(score)
            except (ValueError, KeyError, TypeError):
                raise InputError(f"{path / 'training.json'} is damaged") from None


def _curve(path: Path, name: str) -> Curve:
    with reaching(path):
        data = path.read_bytes() if path.exists() else b""
    try:
        lines = map(json.loads, data.splitlines())
        points = [(float(line["step"]), float(line[name])) for line in lines]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged; delete it to report without it") from None
    return [point for point in points if all(map(isfinite, point))]
