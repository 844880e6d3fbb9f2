"""`write_report` and `compare`: they tell what kind of folders they were given, and read them."""

import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from fidicl_jax.errors import InputError, warn
from fidicl_jax.io.atomic import check_writable, replacing
from fidicl_jax.io.paths import as_path, reaching
from fidicl_jax.report import merging, scores, sheets, study, text
from fidicl_jax.report.crosstask import GainsReport
from fidicl_jax.report.findings import Findings
from fidicl_jax.results import gains
from fidicl_jax.results.loading import Results

if TYPE_CHECKING:
    from fidicl_jax.report.exhibits import Sections

Name = str | os.PathLike[str]
Source = Name | Results


def write_report(
    folders: Source | Iterable[Source],
    output: Name | None = None,
    baseline: str | None = None,
    *,
    metric: str | None = None,
    mean_over: str | None = None,
    examples: bool = True,
    figures: Name | None = None,
) -> Path:
    """Writes an HTML page or LaTeX tables, as `fidicl report` does. It does not import JAX.

    Args:
        folders: one or more result folders, to show side by side, or one study's, training run's
            or CrossFit's folder. Each is a path, a URL or a `Results`.
        output: a path or URL that ends in .html or .tex. The default is report.html in the first
            folder.
        baseline: what the rest is compared with: a method, a study's run, a folder's name or
            number, or both, as in "2:fid". The default is a study's own choice, or else the best.
        metric: the metric to show and compare. The default is each task's first.
        mean_over: a gin name, such as "Training.seed". A study's runs that differ only in it are
            averaged.
        examples: whether the page shows a sample of the queries' text, with the answers.
        figures: a folder that gets each chart as PDF and as SVG.

    Returns:
        The path of `output`.

    Raises:
        InputError: a folder is empty, damaged or of no such kind, the folders cannot share a page,
            a name is unknown, or `output` cannot be written or has another ending.
    """
    report = Report(folders, baseline, metric=metric, mean_over=mean_over, examples=examples)
    return report.write(output, figures)


def compare(
    folders: Source | Iterable[Source],
    baseline: str | None = None,
    *,
    metric: str | None = None,
    mean_over: str | None = None,
) -> pa.Table:
    """Returns the report's paired differences from a baseline, as a `pyarrow.Table`.

    The arguments are those of `write_report`. A row has the `model`, `fusion`, `shots` and
    `perturbation` that are compared, their `baseline`, the `task` or the name of a mean over tasks,
    `is_mean`, the `metric`, and the `difference` in points, with the `low` and `high` ends of its
    95% interval. A warning names any results that have different queries, and so are left out.

    Raises:
        InputError: as from `write_report`, or nothing can be paired with the baseline.
    """
    found = Report(folders, baseline, metric=metric, mean_over=mean_over).found
    if isinstance(found, GainsReport):
        raise InputError(f"{found.folder} is a CrossFit folder, which keeps no queries to pair")
    tables, unpaired = found.differences
    if not tables:
        raise InputError(" ".join(unpaired) or "there are no two methods to compare")
    for sentence in unpaired:
        warn(sentence)
    return pa.Table.from_pylist(
        [
            {"model": row.model, **row.setting._asdict(), "baseline": str(table.baseline)}
            | {"task": column.name, "is_mean": column.is_mean, "metric": table.metric(column)}
            | {"difference": value.mean, "low": value.low, "high": value.high}
            for table in tables
            for row in table.rows
            for column, value in zip(table.columns, row.values, strict=True)
            if value
        ]
    )


class Report:
    """Folders that have been read."""

    def __init__(
        self,
        folders: Source | Iterable[Source],
        baseline: str | None = None,
        *,
        metric: str | None = None,
        mean_over: str | None = None,
        examples: bool = False,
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
        self.found: Findings | GainsReport
        if mean_over and not study.can_read(first):
            raise InputError(f"--mean-over merges a study's runs, and {first} is not a study")
        if gains.is_in(first):
            if baseline or metric:
                raise InputError(
                    f"{first} is a CrossFit folder, whose baseline and metrics are set"
                )
            self.found = GainsReport(first)
        elif study.can_read(first):
            read = study.read(first, examples)
            runs = merging.mean_over(read, mean_over) if mean_over else read.results
            read.results = scores.scored_by(runs, metric)
            self.found = Findings(read.results, baseline, read)
        else:
            self.found = Findings(scores.scored_by(scores.read(paths, examples), metric), baseline)

    def summary(self, width: int) -> text.Summary:
        """Yields the main figures, for a terminal so wide."""
        if isinstance(found := self.found, GainsReport):
            return text.of_gains(found)
        return text.of_study(found.study, found) if found.study else text.of_folders(found, width)

    def write(self, output: Name | None = None, figures: Name | None = None) -> Path:
        """Writes the page or tables, by default in the first folder, and returns their path."""
        if self._is_temporary and not output:
            raise InputError("the results' folder is temporary, so name the page's output")
        path = as_path(str(output)) if output else self._folder / "report.html"
        check_writable(path)
        # This also keeps a slip from replacing results.csv or run.json.
        if (ending := path.suffix.lower()) not in (".html", ".htm", ".tex"):
            raise InputError(f"{path}: the report's name must end in .html or .tex")
        content = self._latex() if ending == ".tex" else self._html()
        if figures:
            self._write_figures(as_path(str(figures)))
        with replacing(path) as temporary:
            temporary.write_text(content, encoding="utf-8", errors="replace")
        return path

    # Matplotlib is slow to import, and the terminal's summary does not need it.
    @cached_property
    def _sections(self) -> "Sections":
        from fidicl_jax.report import exhibits

        if isinstance(self.found, GainsReport):
            return exhibits.of_gains(self.found)
        return exhibits.of_findings(self.found)

    def _html(self) -> str:
        from fidicl_jax.report import page

        if isinstance(self.found, GainsReport):
            return page.of_gains(self.found, self._sections)
        return page.of_findings(self.found, self._sections)

    def _latex(self) -> str:
        found = [one.sheet for section in self._sections.values() for one in section]
        if not (filled := [sheet for sheet in found if sheet and sheet.rows]):
            raise InputError(f"{self._folder} holds no results yet, so there is no table to write")
        return sheets.latex(filled)

    def _write_figures(self, folder: Path) -> None:
        with reaching(folder):
            if folder.is_file():
                raise InputError(f"{folder} is a file, and the figures need a folder")
            folder.mkdir(parents=True, exist_ok=True)
        for section, exhibits in self._sections.items():
            for number, chart in enumerate((c for one in exhibits for c in one.charts), 1):
                # LaTeX takes such names as they are.
                words = re.findall("[a-z0-9]+", chart.title.lower()[:60])
                name = "-".join([section, str(number), *words])
                for kind in ("pdf", "svg"):
                    with replacing(folder / f"{name}.{kind}") as temporary:
                        temporary.write_bytes(chart.save(kind))
