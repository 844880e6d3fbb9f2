"""The readout as a learner: it reads the shots, fits a ridge regression, and scores queries.

A name is a class's label as tokens. It is scored as an answer, and also read as an extra shot.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

import numpy as np
from jaxtyping import Float
from scipy.special import log_expit, log_softmax

from fidicl_jax.data.examples import Answer, Example, Ids
from fidicl_jax.fusion import steady
from fidicl_jax.fusion.methods import READOUT
from fidicl_jax.fusion.scorer import Scores
from fidicl_jax.io import progress
from fidicl_jax.learners.base import (
    Fitted,
    Kept,
    Learner,
    LeaveOneOut,
    Scored,
    Scorer,
    State,
    SupportSet,
)
from fidicl_jax.learners.readout import stored
from fidicl_jax.learners.readout.features import (
    T5,
    Features,
    VectorSource,
    in_windows,
    t5_blocks,
    t5_features,
)
from fidicl_jax.learners.readout.fit import Evidence, Fit, ShotWeights, fit_ridge
from fidicl_jax.learners.readout.linear import FittedLinear
from fidicl_jax.learners.readout.outliers import OutlierDetector
from fidicl_jax.learners.readout.reader import T5Reader, Window
from fidicl_jax.learners.readout.self_training import MOST_POINTS
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.model.t5 import T5 as T5Model

# Raise this when a change alters the readout's scores, so that results of two kinds never mix.
REVISION = 2
SHORTLIST = 5
_FEW_CLASSES, _FEW_TOKENS = 8, 96  # within either, every name is scored
_WINDOW = 1024  # texts, where no T5 sets the number

NamesFor = Callable[[Example], Sequence[Answer]]


def _is_shortlisted(classes: Sequence[Answer]) -> bool:
    """Whether the names are so many that only each query's likeliest few are scored."""
    return len(classes) > _FEW_CLASSES and sum(map(len, classes)) > _FEW_TOKENS


def _with_text(example: Example, text: Answer, sentence: Ids | None) -> Example:
    """Returns the example's prompt around another text."""
    start, end = example.span or (0, len(example.input))
    room = max(end - start, 256)
    ids = np.concatenate([example.input[:start], text[:room], example.input[end:]])
    span = start, start + len(text[:room])
    return replace(example, input=ids.astype(np.int32), span=span, sentence=sentence, vector=None)


class Readout(Learner):
    """Ridge regression on a text's features, plus the T5's scores of the classes' names.

    The features are the T5's, if there is a `reader`, and then a vector from each of `sources`.
    """

    has_fixed_classes = True

    def __init__(self, reader: T5Reader | None, sources: Sequence[VectorSource] = ()) -> None:
        self.reader, self.sources, self.blocks = reader, sources, [one.block for one in sources]
        if reader:
            self.layout, self.can_generate = reader.layout, isinstance(reader.engine.model, T5Model)
            self.blocks[:0] = t5_blocks(reader.engine.model.config.d_model, len(reader.probes))

    def __call__(self, supports: Sequence[Example]) -> Scorer:
        """It is zero-shot unless the shots share their classes."""
        assert self.reader
        classes = supports[0].choices
        if any(s.choices != classes or s.gold is None or not len(s.input) for s in supports):
            return self.reader.zero_shot()
        labels = np.array([shot.gold for shot in supports])[:, None] == np.arange(len(classes))
        return self.fit(SupportSet(lambda: supports, classes, labels), {})

    def fit(self, supports: SupportSet, state: State) -> Fitted:
        classes, multi_label = supports.classes, supports.multi_label
        evidence, fit, linear = stored.from_state(state, self.blocks)
        if self.reader and linear and supports.log_priors is None:
            return FittedLinear(replace(self.reader, probes=("",)), classes, linear)
        if not (evidence and fit):
            shots = supports.tokenize()
            evidence, texts = self._gather(shots, supports, evidence), [s.identity for s in shots]
            counts = Counter(texts)
            repeated = np.array([counts[text] > 1 for text in texts])
            fit = fit_ridge(
                evidence,
                self.blocks,
                supports.labels,
                repeated,
                multi_label=multi_label,
                weights=supports.weights,
            )
        return FittedReadout(self, classes, evidence, fit, multi_label, supports.log_priors)

    def identity(self, checkpoint: Checkpoint) -> dict[str, str]:
        return {READOUT: f"revision {REVISION}"}

    def read(
        self, examples: Iterable[Example], names_for: NamesFor, *, runs_t5: bool = True
    ) -> Iterator[tuple[list[Example], Features, Window | None]]:
        """Yields examples with their features, and the T5's window. A T5 not run gives zeros."""
        if self.reader and runs_t5:
            for window in self.reader.read(examples, names_for):
                vectors = (source.vectors(window.examples) for source in self.sources)
                yield window.examples, np.hstack([t5_features(window), *vectors]), window
            return
        width = sum(block.width for block in self.blocks if block.source == T5)
        for some in in_windows(examples, _WINDOW):
            zeros = np.zeros((len(some), width), np.float32)
            yield some, np.hstack([zeros, *(one.vectors(some) for one in self.sources)]), None

    def _gather(
        self, shots: Sequence[Example], supports: SupportSet, known: Evidence | None
    ) -> Evidence:
        """`known` covers the first shots and classes, which the models need not read again."""
        prompt, classes = shots[0], supports.classes
        shots = shots[len(known.shot_features) if known else 0 :]
        first_name = len(known.name_features) if known else 0
        # A name is read like a shot, in the place of the text.
        sentences = zip_longest(classes, supports.name_sentences)
        names = [_with_text(prompt, *pair) for pair in sentences][first_name:]
        parts = [known[:4]] if known else []
        if shots or names:
            features, scores = self._read([*shots, *names], classes)
            count, blank = len(shots), self._blank_scores(prompt, classes[first_name:])
            parts.append((features[:count], scores[:count], features[count:], blank))
        evidence = Evidence(*map(np.concatenate, zip(*parts, strict=True)))
        if known and known.unlabelled_features is not None:
            return Evidence(*evidence[:4], *known[4:])
        others = supports.tokenize_unlabelled()
        return Evidence(*evidence[:4], *self._read(others, classes)) if others else evidence

    def _read(
        self, examples: Sequence[Example], classes: Sequence[Answer]
    ) -> tuple[Features, Float[np.ndarray, "texts names"]]:
        names = () if _is_shortlisted(classes) else classes
        rows = (
            (row, window.name_scores[place] if window else np.zeros(0))
            for _, features, window in self.read(examples, lambda _: names)
            for place, row in enumerate(features)
        )
        features, scores = zip(*progress.track(rows, len(examples), "texts"), strict=True)
        return np.stack(features), np.stack(scores)

    def _blank_scores(
        self, prompt: Example, names: Sequence[Answer]
    ) -> Float[np.ndarray, " names"]:
        if not (self.reader and names and _is_shortlisted(prompt.choices)):
            return np.zeros(0)
        # Token 0 stands in, since the paper's layout would leave the encoder nothing to read.
        empty = _with_text(prompt, () if prompt.span else (0,), None)
        return next(self.reader.zero_shot()([replace(empty, choices=tuple(names))]))


@dataclass(frozen=True)
class FittedReadout(Fitted):
    """A query with choices other than the shots' classes gets the T5's zero-shot scores."""

    readout: Readout
    classes: tuple[Answer, ...]
    evidence: Evidence
    fit: Fit
    multi_label: bool = False
    log_priors: Float[np.ndarray, " classes"] | None = None  # in place of the shots' shares

    def __call__(self, queries: Iterable[Example]) -> Iterator[Scores]:
        return (scored.scores for scored in self.score(queries))

    @property
    def runs_t5(self) -> bool:
        return bool(self.fit.source_shares.get(T5))

    def score(
        self, queries: Iterable[Example], *, explain: bool = False, find_outliers: bool = False
    ) -> Iterator[Scored]:
        fit, normalize = self.fit, log_expit if self.multi_label else log_softmax
        prior_logits = fit.prior_logits if self.log_priors is None else self.log_priors
        windows = self.readout.read(queries, self._names_for, runs_t5=self.runs_t5)
        for examples, features, window in windows:
            logits, trust = fit.logits(features), fit.trust(features)
            if window and self._uses_shortlist:
                logits += fit.name_weight * self._shortlist_scores(window, logits + prior_logits)
            others = self._of_other_choices(examples, window)
            for row, scores in enumerate(window.name_scores if window else ()):
                if len(scores) and row not in others:
                    logits[row] += fit.name_weight * (scores - fit.name_score_mean)
            logits = trust * logits + prior_logits
            found = normalize(logits) if self.multi_label else normalize(logits, 1)
            is_far = self._outliers(features) if find_outliers else np.zeros(len(found), bool)
            for row, scores in enumerate(found):
                if row in others:
                    yield Scored(others[row])
                else:
                    weights = self._shot_weights(features[row]) if explain else None
                    yield Scored(scores, weights, bool(is_far[row]))

    def notes(self) -> list[str]:
        notes, shares = [], self.fit.source_shares
        if len(shares) > 1:
            listed = ", ".join(f"{source} {share:.0%}" for source, share in shares.items())
            idle = "; so the T5 is not run" if shares.get(T5) == 0 else ""
            notes.append(f"The left-out shots weigh the features: {listed}{idle}.")
        if self.fit.is_refined is not None and self.evidence.unlabelled_features is not None:
            rows = f"{len(self.evidence.unlabelled_features):,} unlabelled rows"
            why = "the left-out shots did worse with them"
            why = "the shots are many" if len(self.fit.penalties) > MOST_POINTS else why
            used = self.fit.is_refined[0]
            notes.append(f"{rows} refined the fit." if used else f"{rows} are not used: {why}.")
        return notes

    def check_explains(self, name: str) -> None:
        return None

    def leave_one_out(self) -> LeaveOneOut:
        return LeaveOneOut(self.fit.held_out, self.fit.checked, self.fit.uses_names)

    def state(self) -> State:
        return stored.to_state(self.readout.blocks, evidence=self.evidence, fit=self.fit)

    def state_to_keep(self, kept: Kept, shots: Iterable[tuple[Example, Example]]) -> State:
        """The evidence holds as long as the models would read and score each old shot as before."""
        for old, new in shots:
            names = tuple(old.choices[place] for place in kept.classes)
            # A shot keeps no score of a shortlisted name, so it needs none of a new one.
            count = len(names) if _is_shortlisted(old.choices) else None
            is_same = names == new.choices[:count]
            is_same &= _is_shortlisted(old.choices) == _is_shortlisted(new.choices)
            if old.identity[0] != new.identity[0] or (self.readout.reader and not is_same):
                return {}
        evidence = self.evidence if kept.unlabelled else Evidence(*self.evidence[:4])
        evidence = evidence.of(kept.shots, kept.classes)
        return stored.to_state(self.readout.blocks, evidence=evidence) if kept.shots else {}

    def with_priors(self, log_priors: Float[np.ndarray, " classes"] | None) -> Fitted:
        return replace(self, log_priors=log_priors)

    def warmup(self, longest: Example) -> None:
        for source in self.readout.sources:
            source.warmup(longest)
        if (reader := self.readout.reader) and self.runs_t5:
            passes = [reader.probing_pass(longest, self._names_for(longest))]
            if self._uses_shortlist:
                names = sorted(self.classes, key=len)[-SHORTLIST:]
                passes.append(reader.scoring_pass(longest, names))
            steady.warm(reader.engine, passes, [None])

    @cached_property
    def _shot_weights(self) -> ShotWeights:
        return ShotWeights(self.fit, self.evidence)

    @cached_property
    def _outliers(self) -> OutlierDetector:
        sources = {source for source, share in self.fit.source_shares.items() if share}
        return OutlierDetector(self.evidence.shot_features, self.readout.blocks, sources)

    def _of_other_choices(
        self, examples: Sequence[Example], window: Window | None
    ) -> dict[int, Scores]:
        """Returns the zero-shot scores of the rows whose choices are not the classes."""
        rows = [row for row, example in enumerate(examples) if example.choices != self.classes]
        if window or not rows:
            return {row: window.name_scores[row] for row in rows if window}
        assert self.readout.reader
        scores = self.readout.reader.zero_shot()(examples[row] for row in rows)
        return dict(zip(rows, scores, strict=True))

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
        assert self.readout.reader
        found = np.stack(self.readout.reader.score_names(window, names))
        found -= self.fit.name_score_mean[best]
        scores = np.zeros_like(logits)
        np.put_along_axis(scores, best, found - found.min(1, keepdims=True), 1)
        return scores
