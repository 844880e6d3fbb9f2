"""Reads and writes Parquet, a few rows at a time."""

import datetime
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from fidicl_jax.data.tables.cells import as_text
from fidicl_jax.data.tables.columns import ColumnRoles, unique_names
from fidicl_jax.data.tables.file import TableFile
from fidicl_jax.data.tables.source import ReadOptions, Row, TableSource, check_row_size
from fidicl_jax.errors import InputError, quote

_SUFFIXES = (".parquet", ".parq", ".pq", "")
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_READ_ROWS = 64
_GROUP_ROWS = 8192
_GROUP_CHARACTERS = 4_000_000
_TYPES = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    datetime.date: pa.date32(),
    datetime.datetime: pa.timestamp("us"),
}
_TEXTS = pa.list_(pa.string())


def open_parquet(file: TableFile, roles: ColumnRoles, options: ReadOptions) -> TableSource:
    notes: dict[str, str] = {}
    parts = _parts(file, notes) if file.path.is_dir() else {file: {}}
    schemas = list(map(_schema, parts))
    schema = schemas[0]
    if any(other != schema for other in schemas):
        try:
            schema = pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise InputError(f"{file}: its files do not agree ({quote(str(error), 120)})") from None
    for key in dict.fromkeys(key for partition in parts.values() for key in partition):
        if key not in schema.names:
            schema = schema.append(pa.field(key, pa.string()))

    def rows() -> Iterator[Row]:
        for part, partition in parts.items():
            number = 0
            with _reading(part) as reader:
                names = unique_names(reader.schema_arrow.names)
                for batch in reader.iter_batches(_READ_ROWS, use_threads=False):
                    columns = [_values(column) for column in batch.columns]
                    for cells in zip(*columns, strict=True):
                        number += 1
                        values = dict(zip(names, cells, strict=True))
                        yield Row(f"{part}, row {number}", partition | values)

    return TableSource(rows, schema.names, schema, notes)


def _parts(folder: TableFile, notes: dict[str, str]) -> dict[TableFile, dict[str, str | None]]:
    """Returns a folder's files in order, with the cells that subfolders name (`year=2024`)."""
    if any((folder.path / log).exists() for log in ("_delta_log", ".hoodie")):
        raise InputError(
            f"{folder}: a Delta or Hudi table, whose files hold deleted rows too; "
            "export it as plain Parquet"
        )
    parts: dict[TableFile, dict[str, str | None]] = {}
    for path in sorted(folder.path.rglob("*"), key=_natural_order):
        *above, name = path.relative_to(folder.path).parts
        hidden = any(part[0] in "._" and "=" not in part for part in [*above, name])
        if hidden or path.is_dir():  # such as Spark's _SUCCESS and .crc files
            continue
        if path.suffix.lower() not in _SUFFIXES:
            notes.setdefault("other", f"{folder}: only Parquet files are read, so not {name}")
            continue
        pairs = (map(unquote, part.split("=", 1)) for part in above if "=" in part)
        partition = {key: None if value == _NO_PARTITION else value for key, value in pairs}
        parts[TableFile(str(path), path, "parquet")] = partition
    if not parts:
        raise InputError(f"{folder}: a folder with no Parquet files; name one file in it")
    return parts


def _natural_order(path: Path) -> list[Any]:
    """Returns a sort key that puts Dask's part.10 after its part.9."""
    pieces = re.split(r"(\d+)", str(path))
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def _schema(file: TableFile) -> pa.Schema:
    with _reading(file) as reader:
        for group in map(reader.metadata.row_group, range(reader.num_row_groups)):
            # The footer gives only the mean size, in bytes, of which a character takes up to four.
            check_row_size(str(file), group.total_byte_size // max(group.num_rows, 1) // 4)
        return reader.schema_arrow


@contextmanager
def _reading(file: TableFile) -> Iterator[pq.ParquetFile]:
    try:
        # Without a buffer, or with prefetching, a whole row group is read at once.
        with (
            file.open() as stream,
            pq.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False) as reader,
        ):
            yield reader
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"{file}: not a readable Parquet file ({quote(str(error), 120)})"
        ) from None


def _values(column: pa.Array) -> list[Any]:
    return column.cast(_lossless_type(column.type)).to_pylist()


def _lossless_type(kind: pa.DataType) -> pa.DataType:
    """Returns the type in which a column passes through Python values and back unharmed."""
    if pa.types.is_dictionary(kind):
        return kind.value_type
    if getattr(kind, "unit", None) == "ns":  # Python's times stop at microseconds
        return pa.string() if pa.types.is_timestamp(kind) else pa.int64()
    return kind


def infer_types(width: int, rows: Iterator[Sequence[Any]]) -> list[pa.DataType]:
    """Returns for each column a type that holds all of its values exactly, or else text."""
    kinds: list[set[Any]] = [set() for _ in range(width)]
    for cells in rows:
        for seen, cell in zip(kinds, cells, strict=True):
            seen.add(_kind(cell))
    return [_common_type(seen - {type(None)}) for seen in kinds]


def _kind(cell: Any) -> Any:
    if type(cell) is int and abs(cell) > 2**53:  # too long for a float
        return "long" if -(2**63) <= cell < 2**63 else str
    if type(cell) is list and all(isinstance(item, str) for item in cell):
        return "texts"
    return type(cell)


def _common_type(kinds: set[Any]) -> pa.DataType:
    if kinds == {int, float}:
        return pa.float64()
    if kinds and kinds <= {int, "long"}:
        return pa.int64()
    if kinds == {"texts"}:
        return _TEXTS
    return _TYPES.get(next(iter(kinds)), pa.string()) if len(kinds) == 1 else pa.string()


@contextmanager
def write_parquet(path: Path, schema: pa.Schema) -> Iterator[Callable[[Sequence[Any]], object]]:
    """Yields a function that takes one row's cells. Row groups are bounded in size."""
    pending: list[Sequence[Any]] = []
    size = 0

    def flush() -> None:
        nonlocal size
        if pending:
            arrays = list(map(_array, zip(*pending, strict=True), schema.types))
            writer.write_batch(pa.RecordBatch.from_arrays(arrays, schema=schema))
        pending.clear()
        size = 0

    def write(cells: Sequence[Any]) -> None:
        nonlocal size
        pending.append(cells)
        size += len(str(cells))
        if len(pending) >= _GROUP_ROWS or size >= _GROUP_CHARACTERS:
            flush()

    with path.open("wb") as stream, pq.ParquetWriter(stream, schema) as writer:
        yield write
        flush()


def _array(cells: Sequence[Any], kind: pa.DataType) -> pa.Array:
    if kind == pa.string():
        cells = [None if cell is None else as_text(cell) for cell in cells]
    return pa.array(cells, _lossless_type(kind)).cast(kind)
