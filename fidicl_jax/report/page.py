"""Renders a report as one HTML page that needs no script and no network."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from fidicl_jax.report import paired, reproduction, sweeps, tables
from fidicl_jax.report.axes import PercentScale, Scale
from fidicl_jax.report.crosstask import GainsReport
from fidicl_jax.report.published import BASELINE
from fidicl_jax.report.scores import FolderScores
from fidicl_jax.report.study import StudyReport

# A method's place here picks its colour and shape, so that they agree from report to report.
_STYLED = ["fid", "concat", "ensemble", "readout", "fid-pairwise", "fid-ensemble", "zero-shot"]


def of_folders(runs: Sequence[FolderScores]) -> str:
    return _render("page.html", runs, headline=tables.headline(runs))


def of_study(study: StudyReport) -> str:
    return _render(
        "study.html",
        study.results,
        study=study,
        headline=tables.headline(study.results, with_paper=False),
        differences=paired.differences(study),
        paper_tables=reproduction.tables(study),
    )


def of_gains(gains: GainsReport) -> str:
    return _render("gains.html", [], gains=gains)


def of_check(check: Mapping[str, Any], name: str) -> str:
    """Renders a `Check`, given as plain values, of the labelled file called `name`."""
    from fidicl_jax.report import charts  # Matplotlib is slow to import

    wanted = check["calibration"] and check["calibration"]["precision"]
    chart = charts.precision_against_coverage(check["evaluation"]["curve"], wanted)
    return _render("check.html", [], name=Path(name).name, chart=chart, most=100, **check)


def _render(template: str, runs: Sequence[FolderScores], **context: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    fusions = [*_STYLED, BASELINE.fusion, *(fusion for run in runs for fusion in run.fusions)]
    style = list(dict.fromkeys(fusions)).index
    environment.globals.update(PercentScale=PercentScale, Scale=Scale, style=style)
    environment.filters["figure"] = "{:.1f}".format
    return environment.get_template(template).render(
        runs=runs,
        others=tables.others(runs),
        shot_curves=list(sweeps.charts(runs, "shots")),
        perturbations=list(sweeps.charts(runs, "perturbation")),
        **context,
    )
