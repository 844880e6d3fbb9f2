"""Blank episodes with the lengths of P3's, for work that depends on lengths and reads no data."""

import numpy as np

from fidicl_jax.data.examples import Episode, Example

# 169 of P3's 290 training tasks in T5's tokens, as 16 k-means clusters. Each has its percentage of
# the tasks, then the median and the spread of the logarithm for an input's length and a target's.
_TASKS = np.array([
    (5, 18, 0.12, 14.1, 0.37), (7, 32, 0.23, 3.6, 0.47), (2, 37, 0.2, 39.5, 0.48),
    (11, 41, 0.29, 1, 0.03), (5, 52, 0.16, 8.6, 0.43), (12, 76, 0.22, 1, 0.02),
    (11, 76, 0.23, 1.7, 0.49), (1, 86, 1.1, 15.6, 0.6), (11, 121, 0.64, 1.6, 0.2),
    (5, 140, 0.23, 11.2, 0.49), (2, 202, 0.63, 4.4, 0.38), (8, 218, 0.28, 1.3, 0.38),
    (5, 269, 0.53, 1, 0), (6, 456, 0.17, 2.1, 0.69), (5, 480, 0.08, 4.9, 0.63),
    (3, 496, 0.07, 1, 0),
])  # fmt: skip
LONGEST = 1024  # of an input or a target that any layout keeps
_IDS = np.arange(LONGEST, dtype=np.int32) % 89 + 10  # within any vocabulary


def example(text: int, target: int) -> Example:
    """Returns a blank example with so many tokens of text and of target."""
    return Example(_IDS[:text], tuple(_IDS[:target].tolist()))


def draw(step: int, *, count: int, shots: int, queries: int) -> list[Episode]:
    """Returns `count` episodes for the update `step`, each with one task's lengths."""
    rng = np.random.default_rng(step)
    tasks = rng.choice(_TASKS, count, p=_TASKS[:, 0] / _TASKS[:, 0].sum())[:, None]
    sizes = rng.lognormal(np.log(tasks[..., 1::2]), tasks[..., 2::2], (count, shots + queries, 2))
    drawn = [
        [example(*pair) for pair in rows] for rows in sizes.round().clip(1).astype(int).tolist()
    ]
    return [Episode("", rows[:shots], rows[shots:]) for rows in drawn]
