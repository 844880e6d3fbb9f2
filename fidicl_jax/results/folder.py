"""A result folder: `results.csv`, `run.json`, and each query's scores under `scores/`."""

import csv
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote as quote_url

import numpy as np

from fidicl_jax.data.tables.output import defused
from fidicl_jax.errors import InputError
from fidicl_jax.io.atomic import replacing
from fidicl_jax.io.paths import is_remote, matching, reaching
from fidicl_jax.io.versioned import read_versioned, write_versioned

FORMAT_VERSION = 1
OTHER_TASK = "other_task"  # the control whose shots come from another task


class Cell(NamedTuple):
    """What one result row measures. Zero-shot has no shots, seed 0 and no perturbation."""

    task: str
    template: str
    fusion: str
    shots: int
    seed: int
    perturbation: str


COLUMNS = ("model", *Cell._fields, "scored", "skipped", "accuracy")


class Result(NamedTuple):
    """For each query: its row in the source, the right choice, and every choice's score."""

    cell: Cell
    skipped: int
    rows: list[int]
    gold: list[int]
    scores: list[list[float]]
    cut: int = 0  # queries and shots that lost their end to a length limit

    @property
    def correct(self) -> list[bool]:
        """A tie goes to the earliest choice."""
        return [
            row.index(max(row)) == gold for row, gold in zip(self.scores, self.gold, strict=True)
        ]

    @property
    def accuracy(self) -> float:
        return sum(self.correct) / len(self.gold)


@dataclass(frozen=True, kw_only=True)
class Run:
    """What `run.json` holds."""

    model: str
    # All that would change a result: the weights' fingerprint, layout, dtype, `limit`, and so on.
    identity: dict[str, Any]
    config: dict[str, Any]  # of the latest command
    versions: dict[str, str]
    # For each task that was asked for, all the templates that every method is meant to cover.
    templates: dict[str, list[str]]
    data_hashes: dict[str, str]  # by seqio task
    query_rows: dict[str, int]  # by task, in its source; `limit` may have sampled from them
    absent: dict[str, str] = field(default_factory=dict)  # task -> how to get it
    notes: list[str] = field(default_factory=list)  # what was skipped or cut, and why
    pending: list[list[Any]] = field(default_factory=list)  # cells asked for, and not yet scored
    finished: bool = False


class ResultFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def exists(self) -> bool:
        with reaching(self.path):
            return (self.path / "run.json").exists()

    def read_run(self) -> Run:
        if not self.exists():
            raise InputError(f"{self.path} is not a result folder: it has no run.json")
        try:
            return Run(**read_versioned(self.path / "run.json", FORMAT_VERSION))
        except TypeError:
            raise InputError(f"{self.path / 'run.json'} is damaged") from None

    def layout(self) -> str | None:
        """That of any results that are here."""
        return self.read_run().identity.get("layout") if self.exists() else None

    def write_run(self, run: Run) -> None:
        write_versioned(self.path / "run.json", FORMAT_VERSION, asdict(run), indent=1)

    def results(self) -> Iterable[Result]:
        paths = matching(self.path / "scores", "*/*.json")
        # A run has hundreds of files, and in a bucket each costs a round trip.
        step = 16 if is_remote(self.path) else 1
        with ThreadPoolExecutor(step) as pool:
            for start in range(0, len(paths), step):
                yield from pool.map(_read_result, paths[start : start + step])

    def add(self, name: str, result: Result) -> None:
        """`name` is the seqio task's."""
        file = "-".join(map(str, result.cell[2:]))
        path = self.path / "scores" / quote_url(name, safe="") / f"{file}.json"
        write_versioned(path, FORMAT_VERSION, result._asdict() | {"cell": result.cell._asdict()})

    def write_table(self, model: str, lines: Iterable[Sequence[Any]]) -> None:
        """Each line is a cell's fields, then scored, skipped and accuracy."""
        with (
            replacing(self.path / "results.csv") as temporary,
            temporary.open("w", encoding="utf-8", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(COLUMNS)
            writer.writerows(map(defused, [model, *line]) for line in sorted(map(tuple, lines)))


def _read_result(path: Path) -> Result:
    remedy = "delete it and evaluate again"
    content = read_versioned(path, FORMAT_VERSION, remedy)
    try:
        result = Result(Cell(**content.pop("cell")), **content)
    except (TypeError, KeyError):
        raise InputError(f"{path} is damaged; {remedy}") from None
    try:
        sound = len(result.correct) == len(np.array(result.rows, np.int32)) > 0
    except (ValueError, TypeError, AttributeError):
        sound = False
    if not sound:
        task, template = result.cell[:2]
        raise InputError(f"{path}: the scores of {task}, {template} are damaged; {remedy}")
    return result
