"""A CrossFit folder: each method's results, and its gain over direct fine-tuning."""

import csv
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from fidicl_jax.data.tables.output import defused
from fidicl_jax.errors import InputError
from fidicl_jax.io.atomic import replacing
from fidicl_jax.io.identity import changed_inputs, warn_of_unrecorded
from fidicl_jax.io.paths import reaching
from fidicl_jax.io.versioned import read_versioned, write_versioned

FORMAT_VERSION = 1
RECORD, TABLE, DIRECT = "crossfit.json", "crossfit.csv", "direct"
_COLUMNS = ("method", "task", "metric", "seed", "rate", "batch", "step", "dev", "test")


def is_in(folder: Path) -> bool:
    with reaching(folder):
        return (folder / RECORD).exists()


class Gain(NamedTuple):
    """Means over the samples that a method shares with direct fine-tuning."""

    score: float
    baseline: float
    samples: int

    @property
    def ratio(self) -> float | None:
        """Undefined at a baseline of zero, and of the wrong sign below it."""
        return (self.score - self.baseline) / self.baseline if self.baseline > 0 else None


@dataclass
class Comparison:
    settings: dict[str, Any]
    methods: dict[str, dict[str, Any]]
    tasks: dict[str, dict[str, Any]]
    left_out: list[str]  # tasks of the partition that are not registered, or had no data
    results: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "Comparison":
        try:
            return cls(**read_versioned(folder / RECORD, FORMAT_VERSION))
        except TypeError:
            raise InputError(f"{folder / RECORD} is damaged") from None

    def merge_into(self, folder: Path) -> "Comparison":
        """Adds all this to what the folder holds, and gives the whole."""
        new = Comparison(**json.loads(json.dumps(asdict(self))))
        if is_in(folder):
            old = self.read(folder)
            # A method that failed before its first result may be mended.
            scored = {name: one for name, one in old.methods.items() if old.done(name)}
            changes = [
                f"{name} has changed"
                for name in old.settings | new.settings
                if old.settings.get(name, ...) != new.settings.get(name, ...)
            ]
            changes += [
                f"{name} has changed: {change}"
                for before, now in ((scored, new.methods), (old.tasks, new.tasks))
                for name in sorted(before.keys() & now.keys())
                for change in changed_inputs(before[name], _identity(now[name]))
            ]
            if changes:
                raise InputError(f"{folder} holds another run ({changes[0]}); use a new folder")
            for name in scored.keys() & new.methods.keys():
                warn_of_unrecorded(folder, scored[name], new.methods[name])
            new.methods, new.tasks = old.methods | new.methods, old.tasks | new.tasks
            new.results = old.results + new.results
            new.left_out = sorted({*old.left_out, *new.left_out} - new.tasks.keys())
        write_versioned(folder / RECORD, FORMAT_VERSION, asdict(new), indent=1)
        with (
            replacing(folder / TABLE) as path,
            path.open("w", encoding="utf-8", newline="") as file,
        ):
            rows = [new.tasks[one["task"]] | one for one in new.results]
            csv.writer(file).writerows(
                [_COLUMNS, *([defused(r.get(c)) for c in _COLUMNS] for r in rows)]
            )
        return new

    def done(self, method: str) -> list[list[Any]]:
        return [[one["task"], one["seed"]] for one in self.results if one["method"] == method]

    def gains(self, method: str) -> dict[str, Gain]:
        scores = {(one["method"], one["task"], one["seed"]): one["test"] for one in self.results}
        pairs: dict[str, list[tuple[float, float]]] = {}
        for (name, task, seed), score in scores.items():
            if name == method and (DIRECT, task, seed) in scores:
                pairs.setdefault(task, []).append((score, scores[DIRECT, task, seed]))
        return {
            task: Gain(fmean(s for s, _ in both), fmean(b for _, b in both), len(both))
            for task, both in pairs.items()
        }

    def average_gain(self, method: str) -> tuple[float | None, int]:
        """The mean of the ratios that are defined, and their count."""
        ratios = [gain.ratio for gain in self.gains(method).values() if gain.ratio is not None]
        return fmean(ratios) if ratios else None, len(ratios)


def _identity(about: dict[str, Any]) -> dict[str, Any]:
    """A model may have moved; its fingerprint says whether it is the same."""
    return {name: value for name, value in about.items() if name != "model"}
