"""Marks of the files and code that a study's command reads, which its settings only name.

A mark may change for nothing, as when a file is copied. Then the command runs, and finds no work.
"""

import os
import secrets
import sys
from collections.abc import Iterable
from pathlib import Path

from fidicl_jax.config.data import Data
from fidicl_jax.data.store import file_hash
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.methods import METHODS, identity_of
from fidicl_jax.io.identity import key_of
from fidicl_jax.io.paths import as_path, is_remote, stamps

CODE, FILES = "the modules' code", "the files"


def code_mark(data: Data) -> str:
    try:
        data.load_modules()
    except InputError:  # two runs' modules may add the same name; only the command can tell
        return secrets.token_hex()
    sources = [
        name if name.endswith(".py") else getattr(sys.modules[name], "__file__", None)
        for name in data.modules
    ]
    return key_of(
        [file_hash(Path(source)) for source in sources if source],
        [*filter(None, map(identity_of, METHODS.values()))],
    )


def files_mark(data: Data, models: Iterable[str]) -> str:
    """After `code_mark`. The Hub's models and data sets go by their names."""
    files = [
        Path(name) for task in data.own_tasks for name in (task.train, task.validation) if name
    ]
    if data.modules and (own := sys.modules.get("fidicl_jax.tasks.own")):
        files += own.FILES
    mirror = data.data_dir or os.environ.get("FIDICL_DATA_DIR")
    return key_of(
        [path.is_file() and file_hash(path) for path in files],
        mirror and _stamps(Path(mirror).rglob("*")),
        [stamps(as_path(model)) if is_remote(model) else _model(model) for model in models],
    )


def _model(name: str) -> list[tuple[str, int, int]]:
    return _stamps(as_path(name).expanduser().glob("*"))


def _stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Sizes and times, for files that are too large to hash at each start."""
    files = ((path.name, path.stat()) for path in sorted(paths) if path.is_file())
    return [(name, stat.st_size, stat.st_mtime_ns) for name, stat in files]
