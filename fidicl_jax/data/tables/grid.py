"""Turns the rows of cells in a delimited file or a sheet into rows with named cells."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from fidicl_jax.data.tables.cells import as_text, is_blank
from fidicl_jax.data.tables.columns import listing, name_key, unique_names
from fidicl_jax.data.tables.header import NUMBER
from fidicl_jax.data.tables.source import Row, TableSource
from fidicl_jax.errors import InputError, quote


class GridRow(NamedTuple):
    """A row's cells by position, before the header names them."""

    where: str
    cells: Sequence[Any]

    @property
    def names(self) -> list[str]:
        return [as_text(cell).strip() for cell in self.cells]


def grid_source(
    header: Sequence[str],
    records: Callable[[], Iterator[GridRow]],
    notes: dict[str, str],
    surplus_remedy: str,
    *,
    sheet: bool = False,
) -> TableSource:
    """Names the cells of `records`, which yields neither the header nor empty rows.

    In a `sheet`, a short row is no sign of damage: its empty cells are just not stored.
    """
    names = unique_names(header)
    keys = [name_key(name) for name in header]
    width = len(header)
    named = max((index + 1 for index, name in enumerate(header) if name), default=0)

    # Looking for one word of the header first spares most rows the whole comparison.
    word = keys[0].partition("_")[0] if keys else ""

    def rows() -> Iterator[Row]:
        for where, cells in records():
            # EpisodeGroup files repeat their header. In a single column that could as well be data.
            if (
                named > 1
                and word in str(cells[0]).casefold()
                and all(name_key(c) == key for c, key in zip([*cells, ""], keys, strict=False))
            ):
                notes.setdefault("repeat", f"{where}: skipped a row that repeats the column names")
                continue
            for index, cell in enumerate(cells[named:], named):
                if is_blank(cell):
                    continue
                if index >= width:
                    raise InputError(
                        f"{where}: {quote(cell)} lies past the last of {width} columns; "
                        f"{surplus_remedy}"
                    )
                notes.setdefault(
                    "unnamed", f"{where}: {quote(cell)} is under no name; kept as {names[index]}"
                )
            if len(cells) < named and not sheet:
                notes.setdefault(
                    "short",
                    f"{where}: only {len(cells)} of {named} cells; missing cells are read as empty",
                )
            yield Row(where, dict(zip(names, cells, strict=False)))

    return TableSource(rows, header, notes=notes, missing="")


def headerless(columns: Sequence[str], records: Iterator[GridRow]) -> Iterator[GridRow]:
    """Yields the rows of a file whose column names were given, without any header it has."""
    keys = [name_key(name) for name in columns]
    for first in islice(records, 1):
        own = [name_key(cell) for cell in first.cells]
        named = any(key in keys for key in own if key)
        if not named or (own != keys and any(map(NUMBER.fullmatch, first.names))):
            yield first
        elif own != keys:
            raise InputError(
                f"{first.where}: {listing(first.names)} looks like a header; "
                "--columns is for files without one"
            )
    yield from records


def title_note(header: GridRow, above: int) -> dict[str, str]:
    """Returns a warning that rows above the header, usually a title, were left out."""
    note = f"{header.where}: taken as the header; skipped {above} non-empty row(s) above it"
    return {"title": note} if above else {}
