"""The self-check: what the shots say of the classifier, when each is predicted by the others."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool
from scipy.special import expit, softmax

from fidicl_jax.errors import quote
from fidicl_jax.learners.base import LeaveOneOut

_Z = 1.96
_INDEPENDENT = 0.5  # the shots predict each other, so their outcomes vary like fewer trials
SURE = 0.8  # of another label, before a shot is doubted
_SHOWN = 5


class Suspect(NamedTuple):
    shot: int  # its number, from 1
    label: str
    predicted: str
    probability: float


@dataclass(frozen=True)
class SelfCheck:
    """It estimates accuracy on rows whose classes are as frequent as among the checked shots."""

    shots: int  # that could be checked
    accuracy: float  # with several labels a row, of getting all of them right
    interval: tuple[float, float]  # Wilson's, at 95%
    near_chance: bool
    precision: dict[str, float]  # NaN for a class that was never predicted
    recall: dict[str, float]
    confused: list[tuple[str, str, int]]  # a label, what it was taken for, and how often
    suspects: list[Suspect]

    def lines(self, places: Mapping[int, str]) -> Iterator[str]:
        """Yields the report's sentences. `places` says where the shot of each number is."""
        low, high = self.interval
        yield (
            f"Self-check: {self.accuracy:.0%} of {self.shots:,} shots are right when left out "
            f"(95% interval {low:.0%} to {high:.0%}), for classes as frequent as among the shots."
        )
        weakest = sorted(self.recall, key=self.recall.__getitem__)[: 2 * _SHOWN]
        shown = (
            f"{quote(name, 30)} {_percent(self.precision[name])} / {_percent(self.recall[name])}"
            for name in weakest
        )
        which = "" if len(weakest) == len(self.recall) else " of the weakest classes"
        yield f"Precision / recall{which}: {', '.join(shown)}."
        if self.confused:
            pairs = (f"{quote(a, 30)} for {quote(b, 30)} ({n})" for a, b, n in self.confused)
            yield f"Most often mistaken: {', '.join(list(pairs)[:_SHOWN])}."
        for shot, label, predicted, probability in self.suspects[:_SHOWN]:
            yield (
                f"Perhaps mislabelled: {places[shot]} has {quote(label, 30)}, but the other shots "
                f"suggest {quote(predicted, 30)} ({probability:.0%})."
            )


def self_check(
    held_out: LeaveOneOut,
    labels: Bool[np.ndarray, "shots classes"],
    classes: Sequence[str],
    *,
    multi_label: bool,
    numbers: Sequence[int] = (),
) -> SelfCheck | None:
    """Summarises the leave-one-out predictions, or returns None if no shot could be checked.

    Shots are numbered from 1, or by `numbers`.
    """
    numbers = numbers or range(1, len(labels) + 1)
    rows = np.flatnonzero(held_out.checked)
    if not len(rows):
        return None
    gold, logits = labels[rows], held_out.logits[rows]
    probs = expit(logits) if multi_label else softmax(logits, 1)
    picked = probs >= 0.5 if multi_label else np.eye(len(classes), dtype=bool)[probs.argmax(1)]
    right, hits, counts = (picked == gold).all(1), (picked & gold).sum(0), gold.sum(0)
    with np.errstate(invalid="ignore"):
        precision, recall = hits / picked.sum(0), hits / counts
    present = np.flatnonzero(counts).tolist()

    def named(row: Bool[np.ndarray, " classes"]) -> str:
        return ", ".join(classes[index] for index in np.flatnonzero(row).tolist())

    doubt = np.where(gold, (1 - probs) * multi_label, probs).max(1)
    return SelfCheck(
        len(rows),
        float(right.mean()),
        wilson(float(right.mean()), len(rows) * _INDEPENDENT),
        _near_chance(gold, picked, multi_label=multi_label),
        {classes[index]: float(precision[index]) for index in present},
        {classes[index]: float(recall[index]) for index in present},
        [
            (*pair, count)
            for pair, count in Counter(
                (named(gold[row]), named(picked[row])) for row in np.flatnonzero(~right)
            ).most_common()
        ],
        [
            Suspect(numbers[rows[row]], named(gold[row]), named(picked[row]), float(doubt[row]))
            for row in np.argsort(-doubt, kind="stable")
            if doubt[row] >= SURE
        ],
    )


def _near_chance(
    gold: Bool[np.ndarray, "shots classes"],
    picked: Bool[np.ndarray, "shots classes"],
    *,
    multi_label: bool,
) -> bool:
    """Judges by the mean recall, which always naming the commonest class cannot raise."""
    chance = 1 / max(2, int(gold.any(0).sum()))
    if multi_label:  # where a label's absence is a class too
        gold, picked, chance = np.hstack([gold, ~gold]), np.hstack([picked, ~picked]), 0.5
    counts = gold.sum(0)
    hits, counts = (gold & picked).sum(0)[counts > 0], counts[counts > 0]
    return wilson(float((hits / counts).mean()), len(counts) ** 2 / (1 / counts).sum())[0] <= chance


def wilson(share: float, count: float) -> tuple[float, float]:
    """Returns the 95% interval of a share of `count` trials."""
    pull = _Z**2 / count
    centre, half = share + pull / 2, np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = (centre - half) / (1 + pull), (centre + half) / (1 + pull)
    return max(0.0, float(low)), min(1.0, float(high))


def _percent(share: float) -> str:
    return "none" if np.isnan(share) else f"{share:.0%}"
