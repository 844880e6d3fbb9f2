"""Opens a table, with one pass that finds every fault before any model time is spent."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from fidicl_jax.data.tables.cells import is_blank
from fidicl_jax.data.tables.columns import ColumnRoles, unique_names
from fidicl_jax.data.tables.delimited import open_delimited
from fidicl_jax.data.tables.file import COMPRESSIONS, TableFile, find_file
from fidicl_jax.data.tables.jsonl import open_json
from fidicl_jax.data.tables.parquet import open_parquet
from fidicl_jax.data.tables.source import ReadOptions, Row, TableSource, check_row_size, check_width
from fidicl_jax.data.tables.workbook import open_workbook
from fidicl_jax.errors import InputError, quote, warn

_READERS = {
    **dict.fromkeys(["csv", "tsv", "txt"], open_delimited),
    **dict.fromkeys(["jsonl", "ndjson", "json"], open_json),
    "parquet": open_parquet,
    **dict.fromkeys(["xlsx", "xlsm", "xls", "ods"], open_workbook),
}
_DEFAULTS = ReadOptions()
_NESTED = (list, dict)


@dataclass(frozen=True)
class Table:
    """A checked file. Each iteration streams its rows again, with a value for every column."""

    name: str  # for messages
    columns: tuple[str, ...]
    found: dict[str, str]  # role -> column
    length: int
    source: TableSource = field(repr=False)
    part: range | None = None  # the rows of a shard, among the file's `length`

    def __len__(self) -> int:
        return self.length if self.part is None else len(self.part)

    def __iter__(self) -> Iterator[Row]:
        missing, part = self.source.missing, range(self.length) if self.part is None else self.part
        for where, values in islice(self.source.rows(), part.start, part.stop):
            yield Row(where, {name: values.get(name, missing) for name in self.columns})

    @property
    def whole(self) -> "Table":
        """The table that this is a shard of, for what all shards must decide alike."""
        return replace(self, part=None)

    def without(self, column: str) -> "Table":
        return replace(self, columns=tuple(name for name in self.columns if name != column))

    def shard(self, number: int, count: int) -> "Table":
        """Returns one of `count` runs of consecutive rows, numbered from 1."""
        start, stop = (self.length * edge // count for edge in (number - 1, number))
        return replace(self, part=range(start, stop))


def open_table(
    path: Path,
    wanted: Mapping[str, Sequence[str]],
    optional: Mapping[str, Sequence[str]] = {},
    options: ReadOptions = _DEFAULTS,
    limit: int | None = None,
) -> Table:
    """Opens and checks a file, or its first `limit` rows. The path `-` is standard input.

    `wanted` and `optional` map a role to its accepted column names, in order of preference.
    """
    try:
        file = find_file(path, options.format)
        try:
            return _open(file, ColumnRoles(wanted, optional), options, limit)
        except InputError as error:
            raise file.misnamed() or error from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from None


def _open(file: TableFile, roles: ColumnRoles, options: ReadOptions, limit: int | None) -> Table:
    if file.format not in _READERS:
        raise InputError(
            f"{file}: unknown format; the end of its name, or --format, must be one of "
            f"{', '.join(_READERS)}, perhaps followed by one of {', '.join(COMPRESSIONS)}"
        )
    source = _READERS[file.format](file, roles, options)
    check_width(str(file), len(source.header))
    length, names, columns, nested = _survey(source, limit)
    if not length:
        raise InputError(f"{file}: no rows")
    positions = roles.locate(str(file), source.header or names)
    found = {role: names[position] for role, position in positions.items()}
    if found.get("text") in nested:
        where, cell = nested[found["text"]]
        raise InputError(
            f"{where}: the text is a list or an object, {quote(cell)}; "
            "give each text a row of its own, or name another column with --text-column"
        )
    for note in source.notes.values():
        warn(note)
    return Table(file.name, columns, found, length, source)


def _survey(
    source: TableSource, limit: int | None
) -> tuple[int, list[str], tuple[str, ...], dict[str, tuple[str, Any]]]:
    """Reads and checks every row.

    Returns:
        The number of rows; all column names; the names without the empty, nameless columns that
        trailing separators leave; and the first list or object in each column that has one.
    """
    names = dict.fromkeys(unique_names(source.header))
    unused = {name for name, written in zip(names, source.header, strict=True) if not written}
    nested: dict[str, tuple[str, Any]] = {}
    length = 0
    for where, values in islice(source.rows(), limit):
        length += 1
        size = 0
        for name, cell in values.items():
            if isinstance(cell, str):
                size += len(cell)
            elif isinstance(cell, _NESTED) and name not in nested:
                nested[name] = where, cell
        check_row_size(where, size)
        if not source.header:
            names |= dict.fromkeys(values)
            check_width(where, len(names))
        if unused:
            unused -= {name for name, cell in values.items() if not is_blank(cell)}
    return length, list(names), tuple(name for name in names if name not in unused), nested
