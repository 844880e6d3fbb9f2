"""The readout as classifiers of format 1 hold it: a linear map of two raw states."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import log_softmax

from fidicl_jax.data.examples import Answer, Example
from fidicl_jax.errors import InputError
from fidicl_jax.fusion import steady
from fidicl_jax.fusion.scorer import Scores
from fidicl_jax.learners.base import Fitted, State
from fidicl_jax.learners.readout.reader import T5Reader


class Linear(NamedTuple):
    weights: Float[np.ndarray, "features classes"]
    name_weight: Float[np.ndarray, "1"]
    intercept: Float[np.ndarray, " classes"]


@dataclass(frozen=True)
class FittedLinear(Fitted):
    """Its features are the text's mean encoder state, and the decoder's state after one probe."""

    reader: T5Reader
    classes: tuple[Answer, ...]
    linear: Linear

    def __call__(self, queries: Iterable[Example]) -> Iterator[Scores]:
        weights, name_weight, intercept = self.linear
        for window in self.reader.read(queries, lambda query: query.choices):
            for row, outcome in enumerate(window.outcomes):
                scores = window.name_scores[row]
                if window.examples[row].choices == self.classes:
                    features = np.concatenate([outcome.text_state, outcome.probe_states[0]])
                    scores = log_softmax(features @ weights + name_weight * scores + intercept)
                yield scores

    def check_explains(self, name: str) -> None:
        raise InputError("this classifier's format has no explanations; fit it again")

    def state(self) -> State:
        return {f"linear/{name}": array for name, array in self.linear._asdict().items()}

    def with_priors(self, log_priors: Float[np.ndarray, " classes"] | None) -> Fitted | None:
        return self if log_priors is None else None

    def warmup(self, longest: Example) -> None:
        longest_pass = self.reader.probing_pass(longest, longest.choices)
        steady.warm(self.reader.engine, [longest_pass], [None])
