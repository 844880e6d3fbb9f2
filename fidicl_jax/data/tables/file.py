"""Finds a table's bytes: in a file, perhaps compressed, in a folder, or on standard input."""

import bz2
import gzip
import lzma
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from fidicl_jax.errors import InputError, quote

STDIN = Path("-")


@contextmanager
def _open_zipped(path: Path) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive:
        # The Finder adds the folder __MACOSX.
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
        names = [name for name in names if not name.endswith("/")]
        if len(names) != 1:
            raise InputError(f"{path}: the archive holds {len(names)} files, not one; unpack it")
        try:
            stream = archive.open(names[0])
        except RuntimeError as error:  # a password, or a method that zipfile lacks
            raise InputError(f"{path}: {quote(str(error), 120)}; unpack it") from None
        with stream:
            yield stream


class _Compression(NamedTuple):
    name: str
    signature: bytes
    open: Callable[[Path], Any]


# By the end of the name, as in pandas.
COMPRESSIONS = {
    ".gz": _Compression("gzip", b"\x1f\x8b", gzip.open),
    ".bz2": _Compression("bzip2", b"BZh", bz2.open),
    ".xz": _Compression("xz", b"\xfd7zXZ", lzma.open),
    ".zip": _Compression("zip", b"PK\x03\x04", _open_zipped),
}
# These only word the error for a file that failed to be read. They never choose a reader.
_SIGNATURES: dict[bytes | tuple[bytes, ...], tuple[str, list[str]]] = {
    b"\x1f\x8b": ("a gzip file", ["csv.gz", "jsonl.gz"]),
    b"BZh9": ("a bzip2 file", ["csv.bz2", "jsonl.bz2"]),
    b"\xfd7zXZ": ("an xz file", ["csv.xz", "jsonl.xz"]),
    b"PK\x03\x04": ("a workbook or a zip archive", ["xlsx", "csv.zip", "ods", "xlsm", "xls"]),
    b"\xd0\xcf\x11\xe0": ("an Excel workbook", ["xls", "xlsx", "xlsm"]),
    b"PAR1\x15": ("a Parquet file", ["parquet"]),
    (b'{"', b"[{", b"{\n", b"[\n", b"{\r", b"[\r"): ("JSON", ["json", "jsonl", "ndjson"]),
    (b"\x28\xb5\x2f\xfd", b"7z\xbc"): ("compressed by Zstandard or 7-Zip", []),
    (b"<html", b"<!DOCTYPE", b"<!doctype", b"<table", b"<?xml"): ("a web page or XML", []),
    b"version https://git-lfs": ("a Git LFS pointer (git lfs pull fetches the file)", []),
    b"%PDF": ("a PDF", []),
    b"ARROW1": ("an Arrow or Feather file", []),
}


@dataclass(frozen=True)
class TableFile:
    """A table's bytes, which can be read many times. `str()` gives its name for messages."""

    name: str
    path: Path
    format: str
    compression: str = ""  # a key of `COMPRESSIONS`
    copy: IO[bytes] | None = field(default=None, repr=False)  # deleted with the last reference

    def __str__(self) -> str:
        return self.name

    @contextmanager
    def open(self) -> Iterator[Any]:
        if not self.compression:
            with self.path.open("rb") as stream:
                yield stream
            return
        kind = COMPRESSIONS[self.compression]
        try:
            with kind.open(self.path) as stream:
                yield stream
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            if getattr(error, "errno", None):  # the disk's fault, not the content's
                raise
            cause = quote(str(error), 120)
            raise InputError(f"{self}: not a whole {kind.name} file ({cause})") from None

    def misnamed(self) -> InputError | None:
        """Returns a better error than the reader's, if the first bytes show another format."""
        if self.path.is_dir():
            return None
        with self.path.open("rb") as stream:
            start = stream.read(32)
        unpacked = bool(self.compression) and start.startswith(
            COMPRESSIONS[self.compression].signature
        )
        if unpacked:
            with self.open() as stream:
                start = stream.read(32)
        for signature, (kind, formats) in _SIGNATURES.items():
            if start.startswith(signature) and (
                self.format not in formats or bool(self.compression) != unpacked
            ):
                ending = self.compression if unpacked else ""
                names = [name + ending for name in formats[:2]]
                remedy = (
                    f"end its name in .{' or .'.join(names)}, or pass --format {names[0]}"
                    if names
                    else "save the table as CSV"
                )
                return InputError(f"{self}: it is {kind}; {remedy}")
        return None


def find_file(path: Path, stated: str | None) -> TableFile:
    """Finds a file and its format: the `stated` one, its suffix, or CSV for a nameless pipe."""
    piped = path == STDIN or path.is_fifo()
    if not (piped or path.is_file() or path.is_dir()):
        raise InputError(f"{path}: {'not a regular file' if path.exists() else 'no such file'}")
    ending = f".{stated or path.name}".lower()
    names = ending, path.name.lower()
    compression = next((end for name in names for end in COMPRESSIONS if name.endswith(end)), "")
    kind = ending.removesuffix(compression).rpartition(".")[2]
    if not piped:
        return TableFile(str(path), path, "parquet" if path.is_dir() else kind, compression)
    if path == STDIN:
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("'-' means standard input, but nothing is piped into it")
        name, copy = "standard input", _copy_of_stdin(sys.stdin.buffer)
    else:
        with path.open("rb") as stream:
            name, copy = str(path), _spool(stream)
    return TableFile(
        name, Path(copy.name), kind if stated or path.suffix else "csv", compression, copy
    )


def _spool(stream: IO[bytes]) -> IO[bytes]:
    """Copies a pipe to a temporary file, since a table is read several times."""
    copy = tempfile.NamedTemporaryFile(prefix="fidicl-")  # noqa: SIM115
    try:
        shutil.copyfileobj(stream, copy)
        copy.flush()
    except OSError as error:
        raise InputError(
            f"the piped input cannot be kept in {tempfile.gettempdir()} ({error.strerror}); "
            "TMPDIR names another folder"
        ) from None
    return copy


_copy_of_stdin = lru_cache(maxsize=1)(_spool)  # so that it can be opened twice, as a file can
