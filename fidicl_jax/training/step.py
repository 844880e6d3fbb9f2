"""One update, compiled for a mesh. It does no I/O."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding

from fidicl_jax.model import runtime, sharding
from fidicl_jax.training.objectives import Metrics, Objective
from fidicl_jax.training.optimizers import Axes
from fidicl_jax.training.params import Params


class State(NamedTuple):
    trainable: Params
    frozen: Params
    moments: optax.OptState


def device_bytes(tree: Any) -> int:
    """What each device holds of these sharded arrays."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


class Step:
    """Accumulating compiles once for each shape of micro-batch, and applying the sum once."""

    def __init__(
        self,
        objective: Objective,
        descent: optax.GradientTransformation,
        trainable: Params,
        frozen: Params,
        axes: Axes,
        mesh: Mesh,
    ) -> None:
        """Reads only the parameters' shapes."""
        self.mesh, self._objective, self._descent = mesh, objective, descent
        shapes = trainable | frozen

        def place(path: tuple[Any, ...], leaf: Any) -> NamedSharding:
            # A moment lies where its parameter does. Adafactor's factored ones are small.
            name = next((key.key for key in path if getattr(key, "key", None) in axes), "")
            whole = name and leaf.shape == shapes[name].shape
            return sharding.along(mesh, *axes[name]) if whole else sharding.along(mesh)

        state = jax.eval_shape(
            lambda own, rest: State(own, rest, descent.init(own)), trainable, frozen
        )
        where: State = jax.tree.map_with_path(place, state)
        self.abstract: State = jax.tree.map(
            lambda leaf, at: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=at), state, where
        )
        everywhere = sharding.along(mesh)
        self._moments = jax.jit(descent.init, out_shardings=where.moments)
        self._zeros = jax.jit(optax.tree.zeros_like, out_shardings=where.trainable)
        jit = partial(jax.jit, compiler_options=runtime.compiler_options(sharding.platform(mesh)))
        self._compiled_accumulate = jit(
            self._accumulate, donate_argnums=0, out_shardings=(where.trainable, everywhere)
        )
        self._compiled_apply = jit(
            self._apply,
            donate_argnums=(0, 1, 2),
            out_shardings=(where.trainable, where.moments, where.trainable, everywhere),
        )
        self._grads: Params | None = None  # zeros between updates, so that their memory is reused

    def start(self, params: Params) -> State:
        """`params` must be sharded by the rules, and the first update overwrites them."""
        trainable = {name: params[name] for name in self.abstract.trainable}
        frozen = {name: params[name] for name in self.abstract.frozen}
        return State(trainable, frozen, self._moments(trainable))

    def __call__(
        self, state: State, batches: Iterable[Any], seed: int, step: int, rate: float
    ) -> tuple[State, Metrics]:
        """Only starts the work. `batches` are on the host, and whole on every host."""
        grads, self._grads = self._grads or self._zeros(state.trainable), None
        by_batch, parts = sharding.along(self.mesh, "batch"), []
        for batch in batches:
            sharded = jax.tree.map(lambda part: sharding.upload(part, by_batch), batch)
            grads, metrics = self._compiled_accumulate(
                grads, state.trainable, state.frozen, sharded, np.int32(seed), np.int32(step)
            )
            parts.append(metrics)
        trainable, moments, self._grads, norms = self._compiled_apply(
            state.trainable, state.moments, grads, np.float32(rate)
        )
        total = jax.tree.map(lambda first, *rest: sum(rest, first), *parts)
        return State(trainable, state.frozen, moments), total | norms

    def trace(self, batch: Any) -> tuple[jax.stages.Traced, jax.stages.Traced]:
        """Accumulating and applying. Only the shapes of `batch` are read."""
        by_batch, (trainable, frozen, moments) = sharding.along(self.mesh, "batch"), self.abstract
        batch = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=by_batch), batch
        )
        return (
            self._compiled_accumulate.trace(
                trainable, trainable, frozen, batch, np.int32(0), np.int32(0)
            ),
            self._compiled_apply.trace(trainable, moments, trainable, np.float32(0)),
        )

    def _accumulate(
        self, total: Params, trainable: Params, frozen: Params, batch: Any, seed: Array, step: Array
    ) -> tuple[Params, Metrics]:
        key = jax.random.fold_in(jax.random.key(seed), step)
        grads, metrics = self._objective(trainable, frozen, batch, key, step)
        return jax.tree.map(jnp.add, total, grads), metrics

    def _apply(
        self, trainable: Params, moments: optax.OptState, grads: Params, rate: Array
    ) -> tuple[Params, optax.OptState, Params, Metrics]:
        directions, moments = self._descent.update(grads, moments, trainable)
        moved = jax.tree.map(lambda value, way: value - rate * way, trainable, directions)
        norms = {"grad_norm": optax.tree.norm(grads), "weight_norm": optax.tree.norm(moved)}
        return moved, moments, optax.tree.zeros_like(grads), norms
