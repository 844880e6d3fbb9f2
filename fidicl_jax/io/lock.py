"""Keeps a second run out of a live output folder, and lets one into a dead run's."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import filelock

from fidicl_jax.errors import InputError
from fidicl_jax.io import hosts
from fidicl_jax.io.paths import is_remote, make_folder, reaching

RENEW_SECONDS = 5.0
_MISSED = 6  # renewals, after which a lease's holder counts as dead
_held: ContextVar[tuple[Path, ...]] = ContextVar("held", default=())


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Every process calls this alike, and the first takes the lock.

    It nests, so that a command can take it before loading what its library call needs.
    """
    with ExitStack() as stack:

        def take() -> None:
            if not is_remote(folder) and not folder.exists():
                stack.callback(_remove_unused, folder)
            local = () if is_remote(folder) else (folder, *folder.parents)
            if file := next(filter(Path.is_file, local), None):
                raise InputError(f"{file} is a file, so {folder} cannot be a folder")
            stack.enter_context(FolderLock(folder).held())

        if folder not in _held.get():
            hosts.from_first(take)
            stack.callback(_held.reset, _held.set((*_held.get(), folder)))
        yield


def _remove_unused(folder: Path) -> None:
    """A command that was refused for its settings leaves nothing behind."""
    with suppress(OSError), filelock.FileLock(folder / ".lock", blocking=False):
        if [path.name for path in folder.iterdir()] == [".lock"]:
            (folder / ".lock").unlink()
            folder.rmdir()


class FolderLock:
    """A bucket has no locks, so there a run keeps changing a lease file. No clocks are compared."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lease = folder, folder / ".lease"
        self._holder = secrets.token_hex(8)
        self._leased = False

    @contextmanager
    def held(self) -> Iterator[None]:
        make_folder(self._folder)
        with self._renewing() if is_remote(self._folder) else self._locking():
            yield

    def check(self) -> None:
        """A run that was out of reach for too long may have lost its lease."""
        if self._leased and not self._read().startswith(self._holder):
            raise self._in_use()

    @contextmanager
    def _locking(self) -> Iterator[None]:
        # The system drops this lock when its process dies, however that happens.
        lock = filelock.FileLock(self._folder / ".lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise self._in_use() from None
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def _renewing(self) -> Iterator[None]:
        def renew() -> None:
            while not done.wait(RENEW_SECONDS):
                with suppress(InputError):  # the next may get through
                    self._write(self._holder + secrets.token_hex(8))

        if found := self._read():
            self._watch(found, _MISSED * RENEW_SECONDS)
        self._write(self._holder)
        # Of two runs that start together, the one that wrote last goes on.
        self._watch(self._holder, RENEW_SECONDS / 2)
        self._leased, done = True, threading.Event()
        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
            renewer.join()
            with suppress(InputError):
                self._write("")
            self._leased = False

    def _watch(self, text: str, seconds: float) -> None:
        for _ in range(round(5 * seconds / RENEW_SECONDS)):
            time.sleep(RENEW_SECONDS / 5)
            if self._read() not in (text, ""):
                raise self._in_use()

    def _read(self) -> str:
        with reaching(self._lease):
            return self._lease.read_text() if self._lease.exists() else ""

    def _write(self, text: str) -> None:
        self.check()
        with reaching(self._lease):
            self._lease.write_text(text)

    def _in_use(self) -> InputError:
        return InputError(f"another run is using {self._folder}; stop it, or name another folder")
