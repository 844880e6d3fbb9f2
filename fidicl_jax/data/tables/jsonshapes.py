"""Finds the rows in one JSON object that holds a whole table, as pandas' `to_json` writes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fidicl_jax.data.tables.columns import ColumnRoles, listing, unique_names
from fidicl_jax.errors import InputError, quote

_Rows = Iterable[dict[str, Any]]
_REMEDY = "save an array of rows (orient='records' in pandas)"


def object_rows(
    name: str, whole: dict[str, Any], roles: ColumnRoles, notes: dict[str, str], *, document: bool
) -> _Rows | None:
    """Returns the rows in a file's only object, or None if it is itself a row.

    `document` says that the file's name ends in .json. In JSON Lines a lone object is likely to
    be a row, so there it counts as a table only in the shapes that pandas writes.
    """
    parts = list(whole.values())
    if not parts:
        return None
    outer = roles.count(list(whole))[0]
    data, columns = whole.get("data"), whole.get("columns")
    if isinstance(data, list) and not outer:
        if isinstance(columns, list):
            return _split(name, columns, data, whole.get("index"))
        if isinstance(whole.get("schema"), dict):
            return data
    if all(isinstance(part, dict) for part in parts):
        inner = list(dict.fromkeys(key for part in parts for key in part))
        by_column, by_row = _numbered(inner), _numbered(whole)
        if document and not (by_column or by_row):
            by_column, by_row = outer > 0, roles.count(inner)[0] > 0
        if by_column and not by_row:
            rows: dict[str, dict[str, Any]] = {key: {} for key in inner}
            for column, cells in whole.items():
                for key, cell in cells.items():
                    rows[key][column] = cell
            return _indexed(inner, rows.values())
        if by_row and not by_column:
            return _indexed(list(whole), parts)
        if document and roles.wanted:
            raise InputError(
                f"{name}: cannot tell whether its columns are {listing(list(whole), 4)} or "
                f"{listing(inner, 4)}; name the one to read with --text-column, or {_REMEDY}"
            )
    if not document:
        return None
    lists = [
        key
        for key, part in whole.items()
        if isinstance(part, list) and part and all(isinstance(item, dict) for item in part)
    ]
    if lists and roles.wanted and not outer:
        if len(lists) > 1:
            raise InputError(f"{name}: {listing(lists)} each hold rows; save one of them alone")
        if len(whole) > 1:
            notes["part"] = f"{name}: read the rows under {quote(lists[0])}, and no other key"
        return whole[lists[0]]
    if all(isinstance(part, list) for part in parts):
        if len(set(map(len, parts))) > 1:
            lengths = listing([f"{key}: {len(part)}" for key, part in whole.items()])
            raise InputError(f"{name}: its columns are lists of different lengths, {lengths}")
        return (dict(zip(whole, cells, strict=True)) for cells in zip(*parts, strict=True))
    return None


def _numbered(keys: Iterable[str]) -> bool:
    return all(key.isdecimal() for key in keys)


def _split(name: str, columns: list[Any], data: list[Any], index: Any) -> _Rows:
    """Returns the rows of pandas' `orient="split"`."""
    names = unique_names([str(column) for column in columns])
    for number, cells in enumerate(data, 1):
        if not isinstance(cells, list) or len(cells) != len(names):
            raise InputError(f"{name}, row {number}: not a list of {len(names)} cells")
    rows = (dict(zip(names, cells, strict=True)) for cells in data)
    return _indexed(index, rows) if isinstance(index, list) and len(index) == len(data) else rows


def _indexed(index: Sequence[Any], rows: _Rows) -> Iterator[dict[str, Any]]:
    """Yields the rows, with the index as their first column unless it is just 0, 1, 2..."""
    if all(str(key) == str(position) for position, key in enumerate(index)):
        yield from rows
        return
    rows = list(rows)
    [column] = unique_names(["index"], reserved={name for row in rows for name in row})
    yield from ({column: key} | row for key, row in zip(index, rows, strict=True))
