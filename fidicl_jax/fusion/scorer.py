"""Scores queries by a fusion method: it caches the shots, and runs the queries through them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
from jaxtyping import Float

from fidicl_jax.data.examples import Example
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.engine import Encoded, Engine, Outcome
from fidicl_jax.fusion.layout import Arrangement, Layout, Pass
from fidicl_jax.fusion.methods import Method, Scoring
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.model.method_file import METHOD_FILE

Scores = Float[np.ndarray, " choices"]
EncodedPasses = tuple[list[Pass], Encoded]


class HeldQueries(list[Example]):
    """Queries whose first windows stay encoded, for use with many support sets."""

    windows: list[EncodedPasses]


@dataclass(frozen=True)
class Fusion:
    """A fusion method on an engine. Called with shots, it encodes them and returns a scorer."""

    engine: Engine
    method: Method
    layout: Layout
    scoring: Scoring = field(default_factory=Scoring)
    params: Mapping[str, np.ndarray] | None = None  # the method's own, if they were trained

    def __call__(self, supports: Sequence[Example]) -> "FusionScorer":
        arrangement = Arrangement(self.method, self.layout, supports)
        self.engine.planner.check(arrangement, self.engine.model.dtype.itemsize)
        params = dict(self.params or self.method.initial(self.engine.model.config.d_model))
        return FusionScorer(self, arrangement, self.engine.cache(arrangement, params) or [None])

    def hold(self, queries: Sequence[Example]) -> Sequence[Example]:
        """Encodes the queries now, if their encoding does not depend on the shots."""
        if self.method.shots != "cached":
            return queries
        held, engine = HeldQueries(queries), self.engine
        held.windows, room = [], engine.planner.device_bytes // 8
        alone = Arrangement(replace(self.method, pass_per_shot=False), self.layout, [])
        for passes in _windows(engine, alone, queries, memories=1):
            encoded = engine.encode([pass_.segments for pass_ in passes])
            held.windows.append((passes, encoded))
            if (room := room - encoded.states.nbytes) < 0:
                break
        return held


def own_params(checkpoint: Checkpoint, method: Method) -> dict[str, np.ndarray]:
    """Returns the method's parameters: the checkpoint's if trained for it, or else initial ones."""
    initial = method.initial(checkpoint.model.config.d_model)
    if checkpoint.record.fusion != method.name:
        return initial
    saved = dict(checkpoint.method_params)
    shapes = [{name: np.shape(p) for name, p in params.items()} for params in (saved, initial)]
    if shapes[0] != shapes[1]:
        raise InputError(
            f"{method.name} has the parameters {shapes[1]}, but {checkpoint.name} holds "
            f"{shapes[0] or 'none'} for it in {METHOD_FILE}"
        )
    return saved


def _windows(
    engine: Engine, arrangement: Arrangement, queries: Iterable[Example], memories: int
) -> Iterator[list[Pass]]:
    passes = (p for query in queries for p in arrangement.passes(query, query.choices))
    return engine.planner.windows(passes, memories)


@dataclass(frozen=True)
class FusionScorer:
    """Scores each query's choices against one set of shots, whose caches are `memories`."""

    fusion: Fusion
    arrangement: Arrangement
    memories: Sequence[Any]  # each a `Memory`, a `Pool`, a decoder-only model's cache, or None

    def __call__(self, queries: Iterable[Example]) -> Iterator[Scores]:
        return (scores for scores, _ in self.with_outcomes(queries))

    def with_outcomes(self, queries: Iterable[Example]) -> Iterator[tuple[Scores, list[Outcome]]]:
        """Yields each query's scores, with what each of its passes gave."""
        results = self._run(queries)
        while group := list(islice(results, len(self.arrangement.prefixes))):
            found = [outcome for _, outcomes in group for outcome in outcomes]
            log_probs, answers = np.stack([one.log_probs for one in found]), group[0][0].answers
            yield self.fusion.scoring.combine(log_probs, [*map(len, answers)]), found

    def _run(self, queries: Iterable[Example]) -> Iterator[tuple[Pass, tuple[Outcome, ...]]]:
        engine = self.fusion.engine
        ready = queries.windows if isinstance(queries, HeldQueries) else []
        rest = islice(queries, sum(len(window) for window, _ in ready), None)
        fresh = _windows(engine, self.arrangement, rest, len(self.memories))

        def score(
            window: tuple[list[Pass], Encoded | None],
        ) -> Iterator[tuple[Pass, tuple[Outcome, ...]]]:
            passes, encoded = window
            encoded = encoded or engine.encode([pass_.segments for pass_ in passes])
            outcomes = [engine.decode(passes, encoded, memory) for memory in self.memories]
            return zip(passes, zip(*outcomes, strict=True), strict=True)

        return chain.from_iterable(engine.map(score, chain(ready, zip(fresh, repeat(None)))))
