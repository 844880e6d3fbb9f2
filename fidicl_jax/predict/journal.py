"""The files beside an output while it is made: a lock, and the rows so far, to resume from."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from fidicl_jax.errors import InputError
from fidicl_jax.fusion.methods import METHODS, identity_of
from fidicl_jax.io.atomic import naming_full_disk
from fidicl_jax.io.paths import cache_dir, is_remote
from fidicl_jax.predict.task import Item

_NAME_CHARACTERS = 60  # of up to four bytes each; a file's name holds 255 bytes


def _companion(output: Path, kind: str) -> Path:
    """A local path that belongs to this output and to no other."""
    if is_remote(output):
        cache_dir().mkdir(parents=True, exist_ok=True)
        return cache_dir() / f"{hashlib.sha256(str(output).encode()).hexdigest()}.{kind}"
    target = output.resolve()
    name = target.name
    if len(name) > _NAME_CHARACTERS:
        name = f"{name[:50]}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"
    return target.with_name(f".{name}.fidicl-{kind}")


@contextmanager
def claimed(*outputs: Path | None) -> Iterator[None]:
    """Refuses at once if another command is writing any of these files."""
    with ExitStack() as stack:
        for output in filter(None, outputs):
            path = _companion(output, "lock")
            try:
                stack.enter_context(filelock.FileLock(path, blocking=False))
            except filelock.Timeout:
                raise InputError(
                    f"another command is writing {output}; wait for it, or name another file"
                ) from None
            # Deleted while still held: filelock does not count a lock on a deleted file.
            stack.callback(_delete, path)
        yield


def _delete(lock: Path) -> None:
    with suppress(OSError):  # Windows deletes no open file
        lock.unlink()


class Journal:
    """A line is a row's record, behind a hash of the row and of all else that decides it."""

    def __init__(self, output: Path, identity: bytes, fusion: str = "") -> None:
        """A user's method, named by `fusion`, counts by its code."""
        code = identity_of(METHODS[fusion]) if fusion in METHODS else ""
        self._key = hashlib.blake2s(identity + code.encode()).digest()
        self.path = _companion(output, "resume")

    def resume(self, items: Iterable[Item]) -> int:
        """How many of the first items are done. It drops all from the first that has changed."""
        if not self.path.exists():
            return 0
        count = size = 0
        with self.path.open("r+b") as file:
            for line, item in zip(file, items, strict=False):
                if self._record(line, item) is None:
                    break
                count, size = count + 1, size + len(line)
            file.truncate(size)
        return count

    def add(self, records: Iterable[tuple[Item, dict[str, Any]]]) -> None:
        for item, record in records:
            text = json.dumps(record).encode() + b"\n"
            with naming_full_disk(self.path), self.path.open("ab") as file:
                file.write(self._stamp(item, text) + text)

    def read(self, items: Iterable[Item]) -> Iterator[dict[str, Any]]:
        self.path.touch()
        with self.path.open("rb") as file:
            for item in items:
                if (record := self._record(file.readline(), item)) is None:
                    raise InputError(f"{item.where} changed during the run; run this again")
                yield record

    def _stamp(self, item: Item, text: bytes) -> bytes:
        row = json.dumps([item.fields, item.choices], default=str).encode()
        return hashlib.blake2s(row + text, key=self._key, digest_size=8).hexdigest().encode()

    def _record(self, line: bytes, item: Item) -> dict[str, Any] | None:
        return json.loads(line[16:]) if line[:16] == self._stamp(item, line[16:]) else None
