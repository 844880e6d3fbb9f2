"""T-Few (Liu et al., 2022): IA3's vectors, and its three losses."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from fidicl_jax.fusion.batch import Batch
from fidicl_jax.fusion.core import NONE
from fidicl_jax.model.attention import MASKED
from fidicl_jax.training.params import Params, Skeleton

_PREFIX = "ia3/"
# Each vector scales one axis of a matrix: the outputs of keys and values, and the inputs of wo.
_SCALED_AXIS = {"k": 2, "v": 2, "wo": 1}
_UNLIKELIHOOD_FLOOR = 0.01  # in the authors' code, though not in their paper


def vectors(skeleton: Skeleton) -> dict[str, tuple[tuple[str, str], tuple[int, int]]]:
    """Returns the logical axes and the shape of each IA3 vector, by its name."""
    found = {}
    for name, leaf in skeleton.shapes.items():
        if axis := _SCALED_AXIS.get(name.rpartition("/")[2]):
            axes = skeleton.axes[name]
            found[_PREFIX + name] = (axes[0], axes[axis]), (leaf.shape[0], leaf.shape[axis])
    return found


def merged(params: Params) -> Params:
    """Returns a plain T5's parameters, with any IA3 vectors among `params` multiplied in."""
    plain = {name: value for name, value in params.items() if not name.startswith(_PREFIX)}
    for name in plain:
        if (vector := params.get(_PREFIX + name)) is not None:
            other = 3 - _SCALED_AXIS[name.rpartition("/")[2]]
            plain[name] = plain[name] * jnp.expand_dims(vector, other)
    return plain


def losses(log_probs: Float[Array, " nodes"], batch: Batch) -> Float[Array, "3"]:
    """Returns the cross-entropy, the unlikelihood, and the length-normalised loss over choices.

    The batch holds each example's choices one after another, the right one first.
    """
    example = batch.node_groups[:, 1]
    real = example != NONE
    starts = real & (batch.nodes.depth == 0)
    choice = jnp.cumsum(starts)
    opens = real & (example != jnp.concatenate([jnp.array([NONE]), example[:-1]]))
    right = real & (choice == jax.lax.cummax(jnp.where(opens, choice, 0)))

    def mean(values: Array, where: Array) -> Array:
        return jnp.where(where, values, 0).sum(-1) / jnp.maximum(where.sum(-1), 1)

    unlikely = -jnp.log(1 - jnp.exp(log_probs) + _UNLIKELIHOOD_FLOOR)
    scores = mean(log_probs, real & (choice[:, None] == choice))
    rivals = jnp.where(starts & (example[:, None] == example), scores, MASKED)
    ranked = jax.nn.logsumexp(rivals, 1) - scores
    return jnp.stack([mean(-log_probs, right), mean(unlikely, real & ~right), mean(ranked, opens)])
