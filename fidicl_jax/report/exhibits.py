"""A report's tables and charts, by section. The page, LaTeX and figure files all show these."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fidicl_jax.report import charts, reproduction, sweeps
from fidicl_jax.report.charts import Chart, Dot, Line, Styles
from fidicl_jax.report.crosstask import GainsReport
from fidicl_jax.report.findings import Findings
from fidicl_jax.report.intervals import Difference, Estimate
from fidicl_jax.report.sheets import Sheet, Value
from fidicl_jax.report.study import RunReport, StudyReport
from fidicl_jax.report.tables import ScoreTable, capitalised
from fidicl_jax.results.study_folder import FINISHED

_MOST_CHARTS = 24  # of a table's columns; the table has them all
_LOG_SPAN = 20  # losses that span a larger factor get a logarithmic scale


class Exhibit(NamedTuple):
    sheet: Sheet | None
    charts: Sequence[Chart] = ()
    source: Any = None  # what it was made from, for a page that shows more than the sheet holds


Sections = dict[str, list[Exhibit]]


def of_findings(found: Findings) -> Sections:
    styles, study = Styles(name for run in found.runs for name in run.fusions), found.study
    # A study has many rows, so only its widest mean is drawn.
    most = 1 if study else _MOST_CHARTS
    sections = {
        "accuracy": [_of_table(table, styles, most) for table in found.headline],
        "differences": [
            _of_table(table, styles, most if table.baseline == found.baseline else 1)
            for table in found.differences.tables
        ],
        "metrics": [_of_table(table, styles, 0) for table in found.further_metrics],
        "shots": [_of_sweep(one, styles, "shots") for one in sweeps.along(found.runs, "shots")],
        "perturbations": [
            _of_sweep(one, styles, "perturbation")
            for one in sweeps.along(found.runs, "perturbation")
        ],
        "others": [_of_table(table, styles, 0) for table in found.others],
    }
    return sections | (_of_study(study) if study else {})


def of_gains(gains: GainsReport) -> Sections:
    styles, drawn = Styles(gains.methods), []
    for method, name in zip(gains.methods[1:], gains.head[3:], strict=True):
        rows = [
            Dot(task, Difference(100 * gain.ratio), styles(method))
            for task, gain in gains.gains[method].items()
            if gain.ratio is not None
        ]
        title = f"{name}, {gains.comparison.methods[method]['model']}"
        drawn += [charts.dots(title, rows, "relative gain, in percent", {"": 0})] if rows else []
    return {"gains": [Exhibit(Sheet(gains.title, gains.head, gains.rows), drawn)]}


def _of_table(table: ScoreTable, styles: Styles, most: int) -> Exhibit:
    drawn = []
    for index, column in enumerate(table.columns[:most]):
        rows, levels = [], {"": 0.0} if table.baseline else {}
        for row in table.rows:
            if (value := row.values[index]) is None:
                continue
            if not (row.entry or row.is_published):
                levels[f"{row.label} {value.figure}"] = value.mean
                continue
            spread = []
            if row.entry and not (column.is_mean or table.baseline):
                spread = [*row.entry.run.by_template(row.setting, column.name).values()]
            rows.append(Dot(row.label, value, styles(row.setting.fusion, row.is_published), spread))
        metric = table.metric(column)
        # A saved chart has no title, so its axis names the task.
        axis = f"{metric} on {column.name}, in "
        axis += f"points over {table.baseline}" if table.baseline else "percent"
        drawn.append(charts.dots(column.name, rows, axis, levels))
    return Exhibit(Sheet.of(table), drawn, table)


def _of_sweep(sweep: sweeps.Sweep, styles: Styles, axis: str) -> Exhibit:
    """Draws a chart for each panel, all on one scale. Shots are joined by lines."""
    rows: list[list[Value]] = []
    for panel in sweep.panels:
        rows += ([panel.title, s.label, *map(s.points.get, sweep.places)] for s in panel.series)
        width = len(sweep.places)
        rows += ([panel.title, name, *[level] * width] for name, level in panel.levels.items())
    values = [value for row in rows for value in row if isinstance(value, Estimate)]
    low, high = min(value.low for value in values), max(value.high for value in values)
    scale = {"ylim": (low - (high - low) / 20 - 0.5, high + (high - low) / 20 + 0.5)}
    scale["xlim"] = (-0.5, len(sweep.places) - 0.5)
    ticks = {float(n): place.replace("_", " ") for n, place in enumerate(sweep.places)}
    drawn = []
    for panel in sweep.panels:
        series = []
        for number, (label, fusion, points) in enumerate(panel.series):
            # Series stand a little apart, so that their intervals do not hide one another.
            shift = (number - (len(panel.series) - 1) / 2) * 0.5 / max(len(panel.series), 4)
            found = [(n + shift, points[p]) for n, p in enumerate(sweep.places) if p in points]
            look = styles(fusion, panel.is_published)
            series.append(Line(label, found, look | ({} if axis == "shots" else {"linestyle": ""})))
        levels = {f"{name} {level.figure}": level.mean for name, level in panel.levels.items()}
        labels = {"xlabel": axis, "ylabel": f"{sweep.metric}, in percent"}
        drawn.append(
            charts.lines(panel.title, series, ticks=ticks, levels=levels, **labels, **scale)
        )
    title = f"{capitalised(sweep.metric)} by {axis}: {sweep.title}"
    return Exhibit(Sheet(title, ["model", "method", *sweep.places], rows, 2), drawn, sweep)


def _of_study(study: StudyReport) -> Sections:
    routes = [
        Exhibit(Sheet(f"Routes of {run.name}", ["task", *found.layers], found.rows), (), run)
        for run in study.runs
        if (found := run.history.routes)
    ]
    return {
        "paper": [Exhibit(table.sheet, (), table) for table in reproduction.tables(study)],
        "routes": routes,
        "curves": [Exhibit(None, [*_curves(group)]) for group in study.curve_groups],
    }


def _curves(runs: Sequence[RunReport]) -> Iterator[Chart]:
    styles, losses, scores = Styles(), [], []
    for run in runs:
        label = run.label + ("" if run.status == FINISHED else f" ({run.status})")
        look, history = styles(run.name), run.history
        if points := [(step, Estimate(loss)) for step, loss in history.loss]:
            losses.append(Line(label, points, look | {"markevery": [-1]}))
        if points := [(step, Estimate(score)) for step, score in history.validation]:
            marks = {"markevery": 1 + len(points) // 20}
            scores.append(Line(label, points, look | marks, history.exported_step))
    if values := [value.mean for line in losses for _, value in line.points]:
        scale = "log" if 0 < _LOG_SPAN * min(values) < max(values) else "linear"
        yield charts.lines("Training loss", losses, xlabel="step", ylabel="loss", yscale=scale)
    if scores:
        yield charts.lines("Validation", scores, xlabel="step", ylabel="score, in percent")
