"""The sources of the readout's features. Each turns a window of texts into vectors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from fidicl_jax.learners.readout.reader import Window

Features = Float[np.ndarray, "*texts features"]


class Block(NamedTuple):
    """A run of features that is scaled as one vector."""

    width: int
    share: float = 1.0  # its weight, against the other blocks', in the similarity of two texts


class FeatureSource(NamedTuple):
    """`vectors` gives one row for each of a window's examples: its `blocks`, end to end."""

    blocks: Sequence[Block]
    vectors: Callable[[Window], Features]


def t5_sources(width: int, num_probes: int) -> list[FeatureSource]:
    """Returns the T5's three sources, which cost nothing beyond the pass that scores the names.

    They are the text's mean encoder state, its mean word embedding, which counts for less, and
    the decoder's state after each probe.
    """

    def encoder(window: Window) -> Features:
        return np.stack([outcome.text_state for outcome in window.outcomes])

    def words(window: Window) -> Features:
        return np.stack([outcome.word_state for outcome in window.outcomes])

    def probes(window: Window) -> Features:
        return np.stack([outcome.probe_states.ravel() for outcome in window.outcomes])

    return [
        FeatureSource([Block(width)], encoder),
        FeatureSource([Block(width, share=0.5)], words),
        FeatureSource([Block(width)] * num_probes, probes),
    ]


def split(features: Features, blocks: Sequence[Block]) -> list[Features]:
    """Returns a view of each block's columns."""
    return np.split(features, np.cumsum([block.width for block in blocks[:-1]], dtype=int), -1)
