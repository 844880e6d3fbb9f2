"""`Results`: a result folder or a study's folder, read back into Python as tables."""

import importlib.util
import os
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow as pa

from fidicl_jax.data.metrics import ACCURACY
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.io.paths import as_path, is_remote
from fidicl_jax.results.folder import COLUMNS, Cell, ResultFolder, Row, columns_of
from fidicl_jax.results.study_folder import StudyFolder
from fidicl_jax.results.summary import Setting, counted, listed, task_means

Folder = str | os.PathLike[str]

_COUNTS = ("shots", "seed", "scored", "skipped")
_NAMES = ("run", "model", "task", "template", "fusion", "perturbation")
_TYPES = dict.fromkeys(_COUNTS, pa.int64()) | dict.fromkeys(_NAMES, pa.string())
_MOST_LINES = 20  # of means, in a repr


class Results:
    """What an evaluation or a study measured. `evaluate` and `load_results` return one.

    Its rows are those that the folder held when this object was made.

    Attributes:
        path: the folder.
        is_temporary: whether the folder is deleted with this object, as no output was named.
    """

    is_temporary = False

    def __init__(self, path: Path, rows: Iterable[Row], is_study: bool = False) -> None:
        self.path = path if is_remote(path) else path.absolute()
        self._is_study = is_study
        self._rows = list(rows)
        self._columns = columns_of(self._rows, ("run", *COLUMNS) if is_study else COLUMNS)

    def to_arrow(self) -> pa.Table:
        """Returns the rows of results.csv, as a `pyarrow.Table`.

        The columns are model, task, template, fusion, shots, seed, perturbation, scored, skipped
        and accuracy, which is from 0 to 1. Each further metric of a task has a column after these,
        and a study's table begins with the column run. Text is as it was given, without the quote
        mark that the CSV puts before a spreadsheet formula.
        """
        schema = pa.schema([(name, _TYPES.get(name, pa.float64())) for name in self._columns])
        return pa.Table.from_pylist(self._rows, schema)

    def to_pandas(self) -> Any:
        """Returns the table of `to_arrow`, as a `pandas.DataFrame`.

        Raises:
            ImportError: pandas, which fidicl-jax does not depend on, is not installed.
        """
        if importlib.util.find_spec("pandas") is None:
            raise ImportError("to_pandas() needs pandas: pip install pandas, or use to_arrow()")
        return self.to_arrow().to_pandas()

    def predictions(
        self, task: str | None = None, *, store: Folder | None = None, model: Folder | None = None
    ) -> pa.Table:
        """Returns a `pyarrow.Table` with a row for each query of each result.

        After the columns of `to_arrow` that name the result come `row` (the query's row in its
        data set), `text`, `choices`, `gold` and `prediction` (indices into `choices`), and `scores`
        (one for each choice; the highest wins). A task with no choices has `target` and `answer`
        in place of the last four. Call `.to_pandas()` or `.to_pylist()` on it.

        Text and choices are decoded from the token store, so they are what the model read: runs of
        white space are one space, and unknown characters are `<unk>`. Both are null where one row
        of a data set gave several queries and only some of them were scored.

        Args:
            task: keeps this task's queries alone. The paper's whole protocol has very many.
            store: the token store's local folder, if it is not where the evaluation found it.
            model: any model with the same tokenizer, if the one that was evaluated is gone.

        Raises:
            InputError: there is no such task, the tokenizer or the store cannot be found, or the
                store's data has changed since the evaluation.
        """
        from fidicl_jax.results import queries  # which imports the tokenizer's libraries

        tasks = sorted({row["task"] for row in self._rows})
        if task is not None and task not in tasks:
            raise unknown("task", task, tasks)
        by_run: dict[str | None, list[dict[str, Any]]] = {}
        for row in self._rows:
            if task in (None, row["task"]):
                by_run.setdefault(row.get("run"), []).append(row)
        if not by_run:
            raise InputError(f"{self.path} holds no results yet")
        labels = self.to_arrow().select(self._columns[: self._columns.index("scored")]).schema
        tables = []
        for run, rows in by_run.items():
            folder = StudyFolder(self.path).results(run) if run else ResultFolder(self.path)
            by_cell = {_cell(row): row for row in rows}
            for cell, table in queries.read(folder, by_cell.keys(), store, model):
                for index, field in enumerate(labels):
                    column = pa.repeat(pa.scalar(by_cell[cell][field.name], field.type), len(table))
                    table = table.add_column(index, field, column)
                tables.append(table)
        return pa.concat_tables(tables, promote_options="default")

    def __repr__(self) -> str:
        """Gives each setting's mean of each metric: over seeds, then templates, then tasks."""
        groups: dict[tuple[str, Setting, str], list[tuple[Cell, float]]] = {}
        for row in self._rows:
            key = f"{row['run']}: " if self._is_study else "", Setting.of(cell := _cell(row))
            for metric in (name for name in row if name not in _TYPES and row[name] is not None):
                groups.setdefault((*key, metric), []).append((cell, row[metric]))
        lines = [f"Results: {counted(len(self._rows), 'row')} in {self.path}"]
        for (run, setting, metric), values in list(groups.items())[:_MOST_LINES]:
            means = task_means(values)
            mean = f"{fmean(means.values()):.1%}" + ("" if metric == ACCURACY else f" {metric}")
            lines.append(f"  {run}{setting}: {mean} on {listed([*means], 3)}")
        if len(groups) > _MOST_LINES:
            lines.append(f"  and {len(groups) - _MOST_LINES:,} more; see to_pandas()")
        return "\n".join(lines)


def load_results(folder: Folder) -> Results:
    """Reads the results that `evaluate` or `run_study` wrote. It does not import JAX.

    Args:
        folder: a result folder or a study's folder, or its URL. It may be unfinished.

    Raises:
        InputError: it is neither kind of folder, or a file in it is damaged or too new.
    """
    path = as_path(str(folder))
    if not (study := StudyFolder(path)).exists():
        return Results(path, _table_rows(ResultFolder(path)))
    runs = {run.name: study.results(run.name) for run in study.read()[0]}
    runs = {name: run for name, run in runs.items() if run.exists()}
    rows = [{"run": name, **row} for name, run in runs.items() for row in _table_rows(run)]
    return Results(path, rows, is_study=True)


def _table_rows(folder: ResultFolder) -> list[Row]:
    """Reads the score files, since results.csv lags behind them if an evaluation was killed."""
    model = folder.read_record().model
    return sorted((result.table_row(model) for result in folder.results()), key=_cell)


def _cell(row: dict[str, Any]) -> Cell:
    return Cell(*(row[name] for name in Cell._fields))
