"""Paths that may lie in a bucket, and the few operations that differ there."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

from fidicl_jax.errors import InputError, quote

if TYPE_CHECKING:
    from upath import UPath

_URL = re.compile(r"(?P<scheme>[a-z][\w+.:-]+)://(?P<rest>.*)", re.ASCII | re.DOTALL | re.I)
_GCS, _S3 = "the gcs extra; in the project's folder: pip install '.[gcs]'", "s3fs: pip install s3fs"
_NEEDS = {"gs": _GCS, "gcs": _GCS, "s3": _S3, "s3a": _S3}


def is_remote(path: str | Path) -> bool:
    url = _URL.fullmatch(str(path))
    return url is not None and url["scheme"] != "file"


def as_path(name: str | Path) -> Path:
    """A `Path` for a local name or a file:// URL, and a `UPath` for any other URL.

    A `UPath` has `Path`'s methods, but `open()`, `os` and `Path()` do not take it.
    """
    if not isinstance(name, str):
        return name if is_remote(name) else Path(name)
    if not is_remote(name):
        return Path(name.removeprefix("file://"))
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


def upload(source: Path, target: Path) -> None:
    """A bucket shows the file only once all of it has arrived."""
    remote = cast("UPath", target)
    with reaching(target):
        remote.fs.put_file(str(source), remote.path)


def download(source: Path, target: Path) -> None:
    remote = cast("UPath", source)
    with reaching(source):
        remote.fs.get_file(remote.path, str(target))
