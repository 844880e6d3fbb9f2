"""Gives the labels of a regression or multi-label annotation one type, whatever a file holds.

The library judges a column by its first cell, so it would take a CSV's numbers for classes.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import datasets
import tasksource

from fidicl_jax.data.labels import (
    WITHHELD,
    first_spellings,
    label_key,
    split_labels,
    warn_of_lookalikes,
)
from fidicl_jax.data.tables import as_text
from fidicl_jax.errors import InputError, quote, unknown
from fidicl_jax.tasks.rows import RawRow


def with_numbers(
    splits: datasets.DatasetDict, annotation: tasksource.Preprocessing
) -> datasets.DatasetDict:
    """Returns the splits with floats as `labels`. A hidden label is NaN."""
    if annotation.label_values:
        raise InputError("`label_values` names classes, and a regression task has none")
    read = _reader(splits, annotation)
    return _relabelled(splits, lambda row: _number(read(row)), datasets.Value("float64"))


def with_lists(
    splits: datasets.DatasetDict, annotation: tasksource.Preprocessing
) -> datasets.DatasetDict:
    """Returns the splits with lists of classes as `labels`. A hidden label is [-1]."""
    read, values = _reader(splits, annotation), annotation.label_values
    column = None if callable(annotation.labels) else splits["train"].features[annotation.labels]
    if not values and (names := getattr(getattr(column, "feature", None), "names", None)):
        values = dict(enumerate(names))
    if not values:
        seen = (x for rows in splits.values() for row in rows for x in _items(read(row) or []))
        spellings = first_spellings(x for x in seen if x != WITHHELD)
        if all(re.fullmatch(r"-?\d+", key) for key in spellings):
            raise InputError("the lists hold no names; `label_values` gives numbers their names")
        values = {name: name for name in sorted(spellings.values())}
        warn_of_lookalikes(list(values))
    names = list(dict.fromkeys(map(as_text, values.values())))
    numbers = {as_text(key): names.index(as_text(name)) for key, name in values.items()}
    numbers = {label_key(key): number for key, number in numbers.items()} | numbers
    feature = datasets.List(datasets.ClassLabel(names=names))
    return _relabelled(splits, lambda row: _classes(read(row), numbers), feature)


def _reader(
    splits: datasets.DatasetDict, annotation: tasksource.Preprocessing
) -> Callable[[RawRow], Any]:
    if callable(labels := annotation.labels):
        return labels
    for rows in splits.values():
        if labels not in rows.features:
            raise unknown("column for `labels`", str(labels), rows.features)
    return itemgetter(labels)


def _relabelled(
    splits: datasets.DatasetDict, label: Callable[[RawRow], Any], feature: Any
) -> datasets.DatasetDict:
    def relabel(rows: datasets.Dataset) -> datasets.Dataset:
        features = datasets.Features(rows.features | {"labels": feature})
        return rows.map(lambda row: {"labels": label(row)}, features=features)

    return datasets.DatasetDict({split: relabel(rows) for split, rows in splits.items()})


def _number(cell: Any) -> float:
    try:
        if not math.isinf(value := float(as_text(cell).strip() or "nan")):
            return value
    except ValueError:
        pass
    raise InputError(f"the label {quote(cell)} is not a finite number")


def _items(cell: Any) -> Sequence[str]:
    if not isinstance(cell, str | list | tuple):
        raise InputError(f"the label {quote(cell)} is not a list of labels")
    return split_labels(cell if isinstance(cell, str) else list(cell), "a row")


def _classes(cell: Any, numbers: Mapping[str, int]) -> list[int]:
    if cell is None:
        return [-1]
    keys = [name if name in numbers else label_key(name) for name in _items(cell)]
    if keys == [WITHHELD] and WITHHELD not in numbers:
        return [-1]
    if len(keys) > 2 and set(keys) <= {"0", "1"}:
        raise InputError(f"{quote(cell)} has a flag for each class; list the labels that apply")
    if lacking := [key for key in keys if key not in numbers]:
        raise InputError(f"the label {quote(lacking[0])} has no name in `label_values`")
    return sorted({numbers[key] for key in keys})
