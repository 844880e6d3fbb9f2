"""Tokenised examples, with no layout tokens: what every source of data is turned into."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

Ids = Int[np.ndarray, " tokens"]
# A target or a choice, without EOS. A tuple, so that equal sets of choices can share a trie.
Answer = tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """A tokenised input, with any target and the choices to rank."""

    input: Ids
    target: Answer = ()
    choices: tuple[Answer, ...] = ()
    gold: int | None = None  # the target's place among the choices
    span: tuple[int, int] | None = None  # the text within `input`, if it is not all of it
    row: int | None = None  # the place in its source
    # For a classifier's readout or student:
    sentence: Ids | None = None  # the text alone, in a sentence encoder's tokens
    vector: Float[np.ndarray, " width"] | None = None  # the user's own embedding
    is_restricted: bool = False  # whether its row offers only some of `choices`

    @property
    def identity(self) -> tuple[bytes, tuple[Answer, ...]]:
        """A key that is equal for two examples of one file that ask the same question."""
        parts = self.input, self.sentence, self.vector
        return b"".join(part.tobytes() for part in parts if part is not None), self.choices


@dataclass(frozen=True, slots=True)
class Episode:
    """A task's shots (`supports`), and the queries to answer with their help."""

    task: str
    supports: Sequence[Example]
    queries: Sequence[Example]
