"""Reads the values in a JSON text one at a time. The standard library parses each."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from fidicl_jax.data.tables.cells import as_json
from fidicl_jax.data.tables.lines import SURROGATE, undecodable
from fidicl_jax.data.tables.source import check_row_size
from fidicl_jax.errors import InputError, quote

MAX_DOCUMENT_CHARACTERS = 50_000_000
_BLOCK = 1 << 13
_SPACE = re.compile(r"[\s\ufeff]*")  # joined files have byte-order marks inside
_ESCAPED_HALF = re.compile(r"\\u[dD][89a-fA-F]")


class JsonStream:
    """A streaming reader that counts lines and, unlike ijson, takes NaN and long integers."""

    def __init__(self, name: str, file: IO[str]) -> None:
        self._name, self._file = name, file
        self._text, self._at, self._line = "", 0, 1
        self._decode = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode

    @property
    def where(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """Returns the next character that is not a space, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read():
                return self._text[self._at : self._at + 1]

    def value(self, *, document: bool = False) -> Any:
        """Reads the next value. A `document` may be a whole table, so it can be larger."""
        while True:
            start = self._at
            try:
                value, end = self._decode(self._text, start)
            except json.JSONDecodeError as error:
                # Only the last line can be merely incomplete, since no token spans lines.
                broken = self._text.find("\n", error.pos) >= 0
                if not broken:
                    self._check_size(len(self._text) - start, document)
                if broken or not self._read():
                    raise self._invalid(error.pos, error.msg) from None
            except RecursionError:
                raise InputError(f"{self.where}: the JSON is nested too deeply") from None
            except ValueError as error:
                raise InputError(f"{self.where}: {error}") from None
            else:
                # A number that the block cuts, as in "1.5e-", is valid up to the cut.
                if end + 2 < len(self._text) or not self._read():
                    break
        self._check_size(end - start, document)
        if _ESCAPED_HALF.search(self._text, start, end) and (
            half := SURROGATE.search(as_json(value))
        ):
            raise InputError(
                f"{self.where}: {quote(half[0])} is half of a character, perhaps a cut emoji"
            )
        self._advance(end)
        return value

    def items(self) -> Iterator[tuple[str, Any]]:
        """Yields the place and value of each item of the array that starts here."""
        self._at += 1
        number = 0
        while (mark := self.peek()) != "]":
            if number:
                if mark != ",":
                    raise self._invalid(self._at, "Expecting ',' or ']'")
                self._at += 1
                self.peek()
            number += 1
            yield f"{self.where}, item {number}", self.value()
        self._at += 1

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self) -> bool:
        """Reads on, unless at the end. The buffer doubles, so a long value takes linear time."""
        if block := self._file.read(max(_BLOCK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + block, 0
            if not block.isascii() and (bad := SURROGATE.search(self._text)):
                self._advance(bad.start())
                raise undecodable(self.where, self._file.encoding)  # type: ignore[attr-defined]
        return bool(block)

    def _check_size(self, size: int, document: bool) -> None:
        if not document:
            check_row_size(self.where, size)
        elif size > MAX_DOCUMENT_CHARACTERS:
            raise InputError(
                f"{self.where}: a JSON object may hold at most {MAX_DOCUMENT_CHARACTERS:,} "
                "characters; save an array of rows (orient='records' in pandas) or JSON Lines"
            )

    def _invalid(self, at: int, cause: str) -> InputError:
        rest = self._text[at : at + 20].partition("\n")[0]
        further = self._text.count("\n", self._at, at)
        place = quote(rest) if rest else "the end"
        line = f" of line {self._line + further}" if further else ""
        return InputError(
            f"{self.where}: not valid JSON ({cause.removesuffix(' at')} at {place}{line})"
        )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {quote(key)} appears twice in one object")
    return values
