"""Reads shots and queries from Python objects: lists, NumPy, pandas, Polars and Arrow."""

import enum
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from fidicl_jax.data.tables import as_text
from fidicl_jax.data.tables.columns import name_key
from fidicl_jax.data.tables.source import check_row_size
from fidicl_jax.errors import InputError, quote
from fidicl_jax.fusion.planner import MAX_SHOTS
from fidicl_jax.predict.labels import flag_classes, flagged, one_label
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.task import Item, check_shot_count
from fidicl_jax.predict.vectors import read_vector

Inputs = Iterable[str | Mapping[str, Any]]
_LISTS = (list, tuple, set, frozenset)


def _plain(value: Any) -> Any:
    """Converts a library's scalar, row or array to Python's own types."""
    pandas = sys.modules.get("pandas")
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, enum.Enum):
        return value.value
    for method in ("to_dict", "as_py", "tolist", "to_list"):
        if hasattr(value, method):
            return getattr(value, method)()
    return value


def _only(value: Any) -> Any:
    """Unwraps a list of at most one value, and returns anything else as it is."""
    if isinstance(value, _LISTS) and len(value) <= 1:
        return _plain(next(iter(value), None))
    return value


def _columns(values: Any) -> list[Any] | None:
    """Returns the names of a data frame's columns, or None for anything else."""
    if not hasattr(values, "shape") or len(values.shape) != 2:
        return None
    names = getattr(values, "column_names" if hasattr(values, "to_pylist") else "columns", None)
    return None if names is None else list(names)


def _rows(values: Any, kind: str) -> Iterator[Any]:
    if isinstance(values, str | bytes | Mapping):
        raise InputError(f"expected a list of {kind}, not the single value {quote(values)}")
    if hasattr(type(values), "collect"):
        raise InputError(f"the {kind} are a lazy frame; pass the result of its collect()")
    if hasattr(values, "to_pylist"):
        values = values.to_pylist()
    elif _columns(values) is not None:  # iterating a data frame would go over its columns
        values = values.to_dicts() if hasattr(values, "to_dicts") else values.to_dict("records")
    try:
        return map(_plain, values)
    except TypeError:
        raise InputError(f"expected a list of {kind}, not {quote(values)}") from None


def _cells(labels: Any, kind: str) -> Iterator[Any]:
    """Yields each row's value. The rows may be those of a frame with one column."""
    for row in _rows(labels, kind):
        yield _plain(*row.values()) if isinstance(row, Mapping) and len(row) == 1 else row


def _label(value: Any, number: int) -> Any:
    if not isinstance(value, str | int | float | None):
        hint = "; for several labels a row, set multi_label" if isinstance(value, _LISTS) else ""
        raise InputError(f"label {number} is {quote(value)}, not a string or a number{hint}")
    return value


def read_labels(labels: Iterable[Any], kind: str = "labels") -> list[Any]:
    """Returns one label for each row, as a string, a number or None."""
    return [_label(_only(cell), number) for number, cell in enumerate(_cells(labels, kind), 1)]


def read_label_sets(
    labels: Any, classes: Sequence[Any]
) -> tuple[list[list[Any] | None], list[Any]]:
    """Returns each row's labels, from lists or a multi-hot table, and that table's classes.

    A row of the table that has no values is None: it has not been labelled.
    """
    columns = _columns(labels) or []
    if columns[1:]:
        rows, classes = [list(row.values()) for row in _rows(labels, "labels")], columns
    else:
        rows = list(_cells(labels.toarray() if hasattr(labels, "toarray") else labels, "labels"))
    sets = []
    for number, row in enumerate(rows, 1):
        values = [_label(_plain(cell), number) for cell in (row if type(row) in _LISTS else [row])]
        sets.append([value for value in values if as_text(value).strip()])
    names = flag_classes(((f"row {n}", row) for n, row in enumerate(sets, 1)), classes)
    if names:
        return [flagged(row, names) if row else None for row in sets], read_labels(names)
    if len(getattr(labels, "shape", ())) == 2 and labels.shape[1] > 1:
        raise InputError("a table of labels holds zeros and ones, with a column for each class")
    return [*sets], []


def read_items(texts: Inputs, prompt: Prompt, kind: str) -> Iterator[Item]:
    """Yields an item for each text. `kind` is "shot" or "query", for messages."""
    rows, columns = _rows(texts, "texts"), _columns(texts)
    if embedding := prompt.embedding_column:  # a row of numbers is a vector with no text
        rows = ({embedding: row} if isinstance(row, list | tuple) else row for row in rows)
    elif columns and len(columns) == 1 and prompt.fields == ["text"]:
        rows = ({"text": cell} for row in rows for cell in row.values())
    for number, row in enumerate(map(_only, rows), 1):
        where = f"{kind} {number}"
        if not isinstance(row, Mapping | str | int | float | None):
            raise InputError(f"{where} is {quote(row)}, not a string or a mapping")
        cells = (
            {name_key(k): v for k, v in row.items()} if isinstance(row, Mapping) else {"text": row}
        )
        if number == 1:
            prompt.warn_of_second_text(where, "text" if "text" in cells else "input", cells)
        if "input" in cells:
            cells.setdefault("text", cells["input"])
        vector = None
        if embedding:
            if name_key(embedding) not in cells:
                raise InputError(f"{where} has no {quote(embedding)}, which holds its vector")
            vector = read_vector(_plain(cells[name_key(embedding)]), where)
            cells.setdefault("text", None)
        if missing := [name for name in prompt.fields if name_key(name) not in cells]:
            raise InputError(f"{where} has no {quote(missing[0])}, which the prompt reads")
        fields = prompt.read({name: _plain(cells[name_key(name)]) for name in prompt.fields}, where)
        check_row_size(where, sum(len(str(value)) for value in fields.values()))
        yield Item(where, fields, vector=vector)


def read_answered(pairs: Iterable[Any], prompt: Prompt) -> list[Item]:
    """Reads shots for generation from pairs of a text and its answer."""
    rows = list(islice(_rows(pairs, "shots"), MAX_SHOTS + 1))
    check_shot_count(len(rows), "the list of shots")
    for number, row in enumerate(rows, 1):
        if not (isinstance(row, list | tuple) and len(row) == 2):
            raise InputError(f"shot {number} is {quote(row)}, not a pair of a text and its answer")
    items = read_items([text for text, _ in rows], prompt, "shot")
    return [
        item._replace(label=one_label(_plain(answer), item.where, verbatim=True))
        for item, (_, answer) in zip(items, rows, strict=True)
    ]


def read_priors(priors: Any) -> Any:
    """Converts a mapping or a series to a dict from text to numbers. Other values pass as is."""
    if not hasattr(priors, "items"):
        return priors
    return {as_text(name): plain_number(share) for name, share in priors.items()}


def plain_number(value: Any) -> Any:
    """Converts a NumPy scalar, such as a grid search passes, to a Python number."""
    return value.item() if isinstance(value, np.generic) else value
