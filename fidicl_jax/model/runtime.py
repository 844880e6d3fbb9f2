"""Choices that depend on the machine: the float type, and where compiled programs are kept."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import platformdirs

from fidicl_jax.errors import InputError, unknown

DTYPES = ("auto", "float32", "bfloat16")


def resolve_dtype(name: str) -> jnp.dtype:
    if name in ("float16", "fp16", "half"):
        raise InputError("T5's activations overflow in float16; use bfloat16 or float32")
    if name not in DTYPES:
        raise unknown("dtype", name, DTYPES)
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


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, unless the user has given it a folder already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = cache_dir() / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        # The default of a second would skip most of a small model's programs.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


def cache_dir() -> Path:
    return Path(os.environ.get("FIDICL_CACHE_DIR") or platformdirs.user_cache_path("fidicl"))
