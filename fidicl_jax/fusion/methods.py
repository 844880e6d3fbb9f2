"""The fusion methods, as descriptions, and the rules that turn their passes into scores."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from jax import Array
from jaxtyping import Float
from numpy.typing import ArrayLike

from fidicl_jax.errors import InputError, quote, unknown
from fidicl_jax.fusion import matched
from fidicl_jax.fusion.matched import Shots
from fidicl_jax.io import modules
from fidicl_jax.io.code_hash import code_hash
from fidicl_jax.model.record import ENSEMBLE_RULES

Encoding = Literal["ignored", "joined", "paired", "cached"]
ShotBias = Callable[[Mapping[str, Array], Shots, Float[Array, " embed"]], Float[Array, " shots"]]
NewParams = Callable[[int], Mapping[str, ArrayLike]]
# What `--fusion` takes besides the methods.
AUTO, READOUT, FINETUNE, T_FEW = OTHER_NAMES = "auto", "readout", "finetune", "t-few"


@dataclass(frozen=True)
class Method:
    """What is encoded together, and how the decoder sees the shots. See `add_method`."""

    name: str
    shots: Encoding  # how the shots are encoded, not how many there are
    pass_per_shot: bool = False
    shot_bias: ShotBias | None = None
    params: NewParams | None = None

    def initial(self, embed: int) -> dict[str, np.ndarray]:
        """Returns the starting values of its own parameters, for a model of this width."""
        given = self.params(embed) if self.params else {}
        return {name: np.asarray(value, np.float32) for name, value in given.items()}

    def shot_bias_fn(
        self, params: Mapping[str, Array], shots: Shots, query: Float[Array, " embed"]
    ) -> Float[Array, " shots"]:
        """Calls `shot_bias` and checks its shape, since JAX raises nothing on a bad index."""
        assert self.shot_bias
        bias = self.shot_bias(params, shots, query)
        if np.shape(bias) != shots.states.shape[:1]:
            raise InputError(
                f"the shot_bias of {self.name} gave the shape {np.shape(bias)}; "
                f"it must give one number for each of the {len(shots.states)} shots"
            )
        return bias


METHODS = {
    method.name: method
    for method in (
        Method("zero-shot", "ignored"),
        Method("concat", "joined"),
        Method("fid", "cached"),
        Method("ensemble", "joined", pass_per_shot=True),
        Method("fid-pairwise", "paired"),
        Method("fid-ensemble", "cached", pass_per_shot=True),
        Method("fid-matched", "cached", shot_bias=matched.shot_bias, params=matched.params),
    )
}
ZERO_SHOT = METHODS["zero-shot"]
_BUILT_IN = dict(METHODS)


def check_new_name(name: str) -> None:
    """Raises an `InputError` unless a user's method or learner may have this name."""
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9-]*", name)):
        raise InputError(f"a method's name has only a-z, digits and hyphens, unlike {quote(name)}")
    if name in (*_BUILT_IN, *OTHER_NAMES):
        raise InputError(f"there is already a method named {name}, which is built in")


def add_method(
    name: str,
    *,
    shots: Encoding = "cached",
    pass_per_shot: bool = False,
    shot_bias: ShotBias | None = None,
    params: NewParams | None = None,
) -> None:
    """Registers a fusion method for training, evaluation and prediction.

    A method or learner of yours with the same name is replaced.

    Args:
        name: what `--fusion` and `fusion=` will call it: a-z, digits and hyphens.
        shots: what the encoder reads. "cached": each shot alone and the query alone. "joined":
            the pass's shots and the query as one sequence. "paired": each shot with the query.
            "ignored": the query alone.
        pass_per_shot: decode once for each shot, and combine the scores.
        shot_bias: `(params, shots, query) -> [shots]`, in JAX: what to add to the decoder's
            attention logits on each shot. `query` and `shots.states` are mean encoder states, and
            `shots.same_target[i, j]` says whether two shots have the same target.
        params: from the model's width to the starting values of the method's own parameters.

    Raises:
        InputError: the name is malformed or built in, or the arguments do not go together.
    """
    check_new_name(name)
    if shots not in get_args(Encoding):
        raise unknown("way to encode shots", str(shots), get_args(Encoding))
    if shot_bias and (shots != "cached" or pass_per_shot):
        raise InputError(f'{name}: a shot_bias needs shots="cached", all in one pass')
    if params and not shot_bias:
        raise InputError(f"{name}: only a shot_bias reads params, and it has none")
    modules.register(METHODS, name, Method(name, shots, pass_per_shot, shot_bias, params))


def identity_of(method: Method) -> str:
    """Returns a hash of a user's method and the values that it reads, or "" if it is built in."""
    if method in _BUILT_IN.values():
        return ""
    return code_hash(method.shots, method.pass_per_shot, method.shot_bias, method.params)


def get_method(name: str) -> Method:
    """Returns the registered method, or raises an `InputError` with the nearest names."""
    if name not in METHODS:
        raise unknown("fusion method", name, METHODS)
    return METHODS[name]


@dataclass(frozen=True)
class Scoring:
    """How the log-probabilities of a choice, one from each pass, become its score."""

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
