"""Fused kernels for the encoder's self-attention. None is a default, since none has been timed."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from fidicl_jax.errors import InputError, unknown
from fidicl_jax.model import sharding

VARIABLE, PLAIN = "FIDICL_ATTENTION", "plain"
# A kernel reads the whole bias, which grows with the square of a row. Plain attention does not.
LONGEST_ROW = 1024
TILE = 128

Heads = Float[Array, "rows length heads head_size"]
Position = Float[Array, "heads length length"]
Segments = Int[Array, "rows length"]


def _cudnn(q: Heads, k: Heads, v: Heads, position: Position, segment: Segments) -> Heads:
    same = segment[:, None, :, None] == segment[:, None, None, :]
    bias = position[None].astype(q.dtype)
    return jax.nn.dot_product_attention(q, k, v, bias, same, scale=1.0, implementation="cudnn")


def _pallas(q: Heads, k: Heads, v: Heads, position: Position, segment: Segments) -> Heads:
    from jax.experimental.pallas.ops.tpu import flash_attention as flash

    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    bias = jnp.broadcast_to(position.astype(q.dtype), (len(q), *position.shape))
    return flash.flash_attention(q, k, v, bias, flash.SegmentIds(segment, segment)).swapaxes(1, 2)


class Kernel(NamedTuple):
    attend: Callable[[Heads, Heads, Heads, Position, Segments], Heads]
    platform: str

    def __call__(self, q: Heads, k: Heads, v: Heads, bias: Position, segment: Segments) -> Heads:
        """The compiler cannot split a kernel, so each device runs it on its own rows and heads."""
        mesh: Any = jax.typeof(q).sharding.mesh
        run = self.attend
        if mesh.size > 1:
            heads, position, rows = (
                sharding.along(mesh, *axes).spec
                for axes in (("batch", None, "heads"), ("heads",), ("batch",))
            )
            specs = heads, heads, heads, position, rows
            run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False)
        # Padding is one more segment, so that no position is left with nothing to attend to.
        spare, length = -q.shape[1] % TILE, q.shape[1]
        q, k, v = (jnp.pad(x, [(0, 0), (0, spare), (0, 0), (0, 0)]) for x in (q, k, v))
        bias = jnp.pad(bias, [(0, 0), (0, spare), (0, spare)])
        segment = jnp.pad(segment, [(0, 0), (0, spare)], constant_values=-1)
        return run(q, k, v, bias, segment)[:, :length]


KERNELS = {"cudnn": Kernel(_cudnn, "gpu"), "pallas": Kernel(_pallas, "tpu")}


def check_name(name: str) -> None:
    if name not in (PLAIN, *KERNELS):
        raise unknown("attention", name, (PLAIN, *KERNELS))


def available(platform: str, dtype: DTypeLike) -> list[str]:
    """In float32, neither kernel would keep all the bits."""
    fitting = [name for name, kernel in KERNELS.items() if kernel.platform == platform]
    return [PLAIN, *(fitting if jnp.dtype(dtype) == jnp.bfloat16 else ())]


def name_chosen() -> str:
    return os.environ.get(VARIABLE) or PLAIN


def chosen(platform: str, dtype: DTypeLike, name: str | None = None) -> Kernel | None:
    """By default, the one that the environment names. None is plain attention."""
    name = name or name_chosen()
    check_name(name)
    if name not in available(platform, dtype):
        raise InputError(
            f"{name} attention needs bfloat16 on a {KERNELS[name].platform.upper()}, "
            f"and this is {jnp.dtype(dtype).name} on a {platform.upper()}"
        )
    return KERNELS.get(name)
