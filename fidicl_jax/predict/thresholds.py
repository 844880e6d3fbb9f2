"""Finds the lowest threshold whose precision holds on new rows, with a stated confidence.

A few candidates are fixed by the rows' probabilities, without their labels. Each gets an exact
binomial test, with Bonferroni's correction for their number, so whichever passes can be used.
This is "Learn then Test" (Angelopoulos et al., 2021).
"""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import bdtr

from fidicl_jax.errors import InputError, quote

CONFIDENCE = 0.9
LOWEST = 1e-6  # passes every row, but unlike 0 it still rejects text that fits no class
_STEP = 0.9  # each candidate answers this share of the rows that the one before it does
_MOST_GROWTH = 100


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """A threshold's promise: on rows like the held-out ones, its answers have this precision.

    Attributes:
        precision: the least share of the given labels that are right.
        confidence: the probability, over samples of held-out rows, that the promise is true.
        per_class: whether it holds for every class, and not only for all answers together.
        rows: the number of held-out rows.
        coverage: the share of them that got a label.
    """

    precision: float
    confidence: float
    per_class: bool
    rows: int
    coverage: float


def check_precision(precision: object) -> None:
    if not (isinstance(precision, float) and 0 < precision < 1):
        raise InputError(f"the precision must lie between 0 and 1, not {quote(precision)}")


def lowest_threshold(
    probabilities: Float[np.ndarray, " answers"],
    is_right: Bool[np.ndarray, " answers"],
    precision: float,
    risk: float,
) -> float | None:
    """Returns the threshold, or None if no candidate passes. It errs with probability `risk`."""
    ranked, errors = _ranked(probabilities, is_right)
    counts, level = _candidates(len(ranked), precision, risk)
    # A threshold cannot part rows with the same probability.
    counts = np.searchsorted(-ranked, -np.append(ranked, -1)[counts])
    passed = counts[(counts > 0) & (bdtr(errors[counts], counts, 1 - precision) <= level)]
    if not len(passed):
        return None
    count = passed.max()
    return LOWEST if count == len(ranked) else float(ranked[count - 1 : count + 1].mean())


def growth_needed(
    probabilities: Float[np.ndarray, " answers"],
    is_right: Bool[np.ndarray, " answers"],
    precision: float,
    risk: float,
) -> float | None:
    """Returns how many times as many such rows would pass, or None if no number is likely to."""
    ranked, errors = _ranked(probabilities, is_right)
    for growth in np.geomspace(1.05, _MOST_GROWTH, 100) if len(ranked) else ():
        counts, level = _candidates(int(growth * len(ranked)), precision, risk)
        expected = np.ceil(growth * np.interp(counts / growth, np.arange(len(errors)), errors))
        if (bdtr(np.minimum(expected, counts), counts, 1 - precision) <= level).any():
            return float(growth)
    return None


def fewest_answers(precision: float, risk: float) -> int:
    """Returns how many answers it takes to pass, if all of them are right."""
    return math.ceil(math.log(risk) / math.log(precision))


def _ranked(
    probabilities: Float[np.ndarray, " answers"], is_right: Bool[np.ndarray, " answers"]
) -> tuple[Float[np.ndarray, " answers"], Int[np.ndarray, " answers+1"]]:
    """Returns the probabilities, highest first, and the errors among the first 0, 1, 2, ..."""
    order = np.argsort(-probabilities, kind="stable")
    return probabilities[order], np.append(0, np.cumsum(~is_right[order]))


def _candidates(
    answers: int, precision: float, risk: float
) -> tuple[Int[np.ndarray, " candidates"], float]:
    """Returns the numbers of answers to test, and each test's level.

    A number that could not pass even with no error is not tested, and so costs the others nothing.
    """
    counts: list[int] = []
    while answers >= fewest_answers(precision, risk / (len(counts) + 1)):
        counts.append(answers)
        answers = int(answers * _STEP)
    return np.array(counts, int), risk / max(1, len(counts))
