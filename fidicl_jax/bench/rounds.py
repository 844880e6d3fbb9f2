"""Runs trials in turn, with the device's ceiling between them, since a machine's speed drifts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import median
from typing import Any

from fidicl_jax.io import progress
from fidicl_jax.model.meter import measured, release_memory
from fidicl_jax.model.runtime import Ceiling

Figures = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """A piece of work. `run` returns figures; any `flops_per_second` is compared to the ceiling."""

    labels: Figures
    run: Callable[[], dict[str, float]]


def alternate(
    trials: Sequence[Trial], rounds: int, ceiling: Callable[[], Ceiling]
) -> list[Figures]:
    """Returns each trial's medians over `rounds`. An extra first round compiles, uncounted."""
    found: list[list[dict[str, float]]] = [[] for _ in trials]
    turns, after = product(range(rounds + 1), range(len(trials))), ceiling()
    for _, index in progress.track(turns, (rounds + 1) * len(trials), "trials"):
        release_memory()
        with measured() as used:
            figures = trials[index].run()
        before, after = after, ceiling()
        if "flops_per_second" in figures:
            rate, best = figures["flops_per_second"], max(before.best, after.best)
            figures |= {"ceiling": best, "share_of_ceiling": rate / best}
            figures["share_of_sustained"] = 2 * rate / (before.sustained + after.sustained)
        figures |= {"peak_bytes": used.peak_bytes, "compile_seconds": used.compile_seconds}
        found[index].append(figures)
    return [
        trial.labels
        | {name: median(figures[name] for figures in counted) for name in first}
        | {"compile_seconds": first["compile_seconds"]}
        for trial, (first, *counted) in zip(trials, found, strict=True)
    ]
