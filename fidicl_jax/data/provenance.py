"""What a store was built from, so that a start can trust it without the registries or the Hub.

    <store>/revisions/<data set>@<branch>.json   the commit that a branch or tag stood for
    <store>/<tokenizer>/sources/<name>.json      the inputs of a mixture's or a task's last build

A mark is a hash of the inputs. It may change needlessly, as when a file is copied. Then a
build runs, and finds no work.
"""

import importlib.metadata
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import quote

import fidicl_jax
from fidicl_jax.data.store import FORMAT_VERSION, Selection, Store, file_hash, file_stamp
from fidicl_jax.errors import InputError
from fidicl_jax.io.identity import key_of
from fidicl_jax.io.paths import cache_dir
from fidicl_jax.io.versioned import read_versioned, write_versioned

_PACKAGE = Path(__file__).parents[1]
_DEFINITIONS = ("tasks/*.py", "data/paper/*.*")
_MIRRORED = ("raw", "templates", "fewshot", "bigbench")


def pin_path(root: Path, name: str) -> Path:
    return root / "revisions" / f"{quote(name, safe='@')}.json"


def read_pin(root: Path, name: str) -> str | None:
    """Returns the commit recorded for a data set and revision, such as `bigscience/P3@main`."""
    if not (path := pin_path(root, name)).exists():
        return None
    return read_versioned(path, FORMAT_VERSION, "build with --refresh").get("commit")


def write_pin(root: Path, name: str, commit: str) -> None:
    write_versioned(pin_path(root, name), FORMAT_VERSION, {"commit": commit})


def common_mark(mirror: str | None, *settings: Any) -> str:
    """Returns a hash of what any task may depend on: our code, the mirror and `settings`."""
    roots = [_PACKAGE, *map(Path, fidicl_jax.__path__[1:])]  # a clone without links has two
    found = (sorted(root.glob(pattern)) for pattern in _DEFINITIONS for root in roots)
    code = [file_hash(path) for paths in found for path in paths]
    libraries = [found.version for found in importlib.metadata.distributions(name="tasksource")]
    local = Path(mirror or cache_dir())  # which holds Story Cloze, if there is no mirror
    files = [(str(path.relative_to(local)), file_stamp(path)) for path in _mirrored(local)]
    return key_of(code, libraries, mirror and os.path.realpath(mirror), files, settings)


def _mirrored(mirror: Path) -> Iterator[Path]:
    for part in _MIRRORED:
        for folder, _, names in sorted(os.walk(mirror / part, followlinks=True)):
            yield from (Path(folder, name) for name in sorted(names))


def stamps_of(paths: Iterable[Path]) -> dict[str, str | None]:
    return {str(path): file_stamp(path) for path in sorted(paths)}


def content_of(selection: Selection) -> str:
    """Returns a hash of a mixture's records in the store."""
    return key_of([asdict(task) for task in selection.tasks], selection.rates, selection.absent)


def is_current(store: Store, name: str, mark: str, *, skip_absent: bool) -> bool:
    """Whether a build of this mixture or task would find nothing to do."""
    recorded = store.provenance(name)
    if recorded is None or recorded.mark != mark:
        return False
    try:
        selection = store.select(name)
    except InputError:
        return False
    return (
        (skip_absent or not selection.absent)
        # A build of another name, with other settings, may have replaced one of its tasks.
        and recorded.content == content_of(selection)
        and recorded.files == stamps_of(map(Path, recorded.files))
        and all(read_pin(store.root, pin) == commit for pin, commit in recorded.commits.items())
        and all(store.is_whole(split) for task in selection.tasks for split in task.splits.values())
    )
