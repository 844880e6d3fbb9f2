"""A result folder: `results.csv`, `run.json`, `scores/`, and a sample of text in `queries/`."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from operator import eq
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from urllib.parse import quote as quote_url
from urllib.parse import unquote

from pydantic_core import from_json

from fidicl_jax.data.metrics import ACCURACY
from fidicl_jax.data.tables.output import defused
from fidicl_jax.errors import InputError
from fidicl_jax.io.atomic import replacing
from fidicl_jax.io.paths import is_remote, matching, reaching
from fidicl_jax.io.versioned import read_record, write_versioned
from fidicl_jax.results.sample import QuerySample

# Version 2 adds metrics, generated answers and the test split. A file with none is version 1.
FORMAT_VERSION = 2
_AT_ONCE = 16  # files that are fetched from a bucket
OTHER_TASK = "other_task"  # the control whose shots come from another task


class Cell(NamedTuple):
    """The key of a row of results.csv. Zero-shot has 0 shots, seed 0 and no perturbation."""

    task: str
    template: str
    fusion: str
    shots: int
    seed: int
    perturbation: str


COLUMNS = ("model", *Cell._fields, "scored", "skipped", ACCURACY)
Row = dict[str, Any]  # of results.csv: the values of `COLUMNS`, and then of any further metrics


class Result(NamedTuple):
    """One cell's scores. A list has an entry for each query that was scored, or else is empty."""

    cell: Cell
    skipped: int  # queries that could not be ranked, or were among the shots
    rows: list[int]  # the query's row in its data set
    gold: list[int]  # the index of its right choice
    scores: list[list[float]]  # a score for each of its choices
    cut: int = 0  # queries and shots that lost their end to a length limit
    dropped: int = 0  # shots that some query had no room for, in a decoder-only model's context
    # For a task that names metrics, each one's `Metric.by_query`. The first is the task's score.
    metrics: Mapping[str, list[float]] = {}
    answers: Sequence[str] = ()  # generated ones, in place of `gold` and `scores`

    @property
    def predictions(self) -> list[int]:
        """The index of each query's best choice. A tie goes to the earliest."""
        return [*map(list.index, self.scores, map(max, self.scores))]

    @property
    def correct(self) -> list[bool]:
        return [*map(eq, self.predictions, self.gold)]

    @property
    def by_metric(self) -> dict[str, Sequence[float]]:
        """Each metric's value for each query, the task's score first."""
        return {**self.metrics, ACCURACY: self.correct} if self.gold else {**self.metrics}

    @property
    def accuracy(self) -> float:
        return fmean(self.by_metric[ACCURACY])

    @property
    def score(self) -> float:
        return fmean(next(iter(self.by_metric.values())))

    def table_row(self, model: str) -> Row:
        values = model, *self.cell, len(self.rows), self.skipped, None
        means = {name: fmean(values) for name, values in self.by_metric.items()}
        return dict(zip(COLUMNS, values, strict=True)) | means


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


def metric_key(task: str) -> str:
    """Returns the key in `data_hashes` of a seqio task's metrics, unless that is accuracy alone."""
    return f"the metrics of {task}"


def is_metric_key(key: str) -> bool:
    return key.startswith(metric_key(""))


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
        is_new = "split" in record.identity or any(map(is_metric_key, record.data_hashes))
        write_versioned(self.path / "run.json", 2 if is_new else 1, asdict(record), indent=1)

    def layout(self) -> str | None:
        """Returns the token layout that the results here were scored in, if there are any."""
        return self.read_record().identity.get("layout") if self.exists() else None

    def results(self) -> Iterator[Result]:
        return (result for _, result in self.named_results())

    def named_results(self) -> Iterator[tuple[str, Result]]:
        """Reads the score files, a few at a time, and yields each with its seqio task's name."""
        paths = matching(self.path / "scores", "*/*.json")
        # A run has hundreds of files, and in a bucket each costs a round trip. On a disk, threads
        # only slow the parsing down.
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            read: Any = pool.map if is_remote(self.path) else map
            for start in range(0, len(paths), _AT_ONCE):
                some = paths[start : start + _AT_ONCE]
                names = (unquote(path.parent.name) for path in some)
                yield from zip(names, read(_read_result, some), strict=True)

    def add(self, seqio_name: str, result: Result) -> None:
        """Writes a result's score file, in the subfolder of its seqio task."""
        file = "-".join(map(str, result.cell[2:]))
        path = self.path / "scores" / quote_url(seqio_name, safe="") / f"{file}.json"
        later = "dropped", "metrics", "answers"
        fields = {name: v for name, v in result._asdict().items() if v or name not in later}
        write_versioned(path, 2 if result.metrics else 1, fields | {"cell": result.cell._asdict()})

    def samples(self) -> Iterator[QuerySample]:
        """Reads `queries/`, which an older folder lacks, and which a user may delete."""
        for path in matching(self.path / "queries", "*.json"):
            yield read_record(path, FORMAT_VERSION, QuerySample, "delete it")

    def add_sample(self, seqio_name: str, sample: QuerySample) -> None:
        path = self.path / "queries" / f"{quote_url(seqio_name, safe='')}.json"
        write_versioned(path, 1, asdict(sample))


def columns_of(rows: Iterable[Row], first: Sequence[str] = COLUMNS) -> list[str]:
    """Returns the usual columns, and then one for each further metric that any row has."""
    return [*dict.fromkeys([*first, *(name for row in rows for name in row)])]


def write_table(path: Path, rows: Sequence[Row], first: Sequence[str] = COLUMNS) -> None:
    columns = columns_of(rows, first)
    write_csv(path, [columns, *(map(row.get, columns) for row in rows)])


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Replaces a CSV file whole, escaping any cell that a spreadsheet would run as a formula."""
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(map(defused, row) for row in rows)


def _read_result(path: Path) -> Result:
    remedy = "delete it and evaluate again"
    # A study has gigabytes of scores, and this parser reads floats three times as fast as json.
    result = read_record(path, FORMAT_VERSION, Result, remedy, from_json)
    lists = [result.answers] if result.answers and result.metrics else [result.gold, result.scores]
    lengths = {len(one) for one in (result.rows, *lists, *result.metrics.values())}
    if not (len(lengths) == 1 and result.rows and all(result.scores)):
        task, template = result.cell[:2]
        raise InputError(f"{path}: the scores of {task}, {template} are damaged; {remedy}")
    return result
