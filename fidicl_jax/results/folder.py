"""A result folder: `results.csv`, `run.json`, and each query's scores under `scores/`."""

import csv
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote as quote_url

from fidicl_jax.data.tables.output import defused
from fidicl_jax.errors import InputError
from fidicl_jax.io.atomic import replacing
from fidicl_jax.io.paths import is_remote, matching, reaching
from fidicl_jax.io.versioned import read_record, write_versioned

FORMAT_VERSION = 1
OTHER_TASK = "other_task"  # the control whose shots come from another task


class Cell(NamedTuple):
    """The key of a row of results.csv. Zero-shot has 0 shots, seed 0 and no perturbation."""

    task: str
    template: str
    fusion: str
    shots: int
    seed: int
    perturbation: str


COLUMNS = ("model", *Cell._fields, "scored", "skipped", "accuracy")


class Result(NamedTuple):
    """One cell's scores. The three lists have an entry for each query that was scored."""

    cell: Cell
    skipped: int  # queries that could not be ranked, or were among the shots
    rows: list[int]  # the query's row in its data set
    gold: list[int]  # the index of its right choice
    scores: list[list[float]]  # a score for each of its choices
    cut: int = 0  # queries and shots that lost their end to a length limit
    dropped: int = 0  # shots that some query had no room for, in a decoder-only model's context

    @property
    def predictions(self) -> list[int]:
        """The index of each query's best choice. A tie goes to the earliest."""
        return [scores.index(max(scores)) for scores in self.scores]

    @property
    def correct(self) -> list[bool]:
        return [guess == gold for guess, gold in zip(self.predictions, self.gold, strict=True)]

    @property
    def accuracy(self) -> float:
        return sum(self.correct) / len(self.gold)

    def table_row(self, model: str) -> tuple[Any, ...]:
        """Returns the values of `COLUMNS`."""
        return model, *self.cell, len(self.gold), self.skipped, self.accuracy


@dataclass(frozen=True, kw_only=True)
class EvaluationRecord:
    """The content of `run.json`: what the results were made from, and what they lack."""

    model: str
    # All that would change a result: the weights' fingerprint, layout, dtype, `limit`, and so on.
    identity: dict[str, Any]
    config: dict[str, Any]  # of the latest evaluation into this folder
    versions: dict[str, str]
    # For each task that was asked for, all the templates that every method is meant to cover.
    templates: dict[str, list[str]]
    data_hashes: dict[str, str]  # by seqio task
    query_rows: dict[str, int]  # by task, in its source; `limit` may have sampled from them
    absent: dict[str, str] = field(default_factory=dict)  # task -> how to get it
    notes: list[str] = field(default_factory=list)  # what was skipped or cut, and why
    pending: list[Cell] = field(default_factory=list)  # asked for, and not yet scored
    finished: bool = False


class ResultFolder:
    """Reads and writes the files of one result folder."""

    def __init__(self, path: Path) -> None:
        self.path, self.table = path, path / "results.csv"

    def exists(self) -> bool:
        with reaching(self.path):
            return (self.path / "run.json").exists()

    def read_record(self) -> EvaluationRecord:
        if not self.exists():
            raise InputError(f"{self.path} is not a result folder: it has no run.json")
        return read_record(self.path / "run.json", FORMAT_VERSION, EvaluationRecord)

    def write_record(self, record: EvaluationRecord) -> None:
        write_versioned(self.path / "run.json", FORMAT_VERSION, asdict(record), indent=1)

    def layout(self) -> str | None:
        """Returns the token layout that the results here were scored in, if there are any."""
        return self.read_record().identity.get("layout") if self.exists() else None

    def results(self) -> Iterator[Result]:
        """Reads the score files, a few at a time."""
        paths = matching(self.path / "scores", "*/*.json")
        # A run has hundreds of files, and in a bucket each costs a round trip.
        step = 16 if is_remote(self.path) else 1
        with ThreadPoolExecutor(step) as pool:
            for start in range(0, len(paths), step):
                yield from pool.map(_read_result, paths[start : start + step])

    def add(self, seqio_name: str, result: Result) -> None:
        """Writes a result's score file, in the subfolder of its seqio task."""
        file = "-".join(map(str, result.cell[2:]))
        path = self.path / "scores" / quote_url(seqio_name, safe="") / f"{file}.json"
        fields = {
            name: value for name, value in result._asdict().items() if value or name != "dropped"
        }
        write_versioned(path, FORMAT_VERSION, fields | {"cell": result.cell._asdict()})


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Replaces a CSV file whole, escaping any cell that a spreadsheet would run as a formula."""
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(map(defused, row) for row in rows)


def _read_result(path: Path) -> Result:
    remedy = "delete it and evaluate again"
    result = read_record(path, FORMAT_VERSION, Result, remedy)
    if not (len(result.rows) == len(result.gold) == len(result.scores) > 0 and all(result.scores)):
        task, template = result.cell[:2]
        raise InputError(f"{path}: the scores of {task}, {template} are damaged; {remedy}")
    return result
