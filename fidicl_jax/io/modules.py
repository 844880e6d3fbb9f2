"""Runs users' own Python modules, which add tasks, methods or learners.

What they register is global, so one list of modules is loaded at a time. Loading another list, or
the same one after an edit, first unloads it.
"""

import importlib
import runpy
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

import fidicl_jax
from fidicl_jax.errors import InputError

T = TypeVar("T")

_INSTALLED = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
_OURS = [fidicl_jax.__path__[0], f"{fidicl_jax.__path__[-1]}/tasks"]
_LIBRARIES = [Path(folder).resolve() for folder in (*_OURS, *_INSTALLED)]

lock = threading.RLock()  # held by whoever changes the registries, or relies on them for a while


class _Loaded:
    request: tuple[Path, tuple[str, ...]] | None = None  # the working folder, and the names
    sources: dict[Path, bytes] = {}  # noqa: RUF012
    undo = ExitStack()
    is_running = False


def is_library(file: str) -> bool:
    """Whether a file is part of Python, of an installed package or of this one."""
    return any(map(Path(file).resolve().is_relative_to, _LIBRARIES))


def load(names: Sequence[str]) -> list[bytes]:
    """Runs .py files, or imports modules by name, unless they are loaded and have not been edited.

    Returns:
        Their source code, with that of the user's other modules that they import.

    Raises:
        InputError: a file or a module does not exist.
    """
    if not names:
        return []
    with lock:
        unload(unless=names)
        if _Loaded.request is None:
            _Loaded.sources = {path: path.read_bytes() for path in _run_all(names)}
            _Loaded.request = Path.cwd(), tuple(names)
        return list(_Loaded.sources.values())


def unload(unless: Sequence[str] = ()) -> None:
    """Undoes the last `load`, `unless` it was of these modules and none has been edited since."""
    with lock:
        if _Loaded.request != (Path.cwd(), tuple(unless)) or not all(
            path.is_file() and path.read_bytes() == code for path, code in _Loaded.sources.items()
        ):
            _Loaded.request = None
            _Loaded.undo.close()


def on_unload(callback: Callable[[], object]) -> None:
    """If a user's module is being run, `callback` is called when it is unloaded."""
    with lock:
        if _Loaded.is_running:
            _Loaded.undo.callback(callback)


def register(table: dict[str, T], name: str, value: T) -> None:
    """Sets `table[name]`. What a user's module registers is withdrawn when it is unloaded."""

    def withdraw() -> None:
        if table.get(name) is value:
            del table[name]

    table[name] = value
    on_unload(withdraw)


def _run_all(names: Sequence[str]) -> list[Path]:
    """Returns the user's files that were run or imported."""
    files = [Path(name).absolute() for name in names if name.endswith(".py")]
    packages = {name.partition(".")[0] for name in names if not name.endswith(".py")}
    for name in names:
        if not name.startswith("fidicl_jax."):
            _forget(name)  # the caller may have imported it before an edit
    before, folders = set(sys.modules), [str(Path.cwd())] if packages else []
    sys.path[:0], _Loaded.is_running = folders, True
    importlib.invalidate_caches()
    try:
        for name in names:
            _run(name)
    finally:
        _Loaded.is_running = False
        for folder in folders:
            sys.path.remove(folder)
        for name in sorted(sys.modules.keys() - before):
            # Not `getattr`, which would wake a lazy module.
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            package = name.partition(".")[0]
            is_own = file.endswith(".py") and (package in packages or not is_library(file))
            if is_own and package != "fidicl_jax":
                files.append(Path(file).absolute())
                _Loaded.undo.callback(_forget, name)
    return files


def _run(name: str) -> None:
    if name.endswith(".py") and not Path(name).is_file():
        raise InputError(f"{name}: no such file")
    try:
        if name.endswith(".py"):  # by path, as its stem may be another module's name
            runpy.run_path(str(Path(name).resolve()))
        else:
            importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(f"cannot import {name}: {error}") from None


def _forget(name: str) -> None:
    # Python would trust the bytecode after an edit that kept the file's size, within one second.
    if bytecode := getattr(sys.modules.pop(name, None), "__cached__", None):
        with suppress(OSError):
            Path(bytecode).unlink()
