"""A study's folder as the report reads it. Any run may have left nothing, or only a part."""

from collections import Counter
from functools import cached_property
from math import ceil
from pathlib import Path

from fidicl_jax.errors import unknown
from fidicl_jax.report import bindings
from fidicl_jax.report.history import History, is_work_folder
from fidicl_jax.report.scores import FolderScores, in_order
from fidicl_jax.results.folder import ResultFolder
from fidicl_jax.results.study_folder import FINISHED, PENDING, StudyFolder, StudyRun
from fidicl_jax.results.summary import Setting, counted, listed

_LABEL = 64  # characters of bindings beside a name; with more, they stand only in the list of runs
_STYLES = 8  # curves in a chart, each with its own colour and shape
_OTHER_DATA = "Some tasks' data is not the baseline's, so their queries may not pair."


class RunScores(FolderScores):
    """The result folder of one of a study's runs, which is named after the run."""

    def __init__(self, path: Path, run: "RunReport") -> None:
        super().__init__(path, run.name)
        self.prefix, self.label, self._preferred = f"{run.name}: ", run.label, run.fusions
        if run.paper:
            self.lookup_name = run.paper.replace("/", "-")

    @cached_property
    def main_setting(self) -> Setting:
        """The setting that stands for the run: its model's own method, with shots, if any."""
        order = in_order(self.fusions, self._preferred)
        return min(
            self.headline or self.settings, key=lambda s: (not s.shots, order.index(s.fusion))
        )


class RunReport:
    """One run's status, training history and scores. `bindings` set it apart from the others."""

    def __init__(
        self, entry: StudyRun, path: Path, fusions: list[str], bindings: list[str], label: str
    ) -> None:
        self.name, self.status, self.paper = entry.name, entry.status, entry.paper
        self.candidates, self.selected = entry.candidates, entry.selected
        self.settings, self.history = entry.settings, History(path)
        self.fusions, self.bindings, self.label = fusions, bindings, label
        folder = ResultFolder(path / "results")
        scores = RunScores(folder.path, self) if folder.exists() else None
        self.results = scores if scores and scores.cells else None

    @property
    def training(self) -> list[str]:
        """Three table cells: the steps made, the step exported, and its validation score."""
        history, total = self.history, self.settings.get("Training.steps")
        steps = f"{history.steps:,}" if history.steps else ""
        if isinstance(total, int):
            steps = f"{steps or 0} of {total:,}" if history.exported_step is None else f"{total:,}"
        step = "" if history.exported_step is None else f"{history.exported_step:,}"
        return [steps, step, "" if history.score is None else f"{history.score:.1f}"]


class StudyReport:
    """All of a study's runs. `entries` has each one's entry in `study.json`, by its folder."""

    def __init__(self, path: Path, entries: dict[Path, StudyRun], baseline: str | None) -> None:
        by_name = {entry.name: entry for entry in entries.values()}
        if baseline is not None and baseline not in by_name:
            raise unknown("run", baseline, by_name)
        distinct, self.usual_bindings = bindings.differing([e.settings for e in entries.values()])
        self.path = path
        brief = all(len(" ".join(own)) <= _LABEL for own in distinct)
        self.runs: list[RunReport] = []
        for (workdir, entry), own in zip(entries.items(), distinct, strict=True):
            label = f"{entry.name} [{' '.join(own)}]" if own and brief else entry.name
            self.runs.append(RunReport(entry, workdir, _fusions(entry, by_name), own, label))
        self.baseline = next((run for run in self.runs if run.name == baseline), None)
        self.baseline_results = self.baseline.results if self.baseline else None
        self.results = [run.results for run in self.runs if run.results]
        self.is_finished = all(run.status == FINISHED for run in self.runs)

    @property
    def progress(self) -> str:
        """A sentence that counts the runs by their status."""
        counts = Counter(run.status for run in self.runs)
        parts = (f"{counts[status]} {status}" for status in in_order(counts, [FINISHED]))
        return f"{counted(len(self.runs), 'run')}: {', '.join(parts)}."

    def selection(self, run: RunReport) -> str:
        """Returns a sentence on which candidate a `best_of` run chose."""
        scores = {other.name: other.training[-1] for other in self.runs}
        among = ", ".join(f"{name} ({scores.get(name) or 'no score'})" for name in run.candidates)
        chosen = f"Chose {run.selected}" if run.selected else "To be chosen"
        return f"{chosen} by validation score, among {among}."

    @cached_property
    def curve_groups(self) -> list[list[RunReport]]:
        """The runs that have curves, a group for each chart. Many are split by starting model."""
        runs = [run for run in self.runs if run.history.steps]
        if len(runs) <= _STYLES:
            return [runs] if runs else []
        starts = [str(run.settings.get("Model.pretrained")) for run in runs]
        families: dict[str, list[RunReport]] = {}
        for run, start in zip(runs, starts, strict=True):
            # A run that is alone in starting from its model joins the others that are.
            families.setdefault(start if starts.count(start) > 1 else "", []).append(run)
        groups: list[list[RunReport]] = []
        for family in families.values():
            size = ceil(len(family) / ceil(len(family) / _STYLES))
            groups += (family[first : first + size] for first in range(0, len(family), size))
        return groups

    @cached_property
    def caveats(self) -> list[str]:
        """Each caveat once, after the names of the runs that it is about, unless that is all."""
        hashes = self.baseline_results.record.data_hashes if self.baseline_results else {}
        about: dict[str, list[str]] = {}
        for run in self.results:
            for caveat in run.caveats():
                about.setdefault(caveat, []).append(run.tag)
            if any(hashes.get(task, own) != own for task, own in run.record.data_hashes.items()):
                about.setdefault(_OTHER_DATA, []).append(run.tag)
        return [
            caveat if len(names) == len(self.results) else f"{listed(names, 4)}: {caveat}"
            for caveat, names in about.items()
        ]


def can_read(path: Path) -> bool:
    """Returns whether `path` is a study's folder, or a work folder that is no result folder."""
    return StudyFolder(path).exists() or (is_work_folder(path) and not ResultFolder(path).exists())


def read(path: Path, baseline: str | None = None) -> StudyReport:
    """Reads a study, or a work folder as a study of one run. `baseline` replaces the study's."""
    folder = StudyFolder(path)
    if not folder.exists():
        history = History(path)
        status = PENDING if history.exported_step is None else FINISHED
        entry = StudyRun(name=path.resolve().name, status=status, settings=history.settings)
        return StudyReport(path, {path: entry}, baseline)
    entries, recorded = folder.read()
    # The study may have been cut down to other runs than its baseline.
    if baseline is None and recorded in [entry.name for entry in entries]:
        baseline = recorded
    return StudyReport(path, {folder.workdir(entry.name): entry for entry in entries}, baseline)


def _fusions(entry: StudyRun, entries: dict[str, StudyRun]) -> list[str]:
    """Returns the methods that a run evaluates, first the one that its model was trained for."""
    value = entry.settings.get("Evaluation.fusion", [])
    asked = list(map(str, value)) if isinstance(value, list) else str(value).split(",")
    for _ in entries:  # bounded, in case of a cycle
        if trained := entry.settings.get("Episodes.fusion"):
            return [trained, *asked] if trained in asked or "auto" in asked else asked
        source = entry.selected or entry.start or next(iter(entry.candidates), "")
        entry = entries.get(source, entry)
    return asked
