"""`write_report`: tells what kind of folders it was given, and writes their page."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from fidicl_jax.errors import InputError
from fidicl_jax.io.atomic import check_writable, replacing
from fidicl_jax.io.paths import as_path
from fidicl_jax.report import page, scores, study, text
from fidicl_jax.report.crosstask import GainsReport
from fidicl_jax.results import gains
from fidicl_jax.results.loading import Results

Source = str | os.PathLike[str] | Results


def write_report(
    folders: Source | Iterable[Source],
    output: str | os.PathLike[str] | None = None,
    baseline: str | None = None,
) -> Path:
    """Writes one HTML page of tables and charts, as `fidicl report` does. It does not import JAX.

    Args:
        folders: one or more result folders, to show side by side, or one study's, training run's
            or CrossFit's folder. Each is a path, a URL or a `Results`.
        output: the page's path or URL. The default is report.html in the first folder.
        baseline: the name of the run that a study's others are compared with, in place of the
            study's own choice.

    Returns:
        The page's path.

    Raises:
        InputError: a folder is empty, damaged or of no such kind, the folders cannot share a page,
            the baseline is unknown, or `output` cannot be written or does not end in .html.
    """
    return Report(folders, baseline).write(output)


class Report:
    """Folders that have been read. `summary` yields their main figures, for a terminal so wide."""

    def __init__(
        self, folders: Source | Iterable[Source], baseline: str | None = None, width: int = 120
    ) -> None:
        several = isinstance(folders, Iterable) and not isinstance(folders, str)
        sources: Any = [*folders] if several else [folders]  # type: ignore[misc]
        paths = [s.path if isinstance(s, Results) else as_path(str(s)) for s in sources]
        if not paths:
            raise InputError("name a folder to report on")
        for path in paths if len(paths) > 1 else ():
            if gains.is_in(path) or study.can_read(path):
                raise InputError(
                    f"{path} is a study, a work folder or a CrossFit folder, so report on it alone"
                )
        self._folder = first = paths[0]
        self._is_temporary = isinstance(sources[0], Results) and sources[0].is_temporary
        if gains.is_in(first):
            table = GainsReport(first)
            self._html, self.summary = partial(page.of_gains, table), text.of_gains(table)
        elif study.can_read(first):
            found = study.read(first, baseline)
            self._html, self.summary = partial(page.of_study, found), text.of_study(found)
        else:
            runs = scores.read(paths)
            self._html, self.summary = partial(page.of_folders, runs), text.of_folders(runs, width)
        if baseline is not None and not study.can_read(first):
            raise InputError(f"--baseline names a study's run, and {first} is not a study")

    def write(self, output: str | os.PathLike[str] | None = None) -> Path:
        """Writes the page, by default in the first folder, and returns its path."""
        if self._is_temporary and not output:
            raise InputError("the results' folder is temporary, so name the page's output")
        path = as_path(str(output)) if output else self._folder / "report.html"
        check_writable(path)
        # This also keeps a slip from replacing results.csv or run.json.
        if path.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"{path}: the report's name must end in .html")
        with replacing(path) as temporary:
            temporary.write_text(self._html(), encoding="utf-8", errors="replace")
        return path
