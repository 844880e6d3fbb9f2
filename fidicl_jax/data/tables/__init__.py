"""Reads users' tables (delimited text, JSON, Parquet and workbooks), and writes predictions."""

from fidicl_jax.data.tables.cells import as_text
from fidicl_jax.data.tables.output import (
    Columns,
    check_output,
    prediction_columns,
    write_with_columns,
)
from fidicl_jax.data.tables.source import ReadOptions, Row
from fidicl_jax.data.tables.table import Table, open_table

__all__ = [
    "Columns",
    "ReadOptions",
    "Row",
    "Table",
    "as_text",
    "check_output",
    "open_table",
    "prediction_columns",
    "write_with_columns",
]
