"""A run's Orbax checkpoints: written in the background, and whole or absent."""

import errno
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from fidicl_jax.errors import InputError
from fidicl_jax.io.paths import is_remote
from fidicl_jax.io.versioned import check_version
from fidicl_jax.training.params import Params
from fidicl_jax.training.step import State

FORMAT_VERSION = 1


@contextmanager
def quiet_orbax() -> Iterator[None]:
    """Hides Orbax's logs. A failed save is raised once, but each of its writes logs it too."""

    def is_critical(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.CRITICAL

    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("absl", "asyncio")):
            logger.addFilter(is_critical)
            stack.callback(logger.removeFilter, is_critical)
        yield


class _Retention:
    def __init__(self, latest: int, best: Callable[[], int | None]) -> None:
        self.latest, self.best = latest, best

    def should_preserve(self, checkpoints: Sequence[Any], *, context: object) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        return [step in (*sorted(steps)[-self.latest :], self.best()) for step in steps]


class Checkpoints:
    """Keeps the `keep` latest and the `best`. Others go only once a newer one is whole."""

    def __init__(
        self, folder: Path, keep: int | None = None, best: Callable[[], int | None] = lambda: None
    ) -> None:
        """Without `keep` it only reads, and leaves alone a save that another process has begun."""
        self._folder = str(folder if is_remote(folder) else folder.absolute())
        options = ocp.CheckpointManagerOptions(read_only=True, create=False)
        if keep is not None:
            options = ocp.CheckpointManagerOptions(
                preservation_policy=_Retention(keep, best), cleanup_tmp_directories=True
            )
        with self._blaming("open"):
            self._manager = ocp.CheckpointManager(self._folder, options=options)

    @property
    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def save(self, step: int, state: State, record: dict[str, Any]) -> None:
        """Starts a save, and returns once the arrays are copied to the host."""
        items = ocp.args.Composite(
            params=ocp.args.StandardSave(state.trainable | state.frozen),
            moments=ocp.args.StandardSave(state.opt_state),
            run=ocp.args.JsonSave({"format_version": FORMAT_VERSION, "step": step, **record}),
        )
        with self._blaming("save to"):
            self._manager.save(step, args=items, force=True)

    def wait(self) -> None:
        with self._blaming("save to"):
            self._manager.wait_until_finished()

    def check(self) -> None:
        """Raises the failure of a save in the background, without waiting for one."""
        with self._blaming("save to"):
            self._manager.check_for_errors()

    def record(self, step: int) -> dict[str, Any]:
        record = self._restore(step, "run", ocp.args.JsonRestore())
        check_version(record["format_version"], FORMAT_VERSION, self._folder)
        return record

    def params(self, step: int, like: State) -> Params:
        """Restores the parameters with the shardings of `like`, which may be another mesh's."""
        return self._restore(step, "params", ocp.args.StandardRestore(like.trainable | like.frozen))

    def params_on_host(self, step: int) -> Params:
        """Returns the saved parameters as NumPy arrays, whatever mesh they were trained on."""
        with self._blaming(f"read step {step} of"):
            metadata = ocp.StandardCheckpointer().metadata(f"{self._folder}/{step}/params")
        like = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), metadata.item_metadata.tree)
        return self._restore(step, "params", ocp.args.StandardRestore(like))

    def state(self, step: int, like: State) -> State:
        params = self.params(step, like)
        return State(
            {name: params[name] for name in like.trainable},
            {name: params[name] for name in like.frozen},
            self._restore(step, "moments", ocp.args.StandardRestore(like.opt_state)),
        )

    def _restore(self, step: int, item: str, how: Any) -> Any:
        remedy = "; if that step is damaged, move it away to resume from an earlier one"
        with self._blaming(f"read step {step} of", remedy):
            return self._manager.restore(step, args=ocp.args.Composite(**{item: how}))[item]

    @contextmanager
    def _blaming(self, action: str, remedy: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore reports even a full disk as a ValueError
            # The system's own words, if any, come after a page of its file names.
            found = [text for text in map(os.strerror, errno.errorcode) if text in str(error)]
            why = max(found, key=len, default=str(error).strip().partition("\n")[0][:200])
            raise InputError(f"cannot {action} {self._folder}: {why}{remedy}") from error
