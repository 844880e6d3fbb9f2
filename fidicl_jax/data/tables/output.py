"""Writing each query's row with its prediction, in the format that the suffix names."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from fidicl_jax.data.tables.cells import as_json, as_text
from fidicl_jax.data.tables.columns import unique_names
from fidicl_jax.data.tables.parquet import infer_types, write_parquet
from fidicl_jax.data.tables.source import Row
from fidicl_jax.data.tables.table import Table
from fidicl_jax.errors import InputError, quote, warn
from fidicl_jax.io.atomic import check_writable, replacing

Numbers = Mapping[str, float] | None
_WriteCells = Callable[[Sequence[Any]], object]
Columns = Mapping[str, pa.DataType]  # the columns that an output adds, with their Parquet types

_NUMBERS = pa.map_(pa.string(), pa.float64())
_ADDED = {"prediction": pa.string(), "scores": _NUMBERS, "probabilities": _NUMBERS}
# Spreadsheets may trim leading space, and East Asian versions accept the full-width signs.
_FORMULA = re.compile(r"[\t\r]|[\s\0]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r" *[-+](\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)? *", re.ASCII)


def check_output(path: Path) -> None:
    """Fail now if predictions could not be written to `path` later."""
    check_writable(path)
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"{path}: unknown format; the name must end in {', '.join(_WRITERS)}")


def prediction_columns(*, multi_label: bool = False) -> dict[str, pa.DataType]:
    """Returns the columns that a classifier adds: prediction, scores and probabilities."""
    by_choice = pa.map_(pa.string(), pa.float64())
    prediction = pa.list_(pa.string()) if multi_label else pa.string()
    return {"prediction": prediction, "scores": by_choice, "probabilities": by_choice}


@contextmanager
def write_predictions(
    path: Path, table: Table, *, multi_label: bool = False, explained: bool = False
) -> Iterator[Callable[..., None]]:
    """Give `write(row, prediction, scores, probabilities)`. The file appears only on success.

    If `explained`, it also takes the explanation.
    """
    added = _ADDED | ({"prediction": pa.list_(pa.string())} if multi_label else {})
    added |= {"explanation": pa.string()} if explained else {}

    def write(
        row: Row, prediction: Any, scores: Numbers, probabilities: Numbers, *more: Any
    ) -> None:
        write_row(row, prediction, _floats(scores), _floats(probabilities), *more)

    with write_with_columns(path, table, added) as write_row:
        yield write


@contextmanager
def write_with_columns(path: Path, table: Table, added: Columns) -> Iterator[Callable[..., object]]:
    """Give `write(row, *cells)`, with a cell for each column that is added."""
    check_output(path)
    names = unique_names(table.columns, reserved=added)
    for old, new in zip(table.columns, names, strict=True):
        if old != new:
            warn(f"{table.path}: its column {quote(old)} is written as {quote(new)}")
    writer = _WRITERS[path.suffix.lower()]
    with (
        replacing(path) as temporary,
        writer(temporary, [*names, *added], table, added) as write_cells,
    ):
        yield lambda row, *cells: write_cells([*map(row.values.get, table.columns), *cells])


def _floats(numbers: Numbers) -> Numbers:
    return None if numbers is None else {key: float(value) for key, value in numbers.items()}


def defused(cell: Any) -> str:
    text = as_text(cell)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


@contextmanager
def _csv(path: Path, names: list[str], table: Table, added: Columns) -> Iterator[_WriteCells]:
    # Excel reads a CSV as UTF-8 only if it starts with a byte-order mark.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(defused, names))
        yield lambda cells: writer.writerow(map(defused, cells))


@contextmanager
def _jsonl(path: Path, names: list[str], table: Table, added: Columns) -> Iterator[_WriteCells]:
    with path.open("w", encoding="utf-8", newline="") as file:
        yield lambda cells: file.write(as_json(dict(zip(names, cells, strict=True))) + "\n")


def _parquet(
    path: Path, names: list[str], table: Table, added: Columns
) -> AbstractContextManager[_WriteCells]:
    if table.source.schema is not None:
        types = table.source.schema.types
    else:
        types = infer_types(len(table.columns), (list(row.values.values()) for row in table))
    return write_parquet(path, pa.schema(zip(names, [*types, *added.values()], strict=True)))


_WRITERS: dict[
    str, Callable[[Path, list[str], Table, Columns], AbstractContextManager[_WriteCells]]
] = {
    ".csv": _csv,
    ".jsonl": _jsonl,
    ".ndjson": _jsonl,
    ".parquet": _parquet,
}
