"""Reads CSV, TSV and their relatives, with the standard library's parser in strict mode."""

import csv
import importlib.util
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from fidicl_jax.data.tables.cells import is_blank
from fidicl_jax.data.tables.columns import ColumnRoles, listing
from fidicl_jax.data.tables.file import TableFile
from fidicl_jax.data.tables.grid import GridRow, grid_source, headerless, title_note
from fidicl_jax.data.tables.header import HEADER_SEARCH_ROWS, HeaderCandidate, find_header
from fidicl_jax.data.tables.lines import ENCODING_REMEDY, read_lines, text_encoding
from fidicl_jax.data.tables.source import (
    MAX_ROW_CHARACTERS,
    ReadOptions,
    TableSource,
    check_row_size,
    check_width,
)
from fidicl_jax.errors import InputError, quote

_HEAD_CHARACTERS = 1_000_000
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\r\n])\W*', re.IGNORECASE)  # Excel's convention
_NO_SEPARATOR = "\x1f"  # the csv module needs one, and text does not hold this one
_FENCE = "```"  # around a table pasted from Markdown
_QUOTE_REMEDY = "if quotes are plain text in this file, pass --no-quoting"


def _own_parser() -> Any:
    """Returns a private instance of the C module behind `csv`, which allows long cells.

    The limit on a cell's size belongs to the instance, so the rest of the process keeps its own.
    """
    spec: Any = importlib.util.find_spec("_csv")
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(MAX_ROW_CHARACTERS)
    return parser


_PARSER = _own_parser()


@dataclass(frozen=True)
class _Dialect:
    separator: str
    quoting: bool
    spaced: bool = False  # a space follows each separator

    def parse(self, lines: Iterable[str]) -> Iterator[list[str]]:
        return _PARSER.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=True,
        )

    def first(self, lines: Iterable[str]) -> list[str]:
        """Returns the first record, or no cells if this dialect cannot read it."""
        try:
            return next(self.parse(lines), [])
        except _PARSER.Error:
            return []

    def candidates(self, lines: Sequence[str], start: int) -> Iterator[HeaderCandidate]:
        """Yields the non-empty rows. It skips a bad line, such as a title with a stray quote."""
        while start < len(lines):
            rest = iter(lines[start:])
            names = [cell.strip() for cell in self.first(rest)]
            stop = len(lines) - len(list(rest)) if names else start + 1
            if any(names):
                yield HeaderCandidate(start, stop, names)
            start = stop


def open_delimited(file: TableFile, roles: ColumnRoles, options: ReadOptions) -> TableSource:
    """Finds the file's encoding, separator and header from its first lines."""
    notes: dict[str, str] = {}
    encoding = options.encoding or text_encoding(file, notes)
    head = _first_lines(file, encoding)
    if head and "\0" in head[0]:
        raise InputError(f"{file}: binary, or UTF-16 with no byte-order mark; {ENCODING_REMEDY}")

    declared = _SEPARATOR_LINE.fullmatch(head[0]) if head else None
    start = 1 if declared else 0
    stated = _stated_separator(options.separator) or (declared[1] if declared else None)
    tabbed = file.format != "csv"
    separators = stated or ("\t,;|" if tabbed else ",;\t|")
    dialects = [_Dialect(separator, options.quoting, spaced=True) for separator in separators]
    readings = [list(dialect.candidates(head, start)) for dialect in dialects]
    if not any(readings):
        raise InputError(f"{file}: no rows")

    if options.columns:
        header = list(options.columns)
        dialect = _dialect_for_columns(file, header, dialects, readings)
        dialect = replace(dialect, spaced=_is_spaced(dialect, head[start:]))
    else:
        found = find_header(roles, readings)
        start, dialect = found.row.start, dialects[found.reading]
        record = GridRow(f"{file}, line {start + 1}", found.row.names)
        check_width(record.where, len(record.cells))
        header = record.names
        hint = ", with --no-quoting if quotes are plain text" if dialect.separator == "\t" else ""
        roles.locate(record.where, header, found.hint + hint)
        above = sum(bool(line.strip(f"{separators} \r\n")) for line in head[bool(declared) : start])
        notes |= title_note(record, above)
        dialect = replace(dialect, spaced=_is_spaced(dialect, head[start : start + 1]))
    if len(header) == 1 and not stated:
        dialect = replace(dialect, separator="\t" if tabbed else _NO_SEPARATOR)

    fenced = head[0].startswith(_FENCE)

    def records() -> Iterator[GridRow]:
        found = _records(file, encoding, dialect, start, len(header), notes)
        if fenced:
            found = (record for record in found if not record.cells[0].startswith(_FENCE))
        return headerless(header, found) if options.columns else islice(found, 1, None)

    return grid_source(header, records, notes, f"quote cells that hold {dialect.separator!r}")


def _first_lines(file: TableFile, encoding: str) -> list[str]:
    """Returns the lines in which to look for the header, up to a limit on their total size."""
    head, size = [], 0
    for line in islice(read_lines(file, encoding), HEADER_SEARCH_ROWS):
        head.append(line)
        if (size := size + len(line)) > _HEAD_CHARACTERS:
            break
    return head


def _stated_separator(separator: str | None) -> str | None:
    if separator in ("tab", "\\t"):
        return "\t"
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise InputError(f"--separator must be one character or 'tab', not {quote(separator)}")
    return separator


def _dialect_for_columns(
    file: TableFile,
    columns: Sequence[str],
    dialects: list[_Dialect],
    readings: list[list[HeaderCandidate]],
) -> _Dialect:
    """Returns the dialect that most often gives a cell for each name, in a headerless file."""
    width = len(columns)
    if width == 1:
        return dialects[0]
    fitting = [
        dialect
        for dialect, rows in zip(dialects, readings, strict=True)
        for row in rows
        if len(row.names) >= width and not any(row.names[width:])
    ]
    if not fitting:
        raise InputError(
            f"{file}: its rows do not have the {width} columns {listing(columns)}; "
            "check --columns (--query-columns for queries alone) and --separator"
        )
    return max(fitting, key=fitting.count)


def _is_spaced(dialect: _Dialect, lines: Sequence[str]) -> bool:
    """Whether all these lines pad their cells. If not, leading spaces are part of the text."""
    bare = replace(dialect, spaced=False)
    return all(bare.first([line]) != dialect.first([line]) for line in lines if line.strip())


def _records(
    file: TableFile, encoding: str, dialect: _Dialect, start: int, width: int, notes: dict[str, str]
) -> Iterator[GridRow]:
    """Yields the non-empty records after the first `start` lines."""
    consumed: list[str] = []  # the lines of the record being parsed
    number, size = start + 1, 0

    def feed() -> Iterator[str]:
        nonlocal size
        for line in islice(read_lines(file, encoding), start, None):
            size += len(line)
            if size > MAX_ROW_CHARACTERS:
                check_row_size(f"{file}, line {number} (is a quote left open?)", size)
            consumed.append(line)
            yield line

    try:
        for cells in dialect.parse(feed()):
            where = f"{file}, line {number}"
            if dialect.separator == "\t" and len(consumed) > 1:
                # Many TSV writers never quote, so two stray quotes can pair up into a valid cell.
                problem = (
                    f"{where}: a quote joins {len(consumed)} lines into one row; {_QUOTE_REMEDY}"
                )
                if width == 1:
                    notes.setdefault("quote", problem)
                elif min(consumed[0].count("\t"), consumed[-1].count("\t")) >= width - 1:
                    raise InputError(f"{problem}; if not, save it as CSV")
            # In a single column, "" is how writers tell an empty text from an empty line.
            if not all(map(is_blank, cells)) or (width == 1 and '"' in consumed[0]):
                yield GridRow(where, cells)
            number, size = number + len(consumed), 0
            consumed.clear()
    except _PARSER.Error:
        raise InputError(
            f"{file}, line {number}: a quote is left open or followed by text; {_QUOTE_REMEDY}"
        ) from None
