"""Reads Excel 97-2003 workbooks with xlrd, which knows their number formats."""

import datetime
import io
from collections.abc import Iterator
from typing import Any

import xlrd

from fidicl_jax.data.tables.numberformats import padded, zero_pattern
from fidicl_jax.data.tables.source import Cells, Sheet


def xls_sheets(data: bytes) -> list[Sheet]:
    book = xlrd.open_workbook(
        file_contents=data, formatting_info=True, ragged_rows=True, logfile=io.StringIO()
    )
    patterns = {key: zero_pattern(code.format_str or "") for key, code in book.format_map.items()}

    def value(cell: xlrd.sheet.Cell) -> Any:
        match cell.ctype:
            case xlrd.XL_CELL_ERROR:
                return ""
            case xlrd.XL_CELL_BOOLEAN:
                return bool(cell.value)
            case xlrd.XL_CELL_DATE:
                moment = xlrd.xldate_as_datetime(cell.value, book.datemode)
                if 0 <= cell.value < 1:
                    return moment.time()
                return moment.date() if moment.time() == datetime.time() else moment
            case xlrd.XL_CELL_NUMBER if cell.value >= 0 and float(cell.value).is_integer():
                if pattern := patterns.get(book.xf_list[cell.xf_index].format_key):
                    return padded(pattern, int(cell.value))
        return cell.value

    def rows(sheet: xlrd.sheet.Sheet) -> Iterator[Cells]:
        used = (sheet.row_values(index) for index in range(sheet.nrows))
        left = min((c for row in used for c, cell in enumerate(row) if cell != ""), default=0)
        for index, cells in enumerate(sheet.get_rows()):
            yield index, range(len(cells)), list(map(value, cells[left:]))

    return [Sheet(sheet.name, not sheet.visibility, rows(sheet)) for sheet in book.sheets()]
