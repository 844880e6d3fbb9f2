"""A result folder as the report reads it: each setting's outcomes, and what it covers."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from fidicl_jax.data import paper
from fidicl_jax.errors import InputError, unknown, warn
from fidicl_jax.model.record import CAUSAL_LAYOUTS
from fidicl_jax.report import intervals, published, reading
from fidicl_jax.report.intervals import Estimate, Outcomes
from fidicl_jax.report.published import SHOTS, PaperModel
from fidicl_jax.report.reading import Template
from fidicl_jax.results.folder import Cell, ResultFolder
from fidicl_jax.results.summary import Setting, counted, listed, template_means

Coverage = frozenset[Template]

_TASK_ORDER = paper.SUITES["meta_test_11"]
_FUSION_ORDER = "zero-shot concat fid ensemble fid-pairwise fid-ensemble fid-matched"


def in_order(names: Iterable[str], first: Sequence[str] = _TASK_ORDER) -> list[str]:
    """Returns the distinct names: those in `first` in its order, and then the others by name."""
    return sorted(set(names), key=lambda n: (first.index(n) if n in first else len(first), n))


def tasks_of(coverage: Coverage) -> list[str]:
    return in_order(task for task, _ in coverage)


def seed_count(cells: Iterable[Cell]) -> int:
    """Returns the fewest seeds that any template has among one task's `cells`."""
    return min(Counter(cell.template for cell in cells).values())


class FolderScores:
    """One result folder. Its `tag` tells it from the report's other folders, if there are any."""

    def __init__(self, path: Path, tag: str = "", examples: bool = False) -> None:
        self.path, self.tag, self.record = path, tag, ResultFolder(path).read_record()
        self.prefix = f"[{tag}] " if tag else ""  # of any text that is about this folder
        self.label = self.prefix + published.short_name(self.record.model)
        self.lookup_name = self.record.model  # by which the paper's nearest model is found
        self.paper: str | None = None  # "size/init" of the paper's rows that it stands for
        self.preferred: Sequence[str] = ()  # methods, first the one that it was trained for
        self.parts: Sequence[FolderScores] = [self]  # several, in a mean over runs
        self.results, self.queries = reading.read(path, self.record, examples)
        # Tasks with equally many rows may be made from the same ones. If they are not, joining
        # their rows by number does no harm: what is independent adds no covariance.
        rows = self.record.query_rows
        self.sources = {task: rows[task] for task in rows if task not in paper.HELD_OUT}
        self._arrange({c.task: next(iter(one.values)) for c, one in self.results.items()})

    def by(self, metrics: Mapping[str, str]) -> Self:
        """Returns a view in which each task is scored by its entry in `metrics`, or left out."""
        view = copy(self)
        view._arrange(metrics)
        return view

    def _arrange(self, metrics: Mapping[str, str]) -> None:
        self.metrics: dict[str, str] = {}
        self._estimates: dict[frozenset[Cell], Estimate] = {}
        self.cells: dict[Setting, dict[str, dict[Cell, Outcomes]]] = {}  # the middle key is a task
        for cell, (rows, values, _) in self.results.items():
            if (metric := metrics.get(cell.task, "")) in values:
                self.metrics[cell.task] = metric
                tasks = self.cells.setdefault(Setting.of(cell), {})
                tasks.setdefault(cell.task, {})[cell] = Outcomes(rows, values[metric])
        self.fusions = in_order((setting.fusion for setting in self.cells), _FUSION_ORDER.split())
        self.settings = sorted(
            self.cells, key=lambda s: (self.fusions.index(s.fusion), s.perturbation != "none", s)
        )
        self.coverage: dict[Setting, Coverage] = {
            setting: frozenset(cell[:2] for cells in tasks.values() for cell in cells)
            for setting, tasks in self.cells.items()
        }

    @property
    def name(self) -> str:
        return f"{self.label} ({', '.join(self.flags)})" if self.flags else self.label

    @property
    def flags(self) -> list[str]:
        """The words that warn a reader wherever this folder is named."""
        conditions = {"sampled": self._sampling, "unfinished": not self.record.finished}
        conditions["test split"] = self.split == "test"
        conditions["not the published shots"] = "pool" in self.record.identity
        return [flag for flag, holds in conditions.items() if holds]

    @property
    def has_counterpart(self) -> bool:
        """Whether the paper has figures for any of these tasks, from a model of this kind."""
        is_like = not self.is_causal or published.has(self.record.model)
        return is_like and not paper.HELD_OUT.keys().isdisjoint(self.metrics)

    @property
    def split(self) -> str:
        return self.record.identity.get("split", "validation")

    @property
    def is_causal(self) -> bool:
        return self.record.identity.get("layout") in CAUSAL_LAYOUTS

    @property
    def headline(self) -> list[Setting]:
        """For each method, the unperturbed setting that covers most, and is nearest the paper's."""
        plain = [setting for setting in self.settings if setting.perturbation == "none"]
        ranked = sorted(plain, key=lambda s: (len(self.coverage[s]), -abs(s.shots - SHOTS)))
        best = {setting.fusion: setting for setting in ranked}
        return [setting for setting in plain if setting in best.values()]

    @property
    def main_setting(self) -> Setting:
        """The setting that stands for the folder: its model's own method, with shots, if any."""
        order = in_order(self.fusions, [*self.preferred, *self.fusions])
        return min(
            self.headline or self.settings, key=lambda s: (not s.shots, order.index(s.fusion))
        )

    def metric_of(self, tasks: Iterable[str]) -> str:
        """Names the metric of `tasks`, which is "score" if they differ in it."""
        names = {self.metrics[task] for task in tasks}
        return names.pop() if len(names) == 1 else "score"

    def estimate(
        self, setting: Setting, tasks: Iterable[str], coverage: Coverage | None = None
    ) -> Estimate:
        """Returns the mean over `tasks`, with only those of their templates in any `coverage`."""
        found = (pair for task in tasks for pair in self.cells[setting][task].items())
        kept = {cell: one for cell, one in found if coverage is None or cell[:2] in coverage}
        if (key := frozenset(kept)) not in self._estimates:
            self._estimates[key] = intervals.of_scores(kept, self.sources)
        return self._estimates[key]

    def level(self, name: str, tasks: Sequence[str], coverage: Coverage) -> Estimate | None:
        """Returns the mean over `tasks` of "chance" or "majority", if it is known for them all."""
        by_task = []
        for task in tasks:
            own = [self.queries[key].levels[name] for key in coverage if key[0] == task]
            if not all(self.metrics[task] in levels for levels in own):
                return None
            by_task.append(fmean(levels[self.metrics[task]] for levels in own))
        return Estimate(100 * fmean(by_task))

    def by_template(self, setting: Setting, task: str) -> dict[str, float]:
        """Returns each template's score in percent, averaged over seeds."""
        cells = self.cells[setting][task]
        return template_means((cell, 100 * cells[cell].mean) for cell in cells)[task]

    def expected(self, tasks: Iterable[str]) -> Coverage:
        """Returns the templates of `tasks` that every method is meant to cover."""
        # The paper's too, because a run that named one template's task knows of no others.
        known = self.record.templates, {t: facts.templates for t, facts in paper.HELD_OUT.items()}
        return frozenset((t, name) for t in tasks for lists in known for name in lists.get(t, []))

    def differences(self, runs: Sequence["FolderScores"]) -> dict[str, Any]:
        """Returns the parts of its identity that some of `runs` do not share."""
        own = self.record.identity.items()
        return {k: v for k, v in own if any(run.record.identity.get(k) != v for run in runs)}

    def caveats(self) -> Iterator[str]:
        """Yields a sentence for each way that the results fall short of a full evaluation."""
        if not self.record.finished:
            yield "Unfinished: the evaluation was stopped, or is still running."
        if self._sampling:
            whole = " The paper scores every query." * self.has_counterpart
            yield f"Sampled: {'; '.join(self._sampling)}.{whole}"
        for count, tasks in sorted(self._short_of_seeds().items()):
            usual = (
                "the paper's" if self.has_counterpart else "the usual"
            ) + f" {len(paper.SEEDS)}"
            names = listed(in_order(tasks))
            yield f"Some results rest on {counted(count, 'seed')}, not {usual}: {names}."
        if lacking := {cell.task for cell in self.results} - self.metrics.keys():
            yield f"Left out, for want of the metric that is shown: {listed(in_order(lacking))}."
        for task, remedy in self.record.absent.items():
            yield f"Absent: {task}. {remedy}"
        for setting in self.headline if self.has_counterpart else ():
            for task in in_order(self.cells[setting]):
                means, expected = self.by_template(setting, task), self.expected([task])
                if expected and expected <= self.coverage[setting] and len(means) > len(expected):
                    yield (
                        f"On {task}, {setting} averages {len(means)} templates, as in the paper. "
                        f"On the {len(expected)} that have shots, "
                        f"it scores {fmean(means[name] for _, name in expected):.1f}."
                    )
        yield from self.record.notes

    @property
    def _sampling(self) -> list[str]:
        """A phrase for each reason why fewer queries were scored than in the paper."""
        limit = self.record.identity.get("limit")
        return ([] if limit is None else [f"at most {limit} queries a task"]) + [
            f"the source of {task} has {rows:,} of its {paper.HELD_OUT[task].query_rows:,} rows"
            for task, rows in self.record.query_rows.items()
            if task in paper.HELD_OUT and rows < paper.HELD_OUT[task].query_rows
        ]

    def _short_of_seeds(self) -> dict[int, set[str]]:
        """Returns the tasks with fewer seeds than the paper's, by how many they have."""
        found: dict[int, set[str]] = {}
        for setting, tasks in self.cells.items():
            for task, cells in tasks.items():
                count = seed_count(cells)
                # The paper itself gives a BIG-bench task one set of shots.
                if setting.shots and count < len(paper.SEEDS) and task not in paper.BIGBENCH:
                    found.setdefault(count, set()).add(task)
        return found


def same_checkpoint(model: PaperModel, runs: Iterable[FolderScores]) -> str:
    """Returns a suffix for the name of the paper's `model`, if `runs` evaluated its weights."""
    tags = sorted({run.tag for run in runs if model.is_checkpoint(run.record.model)})
    whose = f" as [{', '.join(tags)}]" if any(tags) else ""
    return f" (same checkpoint{whose})" if tags else ""


def read(folders: Sequence[Path], examples: bool = False) -> list[FolderScores]:
    """Reads each folder once. None is merged, as equal names may hide other weights or data."""
    paths = list({path.resolve(): path for path in folders}.values())
    tags = map(str, range(1, len(paths) + 1)) if paths[1:] else [""]
    runs = [FolderScores(path, tag, examples) for path, tag in zip(paths, tags, strict=True)]
    for run in runs:
        if not run.cells:
            raise InputError(f"{run.path} holds no results yet")
    return runs


def metrics_of(runs: Sequence[FolderScores]) -> dict[str, list[str]]:
    """Returns each task's metrics in their own order, but first those that most results have."""
    found: dict[str, Counter[str]] = {}
    for run in runs:
        for cell, scored in run.results.items():
            found.setdefault(cell.task, Counter()).update(scored.values.keys())
    return {task: [name for name, _ in counts.most_common()] for task, counts in found.items()}


def scored_by(runs: Sequence[FolderScores], metric: str | None) -> list[FolderScores]:
    """Returns views of the `runs` that have `metric`, or else each task's first metric."""
    known = metrics_of(runs)
    names = {name for own in known.values() for name in own}
    if names and metric not in (None, *names):
        raise unknown("metric of these results", str(metric), names)
    views = [run.by({task: metric or own[0] for task, own in known.items()}) for run in runs]
    for view in (view for view in views if not view.cells):
        why = "lacks the metrics that are shown" if view.results else "has no result in every run"
        warn(f"{view.label} is left out, as it {why}")
    return [view for view in views if view.cells]
