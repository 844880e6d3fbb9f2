"""The readout's arrays, as a saved classifier names and shapes them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fidicl_jax.errors import InputError
from fidicl_jax.learners.base import LeaveOneOut, State
from fidicl_jax.learners.readout.features import T5, Block
from fidicl_jax.learners.readout.fit import Evidence, Fit
from fidicl_jax.learners.readout.linear import Linear

_STORED_NAMES = {"name_score_mean": "liking", "prior_logits": "frequency"}
_FIELDS = {stored: field for field, stored in _STORED_NAMES.items()}
# For the T5 alone, these end in the axes [blocks, width]. The numbers count the axes before those.
_BY_BLOCK = {
    "evidence/shot_features": 1,
    "evidence/name_features": 1,
    "fit/centre": 0,
    "fit/scale": 0,
}


def to_state(blocks: Sequence[Block], *, evidence: Evidence, fit: Fit | None = None) -> State:
    """Returns the arrays, each under the name `part/array`."""
    state = {}
    known = {name: array for name, array in evidence._asdict().items() if array is not None}
    by_block = _BY_BLOCK if all(block.source == T5 for block in blocks) else {}
    for part, arrays in (("evidence", known), ("fit", fit.arrays() if fit else {})):
        for field, array in arrays.items():
            name = f"{part}/{_STORED_NAMES.get(field, field)}"
            shape = (*array.shape[:-1], len(blocks), -1) if name in by_block else array.shape
            state[name] = array.reshape(shape)
    return state


def leave_one_out(state: State) -> LeaveOneOut | None:
    """Returns the self-check's data, if `state` is a readout's. It needs no model."""
    if not {"fit/held_out", "fit/checked", "fit/penalties"} <= state.keys():
        return None
    checked = state["fit/checked"]
    return LeaveOneOut(state["fit/held_out"], checked, len(state["fit/penalties"]) > len(checked))


def from_state(
    state: State, blocks: Sequence[Block]
) -> tuple[Evidence | None, Fit | None, Linear | None]:
    """Returns the parts that `state` holds. Only a classifier of format 1 has the last."""
    parts: dict[str, dict[str, Any]] = defaultdict(dict)
    width = sum(block.width for block in blocks)
    try:
        for name, array in state.items():
            part, _, field = name.partition("/")
            shape = (*array.shape[: _BY_BLOCK[name]], width) if name in _BY_BLOCK else array.shape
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
