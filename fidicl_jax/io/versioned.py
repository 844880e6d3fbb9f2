"""JSON files that carry their format's version."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fidicl_jax.errors import InputError
from fidicl_jax.io.atomic import replacing
from fidicl_jax.io.paths import make_folder, reaching


def write_versioned(
    path: Path, version: int, content: Mapping[str, Any], indent: int | None = None
) -> None:
    make_folder(path.parent)
    with replacing(path) as temporary:
        temporary.write_text(
            json.dumps({"format_version": version, **content}, indent=indent) + "\n"
        )


def read_versioned(
    path: Path, version: int, remedy: str = "restore it from a copy, or use a new folder"
) -> dict[str, Any]:
    """`remedy` is for a damaged file."""
    with reaching(path):
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            raise InputError(f"{path} is missing") from None
    try:
        content = json.loads(data)
        newer = content.pop("format_version") > version
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged{'' if data else ' (it is empty)'}; {remedy}") from None
    if newer:
        raise InputError(f"{path} is in a format that needs a newer fidicl-jax")
    return content
