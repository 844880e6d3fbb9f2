"""Reads gin files into plain values, and leaves gin's global bindings as they were."""

import copy
import inspect
import logging
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gin

import fidicl_jax
from fidicl_jax.errors import InputError, unknown

PACKAGED = Path(fidicl_jax.__path__[-1], "gin")
# Gin's own text, as in "Training.steps=100", or a name with a Python value.
Binding = str | tuple[str, Any]

_classes: dict[str, type] = {}
_parsing = threading.RLock()


def register(*classes: type) -> None:
    """Gives gin the classes' names. They are not changed, so they work without gin too."""
    for cls in classes:
        _classes[cls.__name__] = cls
        gin.register(cls.__name__, module="fidicl")(cls)


def read(
    files: Sequence[str], bindings: Sequence[Binding]
) -> tuple[dict[str, dict[str, Any]], dict[str, InputError]]:
    """Returns each registered class's bound arguments, and why any reference could not be resolved.

    The keys of both are the classes' names, and `scope/Name` for each scope in which one is bound.
    """
    for name in files:
        if not Path(name).is_file() and not (PACKAGED / name).is_file():
            packaged = [path.relative_to(PACKAGED).as_posix() for path in PACKAGED.rglob("*.gin")]
            raise unknown("gin file", name, packaged)
    with _parsing, _private_gin():
        try:
            gin.parse_config_files_and_bindings(files, [], finalize_config=False)
            for binding in bindings:
                if isinstance(binding, str):
                    gin.parse_config(binding)
                else:  # a name with no dot is a macro's
                    name, value = binding
                    gin.bind_parameter(name if "." in name else f"%{name}", value)
        except Exception as error:  # gin raises many kinds, and runs the imports in a file
            raise _explained(error) from None
        found: dict[str, dict[str, Any]] = {}
        failures = {}
        for scope, selector in list(gin.config._CONFIG):
            if selector.removeprefix("fidicl.") in _classes:
                key = f"{scope}/{selector.removeprefix('fidicl.')}".lstrip("/")
                found[key] = gin.get_bindings(f"{scope}/{selector}".lstrip("/"), False)
                for name, value in list(found[key].items()):
                    try:
                        found[key][name] = copy.deepcopy(value)  # as gin resolves references
                    except Exception as error:
                        failures[key] = _explained(error)
                        del found[key][name]
        return found, failures


@contextmanager
def _private_gin() -> Iterator[None]:
    """Sets aside the caller's own gin state, for which gin has no public call."""
    fresh: Mapping[str, Any] = {
        "_CONFIG": {},
        "_OPERATIVE_CONFIG": {},
        "_SINGLETONS": {},
        "_IMPORTS": set(),
        "_CONFIG_IS_LOCKED": False,
        "_LOCATION_PREFIXES": [*gin.config._LOCATION_PREFIXES, str(PACKAGED)],
    }
    saved = {name: getattr(gin.config, name) for name in fresh}
    vars(gin.config).update(fresh)
    quiet = logging.root.manager.disable
    logging.disable(logging.ERROR)  # gin logs an error for each place where a file is not
    try:
        yield
    finally:
        logging.disable(quiet)
        vars(gin.config).update(saved)


def _explained(error: Exception) -> InputError:
    first, _, where = str(error).partition("\n")
    if isinstance(error, InputError):  # a class refused its arguments, and gin added its own notes
        return InputError(first)
    if found := re.search(r"No configurable matching (?:reference )?'@?(?:\w+/)*([\w.]+)", first):
        error = unknown("gin name", found[1], _classes)
    elif found := re.search(
        r"Configurable '(?:.*\W)?(\w+)' doesn't have a parameter named '(\w+)'", first
    ):
        names = inspect.signature(_classes.get(found[1], object)).parameters
        error = unknown(
            "gin name", f"{found[1]}.{found[2]}", [f"{found[1]}.{name}" for name in names]
        )
    elif first.startswith("macro()") and (found := re.search(r"in scope '(.*?)'", where)):
        return InputError(f"the gin macro %{found[1]} has no value")
    else:
        error = InputError(f"gin: {first}")
    return InputError(" ".join([str(error), *where.split()]))
