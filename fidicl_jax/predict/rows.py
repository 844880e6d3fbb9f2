"""Reads shots and queries from a user's table."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from fidicl_jax.data.labels import flag_classes, flagged, name_of, one_label, split_labels
from fidicl_jax.data.tables import ReadOptions, Row, Table, as_text, open_table
from fidicl_jax.data.tables.columns import name_key
from fidicl_jax.errors import InputError, quote
from fidicl_jax.fusion.planner import MAX_CHOICES, MAX_SHOTS
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.task import Item, check_shot_count, labelled
from fidicl_jax.predict.vectors import read_vector

_VECTOR = "embedding vector"  # a role that no template's variable can be named
GUESSED_LABELS = "guessed_labels"  # marks a sheet from `suggest`, with several labels a row


class LabelledRows(NamedTuple):
    """The labelled rows of a file."""

    source: str  # the file's name, for messages
    shots: dict[int, Item]  # by their number among the rows
    classes: Sequence[str]  # as given or, for labels of zeros and ones, by position


@dataclass(frozen=True)
class RowReader:
    """Opens a table with the columns that `prompt` needs, and turns its rows into items."""

    prompt: Prompt
    choices_column: str | None = None
    multi_label: bool = False
    # These are not in the `repr`, which a run that generates answers is resumed by.
    verbatim: bool = field(default=False, repr=False)  # a label is a free-text answer
    flags: Sequence[str] = field(default=(), repr=False)  # classes, if labels are zeros and ones
    # Even beside an embedding column. With None, queries need it if the support has it.
    needs_text: bool | None = field(default=None, repr=False)

    def _for_queries(self, support: Table) -> "RowReader":
        """Prefers the support's column names, and drops names that meant something else there."""

        def names(role: str, usual: Sequence[str]) -> Sequence[str]:
            present = set(map(name_key, support.columns))
            own = [support.found[role]] if role in support.found else []
            return [*own, *(name for name in usual if name not in present)] or usual

        text, label = names("text", Prompt.text_columns), names("label", Prompt.label_columns)
        prompt = replace(self.prompt, text_columns=text, label_columns=label)
        needs_text = self.needs_text if self.needs_text is not None else "text" in support.found
        return replace(self, prompt=prompt, needs_text=needs_text)

    def open(
        self, path: Path, options: ReadOptions, *, labelled: bool, limit: int | None = None
    ) -> Table:
        """Opens and checks a file. It must have a label column if it is `labelled`."""
        text, label = self.prompt.text_columns, self.prompt.label_columns
        wanted = {name: text if name == "text" else [name] for name in self.prompt.fields}
        optional: dict[str, Sequence[str]] = {"choices": [self.choices_column or "choices"]}
        (wanted if labelled else optional)["label"] = label
        if self.prompt.embedding_column:
            wanted[_VECTOR] = [self.prompt.embedding_column]
            if self.prompt.template is None and not self.needs_text:
                optional["text"] = wanted.pop("text")
        if self.choices_column and not labelled:
            wanted["choices"] = optional.pop("choices")
        table = open_table(path, wanted, optional, options, limit)
        for name in self.prompt.fields:
            if name in table.found and table.found[name] == table.found.get("label"):
                raise InputError(f"the prompt reads the label column, {quote(name)}, as its input")
        if "text" in table.found:
            unused = [name for name in table.columns if name not in table.found.values()]
            self.prompt.warn_of_second_text(table.name, table.found["text"], unused)
        return table

    def for_labels(self, table: Table, classes: Sequence[str]) -> "RowReader":
        """Returns a reader that knows whether `table` gives a 0 or 1 for each of `classes`."""
        if not (self.multi_label and "label" in table.found):
            return self
        rows = ((item.where, item.labels) for item in replace(self, flags=()).items(table.whole))
        return replace(self, flags=tuple(map(str, flag_classes(rows, classes))))

    def support(
        self, path: Path, options: ReadOptions, classes: Sequence[str]
    ) -> tuple[LabelledRows, "RowReader"]:
        """Reads a file's labelled rows, and returns them with a reader for the queries.

        Any number of unlabelled rows may lie among them.
        """
        table = self.open(path, options, labelled=True, limit=MAX_SHOTS + 1)
        if len(table) > MAX_SHOTS:
            # Before reading on, so that a large file with every row labelled is refused at once.
            first = self.for_labels(table, classes)._shots(table)
            check_shot_count(sum(shot is not None for shot in first), table.name)
            table = self.open(path, options, labelled=True, limit=None)
        reader = self.for_labels(table, classes)
        shots = labelled(reader._shots(table), table.name)
        return LabelledRows(table.name, shots, reader.flags or classes), self._for_queries(table)

    def _shots(self, table: Table) -> Iterator[Item | None]:
        for row in table:
            item = self.item(table, row)
            yield item if self.is_labelled(table, row, item) else None

    def is_labelled(self, table: Table, row: Row, item: Item) -> bool:
        if not (self.multi_label and "label" in table.found):
            return bool(item.label.strip())
        # An empty cell says that no class applies, unless [] or a row of zeros would say that.
        cell = row.values[table.found["label"]]
        if self.flags:
            return bool(split_labels(cell, row.where))
        return GUESSED_LABELS not in table.columns or bool(as_text(cell).strip())

    def items(self, table: Table) -> Iterator[Item]:
        return (self.item(table, row) for row in table)

    def item(self, table: Table, row: Row) -> Item:
        cells = {role: row.values[column] for role, column in table.found.items()}
        fields = self.prompt.read({name: cells.get(name) for name in self.prompt.fields}, row.where)
        vector = read_vector(cells[_VECTOR], row.where) if _VECTOR in cells else None
        choices = _choices(cells.get("choices"), row.where)
        item = Item(row.where, fields, choices=choices, vector=vector)
        cell = cells.get("label")
        if self.multi_label:
            labels = split_labels(cell, row.where)
            return item._replace(
                labels=tuple(flagged(labels, self.flags)) if self.flags else labels
            )
        verbatim = self.verbatim or cell in item.choices
        return item._replace(label=one_label(cell, row.where, verbatim=verbatim))


def read_descriptions(path: Path, encoding: str | None) -> dict[str, str]:
    """Reads each label's description from a file with those two columns."""
    wanted = {"label": Prompt.label_columns, "description": ["description"]}
    table = open_table(path, wanted, {}, ReadOptions(encoding=encoding), MAX_CHOICES + 1)
    found: dict[str, str] = {}
    for row in table:
        label, words = (name_of(row.values[table.found[role]], role, row.where) for role in wanted)
        if found.setdefault(label, words) != words:
            raise InputError(f"{row.where}: {quote(label)} has a description already")
    return found


def _choices(cell: Any, where: str) -> tuple[str, ...]:
    """Reads a row's own choices from a list, or from its JSON. An empty cell has none."""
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
    return tuple(name_of(choice, "choice", where) for choice in cell)
