"""Reads result folders back into Python, as tables."""

import os
from pathlib import Path

import pyarrow as pa

from fidicl_jax.io.paths import as_path
from fidicl_jax.results.folder import COLUMNS, ResultFolder
from fidicl_jax.results.study_folder import StudyFolder


class Results:
    """The results in a folder."""

    def __init__(self, path: Path, owner: object = None) -> None:
        self.path, self._owner = path, owner

    def to_arrow(self) -> pa.Table:
        """Returns the rows of results.csv."""
        study = StudyFolder(self.path)
        folders = {"": ResultFolder(self.path)}
        if study.exists():
            folders = {run.name: study.results(run.name) for run in study.read()[0]}
        rows = [
            {"run": name}
            | dict(
                zip(COLUMNS, (folder.read_run().model, *r.cell, len(r.gold), r.skipped, r.accuracy))
            )
            for name, folder in folders.items()
            for r in folder.results()
        ]
        return pa.Table.from_pylist(rows)


def load_results(folder: str | os.PathLike[str]) -> Results:
    """Opens a result folder, or a study's folder."""
    return Results(as_path(str(folder)))
