"""The commands' view of the latest gin files. `options.config` replaces it."""

import argparse
import inspect
from collections.abc import Sequence
from typing import Any

from fidicl_jax.config import experiment, gin_files  # noqa: F401
from fidicl_jax.config.gin_files import PACKAGED  # noqa: F401

_found: dict[str, dict[str, Any]] = {}


def configurable(cls: Any) -> Any:
    return cls


def parse(files: Sequence[str], bindings: Sequence[str]) -> None:
    _found.clear()
    _found.update(gin_files.read(files, bindings))


def make(
    cls: Any, flags: argparse.Namespace | None = None, scope: str = "", **defaults: Any
) -> Any:
    given = {name: getattr(flags, name, None) for name in inspect.signature(cls).parameters}
    found = _found.get(f"{scope}/{cls.__name__}".lstrip("/"), {})
    return cls(
        **defaults | found | {name: value for name, value in given.items() if value is not None}
    )


def bound(cls: type) -> dict[str, Any]:
    return _found.get(cls.__name__, {})


def scopes(cls: type) -> list[str]:
    return [key.partition("/")[0] for key in _found if key.endswith(f"/{cls.__name__}")]
