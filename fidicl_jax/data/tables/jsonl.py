"""Reads JSON: an object a line, an array of objects, or one object that holds the table."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from fidicl_jax.data.tables.columns import ColumnRoles
from fidicl_jax.data.tables.file import TableFile
from fidicl_jax.data.tables.jsonshapes import object_rows
from fidicl_jax.data.tables.jsonstream import JsonStream
from fidicl_jax.data.tables.lines import open_text
from fidicl_jax.data.tables.source import ReadOptions, Row, TableSource
from fidicl_jax.errors import InputError, quote


def open_json(file: TableFile, roles: ColumnRoles, options: ReadOptions) -> TableSource:
    with file.open() as raw:
        # JSON is always Unicode, and its first bytes tell which form, so the rest can stream.
        encoding = options.encoding or json.detect_encoding(raw.read(4))
    document = file.format == "json"
    notes: dict[str, str] = {}

    def values(stream: JsonStream) -> Iterator[Row]:
        first = True
        while mark := stream.peek():
            where = stream.where
            if mark == "[":
                # Later arrays are further pages of objects, or else rows, whose items are cells.
                columns = options.columns if first else None
                yield from (_row(*item, columns) for item in stream.items())
            else:
                row = _row(where, stream.value(document=document and first))
                table = None
                if first and not stream.peek():
                    table = object_rows(str(file), row.values, roles, notes, document=document)
                if table is None:
                    yield row
                else:
                    yield from (_row(f"{file}, row {n}", cells) for n, cells in enumerate(table, 1))
            first = False

    def rows() -> Iterator[Row]:
        with open_text(file, encoding, newline=None) as text:
            yield from (row for row in values(JsonStream(str(file), text)) if row.values)

    return TableSource(rows, notes=notes)


def _row(where: str, value: Any, columns: Sequence[str] | None = None) -> Row:
    if isinstance(value, dict):
        return Row(where, value)
    if not columns:
        raise InputError(
            f"{where}: {quote(value)} is not a JSON object, so its columns have no names; if the "
            "file is one array of such rows, pass --columns (--query-columns for queries alone)"
        )
    cells = value if isinstance(value, list) else [value]
    if len(cells) != len(columns):
        raise InputError(f"{where}: {len(cells)} cell(s), but --columns names {len(columns)}")
    return Row(where, dict(zip(columns, cells, strict=True)))
