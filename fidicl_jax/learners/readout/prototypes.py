"""Each class's mean vector. Cosines to these rank many classes well, and show outliers."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from fidicl_jax.learners.readout.features import Features

# A text's logits are halved once its cosine to the nearest class is so many standard deviations
# below the left-out shots' mean. The second number is the width of that step.
_HALVED_AT, _WIDTH = 1.75, 0.5
_LEAST_SHOTS = 8  # fewer do not show how far from their class its texts lie


class Prototypes(NamedTuple):
    """`points @ weights` gives cosines. `held_out` has each shot's, to the means without it."""

    weights: Float[np.ndarray, "features classes"]
    held_out: Float[np.ndarray, "shots classes"]


def class_means(
    points: Features,
    members: Float[np.ndarray, "points classes"],
    shots: int,
    scale: Float[np.ndarray, " features"],
) -> Prototypes:
    """Averages the points, of which the first are shots, after multiplying them by `scale`."""
    scaled = points * scale.astype(np.float32)
    sums = scaled.T @ members.astype(np.float32)
    squares, products = np.square(sums).sum(0), scaled[:shots] @ sums
    own = members[:shots] * np.square(scaled[:shots]).sum(1, keepdims=True)
    without = squares - members[:shots] * 2 * products + members[:shots] * own
    held_out = (products - own) / np.sqrt(np.maximum(without, 1e-3))
    return Prototypes(scale[:, None] * sums / np.sqrt(np.maximum(squares, 1e-3)), held_out)


def usual_closeness(held_out: Float[np.ndarray, "shots classes"]) -> Float[np.ndarray, "2"] | None:
    """Returns the mean and spread of the shots' cosines to their nearest class, if known."""
    nearest = held_out.max(1)
    if len(nearest) < _LEAST_SHOTS or nearest.std() < 1e-3:
        return None
    return np.array([nearest.mean(), nearest.std()])


def trust(
    cosines: Float[np.ndarray, "*texts classes"], usual: Float[np.ndarray, "2"]
) -> Float[np.ndarray, "*texts 1"]:
    """Returns a factor for the logits, which falls to 0 for a text that is far from every class."""
    mean, spread = usual
    return expit(((cosines.max(-1, keepdims=True) - mean) / spread + _HALVED_AT) / _WIDTH)
