"""An engine that remembers, since the draws of a set share nearly all their text."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar
from unittest import mock

import jax
import numpy as np

from fidicl_jax.data.examples import Ids
from fidicl_jax.fusion.causal_engine import CausalEngine
from fidicl_jax.fusion.core import Memory
from fidicl_jax.fusion.engine import Encoded, Engine, Outcome
from fidicl_jax.fusion.layout import Pass


class _Remembering(Engine):
    known: ClassVar[dict[Any, Any]] = {}

    def encode(self, groups: Sequence[Sequence[Ids]]) -> Encoded:
        known = self.known
        if new := {s.tobytes(): s for group in groups for s in group if s.tobytes() not in known}:
            encoded = super().encode([[segment] for segment in new.values()])
            states = np.asarray(encoded.states)
            known |= {key: states[at] for key, at in zip(new, encoded.indices, strict=True)}
        parts = [np.concatenate([known[s.tobytes()] for s in group]) for group in groups]
        pool = np.concatenate(parts)
        spare = self.planner.pool_tokens(len(pool)) - len(pool)
        tokens = np.split(np.arange(len(pool)), np.cumsum([len(part) for part in parts])[:-1])
        return Encoded(jax.device_put(np.pad(pool, [(0, spare), (0, 0)]), self._everywhere), tokens)

    def decode(
        self, passes: Sequence[Pass], encoded: Encoded, memory: Memory | None
    ) -> list[Outcome]:
        if memory is not None:
            return super().decode(passes, encoded, memory)
        keys = [(one.segments[0].tobytes(), *one[1:]) for one in passes]
        if new := [index for index, key in enumerate(keys) if key not in self.known]:
            rest = encoded._replace(indices=[encoded.indices[index] for index in new])
            outcomes = super().decode([passes[index] for index in new], rest, None)
            self.known.update(zip([keys[index] for index in new], outcomes, strict=True))
        return [self.known[key] for key in keys]


class _RememberingCausal(CausalEngine):
    def decode(self, passes: Sequence[Pass], encoded: Encoded, memory: Any) -> list[Outcome]:
        if memory is not None:
            return super().decode(passes, encoded, memory)
        known, keys = _Remembering.known, [(p.segments[0].tobytes(), *p[1:]) for p in passes]
        if new := {key: one for key, one in zip(keys, passes, strict=True) if key not in known}:
            known.update(zip(new, super().decode([*new.values()], encoded, None), strict=True))
        return [known[key] for key in keys]


@contextmanager
def remembering() -> Iterator[None]:
    """For one model's classifiers. Nothing within is worth timing."""
    with mock.patch.multiple(
        "fidicl_jax.learners.registry", Engine=_Remembering, CausalEngine=_RememberingCausal
    ):
        yield
    _Remembering.known.clear()
