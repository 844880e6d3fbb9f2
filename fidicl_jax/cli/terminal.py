"""Messages and tables. Results go to standard output, and the rest to standard error."""

import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fidicl_jax.errors import FidiclWarning
from fidicl_jax.io import progress


def plain(text: str) -> str:
    """Returns one line with no control characters, so users' text cannot drive the terminal."""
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
    level, propagate = logger.level, logger.propagate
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
        logger.setLevel(level)
        logger.propagate = propagate


def width() -> int:
    return Console().width if sys.stdout.isatty() else 120


def print_row(cells: Sequence[str], widths: Sequence[int]) -> None:
    """Prints one line of a table whose widths are fixed, so that its rows can stream."""
    fitted = []
    for cell, size in zip(cells, widths, strict=True):
        text = plain(cell[: 4 * size])
        cut = text if cell_len(text) <= size else f"{set_cell_size(text, size - 3)}..."
        fitted.append(set_cell_size(cut, size))
    print("  ".join(fitted).rstrip())


def print_table(title: str, head: list[str], rows: list[list[str]], note: str = "") -> None:
    """Prints a table without its empty columns."""
    kept = [index for index in range(len(head)) if any(row[index] for row in rows)]
    table = Table(*(Column(Text(plain(head[i]))) for i in kept), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(plain(row[i])) for i in kept))
    # No cell is cut or wrapped, since runs' names may differ only at the end.
    console = Console(width=sys.maxsize, color_system=None)
    with console.capture() as captured:
        console.print(table)
    lines = [plain(title), *map(str.rstrip, captured.get().splitlines()), plain(note)]
    print(*filter(None, lines), sep="\n", end="\n\n")
