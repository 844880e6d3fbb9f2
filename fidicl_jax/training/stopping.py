"""Turns SIGTERM and Ctrl-C into a request that every process sees at the same step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from fidicl_jax.errors import Stopped
from fidicl_jax.io import hosts


class StopRequest:
    """JAX's own preemption notice is not used, as a single process never gets it."""

    def __init__(self) -> None:
        self.signal = 0  # as of the latest poll
        self._received = 0
        self._agreed: Any = 0

    def poll(self) -> int:
        """Returns the signal's number, or 0. Several processes get it a poll late, not to wait."""
        if jax.process_count() == 1:
            self.signal = self._received
        else:
            earlier, self._agreed = self._agreed, hosts.largest(self._received)
            self.signal = int(earlier)
        return self.signal

    def raise_if_asked(self, saved_step: int) -> None:
        """Raises `Stopped` if the latest poll found a signal."""
        if self.signal:
            message = f"Stopped, with step {saved_step:,} saved. The same command resumes."
            raise Stopped(message, self.signal)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Notes the signals within the block. Only the main thread can."""

        def note(number: int, _: object) -> None:
            if number == self._received == signal.SIGINT:
                raise KeyboardInterrupt  # a second Ctrl-C does not wait
            self._received = number

        self.poll()  # which compiles, on several hosts
        main = threading.current_thread() is threading.main_thread()
        before = {n: signal.signal(n, note) for n in (signal.SIGTERM, signal.SIGINT) if main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
