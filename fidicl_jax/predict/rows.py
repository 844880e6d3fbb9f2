"""Reads shots and queries from a user's table."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fidicl_jax.data.tables import ReadOptions, Row, Table, as_text, open_table
from fidicl_jax.data.tables.columns import name_key
from fidicl_jax.errors import InputError, quote
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.task import Item


@dataclass(frozen=True)
class RowReader:
    prompt: Prompt
    choices_column: str | None = None

    def like(self, support: Table) -> "RowReader":
        """For queries: the support's names first, and none that meant something else there."""

        def names(role: str, usual: Sequence[str]) -> Sequence[str]:
            present = set(map(name_key, support.columns))
            own = [support.found[role]] if role in support.found else []
            return [*own, *(name for name in usual if name not in present)] or usual

        text, label = names("text", Prompt.text_columns), names("label", Prompt.label_columns)
        return replace(self, prompt=replace(self.prompt, text_columns=text, label_columns=label))

    def open(self, path: Path, options: ReadOptions, *, labelled: bool, limit: int | None) -> Table:
        text, label = self.prompt.text_columns, self.prompt.label_columns
        wanted = {name: text if name == "text" else [name] for name in self.prompt.fields}
        optional: dict[str, Sequence[str]] = {"choices": [self.choices_column or "choices"]}
        (wanted if labelled else optional)["label"] = label
        if self.choices_column and not labelled:
            wanted["choices"] = optional.pop("choices")
        table = open_table(path, wanted, optional, options, limit)
        for name in self.prompt.fields:
            if table.found[name] == table.found.get("label"):
                raise InputError(f"the prompt reads the label column, {quote(name)}, as its input")
        return table

    def items(self, table: Table) -> Iterator[Item]:
        return (self.item(table, row) for row in table)

    def item(self, table: Table, row: Row) -> Item:
        cells = {role: row.values[column] for role, column in table.found.items()}
        return Item(
            row.where,
            self.prompt.read({name: cells[name] for name in self.prompt.fields}),
            _name(cells.get("label"), "label", row.where),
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
    return tuple(_name(choice, "choice", where) for choice in cell)


def _name(cell: Any, kind: str, where: str) -> str:
    if isinstance(cell, list | dict):
        raise InputError(f"{where}: a {kind} must be text or a number, not {quote(cell)}")
    return as_text(cell)
