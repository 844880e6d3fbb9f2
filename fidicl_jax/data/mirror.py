"""The local folder that stands in for the Hub's data sets, if there is one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from fidicl_jax.errors import InputError

# seqio gives a task's source no arguments, so the folder cannot be passed down to it.
_folder: ContextVar[str | None] = ContextVar("mirror", default=None)


@contextmanager
def using_mirror(folder: str | Path | None) -> Iterator[None]:
    """Makes this thread read rows from `folder` within the block, or from the Hub if it is None."""
    token = _folder.set(str(Path(folder).absolute()) if folder else "")
    try:
        yield
    finally:
        _folder.reset(token)


def mirror() -> Path | None:
    """Returns the folder of the enclosing `using_mirror` block, or else $FIDICL_DATA_DIR."""
    folder = os.environ.get("FIDICL_DATA_DIR") if _folder.get() is None else _folder.get()
    if folder and not Path(folder).is_dir():
        raise InputError(f"the data folder {folder} does not exist")
    return Path(folder).absolute() if folder else None
