"""Reads a task's files as the `datasets` splits that a tasksource annotation takes."""

import importlib.metadata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet as pq

from fidicl_jax.data.tables import as_text
from fidicl_jax.io.atomic import naming_full_disk
from fidicl_jax.io.paths import cache_dir
from fidicl_jax.tasks.rows import FileRows, RawRow, files_version

LIBRARY_VERSION = importlib.metadata.version("tasksource")


def read_splits(
    files: Mapping[str, Path], class_names: Mapping[str, list[str]], unnamed: str | None
) -> datasets.DatasetDict:
    """Returns each file's rows, with one numbering of each column's classes.

    Args:
        class_names: by column. A Parquet file that `datasets` wrote adds its own.
        unnamed: a column whose numbers are to stay as they are, whatever a file calls them.
    """
    splits = datasets.DatasetDict({split: _table(path) for split, path in files.items()})
    saved = {split: _saved_names(path) for split, path in files.items()}
    merged = dict(class_names)
    for columns in saved.values():
        for column in columns.keys() - {unnamed}:
            merged[column] = list(dict.fromkeys([*merged.get(column, ()), *columns[column]]))
    for split, rows in splits.items():
        for column, names in merged.items():
            if column in rows.features or column in class_names:
                splits[split] = _named(splits[split], column, saved[split].get(column), names)
    return splits


def _table(path: Path) -> datasets.Dataset:
    """Returns a memory-mapped copy of a file, which `datasets` caches by its version."""
    arguments = {"path": str(path), "version": (files_version([path]), LIBRARY_VERSION)}
    folder = str(cache_dir() / "rows")
    with naming_full_disk(folder):
        try:
            return datasets.Dataset.from_generator(_read, gen_kwargs=arguments, cache_dir=folder)
        except datasets.exceptions.DatasetGenerationError as error:
            raise error.__cause__ or error from None


def _read(path: str, version: object) -> Iterator[RawRow]:
    mixed = path.lower().endswith(".xlsx")  # a sheet's column may hold both numbers and text
    for row in FileRows(Path(path)):
        yield {name: as_text(cell) for name, cell in row.items()} if mixed else row


def _saved_names(path: Path) -> dict[str, list[str]]:
    """Returns the class names that a Parquet file records, by column."""
    if path.suffix.lower() != ".parquet" or b"huggingface" not in (
        (schema := pq.read_schema(path)).metadata or {}
    ):
        return {}
    features = datasets.Features.from_arrow_schema(schema)
    items = {column: getattr(kind, "feature", kind) for column, kind in features.items()}
    return {c: item.names for c, item in items.items() if isinstance(item, datasets.ClassLabel)}


def _named(
    rows: datasets.Dataset, column: str, own: Sequence[str] | None, names: list[str]
) -> datasets.Dataset:
    """Makes a column's numbers classes among `names`. Before, they count the names `own`."""
    if own and own != names[: len(own)]:
        numbers = dict(enumerate(map(names.index, own)))

        def renumber(cell: Any) -> Any:
            return list(map(renumber, cell)) if isinstance(cell, list) else numbers.get(cell, cell)

        rows = rows.map(lambda cell: {column: renumber(cell)}, input_columns=column)
    label = datasets.ClassLabel(names=names)
    nested = hasattr(rows.features[column], "feature")
    return rows.cast_column(column, datasets.List(label) if nested else label)
