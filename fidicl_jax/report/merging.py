"""Merges the results of a study's runs that differ in one gin name, such as `Training.seed`."""

from collections.abc import Hashable, Sequence
from copy import copy

import numpy as np

from fidicl_jax.errors import InputError, unknown
from fidicl_jax.report import bindings, paired
from fidicl_jax.report.reading import Scored
from fidicl_jax.report.scores import FolderScores
from fidicl_jax.report.study import StudyReport


def mean_over(study: StudyReport, name: str) -> list[FolderScores]:
    """Returns the study's results, with one for each group of runs that differ only in `name`."""
    if name not in (known := {key for run in study.runs for key in run.settings}):
        raise unknown("gin name of this study's runs", name, known)
    keys: dict[str, Hashable] = {}
    for run in study.runs:
        settings = bindings.flattened(run.settings)
        settings.pop(name, None)
        # A run that starts from another is as like its peers as their starting points are.
        keys[f"run:{run.name}"] = (
            run.paper,
            frozenset((key, keys.get(value, value)) for key, value in settings.items()),
        )
    if len(set(keys.values())) == len(keys):
        raise InputError(f"no two runs of {study.path} differ only in {name}")
    groups: dict[Hashable, list[FolderScores]] = {}
    for scores in study.results:
        groups.setdefault(keys[f"run:{scores.tag}"], []).append(scores)
    names = [_shared_name(group) for group in groups.values()]
    taken = ["", *names, *(run.name for run in study.runs)]
    return [
        _merged(group, tag if taken.count(tag) == 1 else "+".join(run.tag for run in group))
        for tag, group in zip(names, groups.values(), strict=True)
    ]


def _shared_name(runs: Sequence[FolderScores]) -> str:
    """Returns the words that the runs' names share. A grid joins its values with hyphens."""
    words = zip(*(run.tag.split("-") for run in runs), strict=False)
    return "-".join(same[0] for same in words if len(set(same)) == 1)


def _merged(runs: Sequence[FolderScores], tag: str) -> FolderScores:
    """Keeps the results that every run has, on the same rows."""
    first, *rest = runs
    if not rest:
        return first
    for run in rest:
        for task in first.metrics.keys() & run.metrics.keys():
            if why := paired.why_unlike(run, first, task):
                raise InputError(f"{run.tag} and {first.tag} cannot be merged: on {task}, {why}")
    # An unfinished run's record, if there is one, so that the mean is flagged.
    merged, results = copy(min(runs, key=lambda run: run.record.finished)), {}
    for cell, (rows, metrics, _) in first.results.items():
        found = [run.results[cell] for run in runs if cell in run.results]
        if len(found) == len(runs) and all(np.array_equal(one.rows, rows) for one in found):
            shared = [name for name in metrics if all(name in one.values for one in found)]
            values = {name: np.concatenate([one.values[name] for one in found]) for name in shared}
            results[cell] = Scored(rows, values)
    merged.results, merged.parts, merged.tag, merged.prefix = results, runs, tag, f"{tag}: "
    merged.label = f"{tag} (mean of {len(runs)} runs)"
    return merged
