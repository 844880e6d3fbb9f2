"""What a method's hooks are given, and the calls that check what they give back."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax import Array
from jaxtyping import Bool, Float, Int

from fidicl_jax.errors import InputError
from fidicl_jax.fusion.core import NONE, AnyArray
from fidicl_jax.fusion.matched import Shots

Path = tuple[Any, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tokens:
    """What a memory module knows of the shots' tokens. Padding may lie anywhere."""

    shot: Int[AnyArray, " tokens"]  # from 0, or -1 for padding
    is_target: Bool[AnyArray, " tokens"]  # whether it is part of the target or its marker
    shots: int = field(metadata={"static": True})

    @property
    def member(self) -> Bool[Array, "shots tokens"]:
        return self.shot == jnp.arange(self.shots)[:, None]


class Slots(NamedTuple):
    """What is cached in place of the shots' tokens."""

    states: Float[Array, "slots embed"]
    shot: Int[Array, " slots"]  # or -1 for one that is hidden


class Seen(NamedTuple):
    """What an auxiliary loss knows of one episode."""

    shots: Shots
    queries: Float[Array, "queries embed"]  # each one's mean encoder state over its text
    states: Float[Array, "tokens embed"]  # of the shots' tokens
    tokens: Tokens
    memory: Slots


def leaves(tree: Mapping[Any, Any], above: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields nested mappings' values with their keys. A list is one value, as it is an array."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from leaves(value, (*above, key))
        else:
            yield (*above, key), value[...] if isinstance(value, nnx.Variable) else value


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


def nested(paths: list[Path], flat: Mapping[str, Any]) -> dict[Any, Any]:
    tree: dict[Any, Any] = {}
    for path in paths:
        branch = tree
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        branch[path[-1]] = flat[name_of(path)]
    return tree


def module_params(memory: Any, embed: int) -> Mapping[Any, Any]:
    """Returns a memory module's starting values, which are the same every time."""
    if isinstance(memory, linen.Module):
        return memory.init(jax.random.key(0), *example_tokens(embed, 16)).get("params", {})
    return nnx.to_pure_dict(nnx.state(memory(embed, nnx.Rngs(0)), nnx.Param))


def run_module(
    memory: Any, params: Mapping[Any, Any], states: Array, tokens: Tokens, name: str
) -> Slots:
    """Calls a memory module, and checks its result."""
    embed = states.shape[1]
    if isinstance(memory, linen.Module):
        found: Any = memory.apply({"params": params}, states, tokens)
    else:
        # The compiler drops the starting values, but keeps any constants beside them.
        parts: Any = nnx.split(memory(embed, nnx.Rngs(0)), nnx.Param, ...)
        graph, own, rest = parts
        nnx.replace_by_pure_dict(own, dict(params))
        found = nnx.merge(graph, own, rest)(states, tokens)
    if not isinstance(found, tuple):
        shape = np.shape(found)
        if len(shape) == 3 and shape[0] == tokens.shots:
            found = jax.lax.collapse(found, 0, 2), jnp.arange(shape[0]).repeat(shape[1])
        elif shape == states.shape:
            found = found, tokens.shot
    shapes: list[Any] = (
        [np.shape(part) for part in found] if isinstance(found, tuple) else [np.shape(found)]
    )
    if not (
        len(shapes) == 2
        and len(shapes[1]) == 1
        and shapes[0] == (shapes[1][0], embed)
        and shapes[1][0]
    ):
        raise InputError(
            f"the memory of {name} gave the shape {' and '.join(map(str, shapes))} for "
            f"{tokens.shots} shots of {len(states)} tokens; it must give [shots, slots, {embed}], "
            f"or [tokens, {embed}], or a pair of [slots, {embed}] and each slot's shot"
        )
    shot = jnp.asarray(found[1], jnp.int32)
    return Slots(jnp.where(shot[:, None] == NONE, 0, found[0]), shot)


def example_tokens(embed: int, shots: int) -> tuple[Float[Array, "tokens embed"], Tokens]:
    shot = jnp.array(np.append(np.arange(shots).repeat(7), [NONE, NONE]))
    return jnp.ones((len(shot), embed)), Tokens(shot, jnp.arange(len(shot)) % 7 > 4, shots)


def check_traces(hook: str, name: str, call: Callable[[], object]) -> None:
    """Traces a hook on made-up shapes, and names it if that fails."""
    try:
        jax.eval_shape(call)
    except InputError:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0][:200]
        raise InputError(
            f"the {hook} of {name} cannot be traced by JAX: {type(error).__name__}: {cause}"
        ) from error
