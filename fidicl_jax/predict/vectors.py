"""Reads users' own embedding vectors from the cells of a column."""

from typing import Any

import numpy as np
from jaxtyping import Float

from fidicl_jax.data.tables import as_text
from fidicl_jax.errors import InputError, quote

MAX_WIDTH = 65_536
_LARGEST = 1e15  # so that sums of squares stay finite in float32


def read_vector(cell: Any, where: str) -> Float[np.ndarray, " width"] | None:
    """Returns a list of numbers, or its text as JSON or NumPy prints it. An empty cell has none."""
    values = cell
    if not isinstance(cell, list | tuple):
        text = as_text(cell).strip()
        # With spaces between the numbers, two commas in a row would hide a missing one.
        values = text.strip("[]()").split("," if "," in text else None)
    if not values:
        return None
    if len(values) > MAX_WIDTH:
        raise InputError(f"{where}: the vector is past the limit of {MAX_WIDTH:,} numbers")
    if "..." in values:
        raise InputError(f"{where}: the vector was shortened with '...' when it was saved as text")
    try:
        vector = np.array(values, np.float64)
    except (TypeError, ValueError, OverflowError):
        vector = np.zeros((0, 0))
    if vector.ndim != 1:
        raise InputError(f"{where}: a vector is a list of numbers, unlike {quote(cell)}")
    if not (is_usable := np.abs(vector) < _LARGEST).all():
        place = int(is_usable.argmin())
        found = "NaN or missing" if np.isnan(vector[place]) else f"too large, {vector[place]:g}"
        raise InputError(f"{where}: number {place + 1} of the vector is {found}")
    return vector.astype(np.float32)
