"""Writes a table's rows with columns added, in the format that the output's suffix names."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from fidicl_jax.data.tables.cells import as_json, as_text
from fidicl_jax.data.tables.columns import unique_names
from fidicl_jax.data.tables.parquet import infer_types, write_parquet
from fidicl_jax.data.tables.table import Table
from fidicl_jax.errors import InputError, quote, warn
from fidicl_jax.io.atomic import check_writable, replacing

Columns = Mapping[str, pa.DataType]  # the columns that an output adds, with their Parquet types
_WriteCells = Callable[[Sequence[Any]], object]

_SUFFIXES = (".csv", ".jsonl", ".ndjson", ".parquet")
# Spreadsheets may trim leading space, and East Asian versions accept the full-width signs.
_FORMULA = re.compile(r"[\t\r]|[\s\0]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r" *[-+](\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)? *", re.ASCII)


def check_output(path: Path) -> None:
    """Raises now if a table could not be written to `path` later."""
    check_writable(path)
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path}: unknown format; the name must end in {', '.join(_SUFFIXES)}")


def prediction_columns(*, multi_label: bool = False) -> dict[str, pa.DataType]:
    """Returns the columns that a classifier adds: prediction, scores and probabilities."""
    by_choice = pa.map_(pa.string(), pa.float64())
    prediction = pa.list_(pa.string()) if multi_label else pa.string()
    return {"prediction": prediction, "scores": by_choice, "probabilities": by_choice}


@contextmanager
def write_with_columns(path: Path, table: Table, added: Columns) -> Iterator[Callable[..., object]]:
    """Yields `write(row, *cells)`, which takes a cell for each added column.

    The file appears only if the block succeeds.
    """
    check_output(path)
    names = unique_names(table.columns, reserved=added)
    for old, new in zip(table.columns, names, strict=True):
        if old != new:
            warn(f"{table.name}: its column {quote(old)} is written as {quote(new)}")
    names, suffix = [*names, *added], path.suffix.lower()
    with replacing(path) as temporary:
        if suffix == ".parquet":
            types = [*_column_types(table), *added.values()]
            writer = write_parquet(temporary, pa.schema(zip(names, types, strict=True)))
        else:
            writer = (_write_csv if suffix == ".csv" else _write_jsonl)(temporary, names)
        with writer as write_cells:
            yield lambda row, *cells: write_cells([*map(row.values.get, table.columns), *cells])


def defused(cell: Any) -> str:
    """Returns a cell's text, with an apostrophe first if a spreadsheet would run it."""
    text = as_text(cell)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def undefused(cell: Any) -> str:
    """Returns a cell's text, without an apostrophe that `defused` would have added."""
    text = as_text(cell)
    return text[1:] if text.startswith("'") and _FORMULA.match(text, 1) else text


@contextmanager
def _write_csv(path: Path, names: list[str]) -> Iterator[_WriteCells]:
    # Excel reads a CSV as UTF-8 only if it starts with a byte-order mark.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(defused, names))
        yield lambda cells: writer.writerow(map(defused, cells))


@contextmanager
def _write_jsonl(path: Path, names: list[str]) -> Iterator[_WriteCells]:
    with path.open("w", encoding="utf-8", newline="") as file:
        yield lambda cells: file.write(as_json(dict(zip(names, cells, strict=True))) + "\n")


def _column_types(table: Table) -> list[pa.DataType]:
    if (schema := table.source.schema) is not None:
        types = dict(zip(unique_names(table.source.header), schema.types, strict=True))
        return [types[name] for name in table.columns]
    return infer_types(len(table.columns), (list(row.values.values()) for row in table.whole))
