"""Choices that depend on the machine: the float type, the mesh, and the cache of programs."""

import os
import threading
import timeit
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import psutil
from jax import Array
from jax._src.xla_bridge import backends_are_initialized  # public calls would start them
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Shaped

from fidicl_jax.errors import InputError, unknown
from fidicl_jax.io import hosts
from fidicl_jax.io.paths import cache_dir, is_remote
from fidicl_jax.model import sharding
from fidicl_jax.model.attention import product
from fidicl_jax.model.t5 import T5

INT8 = "int8"
DTYPES = ("auto", "float32", "bfloat16", INT8)


class _Fork:
    """A child of `fork` inherits JAX's state but not its threads, and would wait for them."""

    after_start = False  # in the parent, as of the last fork
    is_broken = False

    @classmethod
    def before(cls) -> None:
        cls.after_start = backends_are_initialized()

    @classmethod
    def in_child(cls) -> None:
        cls.is_broken = cls.after_start


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_Fork.before, after_in_child=_Fork.in_child)


def is_forked() -> bool:
    """Whether this process was forked from one in which JAX had started."""
    return _Fork.is_broken


def check_not_forked() -> None:
    if is_forked():
        raise RuntimeError(
            "this process was forked after JAX had started, and JAX would hang in it. "
            "Start workers with multiprocessing.get_context('spawn'), or use threads, or load the "
            "model only in each worker, after the fork (for gunicorn, drop --preload)"
        )


def check_dtype(name: str, *, training: bool = False) -> None:
    if training and name == INT8:
        raise InputError("int8 has no gradients; train and fine-tune in bfloat16 or float32")
    if name in ("float16", "fp16", "half"):
        raise InputError("T5's activations overflow in float16; use bfloat16 or float32")
    if name not in DTYPES:
        raise unknown("dtype", name, DTYPES)


def resolve_dtype(name: str, *, training: bool = False) -> jnp.dtype:
    """Returns the float type for a `--dtype`. int8 has float32 for all that it does not round."""
    check_dtype(name, training=training)
    if name == INT8:
        name = "float32"
    if name == "auto":
        name = "bfloat16" if has_fast_bfloat16(jax.devices()[0]) else "float32"
    return jnp.dtype(name)


def has_fast_bfloat16(device: jax.Device, cpu_info: Path = Path("/proc/cpuinfo")) -> bool:
    """Whether the device multiplies bfloat16 faster than float32."""
    if device.platform == "tpu":
        return True
    if device.platform == "gpu":
        # NVIDIA's numbers are like "8.0", which is Ampere.
        major = str(getattr(device, "compute_capability", "")).partition(".")[0]
        return major.isdigit() and int(major) >= 8
    words = set(cpu_info.read_text().split()) if cpu_info.exists() else set()
    # Intel's AVX-512 bfloat16 instructions have no more throughput than its float32 ones.
    return "amx_bf16" in words or {"avx512_bf16", "AuthenticAMD"} <= words


def accelerator_bytes(device: jax.Device) -> int | None:
    """Returns the memory that JAX may use on a GPU or a TPU, or None for a CPU."""
    return (device.memory_stats() or {}).get("bytes_limit")


def training_bytes() -> int:
    """Returns the memory that training may use on a device. CPUs share half of the host's."""
    share = psutil.virtual_memory().total // 2 // jax.local_device_count()
    return accelerator_bytes(jax.local_devices()[0]) or share


def mesh_for(model: T5, dtype: DTypeLike) -> Mesh:
    """Returns a mesh for inference, with whole weights on each device if they fit."""
    check_not_forked()
    size = sum(leaf.size for leaf in jax.tree.leaves(model)) * jnp.dtype(dtype).itemsize
    limit = accelerator_bytes(jax.local_devices()[0])
    if limit is None or size <= limit // 2:
        return sharding.make_mesh()
    return sharding.make_mesh(fsdp=sharding.widest_fsdp(model.config, jax.device_count()))


def cores() -> int:
    """Returns the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compiler_options(backend: str) -> dict[str, Any] | None:
    # XLA's own loops would use half of an AVX-512 register.
    return {"xla_cpu_prefer_vector_width": 512} if backend == "cpu" else None


class Ceiling(NamedTuple):
    """FLOP/s of one device on a large square product."""

    best: float
    sustained: float  # the mean, which on a shared machine is well below the best


def matmul_ceiling(dtype: DTypeLike, seconds: float = 0.2) -> Ceiling:
    size = 1024 if jax.default_backend() == "cpu" else 8192
    square, times = _numbers(size, jnp.dtype(dtype)), [0.0]
    _square(square).block_until_ready()
    while sum(times) < seconds:
        times.append(timeit.timeit(lambda: _square(square).block_until_ready(), number=1))
    return Ceiling(2 * size**3 / min(times[1:]), 2 * size**3 / fmean(times[1:]))


@jax.jit(static_argnums=(0, 1))
def _numbers(size: int, dtype: jnp.dtype) -> Shaped[Array, "size size"]:
    """Returns a random matrix. Chips draw less power on constants, and so run too fast."""
    return (8 * jax.random.normal(jax.random.key(0), (size, size))).astype(dtype)


@jax.jit
def _square(x: Shaped[Array, "size size"]) -> Shaped[Array, "size size"]:
    if x.dtype == jnp.int8:
        return jnp.dot(x, x, preferred_element_type=jnp.int32)
    return product("ij,jk->ik", x, x)


@contextmanager
def compile_cache(output: Path | None = None) -> Iterator[None]:
    """Turns on JAX's persistent cache within the block, unless the user has given it a folder.

    JAX's settings are global, so blocks that overlap, in any thread, share the first one's, and
    the last to end restores them. It also works as a decorator.
    """
    with _CacheUsers.lock:
        if not _CacheUsers.count:
            _CacheUsers.restore = _enable_cache(output)
        _CacheUsers.count += 1
    try:
        yield
    finally:
        with _CacheUsers.lock:
            _CacheUsers.count -= 1
            if not _CacheUsers.count:
                _CacheUsers.restore.close()


class _CacheUsers:
    lock, count, restore = threading.Lock(), 0, ExitStack()


def _enable_cache(output: Path | None) -> ExitStack:
    """Returns a stack that undoes the changes."""
    with ExitStack() as stack:
        # JAX and Orbax would otherwise import TensorFlow to reach a bucket, if it is installed.
        if "EPATH_USE_TF" not in os.environ:
            os.environ["EPATH_USE_TF"] = "0"
            stack.callback(os.environ.pop, "EPATH_USE_TF")
        if jax.config.values["jax_compilation_cache_dir"] is None:
            stack.callback(compilation_cache.reset_cache)
            for name, value in _cache_settings(output).items():
                stack.callback(jax.config.update, name, jax.config.values[name])
                jax.config.update(name, value)
        return stack.pop_all()


def _cache_settings(output: Path | None) -> dict[str, Any]:
    """Returns JAX's settings for a cache that suits the run's hosts and its `output`.

    Only the first process writes the cache, and one that has a program while the others compile
    theirs can leave them waiting for its share of the autotuning. So several processes have a cache
    that all can see, in `output`, or none. A host that writes to a bucket may lose its disk, so its
    cache goes there too. A CPU's programs suit only the CPU that compiled them.
    """
    several = jax.distributed.is_initialized()
    if output and (several or is_remote(output)) and jax.default_backend() != "cpu":
        if hosts.all_see(folder := output / "compiled"):
            # XLA's own caches are written by its C++, with no client for buckets.
            return {
                "jax_compilation_cache_dir": str(folder),
                "jax_persistent_cache_enable_xla_caches": "none",
            }
    elif not several:
        # The default of a second would skip most of a small model's programs.
        return {
            "jax_compilation_cache_dir": str(cache_dir() / "compiled"),
            "jax_persistent_cache_min_compile_time_secs": 0.0,
        }
    return {}
