"""Reads a workbook (xlsx, xlsm, xls or ods), from the sheet that holds the wanted columns."""

import zlib
from collections.abc import Iterator, Sequence
from struct import error as StructError
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from python_calamine import CalamineError
from xlrd import XLRDError, inspect_format
from xlrd.compdoc import CompDocError

from fidicl_jax.data.tables.cells import is_blank
from fidicl_jax.data.tables.columns import ColumnRoles, listing, name_key
from fidicl_jax.data.tables.file import TableFile
from fidicl_jax.data.tables.grid import GridRow, grid_source, headerless, title_note
from fidicl_jax.data.tables.header import HEADER_SEARCH_ROWS, HeaderCandidate, find_header
from fidicl_jax.data.tables.sheets import zipped_sheets
from fidicl_jax.data.tables.source import ReadOptions, Sheet, TableSource
from fidicl_jax.data.tables.xls import xls_sheets
from fidicl_jax.errors import InputError, quote

_Rows = dict[int, GridRow]  # the non-empty rows, by their number
_DAMAGED = (
    *(CalamineError, XLRDError, CompDocError, BadZipFile, zlib.error, ParseError, StructError),
    *(AssertionError, LookupError, OverflowError, RuntimeError, ValueError),  # from xlrd, zipfile
)


def open_workbook(file: TableFile, roles: ColumnRoles, options: ReadOptions) -> TableSource:
    notes: dict[str, str] = {}
    sheets = {name: rows for name, rows in _sheets(file, options.sheet, notes) if rows}
    if not sheets:
        raise InputError(f"{file}: no rows")
    if columns := options.columns:
        records = list(sheets[_only_sheet(file, list(sheets))].values())
        return grid_source(
            columns,
            lambda: headerless(columns, iter(records)),
            notes,
            "check --columns",
            sheet=True,
        )

    found = {name: find_header(roles, [_candidates(rows)]) for name, rows in sheets.items()}
    best = max(found, key=lambda name: (found[name].matched, len(sheets[name])))
    rows, header = sheets[best], found[best]
    record = rows[header.row.start]
    roles.locate(record.where, record.names, header.hint)
    _only_sheet(file, [name for name in sheets if found[name].matched == header.matched])
    above = list(rows).index(header.row.start)
    records = list(rows.values())[above + 1 :]
    names = record.names
    names += [""] * (max((len(row.cells) for row in records), default=0) - len(names))
    notes |= title_note(record, above)
    return grid_source(names, lambda: iter(records), notes, "name its column", sheet=True)


def _candidates(rows: _Rows) -> list[HeaderCandidate]:
    head = {number: rows[number].names for number in list(rows)[:HEADER_SEARCH_ROWS]}
    width = max(map(len, head.values()))
    return [
        HeaderCandidate(n, n + 1, names + [""] * (width - len(names))) for n, names in head.items()
    ]


def _only_sheet(file: TableFile, names: list[str]) -> str:
    if len(names) > 1:
        raise InputError(f"{file}: the sheets {listing(names)} all fit; choose one with --sheet")
    return names[0]


def _sheets(
    file: TableFile, chosen: str | None, notes: dict[str, str]
) -> Iterator[tuple[str, _Rows]]:
    """Yields the name and rows of the chosen sheet, or else of each visible one."""
    with file.open() as stream:
        data = stream.read()
    try:
        # Programs give either kind either name.
        old = bool(data) and inspect_format(content=data) == "xls"
        sheets = xls_sheets(data) if old else zipped_sheets(str(file), data, notes)
        wanted = [sheet for sheet in sheets if sheet.visible]
        if chosen is not None:
            wanted = [sheet for sheet in sheets if sheet.name == chosen] or [
                sheet for sheet in sheets if name_key(sheet.name) == name_key(chosen)
            ]
            if not wanted:
                found = listing([sheet.name for sheet in sheets])
                raise InputError(f"{file}: no sheet {quote(chosen)}; found {found}")
        for sheet in wanted:
            yield sheet.name, _rows(file, sheet)
    except InputError:
        raise
    except _DAMAGED as error:
        raise InputError(
            f"{file}: not a readable {file.format} file ({quote(str(error), 120)}); "
            "it may be damaged or have a password"
        ) from None


def _rows(file: TableFile, sheet: Sheet) -> _Rows:
    """Returns a sheet's non-empty rows, without their trailing blank cells."""
    where, rows = f"{file}, sheet {quote(sheet.name)}", {}
    for index, columns, cells in sheet.rows:
        while cells and is_blank(cells[-1]):
            cells.pop()
        if cells:
            rows[index + 1] = GridRow(f"{where}, row {index + 1}", _placed(cells, columns))
    return rows


def _placed(cells: list[Any], columns: Sequence[int]) -> list[Any]:
    row: list[Any] = [""] * (columns[len(cells) - 1] + 1)
    for column, cell in zip(columns, cells, strict=False):
        # Excel stores every number as a float, but the user typed 1, not 1.0.
        whole = isinstance(cell, float) and cell.is_integer() and abs(cell) <= 2**53
        row[column] = int(cell) if whole else cell
    return row
