"""One optimiser step, compiled for a mesh. It does no I/O."""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Int

from fidicl_jax.fusion.core import AnyArray
from fidicl_jax.model import runtime, sharding
from fidicl_jax.training.objectives import Metrics, Objective
from fidicl_jax.training.optimizers import Axes
from fidicl_jax.training.params import Params


class State(NamedTuple):
    """The parameters and the optimiser's state."""

    trainable: Params
    frozen: Params
    opt_state: optax.OptState


_add = jax.jit(optax.tree.add)  # one program for all of an objective's metrics


def device_bytes(tree: Any) -> int:
    """What each device holds of these sharded arrays."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def abstract_state(
    optimizer: optax.GradientTransformation,
    trainable: Params,
    frozen: Params,
    axes: Axes,
    mesh: Mesh,
) -> State:
    """Returns the shapes and shardings of the parameters and of the optimiser's state."""
    shapes = trainable | frozen

    def place(path: tuple[Any, ...], leaf: Any) -> jax.ShapeDtypeStruct:
        # A moment lies where its parameter does. Adafactor's factored ones are small.
        name = next((key.key for key in path if getattr(key, "key", None) in axes), "")
        whole = name and leaf.shape == shapes[name].shape
        where = sharding.along(mesh, *axes[name]) if whole else sharding.along(mesh)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where)

    opt_state = jax.eval_shape(optimizer.init, trainable)
    return jax.tree.map_with_path(place, State(trainable, frozen, opt_state))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bundle:
    """A micro-batch's arrays joined into one int32 array, so that it takes one transfer."""

    data: Int[AnyArray, "shards data"]
    structure: Any = field(metadata={"static": True})
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, batch: Any, shards: int) -> "Bundle":
        """Its arrays have 32-bit types, and a first axis that splits over the `shards`."""
        leaves, structure = jax.tree.flatten(batch)
        data = np.concatenate([x.reshape(shards, -1).view(np.int32) for x in leaves], 1)
        return cls(data, structure, tuple((x.shape, x.dtype) for x in leaves))

    def opened(self) -> Any:
        ends = np.cumsum([math.prod(shape) // len(self.data) for shape, _ in self.leaves])
        parts = zip(jnp.split(self.data, ends[:-1], 1), self.leaves, strict=True)
        return self.structure.unflatten(
            sharding.constrain(part.view(dtype).reshape(shape), "batch")
            for part, (shape, dtype) in parts
        )


class Step:
    """One optimiser step: it sums the micro-batches' gradients, then applies the sum.

    The first part is compiled once for each shape of micro-batch, and the second once.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: optax.GradientTransformation,
        trainable: Params,
        frozen: Params,
        axes: Axes,
        mesh: Mesh,
    ) -> None:
        """Reads only the parameters' shapes."""
        self.mesh, self._objective, self._optimizer = mesh, objective, optimizer
        self.abstract = abstract_state(optimizer, trainable, frozen, axes, mesh)
        where: State = jax.tree.map(lambda leaf: leaf.sharding, self.abstract)
        everywhere = sharding.along(mesh)
        self._by_batch = sharding.along(mesh, "batch")
        self._init_opt_state = jax.jit(optimizer.init, out_shardings=where.opt_state)
        zeros = partial(optax.tree.zeros_like, self.abstract.trainable)
        self._zeros = jax.jit(zeros, out_shardings=where.trainable)
        jit = partial(jax.jit, compiler_options=runtime.compiler_options(sharding.platform(mesh)))
        self._compiled_accumulate = jit(
            self._accumulate, donate_argnums=0, out_shardings=(where.trainable, everywhere)
        )
        self._compiled_apply = jit(
            self._apply,
            donate_argnums=(0, 1, 2),
            out_shardings=(where.trainable, where.opt_state, where.trainable, everywhere),
        )
        self._ahead: dict[Any, jax.stages.Compiled] = {}  # by a bundle's structure; None applies
        self._grads: Params | None = None  # zeros between updates, so that their memory is reused

    def start(self, params: Params) -> State:
        """`params` must be sharded by the rules, and the first update overwrites them."""
        trainable = {name: params[name] for name in self.abstract.trainable}
        frozen = {name: params[name] for name in self.abstract.frozen}
        return State(trainable, frozen, self._init_opt_state(trainable))

    def compile(self, batches: Sequence[Any]) -> Iterator[None]:
        """Yields as each program is ready: one for each batch's shape, and one that applies.

        Tracing holds Python's lock and compiling does not, so only compiling is on other threads.
        """
        with ThreadPoolExecutor(runtime.cores()) as pool:
            jobs = {None: pool.submit(self._trace_apply().lower().compile)}
            try:
                for bundle in map(self._bundle, batches):
                    lowered = self._trace_accumulate(bundle).lower()
                    jobs[jax.tree.structure(bundle)] = pool.submit(lowered.compile)
                    metrics = jax.tree.map(self._replicated_zeros, lowered.out_info[1])
                    _add(metrics, metrics)
                self._grads = self._zeros()
                for key, job in jobs.items():
                    self._ahead[key] = job.result()
                    yield
            finally:
                pool.shutdown(cancel_futures=True)

    def __call__(
        self, state: State, batches: Iterable[Any], seed: int, step: int, rate: float
    ) -> tuple[State, Metrics]:
        """Returns before the devices finish, and donates `state`. Each host has all `batches`."""
        grads, self._grads = self._grads or self._zeros(), None
        parts = []
        for bundle in map(self._bundle, batches):
            sharded = jax.tree.map(lambda data: sharding.upload(data, self._by_batch), bundle)
            accumulate = self._ahead.get(jax.tree.structure(bundle), self._compiled_accumulate)
            grads, metrics = accumulate(
                grads, state.trainable, state.frozen, sharded, np.int32(seed), np.int32(step)
            )
            parts.append(metrics)
        apply = self._ahead.get(None, self._compiled_apply)
        trainable, opt_state, self._grads, norms = apply(
            state.trainable, state.opt_state, grads, np.float32(rate)
        )
        return State(trainable, state.frozen, opt_state), reduce(_add, parts) | norms

    def trace(self, batch: Any) -> tuple[jax.stages.Traced, jax.stages.Traced]:
        """Accumulating and applying. Only the shapes of `batch` are read."""
        return self._trace_accumulate(self._bundle(batch)), self._trace_apply()

    def _replicated_zeros(self, like: jax.ShapeDtypeStruct) -> Array:
        return sharding.upload(np.zeros(like.shape, like.dtype), sharding.along(self.mesh))

    def _bundle(self, batch: Any) -> Bundle:
        return Bundle.of(batch, sharding.batch_shards(self.mesh))

    def _trace_accumulate(self, bundle: Bundle) -> jax.stages.Traced:
        trainable, frozen, _ = self.abstract
        bundle = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._by_batch), bundle
        )
        zero = np.int32(0)
        return self._compiled_accumulate.trace(trainable, trainable, frozen, bundle, zero, zero)

    def _trace_apply(self) -> jax.stages.Traced:
        trainable, _, opt_state = self.abstract
        return self._compiled_apply.trace(trainable, opt_state, trainable, np.float32(0))

    def _accumulate(
        self,
        total: Params,
        trainable: Params,
        frozen: Params,
        bundle: Bundle,
        seed: Array,
        step: Array,
    ) -> tuple[Params, Metrics]:
        key = jax.random.fold_in(jax.random.key(seed), step)
        grads, metrics = self._objective(trainable, frozen, bundle.opened(), key, step)
        return jax.tree.map(jnp.add, total, grads), metrics

    def _apply(
        self, trainable: Params, opt_state: optax.OptState, grads: Params, rate: Array
    ) -> tuple[Params, optax.OptState, Params, Metrics]:
        directions, opt_state = self._optimizer.update(grads, opt_state, trainable)
        moved = jax.tree.map(
            lambda value, direction: value - rate * direction, trainable, directions
        )
        norms = {"grad_norm": optax.tree.norm(grads), "weight_norm": optax.tree.norm(moved)}
        return moved, opt_state, optax.tree.zeros_like(grads), norms
