"""A table to take away, as CSV or as LaTeX. Both give the figures as the page rounds them."""

import csv
import io
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from fidicl_jax.data.tables.output import defused
from fidicl_jax.report.intervals import Estimate
from fidicl_jax.report.tables import ScoreTable

_COLUMNS = 5  # of figures, which fit an article's line beside the labels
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
        """Yields LaTeX `table` environments, as many as the columns need."""
        for start in range(self.labels, len(self.head), _COLUMNS):
            kept = [*range(self.labels), *range(start, len(self.head))[:_COLUMNS]]
            # Labels may be long, so they wrap.
            layout = f"p{{{0.34 / self.labels:.2f}\\linewidth}}" * self.labels
            lines = [[_text(self.head[index]) for index in kept]]
            for number, row in enumerate(self.rows):
                lines.append([_cell(row[index], (number, index) in self.best) for index in kept])
            ragged = r"\raggedright "
            head, *body = (
                " & ".join(ragged * (n < self.labels) + cell for n, cell in enumerate(line))
                + r" \\"
                for line in lines
            )
            caption = _text(self.title) + ("." if start == self.labels else " (continued).")
            yield "\n".join(
                [
                    r"\begin{table}[htbp]",
                    rf"\caption{{{caption}}}",
                    r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
                    rf"\begin{{tabular}}{{{layout}{'r' * (len(kept) - self.labels)}}}",
                    *(r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
                    r"\end{tabular}",
                    r"\end{table}",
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
    return printable(text).translate(_ESCAPES).replace("--", "-{}-").replace("--", "-{}-")


def _cell(value: Value, is_best: bool) -> str:
    if not isinstance(value, Estimate):
        return "--" if value is None else _text(value)
    figure = rf"\mathbf{{{value.figure}}}" if is_best else value.figure
    return f"${figure}$" if value.margin is None else rf"${figure}_{{\pm {value.margin:.1f}}}$"
