"""Reads shots and queries from Python objects: lists, NumPy, pandas, Polars and Arrow."""

import enum
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from fidicl_jax.data.labels import flag_classes, flagged, one_label
from fidicl_jax.data.tables import as_text
from fidicl_jax.data.tables.columns import name_key
from fidicl_jax.data.tables.source import check_row_size
from fidicl_jax.errors import InputError, quote
from fidicl_jax.fusion.planner import MAX_SHOTS
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.task import Item, check_shot_count, labelled
from fidicl_jax.predict.vectors import read_vector

Inputs = Iterable[str | Mapping[str, Any]]
TRAINING_SET = "the training set"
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


def read_items(
    texts: Inputs, prompt: Prompt, kind: str, *, is_quiet: bool = False
) -> Iterator[Item]:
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
        if number == 1 and not is_quiet:
            prompt.warn_of_second_text(where, "text" if "text" in cells else "input", cells)
        for name in map(name_key, (*prompt.text_columns, "input")):
            if name in cells:
                cells.setdefault("text", cells[name])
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


def read_by_class(given: Any) -> Any:
    """Converts a mapping or a series to a dict from text to numbers. Other values pass as is."""
    if not hasattr(given, "items"):
        return plain_number(given)
    return {as_text(name): plain_number(number) for name, number in given.items()}


def read_weights(weights: Any, rows: int) -> list[float]:
    """Returns a weight for each row. None gives them all a weight of one."""
    if weights is None:
        return [1.0] * rows
    found = [*_cells(weights, "weights")]
    if len(found) != rows:
        raise InputError(f"there are {rows} texts but {len(found)} sample weights")
    for number, weight in enumerate(found, 1):
        if not (isinstance(weight, int | float) and 0 <= weight <= sys.float_info.max):
            raise InputError(
                f"sample weight {number} is {quote(weight)}, not a number of 0 or more"
            )
    if found and not any(found):
        raise InputError("every sample weight is zero")
    return [*map(float, found)]


def read_labelled(
    X: Inputs,
    y: Iterable[Any],
    prompt: Prompt,
    classes: Sequence[Any],
    kind: str,
    *,
    multi_label: bool,
) -> tuple[list[tuple[Item, list[Any] | None]], list[Any]]:
    """Returns each item with its labels as given (None if it has none), and any table's columns."""
    items, columns = list(read_items(X, prompt, kind)), list[Any]()
    if multi_label:
        rows, columns = read_label_sets(y, classes)
    else:
        rows = [[value] if as_text(value).strip() else None for value in read_labels(y)]
    if len(items) != len(rows):
        raise InputError(f"there are {len(items)} texts but {len(rows)} labels")
    # To Python and scikit-learn, True and 1 are one label, though their texts differ.
    first, found = {value: value for value in reversed(classes)}, []
    for item, row in zip(items, rows, strict=True):
        row = row and [first.setdefault(value, value) for value in row]
        names = tuple(map(as_text, row or ()))
        item = item._replace(labels=names) if multi_label else item._replace(label="".join(names))
        found.append((item, row))
    return found, columns


def read_shots(
    X: Inputs,
    y: Iterable[Any],
    weights: Any,
    prompt: Prompt,
    classes: Sequence[Any],
    *,
    multi_label: bool,
) -> tuple[dict[int, Item], list[Any], list[Any]]:
    """Returns the shots by number, their labels as given (commonest first), and any columns."""
    rows, columns = read_labelled(X, y, prompt, classes, "shot", multi_label=multi_label)
    weights = read_weights(weights, len(rows))
    shots = labelled((None if row is None else item for item, row in rows), TRAINING_SET)
    shots = {n: s._replace(weight=weights[n - 1]) for n, s in shots.items() if weights[n - 1]}
    values = [value for number in shots for value in rows[number - 1][1] or ()]
    counts = Counter(values)
    return shots, sorted(values, key=lambda value: -counts[value]), columns


def read_shot_keys(shots: Any, prompt: Prompt) -> list[int | Item]:
    """Reads shots that are named by their number, by their input, or as `shots_` lists them."""
    rows = (
        row.get("shot", row) if isinstance(row, Mapping) else row for row in _rows(shots, "shots")
    )
    return [row if type(row) is int else next(read_items([row], prompt, "shot")) for row in rows]


def plain_number(value: Any) -> Any:
    """Converts a NumPy scalar, such as a grid search passes, to a Python number."""
    return value.item() if isinstance(value, np.generic) else value
