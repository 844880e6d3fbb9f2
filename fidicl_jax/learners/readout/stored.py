"""The readout's arrays, as a saved classifier names and shapes them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fidicl_jax.errors import InputError
from fidicl_jax.learners.base import State
from fidicl_jax.learners.readout.features import Block
from fidicl_jax.learners.readout.fit import Evidence, Fit
from fidicl_jax.learners.readout.linear import Linear

_STORED_NAMES = {"name_score_mean": "liking", "prior_logits": "frequency"}
_FIELDS = {stored: field for field, stored in _STORED_NAMES.items()}
# Format 2 gives these a last two axes of [blocks, width], so blocks of unequal widths need another.
_BY_BLOCK = ("evidence/shot_features", "evidence/name_features", "fit/centre", "fit/scale")


def to_state(blocks: Sequence[Block], *, evidence: Evidence, fit: Fit | None = None) -> State:
    """Returns the arrays, each under the name `part/array`."""
    state = {}
    for part, arrays in (("evidence", evidence._asdict()), ("fit", fit.arrays() if fit else {})):
        for field, array in arrays.items():
            name = f"{part}/{_STORED_NAMES.get(field, field)}"
            shape = (*array.shape[:-1], len(blocks), -1) if name in _BY_BLOCK else array.shape
            state[name] = array.reshape(shape)
    return state


def from_state(
    state: State, blocks: Sequence[Block]
) -> tuple[Evidence | None, Fit | None, Linear | None]:
    """Returns the parts that `state` holds. Only a classifier of format 1 has the last."""
    parts: dict[str, dict[str, Any]] = defaultdict(dict)
    width = sum(block.width for block in blocks)
    try:
        for name, array in state.items():
            part, _, field = name.partition("/")
            shape = (*array.shape[:-2], width) if name in _BY_BLOCK else array.shape
            parts[part][_FIELDS.get(field, field)] = array.reshape(shape)
        return (
            Evidence(**parts["evidence"]) if "evidence" in parts else None,
            Fit(blocks, **parts["fit"]) if "fit" in parts else None,
            Linear._make(parts["linear"][name] for name in Linear._fields)
            if "linear" in parts
            else None,
        )
    except (KeyError, TypeError, ValueError):
        raise InputError("the saved classifier's readout is damaged; fit it again") from None
