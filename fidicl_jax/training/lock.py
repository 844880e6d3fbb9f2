"""Keeps a second run out of a live work folder, and lets one into a dead run's."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from fidicl_jax.errors import InputError
from fidicl_jax.paths import is_remote, make_folder, reaching

RENEW_SECONDS = 5.0
_MISSED = 6  # renewals, after which a lease's holder counts as dead


def _in_use(folder: Path) -> InputError:
    return InputError(f"another run is using {folder}; stop it, or name another work folder")


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    make_folder(folder)
    if is_remote(folder):
        with _lease(folder):
            yield
        return
    # The system drops this lock when its process dies, however that happens.
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise _in_use(folder) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _lease(folder: Path) -> Iterator[None]:
    """A bucket has no locks, so a run keeps changing a file. No clocks are compared."""
    path, done = folder / ".lease", threading.Event()

    def read() -> str:
        with reaching(path):
            return path.read_text() if path.exists() else ""

    def write(text: str) -> str:
        with reaching(path):
            path.write_text(text)
        return text

    def watch(text: str, seconds: float) -> None:
        for _ in range(round(5 * seconds / RENEW_SECONDS)):
            time.sleep(RENEW_SECONDS / 5)
            if read() not in (text, ""):
                raise _in_use(folder)

    def renew() -> None:
        while not done.wait(RENEW_SECONDS):
            with suppress(InputError):  # the next may get through
                write(secrets.token_hex())

    if found := read():
        watch(found, _MISSED * RENEW_SECONDS)
    # Of two runs that start together, the one that wrote last goes on.
    watch(write(secrets.token_hex()), RENEW_SECONDS / 2)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        done.set()
        renewer.join()
        with suppress(InputError):
            write("")
