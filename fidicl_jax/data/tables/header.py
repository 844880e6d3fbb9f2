"""Finds the header: the first row with the wanted names that is not data of a table above it."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from fidicl_jax.data.tables.columns import ColumnRoles, name_key

HEADER_SEARCH_ROWS = 100
_NO_HEADER_HINT = ". If the file has no header, pass --columns (--query-columns for queries alone)"
NUMBER = re.compile(r"[-+]?\d[\d.,:/ T-]*")  # or a date
_CAPTION = re.compile(r"\b\d|:( |$)")  # "Exported:", "March 2024"
_ID = re.compile(r"(.*_)?id|index|no\.?|#")


class HeaderCandidate(NamedTuple):
    """A non-empty row near the top. A quoted cell may span several lines."""

    start: int
    stop: int
    names: list[str]


class Header(NamedTuple):
    reading: int  # the index of the separator that found it
    row: HeaderCandidate
    matched: int  # the number of wanted roles that it names
    hint: str  # ends the message for a missing column


def find_header(roles: ColumnRoles, readings: Sequence[Sequence[HeaderCandidate]]) -> Header:
    """Returns the header or, if no row can be one, the nearest miss, for the error message.

    `readings` holds the same lines split at each possible separator. At least one has a row.
    """
    counted = [
        (reading, row, *roles.count(row.names))
        for reading, rows in enumerate(readings)
        for row in rows
    ]

    def rank(entry: tuple[int, HeaderCandidate, int, int]) -> tuple[int, ...]:
        _, row, wanted, optional = entry
        # For the message: among rows with none of the names, several single words beat a title.
        words = bool(roles.wanted) and not wanted and sum(map(str.isidentifier, row.names)) > 1
        return -wanted, -(words and title), row.start, -optional, -len(row.names)

    title = all(_width(rows[0]) == 1 for rows in readings if rows)
    counted.sort(key=rank)
    hint = _NO_HEADER_HINT
    for reading, row, wanted, optional in counted:
        sure = wanted + optional > 1
        if not any(
            _is_data(rows, row.start, sure, own=index == reading)
            for index, rows in enumerate(readings)
        ):
            break
        if wanted == len(roles.wanted):
            hint = ". If the header is a later row, delete the rows above it"
    return Header(reading, row, wanted, hint)


def _is_data(rows: Sequence[HeaderCandidate], line: int, sure: bool, *, own: bool) -> bool:
    """Whether the row at `line` is data of a table above it, and so cannot be the header.

    Narrower rows above it count as a title. `sure` says that the row holds two of the accepted
    names, and `own` that `rows` is the reading in which it holds them.
    """
    index = bisect_right(rows, line, key=lambda row: row.start) - 1
    if index < 1 or line >= rows[index].stop:
        return False
    above, row, below = rows[:index], rows[index], rows[index + 1 :]
    if len(row.names) == 1 and not own:
        return False
    if own and _names_ids(row, below):
        return False
    rivals = [other for other in above if _width(other) >= _width(row)]
    if own and rivals and any(map(NUMBER.fullmatch, row.names)):
        return True
    if sure or not any(_could_head(other, row) for other in rivals):
        return False
    # An empty line sets notes apart from the table, unless every row is followed by one.
    apart = above[-1].stop < row.start and all(other.start == row.stop for other in below[:1])
    return not apart or any(_shares_value(row, other) for other in below)


def _names_ids(row: HeaderCandidate, below: Sequence[HeaderCandidate]) -> bool:
    """Whether `row` has a name such as `id` over a column of numbers, as only a header would."""
    return bool(below) and any(
        _ID.fullmatch(name_key(name))
        and all(NUMBER.fullmatch("".join(other.names[column : column + 1])) for other in below)
        for column, name in enumerate(row.names)
    )


def _width(row: HeaderCandidate) -> int:
    filled = sum(map(bool, row.names))
    return filled + (filled > 1 and not row.names[0])  # pandas gives its index no name


def _could_head(above: HeaderCandidate, row: HeaderCandidate) -> bool:
    """Whether `above` looks like the column names of `row`, and not like a title."""
    names = list(filter(None, above.names))
    if len(above.names) != len(row.names) or any(map(_CAPTION.search, names)):
        return False
    # Over a single column, only its being one word tells a name from a title.
    return len(names) > 1 or (
        names[0].isidentifier() and bool(row.names[above.names.index(names[0])])
    )


def _shares_value(row: HeaderCandidate, other: HeaderCandidate) -> bool:
    """Whether some cells are equal but not all of them, which would be a repeated header."""
    pairs = zip(row.names, other.names, strict=False)
    return len({name_key(ours) == name_key(theirs) for ours, theirs in pairs if ours}) > 1
