"""Gin at the edge: files and `--gin.NAME=VALUE` fill frozen dataclasses, and no more."""

import argparse
import inspect
import logging
import re
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gin

from fidicl_jax.errors import InputError, quote, unknown

PACKAGED = Path(__file__).parents[1] / "gin"
_classes: dict[str, type] = {}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("gin (flags win over it; also --gin.NAME=VALUE)")
    group.add_argument("--gin_file", action="append", default=[], metavar="FILE", help="repeatable")


def configurable(cls: Any) -> Any:
    """Registers a class without changing it, so that library code runs without gin."""
    if cls.__name__ not in _classes:
        _classes[cls.__name__] = cls
        gin.register(cls.__name__, module="fidicl")(cls)
    return cls


def parse(files: Sequence[str], bindings: Sequence[str]) -> None:
    gin.clear_config()
    for name in files:
        if not Path(name).is_file() and not (PACKAGED / name).is_file():
            packaged = [path.relative_to(PACKAGED).as_posix() for path in PACKAGED.rglob("*.gin")]
            raise unknown("gin file", name, packaged)
    quiet = logging.root.manager.disable
    logging.disable(logging.ERROR)  # gin logs an error for each place where a file is not
    try:
        gin.parse_config_files_and_bindings(files, bindings, finalize_config=False)
    except Exception as error:  # gin raises many kinds, and runs the imports in a file
        raise _explained(error) from None
    finally:
        logging.disable(quiet)


def make(
    cls: Any, flags: argparse.Namespace | None = None, scope: str = "", **defaults: Any
) -> Any:
    """An instance from gin's bindings, with the flags that were given on top."""
    given = {name: getattr(flags, name, None) for name in inspect.signature(cls).parameters}
    try:
        bound = gin.get_bindings(f"{scope}/fidicl.{cls.__name__}".lstrip("/"))
    except (TypeError, ValueError) as error:
        raise _explained(error) from None
    _check_types(cls, bound)
    return cls(
        **defaults | bound | {name: value for name, value in given.items() if value is not None}
    )


def bound(cls: type) -> dict[str, Any]:
    """What gin holds for `cls`, unchecked."""
    try:
        return gin.get_bindings(f"fidicl.{cls.__name__}")
    except (TypeError, ValueError) as error:
        raise _explained(error) from None


def scopes(cls: type) -> list[str]:
    """Those in which `cls` has a binding."""
    found = re.findall(rf"^([\w.]+)/(?:fidicl\.)?{cls.__name__}\.", gin.config_str(), re.MULTILINE)
    return list(dict.fromkeys(found))


def _check_types(cls: type, values: Mapping[str, Any]) -> None:
    hints = typing.get_type_hints(cls)
    for name, value in values.items():
        if not _fits(value, hints[name]):
            wanted = re.sub(r"[\w.]+\.", "", inspect.formatannotation(hints[name]))
            wanted = wanted.replace("Sequence", "a list").replace("Mapping", "a dict")
            raise InputError(f"{cls.__name__}.{name} must be {wanted}, not {quote(value)}")


def _fits(value: Any, hint: Any) -> bool:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Sequence:
        return isinstance(value, list | tuple) and all(_fits(one, parts[0]) for one in value)
    if origin is Mapping:
        return isinstance(value, dict) and all(
            all(map(_fits, pair, parts)) for pair in value.items()
        )
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, part) for part in parts)
    if origin is typing.Literal:
        return value in parts
    if hint in (int, float):
        return isinstance(value, int | hint) and not isinstance(value, bool)
    if hint in _classes.values() and isinstance(value, hint):
        _check_types(hint, vars(value))
    return hint is Any or isinstance(value, hint)


def _explained(error: Exception) -> InputError:
    first, _, where = str(error).partition("\n")
    if found := re.search(r"No configurable matching (?:reference )?'@?(?:\w+/)*([\w.]+)", first):
        error = unknown("gin name", found[1], _classes)
    elif found := re.search(
        r"Configurable '(?:.*\W)?(\w+)' doesn't have a parameter named '(\w+)'", first
    ):
        names = inspect.signature(_classes.get(found[1], object)).parameters
        error = unknown(
            "gin name", f"{found[1]}.{found[2]}", [f"{found[1]}.{one}" for one in names]
        )
    else:
        error = InputError(f"gin: {first}")
    return InputError(" ".join([str(error), *where.split()]))


gin.add_config_file_search_path(str(PACKAGED))
