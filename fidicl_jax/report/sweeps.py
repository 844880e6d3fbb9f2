"""The shot curve and the perturbation chart. A chart's points all cover the same templates."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from fidicl_jax.data import paper
from fidicl_jax.report import intervals, published
from fidicl_jax.report.intervals import Estimate
from fidicl_jax.report.scores import Coverage, FolderScores, in_order, same_checkpoint, tasks_of
from fidicl_jax.results.folder import OTHER_TASK
from fidicl_jax.results.summary import Setting, mean_name

_PERTURBATIONS = ["none", "random_label", "wrong_label", "no_label", "no_input", OTHER_TASK]
_ZERO_SHOT = Setting("zero-shot", 0)


class Series(NamedTuple):
    """One method's line in a chart."""

    label: str
    fusion: str
    points: dict[str, Estimate]  # by place on the x axis


class Panel(NamedTuple):
    """The lines of one result folder, or of one of the paper's tables."""

    title: str
    series: list[Series]
    zero_shot: tuple[str, Estimate] | None
    is_published: bool = False


class Chart(NamedTuple):
    """Panels side by side, on one scale. `places` are the labels along the x axis."""

    title: str
    tasks: list[str]
    places: list[str]
    panels: list[Panel]


class _Sweep(NamedTuple):
    """What tells a shot curve from a chart of perturbations."""

    field: str  # of `Setting`, which varies along the x axis
    tables: Collection[int]  # the paper's, with the same sweep
    line: Callable[[list[Setting]], list[Setting]]  # picks a method's settings along the axis
    order: Callable[[Collection[str]], list[str]]
    label: Callable[[Setting], str]  # of the line through a setting

    def place(self, setting: Setting) -> str:
        return str(getattr(setting, self.field))


def shot_curves(runs: Sequence[FolderScores]) -> list[Chart]:
    """Returns charts of accuracy against the number of unperturbed shots."""
    sweep = _Sweep(
        "shots",
        published.SHOT_CURVE,
        line=lambda settings: [s for s in settings if s.perturbation == "none"],
        order=lambda places: sorted(places, key=int),
        label=lambda setting: setting.fusion,
    )
    return list(_charts(runs, sweep))


def perturbations(runs: Sequence[FolderScores]) -> list[Chart]:
    """Returns charts of accuracy by perturbation, at the number of shots that has the most."""

    def line(settings: list[Setting]) -> list[Setting]:
        counts = [setting.shots for setting in settings]
        shots = max(counts, key=lambda k: (counts.count(k), -abs(k - published.SHOTS)))
        return [setting for setting in settings if setting.shots == shots]

    sweep = _Sweep(
        "perturbation",
        published.PERTURBED,
        line,
        order=lambda places: in_order(places, _PERTURBATIONS),
        label=lambda setting: str(setting._replace(perturbation="none")),
    )
    return list(_charts(runs, sweep))


def _charts(runs: Sequence[FolderScores], sweep: _Sweep) -> Iterator[Chart]:
    """Yields a chart for what each point covers, and one for the part that the paper swept."""
    lines = {run: [sweep.line(own) for own in _by_method(run)] for run in runs}
    coverages = {
        run.coverage[s] for run in runs for line in lines[run] if len(line) > 1 for s in line
    }
    swept = paper.SUITES["meta_test_7"]
    coverages |= {
        frozenset(pair for pair in coverage if pair[0] in swept) for coverage in coverages
    }
    for coverage in sorted(filter(None, coverages), key=lambda pairs: (-len(pairs), sorted(pairs))):
        kept = {
            run: [[s for s in line if coverage <= run.coverage[s]] for line in lines[run]]
            for run in runs
        }
        kept = {run: found for run, found in kept.items() if any(len(line) > 1 for line in found)}
        if not kept:
            continue
        tasks = tasks_of(coverage)
        panels = [_our_panel(run, found, coverage, sweep) for run, found in kept.items()]
        if set(tasks) <= set(swept):
            panels += _paper_panels(list(kept), tasks, sweep)
        partial = {task for run in kept for task, _ in run.expected(tasks) - coverage}
        places = {place for panel in panels for line in panel.series for place in line.points}
        yield Chart(mean_name(tasks, partial), tasks, sweep.order(places), panels)


def _by_method(run: FolderScores) -> Iterator[list[Setting]]:
    return ([s for s in run.settings if s.fusion == f] for f in run.fusions if f != "zero-shot")


def _our_panel(
    run: FolderScores, lines: list[list[Setting]], coverage: Coverage, sweep: _Sweep
) -> Panel:
    def mean(setting: Setting) -> Estimate:
        return intervals.of_tasks(
            [run.estimate(setting, task, coverage) for task in tasks_of(coverage)]
        )

    series = [
        Series(sweep.label(line[0]), line[0].fusion, {sweep.place(s): mean(s) for s in line})
        for line in lines
        if line
    ]
    has_zero_shot = coverage <= run.coverage.get(_ZERO_SHOT, frozenset())
    return Panel(run.name, series, ("zero-shot", mean(_ZERO_SHOT)) if has_zero_shot else None)


def _paper_panels(runs: Sequence[FolderScores], tasks: list[str], sweep: _Sweep) -> Iterator[Panel]:
    """Yields a panel for each of the paper's tables that has a model of a size nearest ours."""
    by_table = {published.nearest(r.lookup_name, ["fid"], sweep.tables)[0].table: r for r in runs}
    fusions = ["fid", *(f for run in runs for f in run.fusions if f != "zero-shot")]
    for table, run in sorted(by_table.items()):
        series = []
        for model in published.nearest(run.lookup_name, fusions, [table]):
            settings = [Setting(model.fusion, *rest) for rest in model.settings]
            points = {sweep.place(s): v for s in settings if (v := model.mean(tasks, *s[1:]))}
            label = f"{model} {sweep.label(settings[0])}{same_checkpoint(model, runs)}"
            series.append(Series(label, model.fusion, points))
        (plain,) = published.nearest(run.lookup_name, ["zero-shot"], [table])
        level = plain.mean(tasks, 0)
        zero_shot = (f"{plain} zero-shot", level) if level else None
        yield Panel(f"The paper's models (Table {table})", series, zero_shot, is_published=True)
