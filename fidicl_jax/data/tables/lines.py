"""Finds a text file's encoding, and reads its lines one at a time, each bounded in size."""

import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

from bs4 import UnicodeDammit

from fidicl_jax.data.tables.file import TableFile
from fidicl_jax.data.tables.source import MAX_ROW_CHARACTERS, check_row_size
from fidicl_jax.errors import InputError, quote

SURROGATE = re.compile("[\ud800-\udfff]")
ENCODING_REMEDY = "save the file as UTF-8, or name its encoding with --encoding"
_ENCODINGS = ["utf-8", "cp1252"]
_BLOCK = 1 << 18
_NOT_ASCII = bytes(range(128, 256))

# Without a handler, its complaint about undecodable bytes would print beside our message.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())


def text_encoding(file: TableFile, notes: dict[str, str]) -> str:
    """Tells Unicode from Windows-1252, by a sample from the first block that is not ASCII."""
    with file.open() as raw:
        blocks = iter(partial(raw.read, _BLOCK), b"")
        sample = next((block for block in blocks if not block.isascii()), b"")
        sample += next(blocks, b"")
    if len(sample) == 2 * _BLOCK:
        sample = sample.rstrip(_NOT_ASCII)  # its last character may be cut
    decoded = UnicodeDammit(sample or b" ", user_encodings=_ENCODINGS)
    marked = decoded.detector.sniffed_encoding
    encoding = marked or decoded.original_encoding
    # Anything else came from a declaration in the text or from whichever guesser is installed.
    if encoding is None or not (marked or encoding in _ENCODINGS):
        raise InputError(f"{file}: not valid UTF-8 or cp1252 text; {ENCODING_REMEDY}")
    if encoding == "cp1252":
        notes["encoding"] = f"{file} is not UTF-8; read as Windows-1252 (--encoding names another)"
    return encoding


def undecodable(where: str, encoding: str) -> InputError:
    return InputError(f"{where}: not valid {encoding} text; {ENCODING_REMEDY} (such as cp1252)")


@contextmanager
def open_text(file: TableFile, encoding: str, newline: str | None) -> Iterator[IO[str]]:
    """Opens a file as text. Bad bytes become surrogates, so that an error can name their line."""
    with file.open() as raw:
        try:
            text = io.TextIOWrapper(raw, encoding, "surrogateescape", newline)
        except LookupError:
            raise InputError(f"--encoding {quote(encoding)} is not a known text encoding") from None
        try:
            with text:
                yield text
        except UnicodeError:
            raise undecodable(str(file), encoding) from None


def read_lines(file: TableFile, encoding: str) -> Iterator[str]:
    """Yields lines with their endings, and without the byte-order marks of joined files."""
    with open_text(file, encoding, newline="") as text:
        lines = iter(partial(text.readline, MAX_ROW_CHARACTERS + 1), "")
        for number, line in enumerate(lines, 1):
            if len(line) > MAX_ROW_CHARACTERS:
                check_row_size(f"{file}, line {number}", len(line))
            if not line.isascii() and SURROGATE.search(line):
                raise undecodable(f"{file}, line {number}", encoding)
            yield line.removeprefix("\ufeff")
