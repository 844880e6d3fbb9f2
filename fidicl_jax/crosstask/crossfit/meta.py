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
    """Its inner loop is `steps` of plain gradient descent, through the batches in turn."""

    loss: Loss
    rate: float
    steps: int

    def maml(
        self, trainable: Params, frozen: Params, batches: Sequence[Any], key: Array, step: Array
    ) -> tuple[Params, Metrics]:
        def outer(own: Params) -> Array:
            moved, _ = self._descent(own, frozen, batches[:-1], key, step)
            return self.loss(frozen | optax.tree.sub(own, moved), batches[-1], key, step)

        value, grads = jax.value_and_grad(outer)(trainable)
        return grads, {"loss": value}

    def first_order(
        self, trainable: Params, frozen: Params, batches: Sequence[Any], key: Array, step: Array
    ) -> tuple[Params, Metrics]:
        moved, _ = self._descent(trainable, frozen, batches[:-1], key, step)
        return from_loss(self.loss)(
            optax.tree.sub(trainable, moved), frozen, batches[-1], key, step
        )

    def reptile(
        self, trainable: Params, frozen: Params, batches: Sequence[Any], key: Array, step: Array
    ) -> tuple[Params, Metrics]:
        return self._descent(trainable, frozen, batches, key, step)

    def _descent(
        self, own: Params, frozen: Params, batches: Sequence[Any], key: Array, step: Array
    ) -> tuple[Params, Metrics]:
        """The weights before, less those after. Subtracting them would round it away."""
        stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *batches)

        def descend(moved: Params, turn: Array) -> tuple[Params, Metrics]:
            batch = jax.tree.map(lambda part: part[turn % len(batches)], stacked)
            here, dropout = optax.tree.sub(own, moved), jax.random.fold_in(key, turn)
            grads, metrics = from_loss(self.loss)(here, frozen, batch, dropout, step)
            return optax.tree.add_scale(moved, self.rate, grads), metrics

        moved, metrics = jax.lax.scan(descend, optax.tree.zeros_like(own), jnp.arange(self.steps))
        return moved, jax.tree.map(lambda values: values[-1], metrics)
