"""The readout: a closed-form way for a T5 with no fusion training to learn from the shots."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product, tee
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import log_softmax

from fidicl_jax.data.examples import Answer, Example
from fidicl_jax.fusion import ridge
from fidicl_jax.fusion.engine import Outcome
from fidicl_jax.fusion.learner import FusionScorer, Scorer, Scores

_PENALTY = 0.3  # against a kernel whose diagonal averages 1
# The weights of the ridge's and the label names' scores when the shots say nothing about them.
_PRIOR = np.array([6.0, 0.5])
_OCTAVES = np.arange(-5, 3.5, 0.5)
_MIX_CELLS = 200_000  # shots times classes: plenty to choose two numbers by

# Wraps the stream of encoded shots, to show progress.
Track = Callable[[Iterator[Any]], Iterator[Any]]


class ReadoutState(NamedTuple):
    """What the shots gave, and the linear map that was fitted to it."""

    shot_features: Float[np.ndarray, "shots features"]
    shot_scores: Float[np.ndarray, "shots classes"]
    weights: Float[np.ndarray, "features classes"]
    name_weight: Float[np.ndarray, "1"]
    intercept: Float[np.ndarray, " classes"]

    def apply(self, features: Float[np.ndarray, " features"], scores: Scores) -> Scores:
        return log_softmax(features @ self.weights + self.name_weight * scores + self.intercept)


def fit_state(
    features: Float[np.ndarray, "shots features"],
    scores: Float[np.ndarray, "shots classes"],
    gold: Int[np.ndarray, " shots"],
) -> ReadoutState:
    spread = features.std(0, dtype=np.float64)
    # The floor keeps a feature on which a few shots happen to agree from drowning the rest.
    scale = np.hypot(spread, 0.1 * np.median(spread) + 1e-4) * np.sqrt(len(spread))
    fit = ridge.solve(features / scale, np.eye(scores.shape[1])[gold], _PENALTY)
    # A name's mean score over the shots is how much the model likes it whatever the text.
    liking = scores.mean(0)
    ridge_weight, name_weight = _mix(fit.held_out, scores - liking, gold)
    return ReadoutState(
        features,
        scores,
        ridge_weight * fit.weights / scale[:, None],
        np.array([name_weight]),
        ridge_weight * fit.intercept - name_weight * liking,
    )


def _mix(
    held_out: Float[np.ndarray, "shots classes"],
    names: Float[np.ndarray, "shots classes"],
    gold: Int[np.ndarray, " shots"],
) -> Float[np.ndarray, "2"]:
    """The two weights under which the held-out shots are likeliest."""
    # Holding out a class's only shot leaves nothing to predict it from.
    usable = np.flatnonzero(np.bincount(gold)[gold] > 1)
    # Sorted by value, so that the sample does not depend on the shots' order.
    usable = usable[np.argsort(held_out[usable, gold[usable]])][:: 1 + held_out.size // _MIX_CELLS]
    parts, gold = np.stack([held_out[usable], names[usable]], -1), gold[usable]

    def cost(octaves: tuple[float, ...]) -> float:
        log_probs = log_softmax(parts @ (_PRIOR * np.exp2(octaves)), -1)
        return np.square(octaves).sum() / 2 - log_probs[np.arange(len(gold)), gold].sum()

    return _PRIOR * np.exp2(min(product(_OCTAVES, repeat=2), key=cost))


def _features(outcome: Outcome) -> Float[np.ndarray, " features"]:
    return np.concatenate([outcome.text_state, outcome.first_state])


@dataclass(frozen=True)
class Readout:
    """The readout as a `Learner`. It is zero-shot unless the shots share their classes."""

    zero_shot: FusionScorer
    track: Track = iter

    def __call__(self, supports: Sequence[Example]) -> Scorer:
        classes = supports[0].choices
        if any(s.choices != classes or s.gold is None or not len(s.input) for s in supports):
            return self.zero_shot
        scores, outcomes = zip(*self.track(self.zero_shot.with_states(supports)), strict=True)
        features = np.stack([_features(outcome) for outcome in outcomes])
        state = fit_state(features, np.stack(scores), np.array([shot.gold for shot in supports]))
        return ReadoutScorer(self.zero_shot, classes, state)


@dataclass(frozen=True)
class ReadoutScorer:
    zero_shot: FusionScorer
    classes: tuple[Answer, ...]
    state: ReadoutState

    def __call__(self, queries: Iterable[Example]) -> Iterator[Scores]:
        """A query with choices other than the shots' keeps its zero-shot scores."""
        ahead, behind = tee(queries)
        for (scores, outcome), query in zip(self.zero_shot.with_states(ahead), behind, strict=True):
            known = query.choices == self.classes
            yield self.state.apply(_features(outcome), scores) if known else scores
