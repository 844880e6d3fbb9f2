"""Keeps a device busy: work starts ahead of the caller, and results come back in order."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

T = TypeVar("T")
R = TypeVar("R")

# Threads that sent work to several devices in different orders would deadlock.
DISPATCH = threading.RLock()


def on_threads(work: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`items` is read on the caller's thread, while the others work."""
    pool = ThreadPoolExecutor(threads)
    try:
        for job in _ahead((pool.submit(work, item) for item in items), threads):
            yield job.result()
    finally:
        pool.shutdown(cancel_futures=True)


def run(program: Callable[[T], R], batches: Iterable[T], lanes: int) -> Iterator[tuple[T, R]]:
    """Each batch with its finished result. Several lanes suit only a single CPU device."""

    def finish(batch: T) -> tuple[T, R]:
        return batch, jax.block_until_ready(program(batch))

    def start(batch: T) -> tuple[T, R]:
        with DISPATCH:
            return batch, program(batch)

    if lanes > 1:
        return on_threads(finish, batches, lanes)
    return ((batch, jax.block_until_ready(out)) for batch, out in _ahead(map(start, batches), 1))


def _ahead(items: Iterable[T], count: int) -> Iterator[T]:
    taken: deque[T] = deque()
    for item in items:
        taken.append(item)
        if len(taken) > count:
            yield taken.popleft()
    yield from taken
