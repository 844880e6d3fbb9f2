"""Turns SIGTERM and Ctrl-C into a request that every process sees at the same step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from fidicl_jax.io import hosts


class Stopped(Exception):
    """The run is unfinished, and saved."""

    def __init__(self, step: int, signal_number: int) -> None:
        super().__init__(f"Stopped, with step {step:,} saved. The same command resumes.")
        self.signal_number = signal_number


class StopRequest:
    """JAX's own preemption notice is not used, as a single process never gets it."""

    def __init__(self) -> None:
        self._signal = 0
        self._agreed: Any = 0

    def poll(self) -> int:
        """The signal's number, or 0. Several processes get it a poll late, so as not to wait."""
        if jax.process_count() == 1:
            return self._signal
        earlier, self._agreed = self._agreed, hosts.largest(self._signal)
        return int(earlier)

    @contextmanager
    def listening(self) -> Iterator[None]:
        def note(number: int, _: object) -> None:
            if number == self._signal == signal.SIGINT:
                raise KeyboardInterrupt  # a second Ctrl-C does not wait
            self._signal = number

        main = threading.current_thread() is threading.main_thread()
        before = {n: signal.signal(n, note) for n in (signal.SIGTERM, signal.SIGINT) if main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
