"""The fusion methods, as descriptions, and the rules that turn their passes into scores."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Float

from fidicl_jax.errors import unknown
from fidicl_jax.model.record import ENSEMBLE_RULES


@dataclass(frozen=True)
class Method:
    """What is encoded together, and whether the decoder sees all the shots in one pass.

    `shots` is one of:
      ignored: the query alone, in the zero-shot layout.
      joined:  one sequence of the pass's shots and the query.
      paired:  one sequence of each shot and the query.
      cached:  each shot alone and the query alone, so the shots' part is computed once.
    """

    name: str
    shots: Literal["ignored", "joined", "paired", "cached"]
    pass_per_shot: bool = False


ZERO_SHOT = Method("zero-shot", "ignored")
METHODS = {
    method.name: method
    for method in (
        ZERO_SHOT,
        Method("concat", "joined"),
        Method("fid", "cached"),
        Method("ensemble", "joined", pass_per_shot=True),
        Method("fid-pairwise", "paired"),
        Method("fid-ensemble", "cached", pass_per_shot=True),
    )
}


def get_method(name: str) -> Method:
    if name not in METHODS:
        raise unknown("fusion method", name, METHODS)
    return METHODS[name]


@dataclass(frozen=True)
class Scoring:
    ensemble_rule: str = "mean-log-prob"
    length_normalize: bool = False

    def __post_init__(self) -> None:
        if self.ensemble_rule not in ENSEMBLE_RULES:
            raise unknown("ensemble rule", self.ensemble_rule, ENSEMBLE_RULES)

    def combine(
        self, log_probs: Float[np.ndarray, "passes choices"], lengths: list[int]
    ) -> Float[np.ndarray, " choices"]:
        if self.length_normalize:
            log_probs = log_probs / np.array(lengths)
        if self.ensemble_rule == "sum-prob":
            # The sum's logarithm ranks alike, and does not underflow for long choices.
            return np.logaddexp.reduce(log_probs, axis=0)
        return log_probs.mean(axis=0)
