"""The fusion methods, as descriptions, and the rules that turn their passes into scores."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from fidicl_jax.errors import InputError, quote, unknown
from fidicl_jax.fusion import hooks, many_shots, matched
from fidicl_jax.fusion.matched import Shots
from fidicl_jax.io import modules
from fidicl_jax.io.code_hash import code_hash
from fidicl_jax.model import attention
from fidicl_jax.model.record import ENSEMBLE_RULES

Encoding = Literal["ignored", "joined", "paired", "cached"]
ShotBias = Callable[[Mapping[str, Array], Shots, Float[Array, " embed"]], Float[Array, " shots"]]
Select = Callable[[Mapping[str, Any], Shots, Float[Array, " embed"]], Int[Array, " chosen"]]
AuxLoss = Callable[[Mapping[str, Any], hooks.Seen], Float[Array, ""]]
NewParams = Callable[[int], Mapping[str, Any]]
MEMORY = "memory"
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
    memory: Any = None
    select: Select | None = None
    aux_loss: AuxLoss | None = None
    windows: int | None = None  # only on a decoder-only model; None is as few as fit
    # The keys of its nested parameters, by the model's width.
    _paths: dict[int, list[hooks.Path]] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )

    @property
    def weighs_shots(self) -> bool:
        """Whether the attention to a shot depends on the query's mean state and the shots'."""
        return bool(self.shot_bias or self.select)

    @property
    def needs_whole_episodes(self) -> bool:
        return self.memory is not None or bool(self.aux_loss)

    def initial(self, embed: int) -> dict[str, np.ndarray]:
        """Returns the starting values of its own parameters by flat name, for this model width."""
        with jax.ensure_compile_time_eval():
            given = dict(self.params(embed)) if self.params else {}
            if self.memory is not None:
                if MEMORY in given:
                    raise InputError(
                        f"{self.name}: the name {MEMORY} is kept for its module's params"
                    )
                given[MEMORY] = hooks.module_params(self.memory, embed)
            found = dict(hooks.leaves(given))
            self._paths[embed] = [*found]
            return {hooks.name_of(path): np.asarray(x, np.float32) for path, x in found.items()}

    def shot_bias_fn(
        self, params: Mapping[str, Array], shots: Shots, query: Float[Array, " embed"]
    ) -> Float[Array, " shots"]:
        """Calls `shot_bias` and checks its shape, or hides the shots that `select` passes over."""
        if self.select:
            chosen = self.select_fn(params, shots, query)
            return attention.mask((chosen[:, None] == jnp.arange(len(shots.states))).any(0))
        assert self.shot_bias
        bias = self.shot_bias(self._nested(params, len(query)), shots, query)
        if np.shape(bias) != shots.states.shape[:1]:
            raise InputError(
                f"the shot_bias of {self.name} gave the shape {np.shape(bias)}; "
                f"it must give one number for each of the {len(shots.states)} shots"
            )
        return bias

    def select_fn(
        self, params: Mapping[str, Array], shots: Shots, query: Float[Array, " embed"]
    ) -> Int[Array, " chosen"]:
        assert self.select
        chosen = jnp.asarray(self.select(self._nested(params, len(query)), shots, query))
        if chosen.ndim != 1 or not jnp.issubdtype(chosen.dtype, jnp.integer):
            raise InputError(
                f"the select of {self.name} gave {chosen.dtype} of the shape {chosen.shape}; "
                "it must give a vector of whole numbers, which index the shots"
            )
        return chosen

    def memory_fn(
        self,
        params: Mapping[str, Array],
        states: Float[Array, "tokens embed"],
        tokens: hooks.Tokens,
    ) -> hooks.Slots:
        if self.memory is None:
            return hooks.Slots(states, tokens.shot)
        own = self._nested(params, states.shape[1]).get(MEMORY, {})
        real = jnp.where(tokens.shot[:, None] < 0, 0, states.astype(jnp.float32))
        return hooks.run_module(self.memory, own, real, tokens, self.name)

    def aux_loss_fn(self, params: Mapping[str, Array], episode: hooks.Seen) -> Float[Array, ""]:
        if not self.aux_loss:
            return jnp.zeros(())
        loss = self.aux_loss(self._nested(params, episode.states.shape[1]), episode)
        if np.shape(loss):
            raise InputError(
                f"the aux_loss of {self.name} gave the shape {np.shape(loss)}, not a number"
            )
        return loss

    def check(self, embed: int, count: int) -> None:
        """Names a hook that, for so many shots, gives a wrong shape or cannot be traced."""
        if not (count and identity_of(self)):
            return
        hooks.check_traces(
            "params" if self.memory is None else "memory or params",
            self.name,
            lambda: self.initial(embed),
        )
        params = self.initial(embed)

        def call(hook: str) -> object:
            states, tokens = hooks.example_tokens(embed, count)
            own, means = jax.tree.map(jnp.array, params), states[: tokens.shots]
            shots = Shots(means, jnp.eye(len(means), dtype=bool))
            if hook in ("shot_bias", "select"):
                return jax.vmap(partial(self.shot_bias_fn, own, shots))(states[:2])
            slots = self.memory_fn(own, states, tokens)
            seen = hooks.Seen(shots, states[:2], states, tokens, slots)
            return slots if hook == MEMORY else self.aux_loss_fn(own, seen)

        for hook in ("shot_bias", "select", MEMORY, "aux_loss"):
            if getattr(self, hook) is not None:
                hooks.check_traces(hook, self.name, partial(call, hook))

    def _nested(self, params: Mapping[str, Array], embed: int) -> dict[Any, Any]:
        if embed not in self._paths:
            self.initial(embed)
        return hooks.nested(self._paths[embed], params)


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
        Method("fid-retrieved", "cached", select=many_shots.nearest),
        Method("fid-compressed", "cached", memory=many_shots.Compressor),
    )
}
ZERO_SHOT = METHODS["zero-shot"]
_BUILT_IN = dict(METHODS)
# Programs for version 0.1.0 may use these names for methods of their own.
REPLACEABLE = {"fid-retrieved", "fid-compressed"}


def check_new_name(name: str) -> None:
    """Raises an `InputError` unless a user's method or learner may have this name."""
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9-]*", name)):
        raise InputError(f"a method's name has only a-z, digits and hyphens, unlike {quote(name)}")
    if name in {*_BUILT_IN, *OTHER_NAMES} - REPLACEABLE:
        raise InputError(f"there is already a method named {name}, which is built in")


def add_method(
    name: str,
    *,
    shots: Encoding = "cached",
    pass_per_shot: bool = False,
    shot_bias: ShotBias | None = None,
    params: NewParams | None = None,
    memory: Any = None,
    select: Select | None = None,
    aux_loss: AuxLoss | None = None,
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
        params: from the model's width to the starting values of the method's own parameters, in
            a mapping that may be nested.
        memory: a Flax module from the shots' token states to what is cached in their place. It is
            an NNX class that takes `(embed, rngs)`, or a Linen module. It is called with `states`
            and `tokens`, which has `shot`, `is_target` and `shots`. It returns
            `[shots, slots, embed]`, or `[tokens, embed]`, or `[slots, embed]` with each one's shot.
        select: `(params, shots, query) -> [k]`, in JAX: the shots that the query attends to.
        aux_loss: `(params, episode) -> []`, in JAX. Its mean over episodes is added to the loss in
            training. `episode` has `shots`, `queries`, `states`, `tokens` and `memory`.

    Raises:
        InputError: the name is malformed or built in, or the arguments do not go together.
    """
    check_new_name(name)
    if shots not in get_args(Encoding):
        raise unknown("way to encode shots", str(shots), get_args(Encoding))
    given = {"shot_bias": shot_bias, "select": select, MEMORY: memory, "aux_loss": aux_loss}
    given = {hook: value for hook, value in given.items() if value is not None}
    for hook, value in given.items():
        if shots != "cached" or pass_per_shot:
            raise InputError(f'{name}: a {hook} needs shots="cached", all in one pass')
        if not callable(value) or isinstance(value, nnx.Module):
            wanted = "an NNX class or a Linen module" if hook == MEMORY else "a function"
            raise InputError(f"{name}: {hook} must be {wanted}, not {quote(value)}")
    if shot_bias and select:
        raise InputError(f"{name}: give a shot_bias or a select; a bias can hide shots itself")
    if params and not given.keys() - {MEMORY}:
        raise InputError(
            f"{name}: only a shot_bias reads params, or a select or an aux_loss, and it has none"
        )
    if name in REPLACEABLE:
        modules.on_unload(lambda: METHODS.update({name: _BUILT_IN[name]}))
    modules.register(METHODS, name, Method(name, shots, pass_per_shot, params=params, **given))


def identity_of(method: Method) -> str:
    """Returns a hash of a user's method and the values that it reads, or "" if it is built in."""
    if method in _BUILT_IN.values():
        return ""
    later = method.memory, method.select, method.aux_loss
    more = later if any(hook is not None for hook in later) else ()
    return code_hash(method.shots, method.pass_per_shot, method.shot_bias, method.params, *more)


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
