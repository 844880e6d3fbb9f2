"""Reads shots and queries from a user's table."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fidicl_jax.data.tables import ReadOptions, Row, Table, as_text, open_table
from fidicl_jax.errors import InputError, quote
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.task import Item


@dataclass(frozen=True)
class RowReader:
    prompt: Prompt
    text_column: str | None = None
    label_column: str | None = None
    choices_column: str | None = None

    def open(self, path: Path, options: ReadOptions, *, labelled: bool, limit: int | None) -> Table:
        text = [self.text_column] if self.text_column else ["text", "input"]
        label = [self.label_column] if self.label_column else ["label", "target"]
        wanted = {name: text if name == "text" else [name] for name in self.prompt.fields}
        optional = {"choices": [self.choices_column or "choices"]}
        (wanted if labelled else optional)["label"] = label
        if self.choices_column and not labelled:
            wanted["choices"] = optional.pop("choices")
        table = open_table(path, wanted, optional, options, limit)
        for name in self.prompt.fields:
            if name == "label" or table.found[name] == table.found.get("label"):
                raise InputError(f"the prompt reads the label column, {quote(name)}, as its input")
        return table

    def items(self, table: Table) -> Iterator[Item]:
        return (self.item(table, row) for row in table)

    def item(self, table: Table, row: Row) -> Item:
        cells = {role: row.values[column] for role, column in table.found.items()}
        return Item(
            row.where,
            self.prompt.read({name: cells[name] for name in self.prompt.fields}),
            as_text(cells.get("label")),
            _choices(cells.get("choices"), row.where),
        )


def _choices(cell: Any, where: str) -> tuple[str, ...]:
    if not isinstance(cell, list):
        if not as_text(cell).strip():
            return ()
        try:
            parsed = json.loads(cell)
        except (TypeError, ValueError, RecursionError):
            parsed = None
        if not isinstance(parsed, list):
            raise InputError(f'{where}: choices must be a list like ["a", "b"], not {quote(cell)}')
        cell = parsed
    return tuple(map(as_text, cell))
