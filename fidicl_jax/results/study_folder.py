"""A study's folder: `study.json`, a folder for each run, and all their results in one table."""

import csv
import io
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fidicl_jax.io.paths import reaching
from fidicl_jax.io.versioned import read_record, write_versioned
from fidicl_jax.results.folder import COLUMNS, ResultFolder, Row, write_table

FORMAT_VERSION = 1
PENDING, FINISHED, FAILED, BLOCKED = "pending", "finished", "failed", "blocked"
_REMEDY = "delete it and run the study again, which keeps its runs' work"


@dataclass(kw_only=True)
class StudyRun:
    """One run's entry in `study.json`."""

    name: str
    status: str = PENDING
    settings: dict[str, Any] = field(default_factory=dict)  # by gin name
    start: str | None = None  # the run whose export it trains further, or evaluates
    candidates: list[str] = field(default_factory=list)  # the best of them in validation is chosen
    selected: str | None = None
    paper: str | None = None  # "size/init" of the paper's rows that it stands for
    # The settings with which train and evaluate last finished, and the model that they began from.
    done: dict[str, dict[str, Any]] = field(default_factory=dict)
    source: str | None = None


@dataclass
class _StudyRecord:
    baseline: str | None
    runs: Sequence[StudyRun]


class StudyFolder:
    """Reads and writes a study's own files, and finds those of its runs."""

    def __init__(self, path: Path) -> None:
        self.path, self._record = path, path / "study.json"

    def exists(self) -> bool:
        with reaching(self.path):
            return self._record.exists()

    def read(self) -> tuple[list[StudyRun], str | None]:
        """Returns the runs, and the name of the baseline."""
        record = read_record(self._record, FORMAT_VERSION, _StudyRecord, _REMEDY)
        return list(record.runs), record.baseline

    def write(self, runs: Sequence[StudyRun], baseline: str | None) -> None:
        content = asdict(_StudyRecord(baseline, list(runs)))
        write_versioned(self._record, FORMAT_VERSION, content, indent=1)

    def workdir(self, name: str) -> Path:
        return self.path / name

    def results(self, name: str) -> ResultFolder:
        return ResultFolder(self.path / name / "results")

    def write_table(self, names: Sequence[str]) -> None:
        """Joins the results.csv of these runs into the study's own."""
        rows: list[Row] = []
        for name in names:
            with reaching(table := self.results(name).table):
                text = table.read_bytes().decode() if table.exists() else ""
            rows += ({"run": name, **row} for row in csv.DictReader(io.StringIO(text, newline="")))
        write_table(self.path / "results.csv", rows, ("run", *COLUMNS))
