"""Renders the report as one HTML page that needs no script and no network."""

from collections.abc import Iterable, Sequence
from math import ceil, floor
from pathlib import Path

import jinja2

from fidicl_jax.evaluation.report import sweeps, tables
from fidicl_jax.evaluation.report.intervals import Estimate
from fidicl_jax.evaluation.report.measured import Measured
from fidicl_jax.evaluation.report.published import BASELINE

# A method's place here picks its colour and shape, so that they agree from report to report.
_STYLED = ["fid", "concat", "ensemble", "readout", "fid-pairwise", "fid-ensemble", "zero-shot"]


class Axis:
    """Round ticks that hold all the estimates, their intervals, and any further values."""

    def __init__(self, estimates: Iterable[Estimate | None], more: Iterable[float] = ()) -> None:
        values = [*more, *(end for one in estimates if one for end in (one.low, one.high))]
        least, most = min(values), max(values)
        step = next(step for step in (1, 2, 5, 10, 20, 25) if most - least <= 4 * step)
        self.low = min(floor(least / step) * step, 100 - step)
        self.high = max(ceil(most / step) * step, self.low + step)
        self.ticks = range(self.low, self.high + 1, step)

    def x(self, value: float) -> str:
        return f"{100 * (value - self.low) / (self.high - self.low):.2f}%"

    def y(self, value: float) -> str:
        return self.x(self.high + self.low - value)


def render(runs: Sequence[Measured]) -> str:
    styled = list(
        dict.fromkeys(
            [*_STYLED, BASELINE.fusion, *(fusion for run in runs for fusion in run.fusions)]
        )
    )
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(Axis=Axis, style=styled.index)
    environment.filters["figure"] = "{:.1f}".format
    return environment.get_template("page.html").render(
        runs=runs,
        headline=tables.headline(runs),
        others=tables.others(runs),
        shot_curves=sweeps.shot_curves(runs),
        perturbations=sweeps.perturbations(runs),
    )
