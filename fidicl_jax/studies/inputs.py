"""The settings, code and files that decide what a study's command gives.

study.json keeps them for each finished command, so their form must not change. A hash may change
for no good reason, as when a file is copied. The command then runs, and finds nothing to do.
"""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fidicl_jax.config.data import Data
from fidicl_jax.data.store import file_hash
from fidicl_jax.io import modules
from fidicl_jax.io.identity import key_of
from fidicl_jax.io.paths import as_path, is_remote, stamps
from fidicl_jax.learners import registry
from fidicl_jax.studies.expansion import MODEL_NAMES, TRAIN, PlannedRun

_CODE, _FILES = "the modules' code", "the files"
# These do not change what a finished command gave.
_IGNORED = (
    *("Batching.", "Training.dtype", "Training.profile"),
    *("Training.log_every", "Training.save_every", "Training.keep"),
)
_OF_EVALUATION = ("Evaluation.", "Protocol.", "FineTune.", "TFew.")
_MODELS = (*MODEL_NAMES.values(), "Model.tokenizer", "Experts.routes_from")


def of_command(run: PlannedRun, command: str, *, with_files: bool) -> dict[str, Any]:
    """Returns the command's settings, with hashes of the user's code and files.

    Several hosts leave out the files: their copies differ in their times, and all of them must
    skip the same commands.
    """
    ignored = _IGNORED + _OF_EVALUATION if command == TRAIN else _IGNORED
    found = {name: value for name, value in run.identity.items() if not name.startswith(ignored)}
    with modules.lock:  # or another thread's call could unload them
        if (data := run.configs[command].data).modules:
            found[_CODE] = _code_hash(data)
        if with_files:
            found[_FILES] = _files_hash(data, filter(None, map(found.get, _MODELS)))
    return found


def same(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Compares two results of `of_command`, of which one may lack the files, as in 0.1.0."""
    files = {_FILES: old.get(_FILES, new.get(_FILES))}
    return {**files, **old} == {**files, **new}


def _code_hash(data: Data) -> str:
    data.load_modules()
    sources = [
        name if name.endswith(".py") else getattr(sys.modules[name], "__file__", None)
        for name in data.modules
    ]
    return key_of(
        [file_hash(Path(source)) for source in sources if source],
        [*filter(None, map(registry.code_identity, registry.known_names()))],
    )


def _files_hash(data: Data, models: Iterable[str]) -> str:
    """The modules must have been loaded. Models and data sets on the Hub count by name alone."""
    files = [
        Path(name)
        for task in data.own_tasks
        for name in (task.train, task.validation, task.test)
        if name
    ]
    if data.modules and (own := sys.modules.get("fidicl_jax.tasks.own")):
        files += own.files()
    return key_of(
        [path.is_file() and file_hash(path) for path in files],
        data.mirror and _stamps(Path(data.mirror).rglob("*")),
        [
            stamps(path) if is_remote(path) else _stamps(path.expanduser().glob("*"))
            for path in map(as_path, models)
        ],
    )


def _stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Returns names, sizes and times, for files that are too large to hash at each start."""
    files = ((path.name, path.stat()) for path in sorted(paths) if path.is_file())
    return [(name, stat.st_size, stat.st_mtime_ns) for name, stat in files]
