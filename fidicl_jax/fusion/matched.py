"""Matched FiD: attention goes to the shots whose label a ridge regression picks for the query."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float


class Shots(NamedTuple):
    """What a shot bias may know of the shots."""

    states: Float[Array, "shots embed"]  # each one's mean encoder state over its input text
    same_target: Bool[Array, "shots shots"]


def params(embed: int) -> dict[str, np.ndarray]:
    """Returns the starting values of the method's two parameters."""
    return {"log_sharpness": np.log(20.0), "log_penalty": np.log(0.5)}


def shot_bias(
    params: Mapping[str, Array], shots: Shots, query: Float[Array, " embed"]
) -> Float[Array, " shots"]:
    """Returns the log of each shot's share of the attention, for one query."""
    centre, variance = shots.states.mean(0), shots.states.var(0)
    # The floor keeps a feature on which a few shots happen to agree from drowning the rest.
    scale = jax.lax.rsqrt(variance + 0.01 * variance.mean() + 1e-8)

    def unit(states: Float[Array, "*texts embed"]) -> Float[Array, "*texts embed"]:
        z = (states - centre) * scale
        return z * jax.lax.rsqrt((z * z).sum(-1, keepdims=True) + 1e-6)

    known, same = unit(shots.states), shots.same_target.astype(jnp.float32)
    share = same.mean(0)
    gram = known @ known.T + jnp.exp(params["log_penalty"]) * jnp.eye(len(known))
    # Column j is fitted to "has the target of shot j". None of the solve depends on the query.
    votes = (known @ unit(query)) @ jnp.linalg.solve(gram, same - share) + share
    # A label's shots divide its attention among them, as its vote has counted them already.
    return jax.nn.log_softmax(jnp.exp(params["log_sharpness"]) * votes - jnp.log(share))
