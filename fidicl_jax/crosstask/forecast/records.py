"""A table of experiments: each one's settings, and its score."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from fidicl_jax.data.tables import ReadOptions, Table, as_text, open_table
from fidicl_jax.data.tables.columns import name_key
from fidicl_jax.errors import InputError, quote, unknown, warn
from fidicl_jax.predict.task import label_key

MAX_RECORDS, MAX_COLUMNS = 1_000_000, 200
_SUMMARIES = ("total", "sum", "mean", "average")
Cells = Shaped[np.ndarray, " records"]  # of text


def number(text: str) -> float:
    """Parses a finite number, and returns NaN for any other text."""
    try:
        return value if math.isfinite(value := float(text)) else math.nan
    except ValueError:
        return math.nan


def _value(text: str) -> float | str:
    """Returns a number as a float, so that 5 and 5.0 are the same setting."""
    return text if math.isnan(value := number(text)) else value


def _one_spelling(cells: Cells) -> Cells:
    """Gives values that differ only in case or Unicode form the first one's spelling."""
    first: dict[str, str] = {}
    spelt = {cell: first.setdefault(label_key(cell), cell) for cell in dict.fromkeys(cells)}
    return np.array([spelt[cell] for cell in cells], object)


def columns_of(table: Table) -> dict[str, Cells]:
    if len(table) > MAX_RECORDS or len(table.columns) > MAX_COLUMNS:
        raise InputError(
            f"{table.name} is past the limit of {MAX_RECORDS:,} records and {MAX_COLUMNS} columns"
        )
    cells = np.array([[as_text(x).strip() for x in row.values.values()] for row in table], object)
    return dict(zip(table.columns, map(_one_spelling, cells.T), strict=True))


@dataclass(frozen=True)
class Records:
    columns: Mapping[str, Cells]  # all but the target
    scores: Float[np.ndarray, " records"]

    @classmethod
    def read(
        cls, path: Path, target: str, options: ReadOptions, keep: Sequence[str], drop: Sequence[str]
    ) -> "Records":
        """Reads the rows that match all of `keep` and none of `drop`, such as `task=avg_*`."""
        table = open_table(path, {"target": [target]}, {}, options, MAX_RECORDS + 1)
        columns, name = columns_of(table), table.found["target"]
        cells = columns.pop(name)
        records = cls(columns, np.array([number(cell) for cell in cells]))
        wanted = np.ones(len(cells), bool)
        for rules, matching in ((keep, True), (drop, False)):
            for rule in rules:
                wanted &= records.matches(rule) == matching
        if (bad := wanted & np.isnan(records.scores) & (cells != "")).any():
            where = next(row.where for row, found in zip(table, bad, strict=True) if found)
            raise InputError(f"{where}: the target {name} is {quote(cells[bad][0])}, not a number")
        if wanted[-1] and any(col[-1].casefold() in _SUMMARIES for col in columns.values()):
            warn(f"{path}: the last row looks like a summary, but counts as a record; see --drop")
        if blank := int((wanted & (cells == "")).sum()):
            warn(f"left out {blank:,} records whose {name} is blank")
        return records.where(wanted & (cells != "")).checked(name)

    def checked(self, target: str) -> "Records":
        if not len(self.scores):
            raise InputError(f"no record with a {target} is left")
        if not np.ptp(self.scores):
            raise InputError(f"the target {target} is constant, so there is nothing to predict")
        if not self.columns:
            raise InputError(f"there is no column but {target} to predict it from")
        return self

    @property
    def task_column(self) -> str | None:
        """The column called subtask, or else the one called task."""
        names = (n for key in ("subtask", "task") for n in self.columns if name_key(n) == key)
        return next(names, None)

    def name(self, given: str) -> str:
        """Returns the name of the column `given`, as the file spells it."""
        found = [name for name in self.columns if name_key(name) == name_key(given)]
        if not found:
            raise unknown("column", given, self.columns)
        return given if given in found else found[0]

    def matches(self, rule: str) -> Bool[np.ndarray, " records"]:
        name, equals, pattern = rule.partition("=")
        if not equals:
            raise InputError(f"a filter is COLUMN=VALUE, unlike {quote(rule)}")
        return np.array([fnmatchcase(cell, pattern) for cell in self.columns[self.name(name)]])

    def where(self, kept: Bool[np.ndarray, " records"]) -> "Records":
        return Records({n: cells[kept] for n, cells in self.columns.items()}, self.scores[kept])

    def groups(self, names: Sequence[str]) -> Int[np.ndarray, " records"]:
        """Numbers the records, so that those that agree in the columns `names` share a number."""
        seen: dict[Any, int] = {}
        columns = [map(_value, self.columns[self.name(name)]) for name in names]
        lines = zip(*columns, strict=True) if columns else [()] * len(self.scores)
        return np.array([seen.setdefault(line, len(seen)) for line in lines])

    def with_unrun(self, table: Table) -> "Records":
        """Appends the table's rows with NaN scores. `table.found` maps our columns to its own."""
        new, columns = columns_of(table), {}
        for name, cells in self.columns.items():
            added = new[table.found[name]] if name in table.found else [""] * len(table)
            columns[name] = _one_spelling(np.append(cells, added))
        return Records(columns, np.append(self.scores, [np.nan] * len(table)))
