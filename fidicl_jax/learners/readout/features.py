"""The sources of the readout's features: the T5's states, a sentence encoder, users' vectors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from jaxtyping import Float

from fidicl_jax.data.examples import Example
from fidicl_jax.fusion.embedder import Embedder
from fidicl_jax.learners.readout.reader import Window
from fidicl_jax.model.sentence_encoder import SentenceEncoder

T = TypeVar("T")
Features = Float[np.ndarray, "*texts features"]

T5 = "the T5"


class Block(NamedTuple):
    """A run of features that is scaled as one vector."""

    width: int
    share: float = 1.0  # its weight, against the other blocks', in the similarity of two texts
    source: str = T5


class VectorSource(Protocol):
    """Gives one vector for each example, without the T5."""

    @property
    def block(self) -> Block: ...

    def vectors(self, examples: Sequence[Example]) -> Features: ...

    def warmup(self, longest: Example) -> None: ...


class EncoderSource:
    """A sentence encoder's vector of the text."""

    def __init__(self, encoder: SentenceEncoder) -> None:
        self.block, self._embedder = Block(encoder.width, source="the encoder"), Embedder(encoder)

    def vectors(self, examples: Sequence[Example]) -> Features:
        return self._embedder([e.sentence for e in examples if e.sentence is not None])

    def warmup(self, longest: Example) -> None:
        assert longest.sentence is not None
        self._embedder.warmup(len(longest.sentence))


@dataclass(frozen=True)
class OwnVectors:
    """The user's own vectors. A class's name has none, and gets NaN."""

    width: int

    @property
    def block(self) -> Block:
        return Block(self.width, source="your vectors")

    def vectors(self, examples: Sequence[Example]) -> Features:
        lacking = np.full(self.width, np.nan, np.float32)
        return np.stack([lacking if e.vector is None else e.vector for e in examples])

    def warmup(self, longest: Example) -> None:
        return None


def t5_blocks(width: int, num_probes: int) -> list[Block]:
    """Returns the blocks of `t5_features`. The mean word embedding counts for less."""
    return [Block(width), Block(width, share=0.5), *[Block(width)] * num_probes]


def t5_features(window: Window) -> Features:
    """Returns each text's mean encoder state, mean word embedding, and states after the probes.

    They cost nothing beyond the pass that scores the names.
    """
    return np.stack(
        [np.hstack([o.text_state, o.word_state, o.probe_states.ravel()]) for o in window.outcomes]
    )


def split(features: Features, blocks: Sequence[Block]) -> list[Features]:
    """Returns a view of each block's columns."""
    return np.split(features, np.cumsum([block.width for block in blocks[:-1]], dtype=int), -1)


def in_windows(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while window := list(islice(remaining, size)):
        yield window
