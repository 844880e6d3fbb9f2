"""Choices that depend on the machine: the float type, the mesh, and the cache of programs."""

import os
import timeit
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import platformdirs
import psutil
from jax.sharding import Mesh
from jax.typing import DTypeLike

from fidicl_jax.errors import InputError, unknown
from fidicl_jax.model import sharding
from fidicl_jax.model.attention import product
from fidicl_jax.model.t5 import T5

DTYPES = ("auto", "float32", "bfloat16")


def check_dtype(name: str) -> None:
    if name in ("float16", "fp16", "half"):
        raise InputError("T5's activations overflow in float16; use bfloat16 or float32")
    if name not in DTYPES:
        raise unknown("dtype", name, DTYPES)


def resolve_dtype(name: str) -> jnp.dtype:
    check_dtype(name)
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
    """The memory that JAX may use on a GPU or a TPU."""
    return (device.memory_stats() or {}).get("bytes_limit")


def training_bytes() -> int:
    """For each device. CPU devices share half of the host's memory."""
    share = psutil.virtual_memory().total // 2 // jax.local_device_count()
    return accelerator_bytes(jax.local_devices()[0]) or share


def mesh_for(model: T5, dtype: DTypeLike) -> Mesh:
    """For inference, which is fastest with whole weights on each device."""
    size = sum(leaf.size for leaf in jax.tree.leaves(model)) * jnp.dtype(dtype).itemsize
    limit = accelerator_bytes(jax.local_devices()[0])
    if limit is None or size <= limit // 2:
        return sharding.make_mesh()
    return sharding.make_mesh(fsdp=sharding.widest_fsdp(model.config, jax.device_count()))


def matmul_ceiling(dtype: DTypeLike) -> float:
    """FLOP/s of one device on a large square product, as the model computes it."""
    size = 1024 if jax.default_backend() == "cpu" else 8192
    square = jnp.ones((size, size), dtype, device=jax.local_devices()[0])
    multiply = jax.jit(partial(product, "ij,jk->ik"))
    seconds = timeit.repeat(
        lambda: multiply(square, square).block_until_ready(), number=1, repeat=20
    )
    return 2 * size**3 / min(seconds)


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, unless the user has given it a folder already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = cache_dir() / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        # The default of a second would skip most of a small model's programs.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


def cache_dir() -> Path:
    return Path(os.environ.get("FIDICL_CACHE_DIR") or platformdirs.user_cache_path("fidicl"))
