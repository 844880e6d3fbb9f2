"""Stored files carry their format's version. This checks it, and reads and writes JSON ones."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from fidicl_jax.errors import InputError, quote
from fidicl_jax.io.atomic import replacing
from fidicl_jax.io.paths import make_folder, reaching

T = TypeVar("T")
_Parser = Callable[[bytes], Any]

_RESTORE = "restore it from a copy, or use a new folder"
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def check_version(found: object, newest: int, source: object) -> None:
    """Raises an `InputError` that names the file `source`, unless `found` is from 1 to `newest`."""
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{source}: format_version must be 1 or more, not {quote(found)}")
    if found > newest:
        raise InputError(f"{source} is in format {found}, which needs a newer fidicl-jax")


def write_versioned(
    path: Path, version: int, content: Mapping[str, Any], indent: int | None = None
) -> None:
    """Replaces the file at `path` with a JSON object of `content` and the version."""
    make_folder(path.parent)
    with replacing(path) as temporary:
        temporary.write_text(
            json.dumps({"format_version": version, **content}, indent=indent) + "\n"
        )


def read_versioned(
    path: Path, version: int, remedy: str = _RESTORE, parse: _Parser = json.loads
) -> dict[str, Any]:
    """Returns the file's JSON object, without its version, which may be `version` or older.

    Raises:
        InputError: the file is missing, newer or damaged. `remedy` says what to do about damage.
    """
    with reaching(path):
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            raise InputError(f"{path} is missing") from None
    try:
        content = parse(data)
        found = int(content.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
        raise InputError(f"{path} is damaged{'' if data else ' (it is empty)'}; {remedy}") from None
    check_version(found, version, path)
    return content


def read_record(
    path: Path, version: int, cls: type[T], remedy: str = _RESTORE, parse: _Parser = json.loads
) -> T:
    """Reads a file as `read_versioned` does, into a dataclass whose annotations it must match."""
    try:
        return _adapter(cls).validate_python(read_versioned(path, version, remedy, parse))
    except ValidationError as error:
        problem = error.errors()[0]
        detail = ": ".join([*map(str, problem["loc"][:1]), problem["msg"].lower()])
        raise InputError(f"{path} is damaged ({detail}); {remedy}") from None
