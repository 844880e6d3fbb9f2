"""Splits an update's loss by task, for the logs.

The devices total it by slot, which is an episode's place in the update, so that the compiled step
does not depend on the tasks. The host then joins the slots of each task.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from fidicl_jax.fusion.core import AnyArray

SLOT_TOTALS = "slot_totals"  # the key of `slot_totals` among an objective's metrics


def slot_totals(
    losses: Float[AnyArray, " terms"],
    weights: Float[AnyArray, " terms"],
    slots: Int[AnyArray, " terms"],
    count: int,
) -> Float[Array, "2 count"]:
    """Returns the sum of the weighted `losses`, and that of their `weights`, in each slot."""
    # A masked sum, since a GPU adds scattered values in no fixed order.
    is_member = slots[:, None] == jnp.arange(count)
    return jnp.where(is_member, jnp.stack([losses, weights])[:, :, None], 0).sum(1)


def by_task(totals: Float[np.ndarray, "2 count"], tasks: Sequence[str]) -> dict[str, float]:
    """Returns each task's weighted mean loss, given an update's totals and each slot's task."""
    names, members = np.unique(tasks, return_inverse=True)
    losses, weights = (np.bincount(members, row) for row in totals)
    return dict(zip(names.tolist(), (losses / weights).tolist(), strict=True))
