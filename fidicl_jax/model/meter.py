"""Measures a piece of work: its time, the time spent compiling for it, and peak memory."""

import ctypes
import platform
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import jax
import psutil

_SAMPLE_SECONDS = 0.02


@dataclass
class Measurement:
    seconds: float = 0.0
    compile_seconds: float = 0.0  # or fetching programs from JAX's cache
    peak_bytes: int = 0


def _bytes_in_use() -> int:
    """Returns the bytes in use on the first device, or in the whole process on a CPU."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_in_use") or psutil.Process().memory_info().rss


def release_memory() -> None:
    """Makes glibc give back what a trial freed, which would otherwise count towards the next."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def measured() -> Iterator[Measurement]:
    """Measures the block. Memory is sampled, as a device's record of its peak cannot be reset."""
    measurement, done = Measurement(peak_bytes=_bytes_in_use()), threading.Event()

    def sample() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            measurement.peak_bytes = max(measurement.peak_bytes, _bytes_in_use())

    def compiled(event: str, duration_secs: float, **_: str | int) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            measurement.compile_seconds += duration_secs

    sampler = threading.Thread(target=sample)
    sampler.start()
    jax.monitoring.register_event_duration_secs_listener(compiled)
    began = time.perf_counter()
    try:
        yield measurement
    finally:
        measurement.seconds = time.perf_counter() - began
        done.set()
        sampler.join()
        jax.monitoring.unregister_event_duration_listener(compiled)
