"""Reads the sheets of xlsx and ods files with calamine, and works around two of its limits.

It knows no number formats, so the id 00123 would become 123. And it holds a sheet as one
rectangle, so a stray cell far from the table would take gigabytes and abort the process.
"""

import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from string import ascii_uppercase
from typing import IO, NamedTuple
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from python_calamine import CalamineWorkbook, SheetVisibleEnum

from fidicl_jax.data.tables.numberformats import padded, zero_pattern
from fidicl_jax.data.tables.source import Cells, Sheet
from fidicl_jax.errors import InputError, quote

MAX_EMPTY_CELLS = 10_000_000  # calamine takes 64 bytes for each
_SPARSE = 100_000  # empty cells from which an xlsx sheet is worth compacting
_LETTERS = [bytes(name) for n in (1, 2, 3) for name in product(ascii_uppercase.encode(), repeat=n)]
_COLUMNS = {letters: index for index, letters in enumerate(_LETTERS)}
# The address of an xlsx cell. It lies in a tag, and one that closes itself has no content.
_ADDRESS = re.compile(rb""" r=["']([A-Z]{1,3})(\d+)["'](?=[^<>]*(?<!/)>(?!</c>))""")
_WHOLE_NUMBER = re.compile(
    rb"""<c ([^>]*?\bs=["'](\d+)["'][^>]*)>((?:<f[^>]*/>|<f[^>]*>[^<]*</f>)?)<v>(\d+)</v>"""
)
_TYPE = re.compile(rb"""\bt=["'](\w+)["']""")
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class _Prepared(NamedTuple):
    """A workbook's bytes, and the original number of each row and column that is in them."""

    data: bytes
    rows: Sequence[int] = range(2**32)
    columns: Sequence[int] = range(2**32)


def zipped_sheets(name: str, data: bytes, notes: dict[str, str]) -> list[Sheet]:
    prepared = _Prepared(data)
    with zipfile.ZipFile(io.BytesIO(data)) as package:
        if "content.xml" in package.namelist():
            with package.open("content.xml") as content:
                _check_ods(name, content, notes)
        else:
            prepared = _prepare_xlsx(name, package) or prepared
    book = CalamineWorkbook.from_filelike(io.BytesIO(prepared.data))

    def rows(title: str) -> Iterator[Cells]:
        sheet = book.get_sheet_by_name(title)
        if sheet.start is not None:
            # Rows come from the top of the sheet, but cells from its first column in use.
            used = prepared.columns[sheet.start[1] :][: sheet.width]
            columns = [column - used[0] for column in used]
            for index, cells in enumerate(sheet.iter_rows()):
                if cells.count("") < len(cells):
                    yield prepared.rows[index], columns, cells

    return [
        Sheet(sheet.name, sheet.visible == SheetVisibleEnum.Visible, rows(sheet.name))
        for sheet in book.sheets_metadata
    ]


def _check_span(where: str, rows: int, columns: int, filled: int) -> None:
    if rows * columns - filled > MAX_EMPTY_CELLS:
        raise InputError(
            f"{where}: its cells are scattered over {rows:,} rows and {columns:,} columns, and a "
            f"sheet may hold at most {MAX_EMPTY_CELLS:,} empty ones; delete the stray cells "
            "(Ctrl+End finds the last), or save the sheet as CSV"
        )


def _check_ods(name: str, content: IO[bytes], notes: dict[str, str]) -> None:
    """Refuses a sheet that is too sparse, and notes numbers that will lose leading zeros."""
    row = height = width = filled = 0
    for _, element in ElementTree.iterparse(content):
        if element.tag == f"{_ODS}table-row":
            repeats = int(element.get(f"{_ODS}number-rows-repeated", 1))
            row, column = row + repeats, 0
            for cell in element:
                count = int(cell.get(f"{_ODS}number-columns-repeated", 1))
                column += count
                kinds = [kind for key, kind in cell.items() if key.endswith("value-type")]
                if kinds:
                    height, width, filled = row, max(width, column), filled + 1
                if "float" in kinds and re.match(r"0\d", shown := "".join(cell.itertext()).strip()):
                    notes.setdefault(
                        "zeros",
                        f"{name}: numbers shown like {quote(shown)} are read without their "
                        "leading zeros; to keep them, save the file as xlsx or CSV",
                    )
            element.clear()
        elif element.tag == f"{_ODS}table":
            sheet = quote(element.get(f"{_ODS}name"))
            _check_span(f"{name}, sheet {sheet}", height, width, filled)
            row = height = width = filled = 0


def _prepare_xlsx(name: str, package: zipfile.ZipFile) -> _Prepared | None:
    """Returns a copy with padded numbers as text and no empty rows or columns, if needed."""
    sheets = {
        part: _used(package, part)
        for part in package.namelist()
        if re.fullmatch(r"xl/worksheets/[^/]+\.xml", part, re.IGNORECASE)
    }
    patterns = _zero_patterns(package)
    sparse = any(
        max(rows, default=0) * (max(columns, default=0) + 1) > 4 * filled + _SPARSE
        for rows, columns, filled in sheets.values()
    )
    if not (sparse or patterns):
        return None
    all_rows = sorted({row - 1 for rows, _, _ in sheets.values() for row in rows})
    all_columns = sorted({column for _, columns, _ in sheets.values() for column in columns})
    new_row = {old + 1: new for new, old in enumerate(all_rows, 1)}
    new_column = {old: new for new, old in enumerate(all_columns)}
    for rows, columns, filled in sheets.values():
        if filled:
            _check_span(name, new_row[max(rows)], new_column[max(columns)] + 1, filled)

    def moved(match: re.Match[bytes]) -> bytes:
        column = _LETTERS[new_column[_COLUMNS[match[1]]]]
        return b' r="%b%d"' % (column, new_row[int(match[2])])

    copy = io.BytesIO()
    with zipfile.ZipFile(copy, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed:
        for part in package.namelist():
            with packed.open(part, "w", force_zip64=True) as target:
                for block in _blocks(package, part):
                    if part in sheets and patterns:
                        block = _WHOLE_NUMBER.sub(partial(_padded, patterns), block)
                    if part in sheets and sparse:
                        block = _ADDRESS.sub(moved, block)
                    target.write(block)
    data = copy.getvalue()
    return _Prepared(data, all_rows, all_columns) if sparse else _Prepared(data)


def _used(package: zipfile.ZipFile, part: str) -> tuple[set[int], set[int], int]:
    """Returns the rows (from 1) and columns that hold something, and the number of such cells."""
    rows: set[bytes] = set()
    columns: set[bytes] = set()
    filled = 0
    for block in _blocks(package, part):
        if found := _ADDRESS.findall(block):
            letters, numbers = zip(*found, strict=True)
            columns.update(letters)
            rows.update(numbers)
            filled += len(found)
    return set(map(int, rows)), {_COLUMNS[letters] for letters in columns}, filled


def _blocks(package: zipfile.ZipFile, part: str) -> Iterator[bytes]:
    """Yields a part's XML in blocks that never split a cell."""
    rest = b""
    with package.open(part) as stream:
        while block := stream.read(1 << 20):
            whole, mark, rest = (rest + block).rpartition(b"c>")
            yield whole + mark if mark else rest
            rest = rest if mark else b""
    yield rest


def _zero_patterns(package: zipfile.ZipFile) -> dict[bytes, str]:
    """Returns the pattern of each cell style that pads with zeros, by the style's number."""
    if "xl/styles.xml" not in package.namelist():
        return {}
    styles = ElementTree.fromstring(package.read("xl/styles.xml"))
    formats = {
        element.get("numFmtId"): zero_pattern(element.get("formatCode", ""))
        for element in styles.iterfind("{*}numFmts/{*}numFmt")
    }
    used = (formats.get(style.get("numFmtId")) for style in styles.iterfind("{*}cellXfs/{*}xf"))
    return {b"%d" % index: pattern for index, pattern in enumerate(used) if pattern}


def _padded(patterns: dict[bytes, str], cell: re.Match[bytes]) -> bytes:
    attributes, style, formula, number = cell.groups()
    if style not in patterns or _TYPE.findall(attributes) not in ([], [b"n"]):
        return cell[0]
    text = escape(padded(patterns[style], int(number))).encode()
    return b'<c t="str" %b>%b<v>%b</v>' % (_TYPE.sub(b"", attributes), formula, text)
