"""What the processes of one run must agree on. All make the same calls in the same order."""

import json
import os
import secrets
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fidicl_jax.errors import InputError
from fidicl_jax.io.paths import make_folder, reaching

_largest = jax.jit(jnp.max)


def join(coordinator: str | None, count: int | None, number: int | None) -> None:
    """Joins this process, of that `number`, to the others for the rest of its life.

    Only a program's entry point calls this, before anything uses a device.
    """
    if coordinator is not None:
        _connect(coordinator, count, number)
    elif count not in (None, 1):
        raise InputError("--processes needs --coordinator")
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # CPU processes wait for each other for ever unless their programs are the same down to
        # the source paths in them, which differ with the install and in cached programs.
        jax.config.update("jax_traceback_in_locations_limit", 0)
        jax.config.update("jax_enable_compilation_cache", False)


def _connect(coordinator: str, count: int | None, number: int | None) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        if coordinator == "auto":  # only then may JAX ask a metadata server
            jax.distributed.initialize(local_device_ids=_slurm_gpus())
        elif count is None or number is None or not 0 <= number < count:
            raise InputError("--coordinator needs --processes, and a --process-id below that")
        else:
            jax.distributed.initialize(
                coordinator, count, number, cluster_detection_method="deactivate"
            )
    except InputError:
        raise
    except (ValueError, RuntimeError) as error:
        raise InputError(f"cannot join the other processes: {error}") from None
    signal.signal(signal.SIGTERM, handler)  # JAX's own would swallow the signal


def _slurm_gpus() -> list[int] | None:
    """All of the node's, for its only task. JAX would give each task one GPU."""
    tasks, gpus = os.environ.get("SLURM_NTASKS"), os.environ.get("CUDA_VISIBLE_DEVICES")
    if tasks and gpus and tasks == os.environ.get("SLURM_STEP_NUM_NODES"):
        return None if "JAX_LOCAL_DEVICE_IDS" in os.environ else list(range(gpus.count(",") + 1))
    return None


def is_first() -> bool:
    return jax.process_index() == 0


def from_first(work: Callable[[], Any]) -> Any:
    """The first process alone does `work`. All get its result, through JSON, or its refusal."""
    try:
        outcome = {"value": work() if is_first() else None}
    except (InputError, OSError) as error:
        if jax.process_count() == 1:
            raise
        outcome = {"error": str(error)}
    text = json.dumps(outcome).encode()
    if jax.process_count() > 1:
        size = int(multihost_utils.broadcast_one_to_all(np.int32(len(text))))
        codes = np.frombuffer(text.ljust(size)[:size], np.uint8).astype(np.int32)
        text = multihost_utils.broadcast_one_to_all(codes).astype(np.uint8).tobytes()
    if "error" in (outcome := json.loads(text)):
        raise InputError(outcome["error"])
    return outcome["value"]


def all_see(folder: Path) -> bool:
    """Whether every process finds what the first writes there."""

    def write() -> str:
        make_folder(folder)
        # A new name each time, as a network file system may remember an old one's content.
        name = f".seen-{secrets.token_hex(8)}"
        with reaching(folder):
            (folder / name).write_bytes(b"")
        return name

    mark = folder / from_first(write)
    with reaching(folder):
        missing = not mark.exists()
    seen = not largest(missing)
    with reaching(folder):
        if is_first():
            mark.unlink()
    return seen


def largest(number: int) -> Array:
    """Of all the processes' numbers. Nothing waits until the result is read."""
    spread = NamedSharding(Mesh(np.array(jax.devices()), "all"), PartitionSpec("all"))
    own = np.array([number], np.int32)
    return _largest(jax.make_array_from_callback((jax.device_count(),), spread, lambda _: own))
