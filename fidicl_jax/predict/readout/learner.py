"""Runs the model for the readout: over the shots, the names and the queries."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import log_expit, log_softmax

from fidicl_jax.data.examples import Answer, Example
from fidicl_jax.fusion.engine import Encoded, Outcome
from fidicl_jax.fusion.layout import Pass
from fidicl_jax.fusion.learner import FusionScorer, Scorer, Scores
from fidicl_jax.io import progress
from fidicl_jax.model.tokenizer import Tokenizer
from fidicl_jax.predict.readout.fit import Evidence, Features, Fit, Votes, fit
from fidicl_jax.predict.readout.strangers import Strangers

# Raise this when a change alters the readout's scores, so that results of two kinds never mix.
REVISION = 2
# The decoder is made to begin an answer in each of these ways. Its state then holds the word that
# would follow, which describes the text even where the labels' names say nothing.
PROBES = ("", "I feel", "It is very", "How to", "Feeling")
SHORTLIST = 5
_FEW_CLASSES, _FEW_TOKENS = 8, 96  # within either, every name is scored


def is_shortlisted(classes: Sequence[Answer]) -> bool:
    return len(classes) > _FEW_CLASSES and sum(map(len, classes)) > _FEW_TOKENS


def _features(outcome: Outcome) -> Features:
    return np.vstack([outcome.text_state, outcome.word_state, outcome.states])


def _with_text(example: Example, text: Answer) -> Example:
    start, end = example.span or (0, len(example.input))
    room = max(end - start, 256)
    ids = np.concatenate([example.input[:start], text[:room], example.input[end:]])
    return replace(example, input=ids.astype(np.int32), span=(start, start + len(text[:room])))


class Window(NamedTuple):
    passes: list[Pass]
    encoded: Encoded
    outcomes: list[Outcome]


@dataclass(frozen=True)
class Readout:
    """The readout as a `Learner`. It is zero-shot unless the shots share their classes."""

    zero_shot: FusionScorer
    tokenizer: Tokenizer
    probes: Sequence[str] = PROBES

    def __call__(self, supports: Sequence[Example]) -> Scorer:
        classes = supports[0].choices
        if any(s.choices != classes or s.gold is None or not len(s.input) for s in supports):
            return self.zero_shot
        labels = np.array([shot.gold for shot in supports])[:, None] == np.arange(len(classes))
        return self.learn(supports, labels)

    def learn(
        self,
        supports: Sequence[Example],
        labels: Bool[np.ndarray, "shots classes"],
        known: Evidence | None = None,
        *,
        multi_label: bool = False,
    ) -> "ReadoutScorer":
        """`known` is of the first shots and classes, which the model need not read again."""
        classes = supports[0].choices
        shots, names = (len(known.shot_features), len(known.name_features)) if known else (0, 0)
        parts = [known] if known else []
        if supports[shots:] or classes[names:]:
            parts.append(self._evidence(supports[0], supports[shots:], classes[names:]))
        evidence = Evidence(*map(np.concatenate, zip(*parts, strict=True)))
        texts = Counter(shot.input.tobytes() for shot in supports)
        repeated = np.array([texts[shot.input.tobytes()] > 1 for shot in supports])
        fitted = fit(evidence, labels, repeated, multi_label=multi_label)
        return ReadoutScorer(self, classes, evidence, fitted, multi_label)

    def pass_for(self, example: Example, names: Sequence[Answer]) -> Pass:
        (one,) = self.zero_shot.arrangement.passes(example, [*names, *self._probe_ids])
        return one._replace(watched=len(self.probes))

    def read(self, passes: Iterable[Pass]) -> Iterator[Window]:
        engine = self.zero_shot.fusion.engine

        def run(window: list[Pass]) -> Window:
            encoded = engine.encode([one.segments for one in window])
            return Window(window, encoded, engine.decode(window, encoded, None))

        return engine.map(run, engine.planner.windows(passes, 1))

    def name_scores(self, one: Pass, outcome: Outcome) -> Scores:
        count = len(one.labels) - one.watched
        lengths = [len(label) for label in one.labels[:count]]
        return self.zero_shot.fusion.scoring.combine(outcome.log_probs[None, :count], lengths)

    @cached_property
    def _probe_ids(self) -> list[Answer]:
        return [tuple(self.tokenizer.encode(probe)) for probe in self.probes]

    def _evidence(
        self, frame: Example, shots: Sequence[Example], names: Sequence[Answer]
    ) -> Evidence:
        """A name is read like a shot, in the place of the text of `frame`."""
        many = is_shortlisted(frame.choices)
        scored = () if many else frame.choices
        passes = [self.pass_for(shot, scored) for shot in shots]
        passes += [self.pass_for(_with_text(frame, name), scored) for name in names]
        outcomes = (outcome for window in self.read(passes) for outcome in window.outcomes)
        features, scores = [], []
        for outcome, one in zip(
            progress.track(outcomes, len(passes), "texts"), passes, strict=True
        ):
            features.append(_features(outcome))
            scores.append(self.name_scores(one, outcome))
        blank = np.zeros(0)
        if many and names:
            # Token 0 stands in, since the paper's layout would leave the encoder nothing to read.
            empty = _with_text(frame, () if frame.span else (0,))
            (blank,) = self.zero_shot([replace(empty, choices=tuple(names))])
        table, count = np.stack(features), len(shots)
        return Evidence(table[:count], np.stack(scores)[:count], table[count:], blank)


@dataclass(frozen=True)
class ReadoutScorer:
    readout: Readout
    classes: tuple[Answer, ...]
    evidence: Evidence
    fit: Fit
    multi_label: bool = False
    log_priors: Float[np.ndarray, " classes"] | None = None  # in place of the shots' shares

    def __call__(self, queries: Iterable[Example]) -> Iterator[Scores]:
        return (scores for scores, _ in self.with_features(queries))

    def with_features(self, queries: Iterable[Example]) -> Iterator[tuple[Scores, Features | None]]:
        """A query with choices other than the shots' keeps its zero-shot scores, and has none."""
        readout, fitted = self.readout, self.fit
        known: list[bool] = []

        def passes() -> Iterator[Pass]:
            for query in queries:
                known.append(query.choices == self.classes)
                yield readout.pass_for(query, self._first_names if known[-1] else query.choices)

        shift = fitted.frequency if self.log_priors is None else self.log_priors
        for window in readout.read(passes()):
            features = np.stack([_features(outcome) for outcome in window.outcomes])
            logits = fitted.logits(features) + shift
            if fitted.name_weight.any() and not self._first_names:
                logits += fitted.name_weight * self._shortlist_scores(window, logits)
            for row, (one, outcome) in enumerate(zip(window.passes, window.outcomes, strict=True)):
                names = readout.name_scores(one, outcome)
                if not known[row]:
                    yield names, None
                    continue
                if len(names):
                    logits[row] += fitted.name_weight * (names - fitted.liking)
                squash = log_expit if self.multi_label else log_softmax
                yield squash(logits[row]), features[row]
            del known[: len(window.passes)]

    @cached_property
    def votes(self) -> Votes:
        return Votes(self.fit, self.evidence)

    @cached_property
    def strangers(self) -> Strangers:
        return Strangers(self.evidence.shot_features)

    def longest_passes(self, query: Example) -> list[Pass]:
        """One of each kind that a query can need."""
        passes = [self.readout.pass_for(query, self._first_names)]
        if self.fit.name_weight.any() and not self._first_names:
            longest = sorted(self.classes, key=len)[-SHORTLIST:]
            passes += self.readout.zero_shot.arrangement.passes(query, longest)
        return passes

    @cached_property
    def _first_names(self) -> Sequence[Answer]:
        """Those that are scored in the same pass as the probes."""
        scored = self.evidence.shot_scores.size and self.fit.name_weight.any()
        return self.classes if scored else ()

    def _shortlist_scores(
        self, window: Window, logits: Float[np.ndarray, "queries classes"]
    ) -> Float[np.ndarray, "queries classes"]:
        """Of the names of each query's likeliest classes. The others get the least of those."""
        fusion = self.readout.zero_shot.fusion
        best = np.argsort(-logits, kind="stable")[:, :SHORTLIST]
        passes = [
            one._replace(
                labels=tuple(fusion.layout.labels(self.classes[i], fusion.method) for i in row),
                watched=0,
            )
            for one, row in zip(window.passes, best, strict=True)
        ]
        outcomes = fusion.engine.decode(passes, window.encoded, None)
        found = np.stack([*map(self.readout.name_scores, passes, outcomes)]) - self.fit.liking[best]
        scores = np.zeros_like(logits)
        np.put_along_axis(scores, best, found - found.min(1, keepdims=True), 1)
        return scores
