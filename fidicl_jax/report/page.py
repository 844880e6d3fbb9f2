"""Renders a report as one HTML page that needs no script and no network."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from fidicl_jax.report import paired, reproduction, sweeps, tables
from fidicl_jax.report.axes import Axis, Scale
from fidicl_jax.report.crosstask import Gains
from fidicl_jax.report.measured import Measured
from fidicl_jax.report.published import BASELINE
from fidicl_jax.report.studied import Study

# A method's place here picks its colour and shape, so that they agree from report to report.
_STYLED = ["fid", "concat", "ensemble", "readout", "fid-pairwise", "fid-ensemble", "zero-shot"]


def render(runs: Sequence[Measured]) -> str:
    return _render("page.html", runs, headline=tables.headline(runs))


def render_study(study: Study) -> str:
    return _render(
        "study.html",
        study.results,
        study=study,
        headline=tables.headline(study.results, with_paper=False),
        differences=paired.differences(study),
        beside=reproduction.tables(study),
    )


def render_gains(gains: Gains) -> str:
    return _environment().get_template("gains.html").render(gains=gains)


def _render(template: str, runs: Sequence[Measured], **more: Any) -> str:
    styled = list(
        dict.fromkeys(
            [*_STYLED, BASELINE.fusion, *(fusion for run in runs for fusion in run.fusions)]
        )
    )
    environment = _environment()
    environment.globals.update(style=styled.index)
    environment.filters["figure"] = "{:.1f}".format
    return environment.get_template(template).render(
        runs=runs,
        others=tables.others(runs),
        shot_curves=sweeps.shot_curves(runs),
        perturbations=sweeps.perturbations(runs),
        **more,
    )


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(Axis=Axis, Scale=Scale)
    return environment
