"""The readout as a learner: it reads the shots, fits a ridge regression, and scores queries.

A name is a class's label as tokens. It is scored as an answer, and also read as an extra shot.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import log_expit, log_softmax

from fidicl_jax.data.examples import Answer, Example
from fidicl_jax.fusion import steady
from fidicl_jax.fusion.methods import READOUT
from fidicl_jax.fusion.scorer import Scores
from fidicl_jax.io import progress
from fidicl_jax.learners.base import Fitted, Learner, LeaveOneOut, Scored, Scorer, State, SupportSet
from fidicl_jax.learners.readout import stored
from fidicl_jax.learners.readout.features import Features, t5_sources
from fidicl_jax.learners.readout.fit import Evidence, Fit, ShotWeights, fit_ridge
from fidicl_jax.learners.readout.linear import FittedLinear
from fidicl_jax.learners.readout.outliers import OutlierDetector
from fidicl_jax.learners.readout.reader import T5Reader, Window
from fidicl_jax.model.checkpoint import Checkpoint

# Raise this when a change alters the readout's scores, so that results of two kinds never mix.
REVISION = 2
SHORTLIST = 5
_FEW_CLASSES, _FEW_TOKENS = 8, 96  # within either, every name is scored


def _is_shortlisted(classes: Sequence[Answer]) -> bool:
    """Whether the names are so many that only each query's likeliest few are scored."""
    return len(classes) > _FEW_CLASSES and sum(map(len, classes)) > _FEW_TOKENS


def _with_text(example: Example, text: Answer) -> Example:
    """Returns the example's prompt around another text."""
    start, end = example.span or (0, len(example.input))
    room = max(end - start, 256)
    ids = np.concatenate([example.input[:start], text[:room], example.input[end:]])
    return replace(example, input=ids.astype(np.int32), span=(start, start + len(text[:room])))


class Readout(Learner):
    """Adds a ridge regression on a text's features to the T5's scores of the classes' names."""

    has_fixed_classes = True

    def __init__(self, reader: T5Reader) -> None:
        self.reader, self.layout = reader, reader.layout
        self.sources = t5_sources(reader.engine.model.config.d_model, len(reader.probes))
        self.blocks = [block for source in self.sources for block in source.blocks]

    def __call__(self, supports: Sequence[Example]) -> Scorer:
        """It is zero-shot unless the shots share their classes."""
        classes = supports[0].choices
        if any(s.choices != classes or s.gold is None or not len(s.input) for s in supports):
            return self.reader.zero_shot()
        labels = np.array([shot.gold for shot in supports])[:, None] == np.arange(len(classes))
        return FittedReadout(self, classes, *self._learn(supports, labels))

    def fit(self, supports: SupportSet, state: State) -> Fitted:
        classes, multi_label = supports.classes, supports.multi_label
        evidence, fit, linear = stored.from_state(state, self.blocks)
        if linear and supports.log_priors is None:
            return FittedLinear(replace(self.reader, probes=("",)), classes, linear)
        if not (evidence and fit):
            examples, labels = supports.tokenize(), supports.labels
            evidence, fit = self._learn(examples, labels, evidence, multi_label=multi_label)
        return FittedReadout(self, classes, evidence, fit, multi_label, supports.log_priors)

    def identity(self, checkpoint: Checkpoint) -> dict[str, str]:
        return {READOUT: f"revision {REVISION}"}

    def features(self, window: Window) -> Features:
        """Returns every source's vectors, side by side."""
        return np.hstack([source.vectors(window) for source in self.sources])

    def _learn(
        self,
        supports: Sequence[Example],
        labels: Bool[np.ndarray, "shots classes"],
        known: Evidence | None = None,
        *,
        multi_label: bool = False,
    ) -> tuple[Evidence, Fit]:
        """`known` covers the first shots and classes, which the model need not read again."""
        classes = supports[0].choices
        shots, names = (len(known.shot_features), len(known.name_features)) if known else (0, 0)
        parts = [known] if known else []
        if supports[shots:] or classes[names:]:
            parts.append(self._read(supports[0], supports[shots:], classes[names:]))
        evidence = Evidence(*map(np.concatenate, zip(*parts, strict=True)))
        texts = Counter(shot.input.tobytes() for shot in supports)
        repeated = np.array([texts[shot.input.tobytes()] > 1 for shot in supports])
        return evidence, fit_ridge(evidence, self.blocks, labels, repeated, multi_label=multi_label)

    def _read(self, prompt: Example, shots: Sequence[Example], names: Sequence[Answer]) -> Evidence:
        """A name is read like a shot, in the place of the text of `prompt`."""
        shortlisted = _is_shortlisted(prompt.choices)
        examples = [*shots, *(_with_text(prompt, name) for name in names)]
        windows = self.reader.read(examples, lambda _: () if shortlisted else prompt.choices)
        rows = (row for w in windows for row in zip(self.features(w), w.name_scores, strict=True))
        features, scores = map(
            np.stack, zip(*progress.track(rows, len(examples), "texts"), strict=True)
        )
        blank = np.zeros(0)
        if shortlisted and names:
            # Token 0 stands in, since the paper's layout would leave the encoder nothing to read.
            empty = _with_text(prompt, () if prompt.span else (0,))
            (blank,) = self.reader.zero_shot()([replace(empty, choices=tuple(names))])
        count = len(shots)
        return Evidence(features[:count], scores[:count], features[count:], blank)


@dataclass(frozen=True)
class FittedReadout(Fitted):
    """A query with choices other than the shots' classes keeps its zero-shot scores."""

    readout: Readout
    classes: tuple[Answer, ...]
    evidence: Evidence
    fit: Fit
    multi_label: bool = False
    log_priors: Float[np.ndarray, " classes"] | None = None  # in place of the shots' shares

    def __call__(self, queries: Iterable[Example]) -> Iterator[Scores]:
        return (scored.scores for scored in self.score(queries))

    def score(
        self, queries: Iterable[Example], *, explain: bool = False, find_outliers: bool = False
    ) -> Iterator[Scored]:
        fit, normalize = self.fit, log_expit if self.multi_label else log_softmax
        prior_logits = fit.prior_logits if self.log_priors is None else self.log_priors
        for window in self.readout.reader.read(queries, self._names_for):
            features = self.readout.features(window)
            logits = fit.logits(features) + prior_logits
            if self._uses_shortlist:
                logits += fit.name_weight * self._shortlist_scores(window, logits)
            for row, name_scores in enumerate(window.name_scores):
                if window.examples[row].choices != self.classes:
                    yield Scored(name_scores)
                    continue
                if len(name_scores):
                    logits[row] += fit.name_weight * (name_scores - fit.name_score_mean)
                yield Scored(
                    normalize(logits[row]),
                    self._shot_weights(features[row]) if explain else None,
                    find_outliers and self._outliers.is_outlier(features[row]),
                )

    def check_explains(self, name: str) -> None:
        return None

    def leave_one_out(self) -> LeaveOneOut:
        return LeaveOneOut(self.fit.held_out, self.fit.checked, self.fit.uses_names)

    def state(self) -> State:
        return stored.to_state(self.readout.blocks, evidence=self.evidence, fit=self.fit)

    def state_to_extend(self, shots: Iterable[tuple[Example, Example]]) -> State:
        """The evidence holds as long as the model would read and score each old shot as before."""
        for old, new in shots:
            # A shot keeps no score of a shortlisted name, so it needs none of a new one.
            count = len(old.choices) if _is_shortlisted(old.choices) else None
            if old.choices != new.choices[:count] or not np.array_equal(old.input, new.input):
                return {}
        return stored.to_state(self.readout.blocks, evidence=self.evidence)

    def with_priors(self, log_priors: Float[np.ndarray, " classes"] | None) -> Fitted:
        return replace(self, log_priors=log_priors)

    def warmup(self, longest: Example) -> None:
        reader = self.readout.reader
        passes = [reader.probing_pass(longest, self._names_for(longest))]
        if self._uses_shortlist:
            passes.append(reader.scoring_pass(longest, sorted(self.classes, key=len)[-SHORTLIST:]))
        steady.warm(reader.engine, passes, [None])

    @cached_property
    def _shot_weights(self) -> ShotWeights:
        return ShotWeights(self.fit, self.evidence)

    @cached_property
    def _outliers(self) -> OutlierDetector:
        return OutlierDetector(self.evidence.shot_features, self.readout.blocks)

    @property
    def _uses_shortlist(self) -> bool:
        return bool(self.fit.name_weight.any()) and not self.evidence.shot_scores.size

    def _names_for(self, query: Example) -> Sequence[Answer]:
        """Returns the names to score in the same pass as the probes."""
        scores_all = self.fit.name_weight.any() and not self._uses_shortlist
        return query.choices if scores_all or query.choices != self.classes else ()

    def _shortlist_scores(
        self, window: Window, logits: Float[np.ndarray, "queries classes"]
    ) -> Float[np.ndarray, "queries classes"]:
        """Scores the names of each query's likeliest classes. The others get the least of those."""
        best = np.argsort(-logits, kind="stable")[:, :SHORTLIST]
        names = ([self.classes[index] for index in row] for row in best)
        found = np.stack(self.readout.reader.score_names(window, names))
        found -= self.fit.name_score_mean[best]
        scores = np.zeros_like(logits)
        np.put_along_axis(scores, best, found - found.min(1, keepdims=True), 1)
        return scores
