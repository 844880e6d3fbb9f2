"""A work folder's layout, and `training.json`: what a run was, and what it exported."""

from pathlib import Path
from typing import Any

from fidicl_jax.errors import InputError
from fidicl_jax.io.paths import as_path, is_remote, reaching
from fidicl_jax.io.versioned import read_versioned, write_versioned

FORMAT_VERSION = 1
SUMMARY, CHECKPOINTS, EXPORT, EXPORTS = "training.json", "checkpoints", "export", "exports"


def work_folder(name: str | None) -> Path:
    """Returns the path of a work folder, which must be one that Orbax can write."""
    if not name:
        raise InputError("name the work folder with --workdir")
    if is_remote(name) and not name.startswith("gs://"):
        raise InputError(
            "a work folder is local or gs://, the one kind of bucket that Orbax writes"
        )
    return as_path(name)


def write(workdir: Path, **content: Any) -> None:
    write_versioned(workdir / SUMMARY, FORMAT_VERSION, content, indent=1)


def read(workdir: Path) -> dict[str, Any]:
    """Returns the content of training.json, which is empty before a run's first start."""
    with reaching(workdir):
        if not (workdir / SUMMARY).exists():
            return {}
    return read_versioned(workdir / SUMMARY, FORMAT_VERSION, "delete it and train again")


def exported(workdir: Path) -> dict[str, Any]:
    """Returns the export's `step`, `validation` score, hash of the `run`, and any `system`."""
    if found := read(workdir).get("exported"):
        return found
    raise InputError(f"{workdir} has exported nothing")
