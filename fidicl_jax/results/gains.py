"""A CrossFit folder: each method's results, and its gain over direct fine-tuning."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from fidicl_jax.io.identity import check_same_run
from fidicl_jax.io.paths import reaching
from fidicl_jax.io.versioned import read_record, write_versioned
from fidicl_jax.results.folder import write_csv

FORMAT_VERSION = 1
RECORD, TABLE, DIRECT = "crossfit.json", "crossfit.csv", "direct"
_COLUMNS = ("method", "task", "metric", "seed", "rate", "batch", "step", "dev", "test")


def is_in(folder: Path) -> bool:
    """Returns whether `folder` holds a CrossFit comparison."""
    with reaching(folder):
        return (folder / RECORD).exists()


class Gain(NamedTuple):
    """A method's mean test score on a task, and direct fine-tuning's on the same samples."""

    score: float
    baseline: float
    samples: int

    @property
    def ratio(self) -> float | None:
        """The relative gain. It is None unless the baseline is above zero."""
        return (self.score - self.baseline) / self.baseline if self.baseline > 0 else None


@dataclass
class Comparison:
    """The content of `crossfit.json`. A result is one method's score on one few-shot sample."""

    settings: dict[str, Any]
    methods: dict[str, dict[str, Any]]  # by name, all that decides a method's results
    tasks: dict[str, dict[str, Any]]  # by name, the metric and a hash of the data
    left_out: list[str]  # tasks of the partition that are not registered, or had no data
    results: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "Comparison":
        return read_record(folder / RECORD, FORMAT_VERSION, cls)

    def merge_into(self, folder: Path) -> "Comparison":
        """Adds these methods, tasks and results to those in `folder`, and returns the whole."""
        new = Comparison(**json.loads(json.dumps(asdict(self))))
        if is_in(folder):
            old = self.read(folder)
            check_same_run(folder, old.settings, new.settings, complete=True)
            # A method that failed before its first result may be mended.
            scored = {name: about for name, about in old.methods.items() if old.done(name)}
            for before, now in ((scored, new.methods), (old.tasks, new.tasks)):
                for name in sorted(before.keys() & now.keys()):
                    # A model may have moved; its fingerprint says whether it is the same.
                    identity = {key: value for key, value in now[name].items() if key != "model"}
                    check_same_run(folder, before[name], identity, part=name)
            new.methods, new.tasks = old.methods | new.methods, old.tasks | new.tasks
            new.results = old.results + new.results
            new.left_out = sorted({*old.left_out, *new.left_out} - new.tasks.keys())
        write_versioned(folder / RECORD, FORMAT_VERSION, asdict(new), indent=1)
        rows = [new.tasks[result["task"]] | result for result in new.results]
        write_csv(folder / TABLE, [_COLUMNS, *(map(row.get, _COLUMNS) for row in rows)])
        return new

    def done(self, method: str) -> list[list[Any]]:
        """Returns the task and seed of each sample that `method` has a result for."""
        return [[row["task"], row["seed"]] for row in self.results if row["method"] == method]

    def gains(self, method: str) -> dict[str, Gain]:
        """Returns the gain of `method` on each task where direct fine-tuning has a result too."""
        scores = {(row["method"], row["task"], row["seed"]): row["test"] for row in self.results}
        pairs: dict[str, list[tuple[float, float]]] = {}
        for (name, task, seed), score in scores.items():
            if name == method and (DIRECT, task, seed) in scores:
                pairs.setdefault(task, []).append((score, scores[DIRECT, task, seed]))
        return {
            task: Gain(fmean(s for s, _ in both), fmean(b for _, b in both), len(both))
            for task, both in pairs.items()
        }

    def average_gain(self, method: str) -> tuple[float | None, int]:
        """Returns the mean of the relative gains that are defined, and their count."""
        ratios = [gain.ratio for gain in self.gains(method).values() if gain.ratio is not None]
        return fmean(ratios) if ratios else None, len(ratios)
