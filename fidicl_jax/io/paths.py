"""Paths that may lie in a bucket, and the few operations that differ there."""

import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, cast

import platformdirs

from fidicl_jax.errors import InputError, quote

if TYPE_CHECKING:
    from upath import UPath

_URL = re.compile(r"(?P<scheme>[a-z][\w+.:-]+)://(?P<rest>.*)", re.ASCII | re.DOTALL | re.I)
_GCS, _S3 = "the gcs extra; in the project's folder: pip install '.[gcs]'", "s3fs: pip install s3fs"
_NEEDS = {"gs": _GCS, "gcs": _GCS, "s3": _S3, "s3a": _S3}
# Each file system has its own words for a file's version.
_STAMP = ("generation", "etag", "ETag", "blob_id", "mtime", "LastModified", "created")


def cache_dir() -> Path:
    """Returns the user's cache folder, for downloads, token stores and compiled programs."""
    return Path(os.environ.get("FIDICL_CACHE_DIR") or platformdirs.user_cache_path("fidicl"))


def is_remote(path: str | Path) -> bool:
    url = _URL.fullmatch(str(path))
    return url is not None and url["scheme"] != "file"


def as_path(name: str | Path) -> Path:
    """A `Path` for a local name or a file:// URL, and a `UPath` for any other URL.

    A `UPath` has `Path`'s methods, but `open()`, `os` and `Path()` do not take it.
    """
    if not isinstance(name, str):
        return name if is_remote(name) else as_path(os.fspath(name))
    if not is_remote(name):
        return Path(os.path.expanduser(name.removeprefix("file://")))  # noqa: PTH111
    import fsspec
    from upath import UPath

    scheme, _, rest = name.partition("://")
    try:
        fsspec.get_filesystem_class(scheme.rpartition("::")[2])
    except ImportError as error:
        raise InputError(f"{name} needs {_NEEDS.get(scheme, f'a package: {error}')}") from None
    except ValueError:
        raise InputError(f"{name}: unknown URL scheme {quote(scheme)}") from None
    if not rest.strip("/"):
        raise InputError(f"{name} names no bucket")
    # gcsfs logs a traceback for each error that it also raises. GCSFS_DEBUG has set a level.
    if not (logger := logging.getLogger("gcsfs")).level:
        logger.setLevel(logging.CRITICAL)
    with reaching(name):
        # Other processes write there too, so a remembered listing would be wrong.
        return cast(Path, UPath(name.rstrip("/"), use_listings_cache=False))


@contextmanager
def reaching(path: str | Path) -> Iterator[None]:
    """Puts a bucket's failure in one line. Its client's errors share no base class."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        if not is_remote(path):
            raise
        why = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        why = "no such bucket or file" if isinstance(error, FileNotFoundError) else why
        raise InputError(f"cannot use {path}: {why}") from error


def make_folder(folder: Path) -> None:
    """A bucket has no folders, and `mkdir` there would create the bucket of a mistyped name."""
    if is_remote(folder):
        from upath.implementations.cloud import CloudPath

        if isinstance(folder, CloudPath):
            return
    with reaching(folder):
        folder.mkdir(parents=True, exist_ok=True)


def copy_file(source: Path, target: Path) -> None:
    """At least one of the two is local. A bucket shows a file only once all of it has arrived."""
    if is_remote(source):
        with reaching(source):
            _remote(source).fs.get_file(_remote(source).path, str(target))
    elif is_remote(target):
        with reaching(target):
            _remote(target).fs.put_file(str(source), _remote(target).path)
    else:
        shutil.copyfile(source, target)


def matching(folder: Path, pattern: str) -> list[Path]:
    """A sorted `glob`. A `UPath`'s own takes brackets in the folder's name for wildcards."""
    if not is_remote(folder):
        return sorted(folder.glob(pattern))
    remote = _remote(folder)
    with reaching(folder):
        found = remote.fs.find(remote.path)
    names = sorted(name.removeprefix(remote.path).lstrip("/") for name in found)
    return [folder / name for name in names if PurePosixPath("/", name).match(f"/{pattern}")]


def remove(file: Path) -> None:
    """Deletes a remote file, if it is there. `unlink` has the fault of `glob`."""
    with reaching(file), suppress(FileNotFoundError):
        _remote(file).fs.rm_file(_remote(file).path)


def stamps(folder: Path) -> dict[str, str]:
    """A remote folder's entries, each with a text that changes whenever it is written."""
    remote = _remote(folder)
    with reaching(folder):
        try:
            entries = remote.fs.ls(remote.path, detail=True)
        except FileNotFoundError:
            return {}
    return {
        entry["name"].rstrip("/").rpartition("/")[2]: " ".join(
            str(entry[key]) for key in _STAMP if key in entry
        )
        for entry in entries
        if entry["name"].strip("/") != remote.path.strip("/")  # a console's mark for the folder
    }


def _remote(path: Path) -> "UPath":
    return cast("UPath", path)
