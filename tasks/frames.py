"""Turns a user's rows in memory into a file, so that tasks have one kind of source."""

import hashlib
import io
import os
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from fidicl_jax.errors import InputError, quote
from fidicl_jax.io.atomic import replacing
from fidicl_jax.io.paths import cache_dir, make_folder


def as_file(rows: Any, subject: str) -> Path:
    """Returns a file's path, or saves rows as Parquet in the cache, named by their content."""
    if isinstance(rows, str | os.PathLike):
        return Path(rows).absolute()
    content = io.BytesIO()
    if not len(table := _as_table(rows, subject)):
        raise InputError(f"{subject} has no rows")
    pq.write_table(table, content)
    path = cache_dir() / "frames" / f"{hashlib.sha256(content.getbuffer()).hexdigest()}.parquet"
    if not path.exists():
        make_folder(path.parent)
        with replacing(path) as temporary:
            temporary.write_bytes(content.getbuffer())
    return path


def _as_table(rows: Any, subject: str) -> pa.Table:
    if isinstance(rows, datasets.DatasetDict):
        raise InputError(f"{subject} has several splits; give one of them, or give it as dataset=")
    if isinstance(rows, datasets.Dataset):  # whose features hold its classes' names
        metadata = rows.features.arrow_schema.metadata
        table = rows.with_format("arrow", output_all_columns=True)[:]
        return table.replace_schema_metadata(metadata)
    try:
        if isinstance(rows, list):  # Arrow would take the columns of the first row alone
            names = dict.fromkeys(name for row in rows for name in row)
            rows = {name: [row.get(name) for row in rows] for name in names}
        table = pa.table(rows)
    except (pa.ArrowException, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{subject} must be a file, a data frame or a datasets.Dataset, with one type in each "
            f"column ({quote(str(error), 200)})"
        ) from None
    return table.replace_schema_metadata()
