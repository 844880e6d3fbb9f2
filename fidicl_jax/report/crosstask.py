"""The report's tables of CrossFit's gains, and of a mixture's routes."""

from itertools import starmap
from pathlib import Path
from typing import NamedTuple

from fidicl_jax.results.gains import DIRECT, Comparison
from fidicl_jax.results.summary import counted, listed


def _percent(ratio: float | None) -> str:
    return "undefined" if ratio is None else f"{ratio:+.1%}"


class GainsReport:
    """A CrossFit folder as a table of text: a row for each task, and a column for each method."""

    title = "Test scores, with the gain over direct fine-tuning"

    def __init__(self, folder: Path) -> None:
        self.folder, self.comparison = folder, Comparison.read(folder)
        in_context = {name for name, about in self.comparison.methods.items() if about["fusion"]}
        self.methods = sorted(self.comparison.methods, key=lambda m: (m != DIRECT, m in in_context))
        self.gains = {method: self.comparison.gains(method) for method in self.methods}
        names = (f"{name} (in context)" if name in in_context else name for name in self.methods)
        self.head = ["task", "metric", *names]
        self.rows = [
            [task, about["metric"], *(self._cell(method, task) for method in self.methods)]
            for task, about in self.comparison.tasks.items()
        ]
        self.rows.append(["average relative gain", "", *map(self._average, self.methods)])

    def _cell(self, method: str, task: str) -> str:
        if (gain := self.gains[method].get(task)) is None:
            return "-"
        return f"{100 * gain.score:.1f}" + (
            "" if method == DIRECT else f" ({_percent(gain.ratio)})"
        )

    def _average(self, method: str) -> str:
        mean, count = self.comparison.average_gain(method)
        return "" if method == DIRECT else f"{_percent(mean)} over {counted(count, 'task')}"

    @property
    def notes(self) -> list[str]:
        every = [pair for gains in self.gains.values() for pair in gains.items()]
        settings = ", ".join(f"{name} {value}" for name, value in self.comparison.settings.items())
        counts = " or ".join(map(str, sorted({gain.samples for _, gain in every}))) or "no"
        notes = [f"Scores are means over {counts} few-shot sample(s). Fine-tuning: {settings}."]
        if undefined := sorted({task for task, gain in every if gain.ratio is None}):
            notes.append(
                f"Direct fine-tuning scored zero or less on {', '.join(undefined)}, so the gain "
                "there is undefined, and left out of the average."
            )
        if self.comparison.left_out:
            notes.append(
                f"Not registered, or without data: {listed(self.comparison.left_out, 40)}."
            )
        return notes


class Routes(NamedTuple):
    """The share of each task that goes to each expert, in each layer of a mixture of experts."""

    layers: list[str]
    shares: dict[str, list[list[float]]]  # by task, layer and expert

    def top_experts(self, task: str) -> list[tuple[int, float]]:
        """Returns the expert with the largest share in each layer, and that share."""
        return [(shares.index(max(shares)), max(shares)) for shares in self.shares[task]]

    @property
    def rows(self) -> list[list[str]]:
        """A table row for each task. A share is shown only where experts are mixed."""

        def cell(expert: int, share: float) -> str:
            return f"{expert}" if share > 0.995 else f"{expert} ({share:.0%})"

        return [[task, *starmap(cell, self.top_experts(task))] for task in self.shares]
