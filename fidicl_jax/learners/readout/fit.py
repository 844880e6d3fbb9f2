"""Fits the readout's classifier to what the model made of the shots. It uses NumPy alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import minimize
from scipy.special import log_softmax

from fidicl_jax.learners.readout import ridge
from fidicl_jax.learners.readout.features import Block, Features, split

_PENALTY = 0.2  # against a kernel whose diagonal is 1
_NAME_PENALTY = 2.0  # a name counts as half a shot
_NO_NAMES_COST = 0.5  # nats by which the shots must favour doing without the names
_SHORTLIST_WEIGHT = 0.012  # of the names' scores against the ridge's, where no shot has them
_MOST_CELLS = 200_000  # shots times classes: plenty to choose three numbers by


class Evidence(NamedTuple):
    """All that a fit needs from the model, so that more shots can be added without it."""

    shot_features: Float[np.ndarray, "shots features"]
    # Each name's score for each shot. It has no columns where many names are shortlisted.
    shot_scores: Float[np.ndarray, "shots names"]
    name_features: Float[np.ndarray, "classes features"]  # each name, read as if it were a text
    # Each name's score for an empty text. It is filled only where names are shortlisted.
    blank_scores: Float[np.ndarray, " names"]


@dataclass(frozen=True)
class Fit:
    """A query's logits are the sum of three terms.

    They are `logits(features)`, `prior_logits`, and `name_weight` times the excess of the names'
    scores over `name_score_mean`.
    """

    blocks: Sequence[Block]
    centre: Float[np.ndarray, " features"]
    scale: Float[np.ndarray, " features"]
    weights: Float[np.ndarray, "features classes"]
    intercept: Float[np.ndarray, " classes"]
    prior_logits: Float[np.ndarray, " classes"]  # from the classes' shares of the shots
    name_score_mean: Float[np.ndarray, " classes"]  # the model's bias for each name, on any text
    name_weight: Float[np.ndarray, "1"]
    penalties: Float[np.ndarray, " points"]  # of the shots, and then of the names if they count
    held_out: Float[np.ndarray, "shots classes"]  # each shot's logits, from the others
    checked: Bool[np.ndarray, " shots"]  # the shots for which that is a fair test

    @property
    def uses_names(self) -> bool:
        """Whether the names are among the regression's training points."""
        return len(self.penalties) > len(self.checked)

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the fields that were learnt."""
        return {name: value for name, value in vars(self).items() if name != "blocks"}

    def logits(self, features: Features) -> Float[np.ndarray, "*texts classes"]:
        """Returns the ridge regression's term."""
        points = _normalised(features, self.blocks, self.centre, self.scale)
        return points @ self.weights + self.intercept


class ShotWeights:
    """A query's ridge prediction is a weighted sum of the shots' labels. This gives the weights."""

    def __init__(self, fit: Fit, evidence: Evidence) -> None:
        self._fit = fit
        self._points = _points(evidence, fit.blocks, fit.centre, fit.scale)[: len(fit.penalties)]
        self._ridge = ridge.solve(self._points @ self._points.T, fit.penalties)

    def __call__(self, features: Features) -> Float[np.ndarray, "*texts shots"]:
        fit = self._fit
        similarities = _normalised(features, fit.blocks, fit.centre, fit.scale) @ self._points.T
        return (similarities @ self._ridge.inverse + self._ridge.base)[..., : len(fit.checked)]


def fit_ridge(
    evidence: Evidence,
    blocks: Sequence[Block],
    labels: Bool[np.ndarray, "shots classes"],
    repeated: Bool[np.ndarray, " shots"],
    *,
    multi_label: bool = False,
) -> Fit:
    """Fits with the classes' names and without, and keeps what predicts left-out shots better.

    `repeated` marks shots whose text occurs twice, and so could be predicted from itself.
    """
    features, (shots, classes) = evidence.shot_features, labels.shape
    centre, spread = features.mean(0, dtype=np.float64), features.std(0, dtype=np.float64)
    scale = np.concatenate([*map(_floored, split(spread, blocks), split(centre, blocks))])
    points = _points(evidence, blocks, centre, scale)
    gram = points @ points.T

    counts, scored = labels.sum(0), bool(evidence.shot_scores.size)
    name_score_mean = evidence.shot_scores.mean(0) if scored else evidence.blank_scores
    name_scores = evidence.shot_scores - name_score_mean if scored else np.zeros(labels.shape)
    # Holding out a class's only shot leaves nothing to predict it from.
    checked = ~repeated & (multi_label | (labels @ counts > 1))
    log_counts = np.log(np.where(counts, counts, max(1, counts.max())) + 1.0)
    calibrator = _Calibrator(labels, log_counts - log_counts.mean(), multi_label)

    def attempt(*, use_names: bool) -> tuple[float, Fit]:
        targets = np.vstack([labels, np.eye(classes)[: classes if use_names else 0]])
        size, totals = len(targets), targets.sum(0)
        # Each class gets the same weight in all, so that a rare one is not drowned.
        class_size = np.ones(size) if multi_label else targets @ totals / totals[totals > 0].mean()
        penalties = _PENALTY * class_size * np.where(np.arange(size) < shots, 1, _NAME_PENALTY)
        solved = ridge.solve(gram[:size, :size], penalties)
        mean = solved.base @ targets
        # Leaving a shot out also makes its class rarer, which no query will find. This undoes it.
        held_out = solved.held_out(targets)[:shots] + solved.base[:shots, None] * (labels - mean)
        held_out = np.where(checked[:, None], held_out, mean)
        names = name_scores if use_names else np.zeros(labels.shape)
        loss, (ridge_weight, name_weight, prior_weight) = calibrator.fit(held_out, names)
        if not use_names:
            loss, name_weight = loss + _NO_NAMES_COST, 0.0
        elif not scored:
            name_weight = 0 if multi_label else _SHORTLIST_WEIGHT * ridge_weight
        shift = calibrator.shift(ridge_weight, prior_weight)
        weights = ridge_weight * points[:size].T @ (solved.inverse @ targets)
        return loss, Fit(
            blocks,
            centre,
            scale,
            weights.astype(np.float32),
            intercept=ridge_weight * mean + (shift if multi_label else 0),
            prior_logits=np.zeros(classes) if multi_label else shift,
            name_score_mean=name_score_mean,
            name_weight=np.array([name_weight]),
            penalties=penalties,
            held_out=ridge_weight * held_out + name_weight * names + shift,
            checked=checked,
        )

    options = [True, False] if counts.all() else [True]  # a class with no shot needs its name
    return min((attempt(use_names=option) for option in options), key=lambda pair: pair[0])[1]


@dataclass(frozen=True)
class _Calibrator:
    """Chooses the three weights under which the held-out shots are likeliest.

    They weigh the ridge, the names' scores, and the prior. The prior is the classes' shares or,
    with several labels a row, the level above which a label is given. Each is held near a default.
    """

    labels: Bool[np.ndarray, "shots classes"]
    log_shares: Float[np.ndarray, " classes"]
    multi_label: bool

    def shift(self, ridge_weight: float, prior_weight: float) -> Float[np.ndarray, " classes"]:
        """Returns the prior's term in the logits."""
        if self.multi_label:
            return np.full(len(self.log_shares), -ridge_weight * prior_weight)
        return prior_weight * self.log_shares

    def fit(
        self,
        held_out: Float[np.ndarray, "shots classes"],
        names: Float[np.ndarray, "shots classes"],
    ) -> tuple[float, Float[np.ndarray, "3"]]:
        """Returns the least loss, and the weights that give it."""
        # Sorted by value, so that the sample does not depend on the shots' order.
        rows = np.argsort((held_out * self.labels).sum(1))[:: 1 + held_out.size // _MOST_CELLS]
        held_out, names, labels = held_out[rows], names[rows], self.labels[rows]
        # No held-out shot can speak for a class that has only its name.
        name_default, name_spread = (0.3, 1.0) if self.labels.any(0).all() else (1.0, 0.3)
        ridge_default = 9.0 if self.multi_label else 4.5 + 2 * np.log(labels.shape[1])
        defaults = np.array([ridge_default, name_default, 0.4])
        spreads = np.array([0.7, name_spread, 0.5])

        def loss(deviations: Float[np.ndarray, "3"]) -> float:
            ridge_weight, name_weight, prior_weight = defaults * np.exp(deviations * spreads)
            shift = self.shift(ridge_weight, prior_weight)
            logits = ridge_weight * held_out + name_weight * names + shift
            if self.multi_label:
                cross_entropy = np.logaddexp(0, np.where(labels, -logits, logits)).sum()
            else:
                cross_entropy = -log_softmax(logits, 1)[labels].sum()
            return cross_entropy + deviations @ deviations / 2

        found = minimize(loss, np.zeros(3), method="L-BFGS-B", bounds=[(-8, 4)] * 3)
        return found.fun, defaults * np.exp(found.x * spreads)


def _floored(spread: Features, centre: Features) -> Features:
    """Returns one block's scale. The floor keeps a nearly constant feature from drowning others."""
    floor = 0.3 * np.median(spread) + 1e-3 * np.sqrt(np.square(centre).mean()) + 1e-12
    return np.hypot(spread, floor)


def _normalised(
    features: Features, blocks: Sequence[Block], centre: Features, scale: Features
) -> Features:
    """Standardises, and then gives each block a fixed length, so that products are cosines."""
    z = ((features - centre) / scale).astype(np.float32)
    shares = np.array([block.share for block in blocks], np.float32)
    for view, share in zip(split(z, blocks), shares / shares.sum(), strict=True):
        view[:] *= np.sqrt(share / (np.square(view).sum(-1, keepdims=True) + 1))
    return z


def _points(
    evidence: Evidence, blocks: Sequence[Block], centre: Features, scale: Features
) -> Float[np.ndarray, "points features"]:
    """Returns the regression's training points: the shots, and then the names."""
    both = np.concatenate([evidence.shot_features, evidence.name_features])
    return _normalised(both, blocks, centre, scale)
