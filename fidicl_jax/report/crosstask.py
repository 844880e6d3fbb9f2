"""The report's tables of CrossFit's gains, and of a mixture's routes."""

from pathlib import Path
from typing import Any, NamedTuple

from fidicl_jax.io.versioned import read_versioned
from fidicl_jax.results.gains import DIRECT, Comparison, Gain
from fidicl_jax.results.summary import counted, listed
from fidicl_jax.training.summary import FORMAT_VERSION, SUMMARY


def _percent(ratio: float | None) -> str:
    return "undefined" if ratio is None else f"{ratio:+.1%}"


class Gains:
    def __init__(self, folder: Path) -> None:
        self.folder, self.found = folder, Comparison.read(folder)
        # In-context methods come last, beside the fine-tuned ones.
        self.methods = sorted(self.found.methods, key=lambda m: (m != DIRECT, self.is_fused(m)))
        self.gains = {method: self.found.gains(method) for method in self.methods}

    def is_fused(self, method: str) -> bool:
        return bool(self.found.methods[method]["fusion"])

    @property
    def head(self) -> list[str]:
        names = [f"{name} (in context)" if self.is_fused(name) else name for name in self.methods]
        return ["task", "metric", *names]

    @property
    def rows(self) -> list[list[str]]:
        def cell(method: str, gain: Gain | None) -> str:
            if gain is None:
                return "-"
            return f"{100 * gain.score:.1f}" + f" ({_percent(gain.ratio)})" * (method != DIRECT)

        def average(method: str) -> str:
            mean, count = self.found.average_gain(method)
            return "" if method == DIRECT else f"{_percent(mean)} over {counted(count, 'task')}"

        rows = [
            [task, about["metric"], *(cell(m, self.gains[m].get(task)) for m in self.methods)]
            for task, about in self.found.tasks.items()
        ]
        return [*rows, ["average relative gain", "", *map(average, self.methods)]]

    @property
    def notes(self) -> list[str]:
        every = [pair for gains in self.gains.values() for pair in gains.items()]
        settings = ", ".join(f"{name} {value}" for name, value in self.found.settings.items())
        counts = " or ".join(map(str, sorted({gain.samples for _, gain in every}))) or "no"
        notes = [f"Scores are means over {counts} few-shot sample(s). Fine-tuning: {settings}."]
        if undefined := sorted({task for task, gain in every if gain.ratio is None}):
            notes.append(
                f"Direct fine-tuning scored zero or less on {', '.join(undefined)}, so the gain "
                "there is undefined, and left out of the average."
            )
        if self.found.left_out:
            notes.append(f"Not registered, or without data: {listed(self.found.left_out, 40)}.")
        return notes


class Routes(NamedTuple):
    layers: list[str]
    shares: dict[str, list[list[float]]]  # by task, layer and expert

    @classmethod
    def of(cls, workdir: Path) -> "Routes | None":
        exported = (workdir / SUMMARY).exists() and read_versioned(
            workdir / SUMMARY, FORMAT_VERSION
        ).get("exported")
        system: Any = exported and exported.get("system")
        return cls(system["layers"], system["routes"]) if system and "routes" in system else None

    def cells(self, task: str) -> list[tuple[int, float]]:
        """Each layer's chief expert, with its share."""
        return [(shares.index(max(shares)), max(shares)) for shares in self.shares[task]]

    @property
    def rows(self) -> list[list[str]]:
        return [
            [
                task,
                *(
                    f"{e}" if share > 0.995 else f"{e} ({share:.0%})"
                    for e, share in self.cells(task)
                ),
            ]
            for task in self.shares
        ]
