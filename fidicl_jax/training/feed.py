"""Prepares a run's updates ahead of the devices.

Several fast devices finish an update in little more time than Python takes to prepare one, and a
thread would hold Python's lock meanwhile. So a second process does it, by running this module.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import TYPE_CHECKING

from fidicl_jax.data.episodes import Sampler
from fidicl_jax.data.examples import Episode
from fidicl_jax.errors import warn
from fidicl_jax.fusion.methods import identity_of
from fidicl_jax.training.batching import Update

if TYPE_CHECKING:  # the second process starts faster without it
    from fidicl_jax.training.trainer import Trainer

_AHEAD = 4  # updates
_WORTH_A_PROCESS = 100  # updates; starting one takes seconds


def draw(sampler: Sampler, count: int, steps_done: int) -> list[Episode]:
    """Returns the `count` episodes of the step that follows `steps_done` others."""
    return [sampler.episode(steps_done, slot) for slot in range(count)]


def _prepare(
    pack: Callable[[Sequence[Episode]], Update], sampler: Sampler, count: int, steps_done: int
) -> Update:
    episodes = draw(sampler, count, steps_done)
    return pack(episodes)._replace(tasks=[sampler.datasets[episode.task] for episode in episodes])


def updates(trainer: "Trainer", sampler: Sampler, start: int) -> Generator[Update, None, None]:
    """Yields the prefetched updates of the steps after `start`."""
    episodes, steps = trainer.run.episodes, range(start, trainer.run.training.steps)

    def build(step: int) -> Update:
        return _prepare(trainer.pack, sampler, episodes.count, step)

    # The other process knows neither a recipe nor a user's method or sampler.
    plain = type(sampler) is Sampler and not (trainer.recipe.name or identity_of(episodes.method))
    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        source: Callable[[int], Update] = build
        if plain and trainer.compiles_ahead and len(steps) >= _WORTH_A_PROCESS:
            job = pickle.dumps((trainer.batcher, sampler, episodes.count, steps))
            source = stack.enter_context(_from_process(job, build))
        jobs = (pool.submit(source, step) for step in steps)
        waiting = deque(islice(jobs, _AHEAD))
        while waiting:
            waiting.extend(islice(jobs, 1))
            yield waiting.popleft().result()


@contextmanager
def _from_process(job: bytes, build: Callable[[int], Update]) -> Iterator[Callable[[int], Update]]:
    """Gives each step's update in turn. If the process ends early, `build` takes over."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # `build` meets the same fault, and reports it
        env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    working = True

    def receive(step: int) -> Update:
        nonlocal working
        assert process.stdout
        if working:
            with suppress(EOFError, ValueError, pickle.UnpicklingError):
                return pickle.load(process.stdout)
        if working:  # unless it was ended on purpose meanwhile
            working = False
            warn("the process that prepares updates has ended; training goes on without it")
        return build(step)

    with process:
        try:
            assert process.stdin
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.write(job)
            yield receive
        finally:
            working = False
            process.kill()


def _serve() -> None:
    # A scheduler signals every process, and the run needs updates until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    batcher, sampler, count, steps = pickle.load(sys.stdin.buffer)
    for step in steps:
        update = _prepare(batcher, sampler, count, step)
        pickle.dump(update._replace(episodes=[]), sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
