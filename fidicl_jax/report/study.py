"""A study's folder as the report reads it. Any run may have left nothing, or only a part."""

from collections import Counter
from functools import cached_property
from math import ceil
from pathlib import Path

from fidicl_jax.report import bindings
from fidicl_jax.report.history import History, is_work_folder
from fidicl_jax.report.scores import FolderScores, in_order
from fidicl_jax.results.folder import ResultFolder
from fidicl_jax.results.study_folder import FINISHED, PENDING, StudyFolder, StudyRun
from fidicl_jax.results.summary import counted, listed

_LABEL = 64  # characters of bindings beside a name; with more, they stand only in the list of runs
_STYLES = 8  # curves in a chart, each with its own colour and shape


class RunReport:
    """One run's status, training history and scores. `bindings` set it apart from the others."""

    def __init__(
        self, entry: StudyRun, path: Path, fusions: list[str], bindings: list[str], label: str
    ) -> None:
        self.name, self.status, self.paper = entry.name, entry.status, entry.paper
        self.candidates, self.selected = entry.candidates, entry.selected
        self.settings, self.path, self.history = entry.settings, path, History(path)
        self.fusions, self.bindings, self.label = fusions, bindings, label

    def read_scores(self, examples: bool) -> FolderScores | None:
        """Returns the run's result folder under the run's name, if it holds any results."""
        if not (folder := ResultFolder(self.path / "results")).exists():
            return None
        scores = FolderScores(folder.path, self.name, examples)
        scores.prefix, scores.label, scores.preferred = f"{self.name}: ", self.label, self.fusions
        if self.paper:
            scores.paper, scores.lookup_name = self.paper, self.paper.replace("/", "-")
        return scores if scores.cells else None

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

    def __init__(
        self, path: Path, entries: dict[Path, StudyRun], baseline: str | None, examples: bool
    ) -> None:
        by_name = {entry.name: entry for entry in entries.values()}
        distinct, self.usual_bindings = bindings.differing([e.settings for e in entries.values()])
        self.path = path
        brief = all(len(" ".join(own)) <= _LABEL for own in distinct)
        self.runs: list[RunReport] = []
        for (workdir, entry), own in zip(entries.items(), distinct, strict=True):
            label = f"{entry.name} [{' '.join(own)}]" if own and brief else entry.name
            self.runs.append(RunReport(entry, workdir, _fusions(entry, by_name), own, label))
        # The study may have been cut down to other runs than its baseline.
        self.baseline = baseline if baseline in by_name else None
        self.results = [found for run in self.runs if (found := run.read_scores(examples))]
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

    @property
    def caveats(self) -> list[str]:
        """Each caveat once, after the names of the runs that it is about, unless that is all."""
        about: dict[str, list[str]] = {}
        for run in self.results:
            for caveat in run.caveats():
                about.setdefault(caveat, []).append(run.tag)
        return [
            caveat if len(names) == len(self.results) else f"{listed(names, 4)}: {caveat}"
            for caveat, names in about.items()
        ]


def can_read(path: Path) -> bool:
    """Returns whether `path` is a study's folder, or a work folder that is no result folder."""
    return StudyFolder(path).exists() or (is_work_folder(path) and not ResultFolder(path).exists())


def read(path: Path, examples: bool = False) -> StudyReport:
    """Reads a study, or a work folder as a study of one run."""
    folder = StudyFolder(path)
    if not folder.exists():
        history = History(path)
        status = PENDING if history.exported_step is None else FINISHED
        entry = StudyRun(name=path.resolve().name, status=status, settings=history.settings)
        return StudyReport(path, {path: entry}, None, examples)
    entries, baseline = folder.read()
    return StudyReport(path, {folder.workdir(one.name): one for one in entries}, baseline, examples)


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
