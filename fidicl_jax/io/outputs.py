"""Guards a call's output files: none is also an input, and no other call writes them meanwhile."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from fidicl_jax.errors import InputError
from fidicl_jax.io.paths import cache_dir, is_remote

_NAME_CHARACTERS = 60  # of up to four bytes each; a file's name holds 255 bytes


@contextmanager
def claimed(*outputs: Path | None, inputs: Iterable[str | Path | None] = ()) -> Iterator[None]:
    """Locks `outputs` until the block ends. None is ignored, among outputs and inputs alike.

    Raises:
        InputError: an output is also an input or another output, or another call is writing it.
    """
    check_distinct(outputs, inputs)
    with ExitStack() as stack:
        for output in filter(None, outputs):
            lock = sidecar(output, "lock")
            try:
                stack.enter_context(filelock.FileLock(lock, blocking=False))
            except filelock.Timeout:
                raise InputError(
                    f"another command is writing {output}; wait for it, or name another file"
                ) from None
            # Deleted while still held: filelock does not count a lock on a deleted file.
            stack.callback(_delete, lock)
        yield


def check_distinct(outputs: Iterable[Path | None], inputs: Iterable[str | Path | None]) -> None:
    """Raises an `InputError` if an output is also an input or another output, by any name."""
    taken = {_location(path) for path in inputs if path}
    for output in filter(None, outputs):
        if _location(output) in taken:
            raise InputError(f"{output} is named twice, and writing it would lose its contents")
        taken.add(_location(output))


def sidecar(output: Path, kind: str) -> Path:
    """Returns a hidden local path that belongs to `output` alone, for its lock or its journal."""
    if is_remote(output):
        cache_dir().mkdir(parents=True, exist_ok=True)
        return cache_dir() / f"{hashlib.sha256(str(output).encode()).hexdigest()}.{kind}"
    target = output.resolve()
    name = target.name
    if len(name) > _NAME_CHARACTERS:
        name = f"{name[:50]}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"
    return target.with_name(f".{name}.fidicl-{kind}")


def _location(path: str | Path) -> str:
    return str(path) if is_remote(path) else os.path.realpath(path)


def _delete(lock: Path) -> None:
    with suppress(OSError):  # Windows deletes no open file
        lock.unlink()
