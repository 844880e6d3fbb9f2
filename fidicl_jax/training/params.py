"""A T5 as a flat dict of named arrays, which is what objectives, optimisers and Orbax take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from fidicl_jax.errors import unknown
from fidicl_jax.fusion.methods import ZERO_SHOT, Method
from fidicl_jax.model import sharding
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.record import Record
from fidicl_jax.model.t5 import T5, stays_float32
from fidicl_jax.model.tokenizer import Tokenizer

Params = dict[str, Array]
METHOD_PREFIX = "method/"


def _named(model: T5) -> dict[str, nnx.Param]:
    pairs = jax.tree.leaves_with_path(model, lambda node: isinstance(node, nnx.Param))
    return {jax.tree_util.keystr(path, simple=True, separator="/"): param for path, param in pairs}


def params_of(model: T5) -> Params:
    """Returns the model's arrays, under names like `encoder/layers/self_attention/q`."""
    return {name: param.get_value() for name, param in _named(model).items()}


def with_method_prefix(params: Mapping[str, Any]) -> dict[str, Any]:
    """Prefixes a method's or a system's parameters with `method/`, to join the model's."""
    return {METHOD_PREFIX + name: value for name, value in params.items()}


def method_params_of(params: Params) -> Params:
    """Returns the parameters under `method/`, without that prefix."""
    return {
        name.removeprefix(METHOD_PREFIX): x
        for name, x in params.items()
        if name.startswith(METHOD_PREFIX)
    }


@dataclass(frozen=True)
class Skeleton:
    """The names, shapes and axes of a model's parameters and of its method's, without values."""

    config: T5Config
    method: Method = ZERO_SHOT
    experts: int = 0
    extra_param_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # a system's

    @cached_property
    def abstract(self) -> T5:
        return nnx.eval_shape(lambda: T5(self.config, nnx.Rngs(0), self.experts))

    @cached_property
    def shapes(self) -> Params:
        own = self.method.initial(self.config.d_model)
        more = {
            name: jax.ShapeDtypeStruct(s, jnp.float32)
            for name, s in self.extra_param_shapes.items()
        }
        return params_of(self.abstract) | with_method_prefix(jax.eval_shape(lambda: own) | more)

    @cached_property
    def axes(self) -> dict[str, tuple[str, ...]]:
        of_model = {name: param.axes for name, param in _named(self.abstract).items()}
        return dict.fromkeys(self.shapes, ()) | of_model

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in self.shapes.values())

    def model(self, params: Mapping[str, Any]) -> T5:
        """Returns a T5 that holds `params`."""
        values = map(params.get, _named(self.abstract))
        return jax.tree.unflatten(jax.tree.structure(self.abstract), values)

    def random(self, seed: int, mesh: Mesh) -> Params:
        """Draws the model's parameters in place on each device. They are the same on any mesh."""
        where = sharding.of_model(self.abstract, mesh)
        make = jax.jit(lambda s: T5(self.config, nnx.Rngs(jax.random.key(s))), out_shardings=where)
        return params_of(make(seed))

    def cast(self, params: Params, dtype: DTypeLike) -> Params:
        """Rounds the matrices, but not the embedding, whose gradient sums many small terms."""
        rounded = {n for n, param in _named(self.abstract).items() if not stays_float32(param)}
        return params | {name: params[name].astype(dtype) for name in rounded - {"embedding"}}

    def under(self, prefixes: Sequence[str]) -> set[str]:
        """Returns the parameters that have one of these names, or lie below one."""
        found = set()
        for prefix in prefixes:
            if not (names := {name for name in self.axes if f"{name}/".startswith(f"{prefix}/")}):
                raise unknown("parameter", prefix, [*self.axes, "encoder", "decoder"])
            found |= names
        return found


def as_checkpoint(
    name: str, config: T5Config, params: Params, tokenizer: Tokenizer, record: Record
) -> Checkpoint:
    """Returns trained parameters as a checkpoint that can be scored or exported."""
    own = {key: sharding.download(value) for key, value in method_params_of(params).items()}
    return Checkpoint(name, Skeleton(config).model(params), tokenizer, record, "", own)
