"""The interface of anything that learns from shots, and the fusion methods behind it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Protocol

import numpy as np
from jaxtyping import Float

from fidicl_jax.data.examples import Example
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.core import Memory
from fidicl_jax.fusion.engine import Encoded, Engine, Outcome
from fidicl_jax.fusion.layout import Arrangement, Layout, Pass
from fidicl_jax.fusion.methods import Method, Scoring

Scores = Float[np.ndarray, " choices"]


class Scorer(Protocol):
    def __call__(self, queries: Iterable[Example], /) -> Iterator[Scores]:
        """Scores each query's choices, in order, reading only a bounded way ahead."""


class Learner(Protocol):
    def __call__(self, supports: Sequence[Example], /) -> Scorer:
        """Does all the work that depends on the shots alone."""


Window = tuple[list[Pass], Encoded]


class HeldQueries(list[Example]):
    """Queries whose first windows stay encoded, for use with many support sets."""

    windows: list[Window]


@dataclass(frozen=True)
class Fusion:
    """A fusion method as a `Learner`."""

    engine: Engine
    method: Method
    layout: Layout
    scoring: Scoring = field(default_factory=Scoring)

    def __call__(self, supports: Sequence[Example]) -> "FusionScorer":
        arrangement = Arrangement(self.method, self.layout, supports)
        self.engine.planner.check(arrangement, self.engine.model.dtype.itemsize)
        return FusionScorer(self, arrangement, self.engine.cache(arrangement.cached) or [None])

    def hold(self, queries: Sequence[Example]) -> Sequence[Example]:
        """Encodes the queries now, if their encoding does not depend on the shots."""
        if self.method.shots != "cached":
            return queries
        held, engine = HeldQueries(queries), self.engine
        held.windows, room = [], engine.planner.device_bytes // 8
        alone = Arrangement(replace(self.method, pass_per_shot=False), self.layout, [])
        for window in _encode_windows(engine, alone, queries, memories=1):
            held.windows.append(window)
            if (room := room - window[1].states.nbytes) < 0:
                break
        return held


def _encode_windows(
    engine: Engine, arrangement: Arrangement, queries: Iterable[Example], memories: int
) -> Iterator[Window]:
    passes = (one for query in queries for one in arrangement.passes(query, query.choices))
    for window in engine.planner.windows(passes, memories):
        yield window, engine.encode([one.segments for one in window])


@dataclass(frozen=True)
class FusionScorer:
    fusion: Fusion
    arrangement: Arrangement
    memories: Sequence[Memory | None]

    def __call__(self, queries: Iterable[Example]) -> Iterator[Scores]:
        return (scores for scores, _ in self.with_states(queries))

    def with_states(self, queries: Iterable[Example]) -> Iterator[tuple[Scores, Outcome]]:
        """Each query's scores, and the outcome of its first pass."""
        results = self._run(queries)
        while group := list(islice(results, len(self.arrangement.prefixes))):
            outcomes = [outcome for _, of_pass in group for outcome in of_pass]
            lengths = [len(label) for label in group[0][0].labels]
            log_probs = np.stack([outcome.log_probs for outcome in outcomes])
            if not np.isfinite(log_probs).all():
                raise InputError("the model gave scores that are not finite; check its weights")
            yield self.fusion.scoring.combine(log_probs, lengths), outcomes[0]

    def _run(self, queries: Iterable[Example]) -> Iterator[tuple[Pass, tuple[Outcome, ...]]]:
        engine = self.fusion.engine
        ready = queries.windows if isinstance(queries, HeldQueries) else []
        rest = islice(queries, sum(len(window) for window, _ in ready), None)
        fresh = _encode_windows(engine, self.arrangement, rest, len(self.memories))
        for window, encoded in chain(ready, fresh):
            outcomes = [engine.decode(window, encoded, memory) for memory in self.memories]
            yield from zip(window, zip(*outcomes, strict=True), strict=True)
