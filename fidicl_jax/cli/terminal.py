"""Messages and tables. Results go to standard output, and the rest to standard error."""

import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from fidicl_jax.errors import FidiclWarning
from fidicl_jax.io import progress


def plain(text: str) -> str:
    """One line with no control characters, so that users' text cannot drive the terminal."""
    line = "".join(c if c.isprintable() else " " for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return line.encode(encoding, "replace").decode(encoding)


def say(message: str, style: str = "") -> None:
    progress.console.print(Text(plain(message), style))


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


@contextmanager
def messages() -> Iterator[None]:
    """Shows progress, and each of the package's notes and warnings as one line."""
    logger, handler = logging.getLogger("fidicl_jax"), _Notes()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        say(f"warning: {message}", "yellow")

    try:
        with warnings.catch_warnings(), progress.shown():
            warnings.simplefilter("default", FidiclWarning)
            warnings.showwarning = show
            yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def width() -> int:
    return Console().width if sys.stdout.isatty() else 120


def print_row(cells: Sequence[str], widths: Sequence[int]) -> None:
    """A line of a table whose widths are fixed, so that it can stream."""
    fitted = []
    for cell, size in zip(cells, widths, strict=True):
        text = plain(cell[: 4 * size])
        cut = text if cell_len(text) <= size else f"{set_cell_size(text, size - 3)}..."
        fitted.append(set_cell_size(cut, size))
    print("  ".join(fitted).rstrip())


def print_table(title: str, head: list[str], rows: list[list[str]], note: str = "") -> None:
    """Nothing is cut, since runs' names may differ only at the end. Empty columns are left out."""
    print(plain(title))
    columns = [[*map(plain, one)] for one in zip(head, *rows, strict=True) if any(one[1:])]
    widths = [max(map(cell_len, column)) for column in columns]
    for cells in zip(*columns, strict=True):
        print_row(cells, widths)
    print(f"{plain(note)}\n" if note else "")
