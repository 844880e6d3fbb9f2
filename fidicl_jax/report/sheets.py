"""A table to take away, as CSV or as LaTeX. Both give the figures as the page rounds them."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import product
from math import ceil
from typing import NamedTuple

from fidicl_jax.data.tables.output import defused
from fidicl_jax.report.intervals import Estimate
from fidicl_jax.report.tables import ScoreTable

# Widths in points, in an article's footnote size: of a letter, of the columns that name a row, of
# those with figures, and of a heading before it wraps.
_LETTER, _LABELS, _FIGURES, _HEAD = 4.3, 120, 212, 56
_LINES = 42  # of a table's body, which fit a page
_FLOATS = 12  # in a row, since LaTeX can hold only so many while it looks for room
_ESCAPES = str.maketrans(
    {mark: "\\" + mark for mark in "#$%&_{}"}
    # In braces, these neither join into ligatures nor read as arguments of a row's end.
    | {mark: f"{{{mark}}}" for mark in "[*`"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)

Value = str | Estimate | None


class Sheet(NamedTuple):
    title: str
    head: Sequence[str]
    rows: Sequence[Sequence[Value]]
    labels: int = 1  # the first columns, which name a row
    best: Collection[tuple[int, int]] = ()  # rows and columns

    @classmethod
    def of(cls, table: ScoreTable) -> "Sheet":
        rows: list[list[Value]] = [[r.model, str(r.setting), *r.values] for r in table.rows]
        places = ((n, i) for n in range(len(rows)) for i in range(len(table.columns)))
        best = {(n, 2 + index) for n, index in places if table.is_best(table.rows[n], index)}
        return cls(table.caption, ["model", "method", *table.head], rows, 2, best)

    def csv(self) -> str:
        """A column of estimates with intervals is followed by a column of their margins."""
        columns: list[list[str]] = []
        for name, *values in zip(self.head, *self.rows, strict=True):
            figures = (one.figure if isinstance(one, Estimate) else one or "" for one in values)
            columns.append([name, *figures])
            margins = [one.margin if isinstance(one, Estimate) else None for one in values]
            if any(margin is not None for margin in margins):
                columns.append(
                    [f"{name} margin", *("" if m is None else f"{m:.1f}" for m in margins)]
                )
        text = io.StringIO()
        csv.writer(text).writerows(map(defused, row) for row in zip(*columns, strict=True))
        return text.getvalue()

    def floats(self) -> Iterator[str]:
        """Yields LaTeX `table` environments, as many as the rows and columns need to fit."""
        labels, figures = range(self.labels), range(self.labels, len(self.head))
        per_line = _LABELS / self.labels / _LETTER - 2  # less what wrapping wastes
        heights = [max(ceil(len(str(row[n])) / per_line) for n in labels) for row in self.rows]
        widths = [
            max(min(_LETTER * len(self.head[n]), _HEAD), *(_width(row[n]) for row in self.rows)) + 6
            for n in figures
        ]
        parts = product(
            _packed(figures, widths, _FIGURES), _packed(range(len(heights)), heights, _LINES)
        )
        for number, (columns, rows) in enumerate(parts):
            yield self._float([*labels, *columns], rows, " (continued)." if number else ".")

    def _float(self, columns: Sequence[int], rows: Sequence[int], ending: str) -> str:
        def line(cells: Iterable[str]) -> str:
            ragged = (r"\raggedright " * (n < self.labels) + one for n, one in enumerate(cells))
            return " & ".join(ragged) + r" \\"

        def heading(index: int) -> str:
            if index < self.labels or _LETTER * len(self.head[index]) <= _HEAD:
                return _text(self.head[index])
            return rf"\parbox[b]{{{_HEAD}pt}}{{\raggedleft {_text(self.head[index])}}}"

        layout = f"p{{{_LABELS // self.labels}pt}}" * self.labels + "r" * len(
            columns[self.labels :]
        )
        return "\n".join(
            [
                r"\begin{table}[htbp]",
                rf"\caption{{{_text(self.title)}{ending}}}",
                r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
                rf"\begin{{tabular}}{{{layout}}}",
                *(r"\toprule", line(map(heading, columns)), r"\midrule"),
                *(line(_cell(self.rows[r][c], (r, c) in self.best) for c in columns) for r in rows),
                *(r"\bottomrule", r"\end{tabular}", r"\end{table}"),
            ]
        )


def latex(sheets: Iterable[Sheet]) -> str:
    """Returns text for `\\input`, in a document that loads the package booktabs."""
    parts = [r"% These tables need \usepackage{booktabs}."]
    for number, table in enumerate(table for sheet in sheets for table in sheet.floats()):
        parts += [r"\clearpage"] * (number > 0 and number % _FLOATS == 0) + [table]
    return "\n\n".join(parts) + "\n"


def printable(text: str) -> str:
    """Replaces line breaks and control characters, which neither TeX nor SVG can hold as text."""
    return "".join(character if character.isprintable() else " " for character in text)


def _text(text: str) -> str:
    """Escapes users' text, and lets a long name break after its punctuation or 13 letters."""
    pieces = re.split(r"(?<=[-_./=])(?=\D)|(?<=\w{13})(?=\w{3})", printable(text))
    return r"\allowbreak{}".join(piece.translate(_ESCAPES) for piece in pieces)


def _width(value: Value) -> float:
    if not isinstance(value, Estimate):
        return _LETTER * len(value or "")
    # A margin is set small, and a sign or a bold digit is wide.
    return _LETTER * (1 + len(value.figure)) + (value.margin is not None) * 19


def _packed(items: Iterable[int], sizes: Iterable[float], most: float) -> list[list[int]]:
    """Splits `items`, in order, into parts whose sizes add up to at most `most`."""
    parts: list[list[int]] = []
    room = 0.0
    for item, size in zip(items, sizes, strict=True):
        if not parts or size > room:
            parts.append([])
            room = most
        parts[-1].append(item)
        room -= size
    return parts


def _cell(value: Value, is_best: bool) -> str:
    if not isinstance(value, Estimate):
        return "--" if value is None else _text(value)
    figure = rf"\mathbf{{{value.figure}}}" if is_best else value.figure
    return f"${figure}$" if value.margin is None else rf"${figure}_{{\pm {value.margin:.1f}}}$"
