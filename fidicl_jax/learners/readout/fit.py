"""Fits the readout's classifier to what the models made of the shots. It uses NumPy alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from fidicl_jax.learners.readout import prototypes, ridge, self_training
from fidicl_jax.learners.readout.calibration import Calibrator, Table, Weights
from fidicl_jax.learners.readout.features import T5, Block, Features, split
from fidicl_jax.learners.readout.shares import choose_shares

# Each pair is for the T5's features and for other vectors, and is mixed by their shares.
_PENALTIES = np.array([0.2, 1.6])  # against a kernel whose diagonal is 1
_NAME_PENALTIES = np.array([2.0, 0.6])  # to the T5, a name counts as half a shot
_USUAL_SHARES, _SHARES_IN_DISTANCE = (0.75, 0.25), (0.4, 0.6)
_NO_NAMES_COST, _NO_T5_COST = 0.5, 3.0  # nats by which the shots must favour doing without
_SHORTLIST_WEIGHT = 0.012  # of the names' scores against the ridge's, where no shot has them
# Choosing shares by the left-out shots flatters them, and self-training adds confidence. The
# logits are scaled down for each: by a half with no shots, and by a quarter with this many.
_MODEST_SHOTS, _AFTER_SELF_TRAINING = 12, 0.85


class Evidence(NamedTuple):
    """All that a fit needs from the models, so that more shots can be added without them."""

    shot_features: Float[np.ndarray, "shots features"]
    # Each name's score for each shot. It has no columns where many names are shortlisted.
    shot_scores: Float[np.ndarray, "shots names"]
    name_features: Float[np.ndarray, "classes features"]  # each name, read as if it were a text
    # Each name's score for an empty text. It is filled only where names are shortlisted.
    blank_scores: Float[np.ndarray, " names"]
    unlabelled_features: Float[np.ndarray, "rows features"] | None = None
    unlabelled_scores: Float[np.ndarray, "rows names"] | None = None

    def of(self, shots: list[int], classes: list[int]) -> "Evidence":
        """Returns the part that concerns these shots and classes."""

        def named(scores: np.ndarray) -> np.ndarray:
            return scores[..., classes] if scores.shape[-1] else scores

        return Evidence(
            self.shot_features[shots],
            named(self.shot_scores[shots]),
            self.name_features[classes],
            named(self.blank_scores),
            self.unlabelled_features,
            None if self.unlabelled_scores is None else named(self.unlabelled_scores),
        )


@dataclass(frozen=True)
class Fit:
    """A query's logits are `logits(...)`, to which the caller adds `prior_logits`."""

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
    # Only with vectors from an encoder or the user:
    shares: Float[np.ndarray, " blocks"] | None = None  # in place of the blocks' own
    prototypes: Float[np.ndarray, "features classes"] | None = None  # for a text's distance
    closeness: Float[np.ndarray, "2"] | None = None  # what is usual for the cosines to those
    is_refined: Bool[np.ndarray, "1"] | None = None  # only with unlabelled rows

    @property
    def uses_names(self) -> bool:
        """Whether the names are among the regression's training points."""
        return len(self.penalties) > len(self.checked)

    @cached_property
    def block_shares(self) -> Float[np.ndarray, " blocks"]:
        return _own_shares(self.blocks) if self.shares is None else self.shares

    @cached_property
    def source_shares(self) -> dict[str, float]:
        """How much each source of features counts. One with 0 need not be run."""
        pairs = list(zip(self.blocks, self.block_shares.tolist(), strict=True))
        return {b.source: sum(s for o, s in pairs if o.source == b.source) for b in self.blocks}

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the fields that were learnt."""
        found = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {name: value for name, value in found.items() if isinstance(value, np.ndarray)}

    def points(self, features: Features) -> Features:
        return _normalised(features, self.blocks, self.block_shares, self.centre, self.scale)

    def logits(self, features: Features) -> Float[np.ndarray, "*texts classes"]:
        """Returns the features' term. The names' is `name_weight` times their centred scores."""
        return self.points(features) @ self.weights + self.intercept

    def trust(self, features: Features) -> Float[np.ndarray, "*texts 1"]:
        """Returns a factor for both those terms, which is near 0 for a text that fits no class."""
        if self.prototypes is None or self.closeness is None:
            return np.ones((*features.shape[:-1], 1))
        return prototypes.trust(self.points(features) @ self.prototypes, self.closeness)


class ShotWeights:
    """A query's ridge prediction is a weighted sum of the shots' labels. This gives the weights."""

    def __init__(self, fit: Fit, evidence: Evidence) -> None:
        self._fit = fit
        both = np.concatenate([evidence.shot_features, evidence.name_features])
        self._points = fit.points(both)[: len(fit.penalties)]
        self._ridge = ridge.solve(self._points @ self._points.T, fit.penalties)

    def __call__(self, features: Features) -> Float[np.ndarray, "*texts shots"]:
        similarities = self._fit.points(features) @ self._points.T
        return (similarities @ self._ridge.inverse + self._ridge.base)[
            ..., : len(self._fit.checked)
        ]


def fit_ridge(
    evidence: Evidence,
    blocks: Sequence[Block],
    labels: Bool[np.ndarray, "shots classes"],
    repeated: Bool[np.ndarray, " shots"],
    *,
    multi_label: bool = False,
    weights: Float[np.ndarray, " shots"] | None = None,
) -> Fit:
    """Fits with the names and without, and with the T5 and without, and keeps the best.

    The best is the fit that predicts left-out shots best. `repeated` marks shots whose text occurs
    twice, and so could be predicted from itself.
    """
    weights = np.ones(len(labels)) if weights is None else weights
    problem = _Problem(evidence, blocks, labels, repeated, multi_label, weights)
    is_t5 = np.array([block.source == T5 for block in blocks])
    options = (
        [True, False] if labels.any(0).all() else [True]
    )  # a class with no shot needs its name
    candidates = [(0.0, _own_shares(blocks))]
    if not is_t5.all():
        candidates = [(0.0, problem.chosen_shares(_by_source(blocks, _USUAL_SHARES)))]
        if is_t5.any() and labels.any(0).all():
            candidates.append((_NO_T5_COST, problem.chosen_shares(_by_source(blocks, (0, 1)))))
    attempts = (
        _Attempt(problem, shares, use_names, cost + _NO_NAMES_COST * (not use_names))
        for cost, shares in candidates
        for use_names in options
    )
    best = min(attempts, key=lambda attempt: attempt.loss)
    return best.fit if evidence.unlabelled_features is None else best.refined()


class _Problem:
    """What all attempts at a fit share."""

    def __init__(
        self,
        evidence: Evidence,
        blocks: Sequence[Block],
        labels: Bool[np.ndarray, "shots classes"],
        repeated: Bool[np.ndarray, " shots"],
        multi_label: bool,
        weights: Float[np.ndarray, " shots"],
    ) -> None:
        self.evidence, self.blocks, self.labels, self.weights = evidence, blocks, labels, weights
        self.multi_label, counts = multi_label, labels.sum(0)
        self.centre, self.scale = _centre_and_scale(evidence.shot_features, blocks)
        # Holding out a class's only shot leaves nothing to predict it from.
        self.checked = ~repeated & (multi_label | (labels @ counts > 1))
        totals = weights @ labels
        log_counts = np.log(np.where(counts, totals, max(1, totals.max())) + 1.0)
        self.calibrator = Calibrator(labels, log_counts - log_counts.mean(), multi_label, weights)
        self.is_scored = bool(evidence.shot_scores.size)
        self.name_score_mean = evidence.blank_scores
        if self.is_scored:
            self.name_score_mean = evidence.shot_scores.mean(0)

    def points(self, features: Features, shares: Float[np.ndarray, " blocks"]) -> Features:
        return _normalised(features, self.blocks, shares, self.centre, self.scale)

    def chosen_shares(self, defaults: Float[np.ndarray, " blocks"]) -> Float[np.ndarray, " blocks"]:
        """Returns the shares that suit the checked shots. A default of 0 stays."""
        shares, used = defaults.copy(), np.flatnonzero(defaults)
        if len(used) > 1:
            features = self.evidence.shot_features[self.checked]
            units = split(self.points(features, np.ones(len(shares))), self.blocks)
            chosen = [units[index] for index in used]
            shares[used] = choose_shares(chosen, defaults[used], self.labels[self.checked])
        return shares


class _Attempt:
    """A fit under given shares, with the names or without. `loss` is that of the left-out shots."""

    def __init__(
        self, problem: _Problem, shares: Float[np.ndarray, " blocks"], use_names: bool, cost: float
    ) -> None:
        self._problem, self._shares = problem, shares
        evidence, labels, checked = problem.evidence, problem.labels, problem.checked[:, None]
        self._shots, classes = shots, classes = labels.shape
        is_t5 = np.array([block.source == T5 for block in problem.blocks])
        self._has_vectors, self._runs_t5 = not is_t5.all(), bool(shares[is_t5].any())
        of_vectors = float(shares[~is_t5].sum())
        mix = np.array([1 - of_vectors, of_vectors])
        self._penalty, name_penalty = mix @ _PENALTIES, mix @ _NAME_PENALTIES

        self._targets = targets = np.vstack([labels, np.eye(classes)[: classes * use_names]])
        both = np.concatenate([evidence.shot_features, evidence.name_features])
        self._points = points = problem.points(both[: len(targets)], shares)
        discount = np.append(1 / problem.weights, [name_penalty] * (len(targets) - shots))
        totals = problem.weights @ labels + use_names
        # Each class gets the same weight in all, so that a rare one is not drowned.
        class_size = 1 if problem.multi_label else targets @ totals / totals[totals > 0].mean()
        self._penalties = self._penalty * class_size * discount
        solved = ridge.solve(points @ points.T, self._penalties)
        self._duals = self_training.Duals(solved.inverse @ targets, mean := solved.base @ targets)
        # Leaving a shot out also makes its class rarer, which no query will find. This undoes it.
        held_out = solved.held_out(targets)[:shots] + solved.base[:shots, None] * (labels - mean)
        self._scores_names = use_names and self._runs_t5
        self._terms = [np.where(checked, held_out, mean), self._names(evidence.shot_scores)]

        self._means = self._distances = None
        if self._has_vectors and not problem.multi_label:
            members = targets / discount[:, None]
            self._means, self._distances = (
                prototypes.class_means(points, members, shots, self._rescaling(by_source))
                for by_source in ((0, 1), _SHARES_IN_DISTANCE if self._runs_t5 else (0, 1))
            )
            self._terms.append(np.where(checked, self._means.held_out, 0))
        loss, weights = problem.calibrator.fit(self._terms)
        if not (self._scores_names and problem.is_scored):
            is_shortlisted = self._scores_names and not problem.multi_label
            weights = weights._replace(names=_SHORTLIST_WEIGHT * weights.ridge * is_shortlisted)
        self.loss, self._weights = loss + cost, weights

    @cached_property
    def fit(self) -> Fit:
        return self._with(self._points, self._duals, 1.0)

    def refined(self) -> Fit:
        """Returns the fit after self-training, unless the left-out shots speak against that."""
        problem, calibrator, weights = self._problem, self._problem.calibrator, self._weights
        features, scores = problem.evidence[-2:]
        assert features is not None and scores is not None
        unchanged = replace(self.fit, is_refined=np.array([False]))
        if len(self._points) > self_training.MOST_POINTS:
            return unchanged
        others = problem.points(features, self._shares)
        points = np.concatenate([self._points, others])
        rest = [self._names(scores), *([others @ self._means.weights] if self._means else [])]
        factor = self._modesty * self.fit.trust(features)
        training = self_training.SelfTraining(
            (points @ points.T).astype(np.float64),
            self._targets,
            self._penalties,
            self._penalty,
            lambda predicted: factor * calibrator.logits(weights, predicted, *rest),
            problem.multi_label,
        )

        def loss(predicted: Table) -> float:
            terms = (term[problem.checked] for term in self._terms[1:])
            return self_training.at_best_temperature(
                lambda logits: calibrator.cross_entropy(logits, problem.checked),
                calibrator.logits(weights, predicted, *terms),
            )

        if problem.checked.any() and not training.helps(problem.checked, loss):
            return unchanged
        _, duals = training.refined(np.arange(len(self._targets)))
        return replace(self._with(points, duals, _AFTER_SELF_TRAINING), is_refined=np.array([True]))

    @property
    def _modesty(self) -> float:
        return 1 - self._has_vectors * _MODEST_SHOTS / (_MODEST_SHOTS + self._shots) / 2

    def _with(self, points: Features, duals: self_training.Duals, factor: float) -> Fit:
        problem, (ridge_weight, names, prior, of_means) = self._problem, self._weights
        modest = self._modesty * np.array([ridge_weight, names, of_means])
        weights = Weights(modest[0], modest[1], prior, modest[2])
        matrix = weights.ridge * points.T @ duals.weights
        matrix += weights.prototypes * self._means.weights if self._means else 0
        shift, several = problem.calibrator.shift(weights), problem.multi_label
        distances = self._distances
        usual = distances and prototypes.usual_closeness(distances.held_out[problem.checked])
        return Fit(
            problem.blocks,
            problem.centre,
            problem.scale,
            (factor * matrix).astype(np.float32),
            intercept=factor * (weights.ridge * duals.intercept + (shift if several else 0)),
            prior_logits=np.zeros(len(shift)) if several else shift,
            name_score_mean=problem.name_score_mean,
            name_weight=np.array([factor * weights.names]),
            penalties=self._penalties,
            held_out=problem.calibrator.logits(weights, *self._terms),
            checked=problem.checked,
            shares=self._shares if self._has_vectors else None,
            prototypes=distances.weights.astype(np.float32) if distances else None,
            closeness=usual,
        )

    def _names(self, scores: Float[np.ndarray, "texts names"]) -> Table:
        """Returns the names' centred scores, or zeros if they do not count."""
        if self._scores_names and self._problem.is_scored:
            return scores - self._problem.name_score_mean
        return np.zeros((len(scores), self._targets.shape[1]))

    def _rescaling(self, by_source: tuple[float, float]) -> Float[np.ndarray, " features"]:
        """Returns what turns the points into those of other shares."""
        blocks = self._problem.blocks
        ratios = _by_source(blocks, by_source) / np.where(self._shares, self._shares, 1)
        return np.repeat(np.sqrt(ratios), [block.width for block in blocks])


def _own_shares(blocks: Sequence[Block]) -> Float[np.ndarray, " blocks"]:
    shares = np.array([block.share for block in blocks], np.float32)
    return shares / shares.sum()


def _by_source(
    blocks: Sequence[Block], totals: tuple[float, float]
) -> Float[np.ndarray, " blocks"]:
    """Returns shares that give the T5's blocks, and the others, these totals if both are there."""
    own, is_t5 = np.array([b.share for b in blocks]), np.array([b.source == T5 for b in blocks])
    shares = np.zeros(len(blocks))
    for group, total in zip((is_t5, ~is_t5), totals, strict=True):
        shares[group] = total * own[group] / (own[group].sum() or 1)
    return shares / shares.sum()


def standardised(
    features: Features, blocks: Sequence[Block], totals: tuple[float, float]
) -> Features:
    """Returns the points that a fit to these rows would have, given the sources' shares."""
    shares = _by_source(blocks, totals)
    return _normalised(features, blocks, shares, *_centre_and_scale(features, blocks))


def _centre_and_scale(features: Features, blocks: Sequence[Block]) -> tuple[Features, Features]:
    centre, spread = features.mean(0, dtype=np.float64), features.std(0, dtype=np.float64)
    return centre, np.concatenate([*map(_floored, split(spread, blocks), split(centre, blocks))])


def _floored(spread: Features, centre: Features) -> Features:
    """Returns one block's scale. The floor keeps a nearly constant feature from drowning others."""
    floor = 0.3 * np.median(spread) + 1e-3 * np.sqrt(np.square(centre).mean()) + 1e-12
    return np.hypot(spread, floor)


def _normalised(
    features: Features,
    blocks: Sequence[Block],
    shares: Float[np.ndarray, " blocks"],
    centre: Features,
    scale: Features,
) -> Features:
    """Standardises, and then gives each block a fixed length, so that products are cosines.

    A missing feature, which is NaN, gets the shots' mean.
    """
    z = ((features - centre) / scale).astype(np.float32)
    z[np.isnan(z)] = 0
    for view, share in zip(split(z, blocks), shares.astype(np.float32), strict=True):
        view[:] *= np.sqrt(share / (np.square(view).sum(-1, keepdims=True) + 1))
    return z
