"""The types that every format's reader takes and returns, and the limits on a table's size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from fidicl_jax.errors import InputError

MAX_ROW_CHARACTERS = 10_000_000
MAX_COLUMNS = 16_384  # as in Excel


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The user's options for reading a file. A format ignores those that it has no use for."""

    encoding: str | None = None
    separator: str | None = None  # "tab" and "\\t" mean a tab
    columns: Sequence[str] | None = None  # names for a file with no header
    quoting: bool = True
    sheet: str | None = None
    format: str | None = None  # such as "jsonl" or "csv.gz", in place of the end of the name


class Row(NamedTuple):
    where: str  # for messages: "train.csv, line 12"
    values: dict[str, Any]


Cells = tuple[int, Sequence[int], list[Any]]  # a row's index, and its cells' columns and values


class Sheet(NamedTuple):
    name: str
    visible: bool
    rows: Iterator[Cells]  # lazy, so that a sheet that is not wanted costs little


@dataclass(frozen=True)
class TableSource:
    """An opened file. Each call of `rows` reads it from the start."""

    rows: Callable[[], Iterator[Row]]
    # Names as written, perhaps blank or repeated; rows are keyed by their `unique_names`.
    # Empty where each row names its own cells.
    header: Sequence[str] = ()
    schema: pa.Schema | None = None
    # The first warning of each kind, collected while reading and given once for all passes.
    notes: dict[str, str] = field(default_factory=dict)
    missing: Any = None  # the value of a cell that a row lacks


def check_row_size(where: str, characters: int) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise InputError(f"{where}: a row may hold at most {MAX_ROW_CHARACTERS:,} characters")


def check_width(where: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{where}: a table may have at most {MAX_COLUMNS:,} columns")
