"""Gathers concurrent requests into shared batches."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import groupby, islice
from typing import NamedTuple

from fidicl_jax.predict.fit_state import FitState
from fidicl_jax.predict.prediction import Prediction
from fidicl_jax.predict.prompt import Tally
from fidicl_jax.predict.task import Item

_BATCH_ROWS = 64  # more would be no faster, and the first would wait longer
# Clients that were just answered together come back together. Waiting for them may take this
# share of the last batch's time, which a lone client never pays.
_PATIENCE, _MOST_SECONDS = 0.1, 0.05


class _Job(NamedTuple):
    fit: FitState  # the classifier when the request came, whose prompt has read `items`
    items: list[Item]
    result: Future[list[Prediction | None]]


class Batcher:
    """One thread predicts all that has arrived while it worked on the last batch."""

    def __init__(self, on_batch: Callable[[int], object]) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._on_batch = on_batch
        self._clients = 0  # the requests that were in flight as the last batch ended

    def submit(self, fit: FitState, items: list[Item]) -> Future[list[Prediction | None]]:
        self._jobs.put(job := _Job(fit, items, Future()))
        return job.result

    @contextmanager
    def running(self) -> Iterator[None]:
        """Works until the block ends, and then finishes what was submitted."""
        thread = threading.Thread(target=self._work, name="batcher")
        thread.start()
        try:
            yield
        finally:
            self._jobs.put(None)
            thread.join()

    def _work(self) -> None:
        seconds = 0.0
        while jobs := self._gather(min(_PATIENCE * seconds, _MOST_SECONDS)):
            began = time.monotonic()
            wanted = [job for job in jobs if job.result.set_running_or_notify_cancel()]
            for _, same in groupby(wanted, lambda job: id(job.fit)):
                self._predict(list(same))
            seconds = time.monotonic() - began

    def _gather(self, patience: float) -> list[_Job]:
        """Returns the next batch's jobs, or none once it is told to stop."""
        jobs: list[_Job] = []
        job = self._jobs.get()
        deadline = time.monotonic() + patience
        with suppress(queue.Empty):
            while job:
                jobs.append(job)
                if sum(len(one.items) for one in jobs) >= _BATCH_ROWS:
                    return jobs
                wait = max(0, deadline - time.monotonic()) if len(jobs) < self._clients else 0
                job = self._jobs.get(timeout=wait)
            self._jobs.put(None)
        return jobs

    def _predict(self, jobs: list[_Job]) -> None:
        items = [item for job in jobs for item in job.items]
        try:
            found = iter(list(jobs[0].fit.predictor.predict(items, tally=Tally())))
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].result.set_exception(error)
            else:  # one request's bad row must not fail the others
                for job in jobs:
                    self._predict([job])
            return
        self._on_batch(len(items))
        self._clients = len(jobs) + self._jobs.qsize()
        for job in jobs:
            job.result.set_result(list(islice(found, len(job.items))))
