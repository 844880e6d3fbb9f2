"""The shot curve and the perturbation chart. A chart's points all cover the same templates."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from fidicl_jax.data import paper
from fidicl_jax.report import published
from fidicl_jax.report.intervals import Estimate
from fidicl_jax.report.scores import Coverage, FolderScores, in_order, same_checkpoint, tasks_of
from fidicl_jax.report.tables import LEVELS
from fidicl_jax.results.folder import OTHER_TASK
from fidicl_jax.results.summary import Setting, mean_name

_PERTURBATIONS = ["none", "random_label", "wrong_label", "no_label", "no_input", OTHER_TASK]
_ZERO_SHOT = Setting("zero-shot", 0)
_PAPER_TABLES = {"shots": published.SHOT_CURVE, "perturbation": published.PERTURBED}

_Axis = Literal["shots", "perturbation"]  # the field of `Setting` that varies along the x axis
_Line = list[Setting]  # one method's, along that axis


class Series(NamedTuple):
    """One method's line in a chart."""

    label: str
    fusion: str
    points: dict[str, Estimate]  # by place on the x axis


class Panel(NamedTuple):
    """The lines of one result folder, or of one of the paper's tables."""

    title: str
    series: list[Series]
    levels: dict[str, Estimate]  # zero-shot, chance and the like, which no shot changes
    is_published: bool = False


class Sweep(NamedTuple):
    """Panels side by side, on one scale. `places` are the labels along the x axis."""

    title: str
    metric: str
    tasks: list[str]
    places: list[str]
    panels: list[Panel]

    @property
    def has_paper(self) -> bool:
        return self.panels[-1].is_published


def along(runs: Sequence[FolderScores], axis: _Axis) -> Iterator[Sweep]:
    """Yields a sweep for what each point covers, and one for the part that the paper swept."""
    lines = {run: list(_lines(run, axis)) for run in runs}
    covered = {run.coverage[s] for run in runs for line in lines[run] if line[1:] for s in line}
    swept = paper.SUITES["meta_test_7"]
    covered |= {frozenset(pair for pair in pairs if pair[0] in swept) for pairs in covered}
    for coverage in sorted(filter(None, covered), key=lambda pairs: (-len(pairs), sorted(pairs))):
        kept = {}
        for run in runs:
            covering = [[s for s in line if coverage <= run.coverage[s]] for line in lines[run]]
            if any(len(line) > 1 for line in covering):
                kept[run] = [line for line in covering if line]
        if not kept:
            continue
        tasks = tasks_of(coverage)
        panels = [_our_panel(run, kept[run], coverage, axis) for run in kept]
        if set(tasks) <= set(swept):
            panels += _paper_panels([run for run in kept if not run.is_causal], tasks, axis)
        partial = {task for run in kept for task, _ in run.expected(tasks) - coverage}
        places = {place for panel in panels for line in panel.series for place in line.points}
        order = sorted(places, key=int) if axis == "shots" else in_order(places, _PERTURBATIONS)
        metric = next(iter(kept)).metric_of(tasks)
        yield Sweep(mean_name(tasks, partial), metric, tasks, order, panels)


def _lines(run: FolderScores, axis: _Axis) -> Iterator[_Line]:
    """Yields each method's unperturbed settings, or those of the shots that it perturbed most."""
    for fusion in (name for name in run.fusions if name != _ZERO_SHOT.fusion):
        settings = [setting for setting in run.settings if setting.fusion == fusion]
        if axis == "shots":
            yield [setting for setting in settings if setting.perturbation == "none"]
        else:
            counts = [setting.shots for setting in settings]
            shots = max(counts, key=lambda k: (counts.count(k), -abs(k - published.SHOTS)))
            yield [setting for setting in settings if setting.shots == shots]


def _label(line: _Line, axis: _Axis) -> str:
    return line[0].fusion if axis == "shots" else str(Setting(line[0].fusion, line[0].shots))


def _our_panel(run: FolderScores, lines: list[_Line], coverage: Coverage, axis: _Axis) -> Panel:
    def mean(setting: Setting) -> Estimate:
        return run.estimate(setting, tasks_of(coverage), coverage)

    series = [
        Series(_label(line, axis), line[0].fusion, {str(getattr(s, axis)): mean(s) for s in line})
        for line in lines
    ]
    levels = {name: run.level(name, tasks_of(coverage), coverage) for name in LEVELS}
    if coverage <= run.coverage.get(_ZERO_SHOT, frozenset()):
        levels = {"zero-shot": mean(_ZERO_SHOT)} | levels
    return Panel(run.name, series, {name: level for name, level in levels.items() if level})


def _paper_panels(runs: Sequence[FolderScores], tasks: list[str], axis: _Axis) -> Iterator[Panel]:
    """Yields a panel for each of the paper's tables that has a model of a size nearest ours."""
    tables = _PAPER_TABLES[axis]
    by_table = {published.nearest(run.lookup_name, ["fid"], tables)[0].table: run for run in runs}
    fusions = ["fid", *(f for run in runs for f in run.fusions if f != _ZERO_SHOT.fusion)]
    for table, run in sorted(by_table.items()):
        series = []
        for model in published.nearest(run.lookup_name, fusions, [table]):
            line = [Setting(model.fusion, *rest) for rest in model.settings]
            points = {str(getattr(s, axis)): v for s in line if (v := model.mean(tasks, *s[1:]))}
            label = f"{model} {_label(line, axis)}{same_checkpoint(model, runs)}"
            series.append(Series(label, model.fusion, points))
        (plain,) = published.nearest(run.lookup_name, [_ZERO_SHOT.fusion], [table])
        level = plain.mean(tasks, 0)
        levels = {f"{plain} zero-shot": level} if level else {}
        yield Panel(f"The paper's models (Table {table})", series, levels, is_published=True)
