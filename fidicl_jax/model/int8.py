"""Matrices in eight bits, for `--dtype int8`. They are derived at load and never saved."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int8


@jax.jit(static_argnums=1)
def _rounded(x: Float[Array, "*shape"], axis: int) -> tuple[Int8[Array, "*shape"], Array]:
    """Whole numbers, and the step between them for each line along `axis`."""
    step = jnp.maximum(jnp.abs(x).max(axis, keepdims=True), 1e-30) / 127
    return jnp.round(x * (1 / step)).astype(jnp.int8), step


class Int8Matrix(nnx.Module):
    """Each output column has a scale, and so has each position that it is applied to."""

    def __init__(self, weights: nnx.Param) -> None:
        values, step = _rounded(weights[...], -2)
        self.values = nnx.Param(values, axes=weights.axes)
        self.step = nnx.Param(step, axes=(*weights.axes[:-2], None, weights.axes[-1]))

    @property
    def dtype(self) -> jnp.dtype:
        return self.step.dtype

    def __call__(self, x: Float[Array, "positions fan_in"]) -> Float[Array, "positions fan_out"]:
        values, step = _rounded(x, -1)
        whole = jnp.dot(values, self.values[...], preferred_element_type=jnp.int32)
        return whole * step * self.step[...]
