"""One progress bar for the whole package. Nothing is shown outside a `shown()` block."""

import os
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from fidicl_jax.io.program import PROGRESS

T = TypeVar("T")

_LOG_SECONDS = 30  # between lines, when they go to a file
_NOTEBOOK_SECONDS = 0.2  # between updates
# Messages go through this console too, which keeps them above the bar.
console = Console(stderr=True, soft_wrap=True)


@dataclass
class _Display:
    """The state of one `shown` block."""

    busy: bool = False  # a bar is up
    output: Any = None  # in a notebook, the one output that all the block's bars update


_display: ContextVar[_Display | None] = ContextVar("display", default=None)


@contextmanager
def shown(wanted: bool = True) -> Iterator[None]:
    """Shows the progress of the loops that this thread runs within the block, if `wanted`."""
    token = _display.set(_Display() if wanted else _display.get())
    try:
        yield
    finally:
        _display.reset(token)


@contextmanager
def hidden() -> Iterator[None]:
    """Shows no progress within the block."""
    token = _display.set(None)
    try:
        yield
    finally:
        _display.reset(token)


def track(
    items: Iterable[T],
    total: int,
    unit: str,
    describe: Callable[[T], str] | None = None,
    *,
    kept: bool = False,
) -> Generator[T, None, None]:
    """Yields `items`, and shows how many are done. Of nested loops, only the outermost is shown.

    Args:
        unit: the items' name, in the plural.
        describe: gives a line about the latest item, in place of the count and rate.
        kept: whether a resumed command skips finished items. A launcher is told of the first.
    """
    display = _display.get()
    if display is None or display.busy or not total:
        yield from items
        return
    start, done = time.monotonic(), 0
    display.busy = True
    try:
        with _bar(display, total, f"0 of {total:,} {unit}") as update:
            for done, item in enumerate(items, 1):
                rate = done / max(seconds := time.monotonic() - start, 1e-9)
                count = f"{done:,} of {total:,} {unit}, {rate:,.1f} a second"
                left = timedelta(seconds=round((total - done) / rate))
                update(done, f"{describe(item) if describe else count}, {left} left")
                if kept and done == 1 and (mark := launcher_mark()):
                    mark.touch()
                yield item
    finally:
        display.busy = False
    if done and not console.is_jupyter:
        console.out(f"{done:,} {unit} in {seconds:,.1f} s, {rate:,.1f} a second.", highlight=False)


def launcher_mark() -> Path | None:
    """Returns the file whose creation tells a launcher that the command has saved some work."""
    return Path(name) if (name := os.environ.get(PROGRESS)) else None


@contextmanager
def _bar(display: _Display, total: int, text: str) -> Iterator[Callable[[int, str], None]]:
    """Yields a function that updates a terminal's bar, a notebook's bar, or a log."""
    bar = Progress(
        BarColumn(20),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        # Rich's own display in a notebook needs ipywidgets.
        disable=console.is_jupyter or not console.is_terminal,
    )
    task, due = bar.add_task(text, total=total), 0.0
    if cell := display.output:
        cell.update(bar.make_tasks_table(bar.tasks))
    elif console.is_jupyter:
        from IPython.display import display as show

        cell = display.output = show(bar.make_tasks_table(bar.tasks), display_id=True)

    def update(done: int, latest: str) -> None:
        nonlocal text, due
        now = time.monotonic()
        bar.update(task, completed=done, description=latest)
        if cell and (now > due or done == total):
            cell.update(bar.make_tasks_table(bar.tasks))
            due = now + _NOTEBOOK_SECONDS
        elif bar.disable and not cell and now > due:
            # Items come in bursts, and the rate is true at the end of one, on the previous item.
            if done > 1:
                console.out(text, highlight=False)
            due = now + _LOG_SECONDS
        text = latest

    with nullcontext() if bar.disable else bar:
        yield update
