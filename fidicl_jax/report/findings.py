"""Every figure that a report gives of some result folders, or of a study's."""

from collections.abc import Sequence
from functools import cached_property

from fidicl_jax.report import paired, scores, tables
from fidicl_jax.report.scores import FolderScores
from fidicl_jax.report.study import StudyReport
from fidicl_jax.report.tables import ScoreTable


class Findings:
    """With no `baseline`, differences are from the study's own, or else from the best method."""

    def __init__(
        self, runs: Sequence[FolderScores], baseline: str | None, study: StudyReport | None = None
    ) -> None:
        self.runs, self.study = runs, study
        self.headline = tables.headline(runs, with_paper=study is None)
        self.baseline: tables.Entry | None
        fullest = max(self.headline, key=lambda table: len(table.measured), default=None)
        self.baseline, self.lead = paired.lead(fullest) if fullest else (None, "")
        if self.lead and self.headline[1:]:
            self.lead += " Results on other tasks, templates or splits are in other tables."
        self.named_baseline = name = baseline or (study and study.baseline)
        # A study's run is a baseline too while it has no results.
        scored = {part.tag for run in runs for part in run.parts}
        if study and (not runs or name in {run.name for run in study.runs} - scored):
            self.baseline = None
        elif name:
            self.baseline = paired.find(
                runs, name, [run.name for run in study.runs] if study else []
            )

    @property
    def has_paper(self) -> bool:
        """Whether the paper's nearest models stand beside the folders' own."""
        return any(row.is_published for table in self.headline for row in table.rows)

    @cached_property
    def differences(self) -> paired.Differences:
        if self.baseline and any(found := paired.differences(self.runs, self.baseline)):
            return found
        nothing = f"Difference from {self.named_baseline}: nothing shares a result with it yet."
        return paired.Differences([], [nothing] if self.named_baseline else [])

    @cached_property
    def others(self) -> list[ScoreTable]:
        return tables.others(self.runs)

    @cached_property
    def further_metrics(self) -> list[ScoreTable]:
        """Headline tables of each metric that is not its task's score."""
        shown = {task: metric for run in self.runs for task, metric in run.metrics.items()}
        tasks: dict[str, dict[str, str]] = {}
        for task, names in scores.metrics_of(self.runs).items():
            for name in names:
                if name != shown.get(task):
                    tasks.setdefault(name, {})[task] = name
        views = ([run.by(metrics) for run in self.runs] for metrics in tasks.values())
        return [table for runs in views for table in tables.headline(runs, with_paper=False)]
