"""What is minimised. The step and the loop take any objective."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.typing import DTypeLike

from fidicl_jax.fusion.batch import Batch
from fidicl_jax.fusion.loss import batch_loss
from fidicl_jax.model.t5 import Remat
from fidicl_jax.training.params import Params, Skeleton, method_params_of
from fidicl_jax.training.task_losses import SLOT_TOTALS, slot_totals

Metrics = dict[str, Array]
# (trainable, frozen, micro-batch, key, step) -> (gradients, metrics). Both results are summed over
# an update's micro-batches, so any averaging is in the batch's weights.
Objective = Callable[[Params, Params, Any, Array, Array], tuple[Params, Metrics]]
Loss = Callable[[Params, Any, Array, Array], Array]


def from_loss(loss: Loss) -> Objective:
    """Returns the objective that differentiates `loss(params, batch, key, step)`."""

    def objective(
        trainable: Params, frozen: Params, batch: Any, key: Array, step: Array
    ) -> tuple[Params, Metrics]:
        value, grads = jax.value_and_grad(lambda trained: loss(frozen | trained, batch, key, step))(
            trainable
        )
        return grads, {"loss": value}

    return objective


def from_node_losses(
    loss: Loss, slots: int, batch_of: Callable[[Any], Batch] = lambda batch: batch
) -> Objective:
    """Like `from_loss`, for a `loss` with a term for each node, which is also totalled by slot.

    `batch_of` finds the `Batch` within a recipe's own kind of micro-batch.
    """

    def objective(
        trainable: Params, frozen: Params, batch: Any, key: Array, step: Array
    ) -> tuple[Params, Metrics]:
        def total(trained: Params) -> tuple[Array, Array]:
            terms = loss(frozen | trained, batch, key, step)
            return terms.sum(), terms

        (value, terms), grads = jax.value_and_grad(total, has_aux=True)(trainable)
        packed = batch_of(batch)
        totals = slot_totals(terms, packed.weights, packed.node_slot, slots)
        return grads, {"loss": value, SLOT_TOTALS: totals}

    return objective


def cross_entropy(
    skeleton: Skeleton,
    dtype: DTypeLike,
    *,
    remat: Callable[[int], Remat],
    **options: Any,
) -> Loss:
    """Returns the loss on the queries' targets: meta-training's, or T0's if there are no shots.

    `remat` takes the size of the encoder's rows, so that small batches recompute less. The other
    options are those of `batch_loss`.
    """

    def loss(params: Params, batch: Batch, key: Array, _: Array) -> Array:
        model = skeleton.model(skeleton.cast(params, dtype))
        shot_bias_fn = partial(skeleton.method.shot_bias_fn, method_params_of(params))
        return batch_loss(
            model,
            batch,
            key,
            remat=remat(batch.rows.ids.size),
            shot_bias_fn=shot_bias_fn,
            **options,
        )

    return loss
