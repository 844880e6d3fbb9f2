"""The shot curve and the perturbation chart. A chart's points all cover the same scope."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from fidicl_jax.data import paper
from fidicl_jax.report import intervals, published
from fidicl_jax.report.intervals import Estimate
from fidicl_jax.report.measured import (
    Measured,
    Scope,
    in_order,
    same_checkpoint,
    tasks_of,
)
from fidicl_jax.results.folder import OTHER_TASK
from fidicl_jax.results.summary import Setting, mean_name

_PERTURBATIONS = ["none", "random_label", "wrong_label", "no_label", "no_input", OTHER_TASK]
_ZERO_SHOT = Setting("zero-shot", 0)


class Series(NamedTuple):
    label: str
    fusion: str
    points: dict[str, Estimate]  # by place on the x axis


class Panel(NamedTuple):
    title: str
    series: list[Series]
    zero_shot: tuple[str, Estimate] | None
    is_published: bool = False


class Chart(NamedTuple):
    title: str
    tasks: list[str]
    places: list[str]
    panels: list[Panel]


class _Sweep(NamedTuple):
    tables: Collection[int]
    lines: Callable[[Measured, str], list[Setting]]  # a method's settings along the x axis
    place: Callable[[Setting], str]
    order: Callable[[Collection[str]], list[str]]
    label: Callable[[Setting], str]  # of the line through a setting


def shot_curves(runs: Sequence[Measured]) -> list[Chart]:
    def line(run: Measured, fusion: str) -> list[Setting]:
        return [s for s in run.settings if s.fusion == fusion and s.perturbation == "none"]

    sweep = _Sweep(
        published.SHOT_CURVE,
        line,
        lambda setting: str(setting.shots),
        lambda places: sorted(places, key=int),
        lambda setting: setting.fusion,
    )
    return list(_charts(runs, sweep))


def perturbations(runs: Sequence[Measured]) -> list[Chart]:
    def line(run: Measured, fusion: str) -> list[Setting]:
        own = [setting for setting in run.settings if setting.fusion == fusion]
        counts = [setting.shots for setting in own]
        shots = max(counts, key=lambda k: (counts.count(k), -abs(k - published.SHOTS)))
        return [setting for setting in own if setting.shots == shots]

    sweep = _Sweep(
        published.PERTURBED,
        line,
        lambda setting: setting.perturbation,
        lambda places: in_order(places, _PERTURBATIONS),
        lambda setting: str(setting._replace(perturbation="none")),
    )
    return list(_charts(runs, sweep))


def _charts(runs: Sequence[Measured], sweep: _Sweep) -> Iterator[Chart]:
    """One chart for each scope that some point has, and one for its part that the paper swept."""
    lines = {run: [sweep.lines(run, f) for f in run.fusions if f != "zero-shot"] for run in runs}
    scopes = {run.scopes[s] for run in runs for line in lines[run] if len(line) > 1 for s in line}
    swept = paper.SUITES["meta_test_7"]
    scopes |= {frozenset(pair for pair in scope if pair[0] in swept) for scope in scopes}
    for scope in sorted(filter(None, scopes), key=lambda one: (-len(one), sorted(one))):
        kept = {
            run: [[s for s in line if scope <= run.scopes[s]] for line in lines[run]]
            for run in runs
        }
        kept = {run: found for run, found in kept.items() if any(len(line) > 1 for line in found)}
        if not kept:
            continue
        tasks = tasks_of(scope)
        panels = [_measured(run, found, scope, sweep) for run, found in kept.items()]
        if set(tasks) <= set(swept):
            panels += _published(list(kept), tasks, sweep)
        partial = {task for run in kept for task, _ in run.wanted(tasks) - scope}
        places = {place for panel in panels for one in panel.series for place in one.points}
        yield Chart(mean_name(tasks, partial), tasks, sweep.order(places), panels)


def _measured(run: Measured, lines: list[list[Setting]], scope: Scope, sweep: _Sweep) -> Panel:
    def mean(setting: Setting) -> Estimate:
        return intervals.of_tasks([run.estimate(setting, task, scope) for task in tasks_of(scope)])

    series = [
        Series(sweep.label(line[0]), line[0].fusion, {sweep.place(s): mean(s) for s in line})
        for line in lines
        if line
    ]
    has_zero_shot = scope <= run.scopes.get(_ZERO_SHOT, frozenset())
    return Panel(run.name, series, ("zero-shot", mean(_ZERO_SHOT)) if has_zero_shot else None)


def _published(runs: Sequence[Measured], tasks: list[str], sweep: _Sweep) -> Iterator[Panel]:
    """A panel for each of the paper's tables, which is to say for each size."""
    by_table = {published.beside(r.like, ["fid"], sweep.tables)[0].table: r for r in runs}
    fusions = ["fid", *(f for run in runs for f in run.fusions if f != "zero-shot")]
    for table, run in sorted(by_table.items()):
        series = []
        for model in published.beside(run.like, fusions, [table]):
            settings = [Setting(model.fusion, *rest) for rest in model.settings]
            points = {sweep.place(s): v for s in settings if (v := model.mean(tasks, *s[1:]))}
            label = f"{model} {sweep.label(settings[0])}{same_checkpoint(model, runs)}"
            series.append(Series(label, model.fusion, points))
        (plain,) = published.beside(run.like, ["zero-shot"], [table])
        level = plain.mean(tasks, 0)
        zero_shot = (f"{plain} zero-shot", level) if level else None
        yield Panel(f"The paper's models (Table {table})", series, zero_shot, is_published=True)
