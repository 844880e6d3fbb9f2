"""Users' own Python files, which add tasks or methods."""

import importlib
import os
import runpy
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from fidicl_jax.errors import InputError


def load(names: Iterable[str]) -> None:
    """Each only once, since a name cannot be registered twice."""
    for name in names:
        if name.endswith(".py") and not Path(name).is_file():
            raise InputError(f"{name}: no such file")
        try:
            _load(os.path.realpath(name) if name.endswith(".py") else name)
        except ModuleNotFoundError as error:
            raise InputError(f"cannot import {name}: {error}") from None


@cache
def _load(name: str) -> None:
    if name.endswith(".py"):  # by path, as its stem may be another module's name
        runpy.run_path(name)
    else:
        sys.path.insert(0, str(Path.cwd()))
        importlib.import_module(name)
