"""Tokenised examples, with no layout tokens: what every source of data is turned into."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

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

    @property
    def identity(self) -> tuple[bytes, tuple[Answer, ...]]:
        """A key that is equal for two examples of one file that ask the same question."""
        return self.input.tobytes(), self.choices


@dataclass(frozen=True, slots=True)
class Episode:
    """A task's shots (`supports`), and the queries to answer with their help."""

    task: str
    supports: Sequence[Example]
    queries: Sequence[Example]
