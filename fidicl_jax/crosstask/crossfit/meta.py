"""The three meta-learners, as objectives. A micro-batch is a tuple of one episode's batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fidicl_jax.training.objectives import Loss, Metrics, from_loss
from fidicl_jax.training.params import Params


@dataclass(frozen=True)
class MetaLearner:
    """MAML, first-order MAML and Reptile. The inner loop is `steps` of SGD over the batches."""

    loss: Loss
    rate: float
    steps: int

    def maml(
        self, trainable: Params, frozen: Params, batches: Sequence[Any], key: Array, step: Array
    ) -> tuple[Params, Metrics]:
        def outer(params: Params) -> Array:
            delta, _ = self._inner_loop(params, frozen, batches[:-1], key, step)
            return self.loss(frozen | optax.tree.sub(params, delta), batches[-1], key, step)

        value, grads = jax.value_and_grad(outer)(trainable)
        return grads, {"loss": value}

    def first_order(
        self, trainable: Params, frozen: Params, batches: Sequence[Any], key: Array, step: Array
    ) -> tuple[Params, Metrics]:
        delta, _ = self._inner_loop(trainable, frozen, batches[:-1], key, step)
        adapted = optax.tree.sub(trainable, delta)
        return from_loss(self.loss)(adapted, frozen, batches[-1], key, step)

    def reptile(
        self, trainable: Params, frozen: Params, batches: Sequence[Any], key: Array, step: Array
    ) -> tuple[Params, Metrics]:
        return self._inner_loop(trainable, frozen, batches, key, step)

    def _inner_loop(
        self, params: Params, frozen: Params, batches: Sequence[Any], key: Array, step: Array
    ) -> tuple[Params, Metrics]:
        """Runs the inner SGD loop, and returns the weights before it minus the weights after.

        That difference is accumulated directly, since subtracting the two would round it away.
        """
        stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *batches)

        def descend(delta: Params, turn: Array) -> tuple[Params, Metrics]:
            batch = jax.tree.map(lambda part: part[turn % len(batches)], stacked)
            adapted, dropout = optax.tree.sub(params, delta), jax.random.fold_in(key, turn)
            grads, metrics = from_loss(self.loss)(adapted, frozen, batch, dropout, step)
            return optax.tree.add_scale(delta, self.rate, grads), metrics

        start = optax.tree.zeros_like(params)
        delta, metrics = jax.lax.scan(descend, start, jnp.arange(self.steps))
        return delta, jax.tree.map(lambda values: values[-1], metrics)
