"""A study as the report sees it. Any run may have left nothing, or only a part."""

from collections import Counter
from functools import cached_property
from math import ceil
from pathlib import Path

from fidicl_jax.errors import InputError, unknown
from fidicl_jax.report import bindings
from fidicl_jax.report.crosstask import Routes
from fidicl_jax.report.history import History, is_work_folder
from fidicl_jax.report.measured import Measured, in_order
from fidicl_jax.results.folder import ResultFolder
from fidicl_jax.results.study_folder import FINISHED, PENDING, StudyFolder, StudyRun
from fidicl_jax.results.summary import Setting, counted, listed

_LABEL = 64  # characters of bindings beside a name; with more, they stand only in the list of runs
_STYLES = 8  # curves in a chart, each with its own colour and shape


class Results(Measured):
    """A run's result folder, which goes by the run's name."""

    def __init__(self, path: Path, owner: "Run") -> None:
        super().__init__(path, owner.name)
        self._owner, self.like = owner, (owner.paper or "").replace("/", "-") or self.like

    @property
    def name(self) -> str:
        return self.flagged(self._owner.label)

    def tagged(self, text: str) -> str:
        return f"{self.tag}: {text}"

    @cached_property
    def own(self) -> Setting:
        """A few-shot method if there is one, and above all that which the model was trained for."""
        order = in_order(self.fusions, self._owner.fusions)
        return min(
            self.headline or self.settings, key=lambda s: (not s.shots, order.index(s.fusion))
        )


class Run:
    def __init__(
        self, record: StudyRun, path: Path, fusions: list[str], own: list[str], label: str
    ) -> None:
        """`own` holds the bindings that set this run apart."""
        self.name, self.status, self.paper = record.name, record.status, record.paper
        self.candidates, self.selected = record.candidates, record.selected
        self.settings, self.history = record.settings, History(path)
        self.fusions, self.bindings, self.label = fusions, own, label
        self.routes = Routes.of(path)
        self.results: Results | None = None
        if ResultFolder(path / "results").exists():
            results = Results(path / "results", self)
            self.results = results if results.cells else None

    @property
    def training(self) -> list[str]:
        """The steps made, the one exported, and its validation score; or blanks."""
        history, total = self.history, self.settings.get("Training.steps")
        steps = f"{history.steps:,}" if history.steps else ""
        if isinstance(total, int):
            steps = f"{steps or 0} of {total:,}" if history.exported_step is None else f"{total:,}"
        step = "" if history.exported_step is None else f"{history.exported_step:,}"
        return [steps, step, "" if history.score is None else f"{history.score:.1f}"]


class Study:
    def __init__(self, path: Path, records: dict[Path, StudyRun], baseline: str | None) -> None:
        by_name = {record.name: record for record in records.values()}
        if baseline is not None and baseline not in by_name:
            raise unknown("run", baseline, by_name)
        apart, self.usual = bindings.differing([one.settings for one in records.values()])
        self.path = path
        brief = all(len(" ".join(own)) <= _LABEL for own in apart)
        self.runs: list[Run] = []
        for (workdir, one), own in zip(records.items(), apart, strict=True):
            label = f"{one.name} [{' '.join(own)}]" if own and brief else one.name
            self.runs.append(Run(one, workdir, _fusions(one, by_name), own, label))
        self.baseline = next((run for run in self.runs if run.name == baseline), None)
        self.results = [run.results for run in self.runs if run.results]
        self.is_finished = all(run.status == FINISHED for run in self.runs)

    @property
    def progress(self) -> str:
        counts = Counter(run.status for run in self.runs)
        parts = (f"{counts[status]} {status}" for status in in_order(counts, [FINISHED]))
        return f"{counted(len(self.runs), 'run')}: {', '.join(parts)}."

    def selection(self, run: Run) -> str:
        scores = {one.name: one.training[-1] for one in self.runs}
        among = ", ".join(f"{name} ({scores.get(name) or 'no score'})" for name in run.candidates)
        chosen = f"Chose {run.selected}" if run.selected else "To be chosen"
        return f"{chosen} by validation score, among {among}."

    @cached_property
    def groups(self) -> list[list[Run]]:
        """The runs that have curves, a chart's worth at a time. If many, by starting model."""
        runs = [run for run in self.runs if run.history.steps]
        if len(runs) <= _STYLES:
            return [runs] if runs else []
        starts = Counter(str(run.settings.get("Model.pretrained")) for run in runs)
        alike: dict[str, list[Run]] = {}
        for run in runs:
            # A run that is alone in starting from its model joins the others that are.
            model = str(run.settings.get("Model.pretrained"))
            alike.setdefault(model if starts[model] > 1 else "", []).append(run)
        groups: list[list[Run]] = []
        for family in alike.values():
            size = ceil(len(family) / ceil(len(family) / _STYLES))
            groups += (family[start : start + size] for start in range(0, len(family), size))
        return groups

    @cached_property
    def caveats(self) -> list[str]:
        """Each once, with the runs that it is about."""
        about: dict[str, list[str]] = {}
        for run in self.results:
            for caveat in (*run.caveats(), *self._other_data(run)):
                about.setdefault(caveat, []).append(run.tag)
        return [
            caveat if len(names) == len(self.results) else f"{listed(names, 4)}: {caveat}"
            for caveat, names in about.items()
        ]

    def _other_data(self, run: Results) -> list[str]:
        base = self.baseline.results if self.baseline else None
        theirs = base.run.data_hashes if base else {}
        if any(theirs.get(task, one) != one for task, one in run.run.data_hashes.items()):
            return ["Some tasks' data is not the baseline's, so their queries may not pair."]
        return []


def can_read(path: Path) -> bool:
    if StudyFolder(path).exists():
        return True
    return is_work_folder(path) and not ResultFolder(path).exists()


def read(path: Path, baseline: str | None = None) -> Study:
    """A training work folder reads as a study of one run."""
    folder = StudyFolder(path)
    if not folder.exists():
        history = History(path)
        status = PENDING if history.exported_step is None else FINISHED
        record = StudyRun(name=path.resolve().name, status=status, settings=history.settings)
        return Study(path, {path: record}, baseline)
    records, own = folder.read()
    for one in records:
        texts = one.name, one.status, one.paper or "", one.start or "", one.selected or ""
        fields = *((text, str) for text in texts), (one.settings, dict), (one.candidates, list)
        if not all(isinstance(*field) for field in fields):
            raise InputError(f"{path / 'study.json'} is damaged")
    by_folder = {folder.workdir(one.name): one for one in records}
    if own not in [one.name for one in records]:  # the study was cut down to other runs
        own = None
    return Study(path, by_folder, own if baseline is None else baseline)


def _fusions(record: StudyRun, records: dict[str, StudyRun]) -> list[str]:
    """Those that a run is meant to evaluate. The one that its model was trained for comes first."""
    value = record.settings.get("Evaluation.fusion", [])
    asked = list(map(str, value)) if isinstance(value, list) else str(value).split(",")
    for _ in records:  # bounded, in case of a cycle
        if trained := record.settings.get("Episodes.fusion"):
            return [trained, *asked] if trained in asked or "auto" in asked else asked
        source = record.selected or record.start or next(iter(record.candidates), "")
        record = records.get(source, record)
    return asked
