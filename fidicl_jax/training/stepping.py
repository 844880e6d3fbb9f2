"""Takes a run's steps, and gives each one's metrics without making the devices wait."""

import math
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

import jax

from fidicl_jax.errors import InputError
from fidicl_jax.model import runtime
from fidicl_jax.training import optimizers
from fidicl_jax.training.batching import Update
from fidicl_jax.training.objectives import Metrics
from fidicl_jax.training.step import State
from fidicl_jax.training.stopping import StopRequest
from fidicl_jax.training.task_losses import SLOT_TOTALS, by_task
from fidicl_jax.training.trainer import Trainer

StepMetrics = dict[str, Any]  # a line of metrics.jsonl: numbers, and a dict of them under "tasks"


class FinishedStep(NamedTuple):
    """`state` is given only where it is to be saved; elsewhere the next step has overwritten it."""

    number: int
    metrics: StepMetrics
    state: State | None = None


def take_steps(
    trainer: Trainer,
    state: State,
    updates: Iterable[Update],
    start: int,
    stop: StopRequest,
    profiling: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Generator[FinishedStep, None, None]:
    """Makes a step on each of `updates`, numbered from `start + 1`, and yields it once it is done.

    A step's metrics are read only after the next step has begun. Where a checkpoint is due, or
    `stop` has a signal, the devices instead stay idle while the caller saves the state.
    `profiling` is entered for the steps in `Training.profile`.
    """
    run, meter, unread = trainer.run, _Meter(trainer), None
    first_traced, last_traced = run.training.profile or (0, 0)
    asked = time.monotonic()
    with ExitStack() as trace:
        for step, update in enumerate(updates, start + 1):
            meter.sums.update({"wait": time.monotonic() - asked})
            if step == max(first_traced, start + 1) <= last_traced:
                trace.enter_context(profiling())
            rate = optimizers.learning_rate(run.optimizer, run.training.steps, step - 1)
            state, metrics = trainer.step(state, update.batches, run.training.seed, step, rate)
            if unread:
                yield FinishedStep(step - 1, meter.read(*unread))
            unread = step, update, rate, metrics
            if step == last_traced:
                jax.block_until_ready(metrics)
                trace.close()
            if stop.poll() or run.saves_at(step):
                finished, unread = FinishedStep(step, meter.read(*unread), state), None
                paused = time.monotonic()
                yield finished
                meter.since += time.monotonic() - paused
            asked = time.monotonic()


class _Meter:
    """Adds the speed since the last logged step to a step's own metrics."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._peak_flops = runtime.matmul_ceiling(trainer.dtype).best * trainer.mesh.size
        self.since, self.sums = time.monotonic(), Counter[str]()

    def read(self, step: int, update: Update, rate: float, metrics: Metrics) -> StepMetrics:
        """Waits for the step's metrics, and raises an `InputError` if one is not finite."""
        fetched = jax.device_get(metrics)
        totals = fetched.pop(SLOT_TOTALS, None)
        values = {name: float(value) for name, value in fetched.items()}
        if broken := [name for name in ("loss", *values) if not math.isfinite(values[name])]:
            raise InputError(
                f"{broken[0]} is {values[broken[0]]} at step {step:,}, which was not saved; "
                "start again in another work folder, with a lower Optimizer.learning_rate"
            )
        seconds, sums = time.monotonic() - self.since, self.sums
        flops = self._trainer.needed_flops(update)
        sums.update(steps=1, tokens=update.needed.tokens, places=update.places, flops=flops)
        if self._trainer.run.logs_at(step):
            self.since, self.sums = time.monotonic(), Counter()
        return {
            "step": step,
            # A sum of several means is shown as their mean, so that all runs read alike.
            "loss": values.pop("loss") / update.loss_divisor,
            "learning_rate": rate,
            **values,
            "micro_batches": len(update.batches),
            "step_seconds": seconds / sums["steps"],
            "tokens_per_second": sums["tokens"] / seconds,
            "padding": 1 - sums["tokens"] / sums["places"],
            "input_wait": sums["wait"] / seconds,
            "utilization": sums["flops"] / seconds / self._peak_flops,
            **({} if totals is None else {"tasks": by_task(totals, update.tasks)}),
        }
