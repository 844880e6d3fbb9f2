"""Replaces a file whole or not at all."""

import errno
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fidicl_jax.errors import InputError
from fidicl_jax.io.paths import copy_file, is_remote, reaching, remove

_TEMPORARY = re.compile(r"\.fidicl-\w+\.tmp")


def check_writable(path: Path) -> None:
    """Raises an `InputError` unless the file can be written, before the work that fills it."""
    if is_remote(path):
        with reaching(path):
            if path.is_dir():
                raise InputError(f"{path}: a folder, not a file")
            # Only a write shows whether the credentials allow one.
            probe = _temporary(path)
            probe.write_bytes(b"")
            remove(probe)
        return
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: {'a folder' if path.is_dir() else 'a device'}, not a file")
        if not path.parent.is_dir():
            raise InputError(f"{path}: the folder {path.parent} does not exist")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"{path}: the file is read-only")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror})") from None


@contextmanager
def naming_full_disk(path: str | Path) -> Iterator[None]:
    """Names `path` in a full disk's error, which otherwise names a temporary file or none."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        if error.filename and not _TEMPORARY.fullmatch(Path(error.filename).name):
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path beside `path`, which takes its place if the block succeeds.

    The caller creates the file, so it gets the usual permissions, or those of the file it
    replaces. A symbolic link keeps pointing at the new content. For a bucket, the temporary path
    is a local one, and is uploaded.
    """
    if is_remote(path):
        with tempfile.TemporaryDirectory(prefix="fidicl-") as scratch:
            with naming_full_disk(scratch):
                yield Path(scratch, "upload")
            copy_file(Path(scratch, "upload"), path)
        return
    target = path.resolve()
    temporary = _temporary(target)
    try:
        with naming_full_disk(path):
            yield temporary
        if target.exists():
            temporary.chmod(target.stat().st_mode)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _temporary(neighbour: Path) -> Path:
    return neighbour.with_name(f".fidicl-{secrets.token_hex(6)}.tmp")
