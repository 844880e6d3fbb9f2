"""Reads a result folder into arrays. A full one has millions of scores, of which few are kept."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from fidicl_jax.data.metrics import ACCURACY, METRICS
from fidicl_jax.results.folder import Cell, EvaluationRecord, Result, ResultFolder
from fidicl_jax.results.sample import Query

Template = tuple[str, str]  # a task, and one of its templates


class Shown(NamedTuple):
    """What a result says of the queries whose text the folder keeps, in their order."""

    wrong: Bool[np.ndarray, " query"]
    answers: Sequence[int | str | None]  # a choice's index, or a text; None if not scored
    scores: Float[np.ndarray, "query choice"]  # padded with NaN


class Scored(NamedTuple):
    """All that the report keeps of a result."""

    rows: Int[np.ndarray, " query"]
    values: dict[str, Shaped[np.ndarray, "run query"]]  # by metric, the task's own first
    shown: Shown | None = None


class Queries(NamedTuple):
    """What is known of a template's queries, whatever the method."""

    hashes: set[str]  # if two folders share one, their queries are the same
    sampled: list[int] | None  # the rows whose text is kept, if the folder has a sample
    levels: dict[str, dict[str, float]]  # "chance" and "majority", by metric


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Millions of short-lived lists would set the collector off, for a third of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_cycle_collection()
def read(
    path: Path, record: EvaluationRecord, examples: bool
) -> tuple[dict[Cell, Scored], dict[Template, Queries]]:
    """Returns the folder's results and queries. Only with `examples` is anything `shown`."""
    folder = ResultFolder(path)
    samples = {(sample.task, sample.template): sample for sample in folder.samples()}
    results: dict[Cell, Scored] = {}
    queries: dict[Template, Queries] = {}
    last: list[int] = []
    for name, result in folder.named_results():
        sample = samples.get(template := result.cell[:2])
        if template not in queries:
            hashes = {record.data_hashes.get(name, ""), *(sample.hashes if sample else ())} - {""}
            levels = _levels(result, sample.majority if sample else {})
            sampled = [query.row for query in sample.queries] if sample else None
            queries[template] = Queries(hashes, sampled, levels)
        if result.rows != last:  # most results share their neighbour's rows, and so its array
            last, rows = result.rows, np.array(result.rows)
            places = {row: place for place, row in enumerate(last)}
        values = {
            name: np.fromiter(one, type(one[0]))[None] for name, one in result.by_metric.items()
        }
        shown = _shown(result, places, sample.queries) if examples and sample else None
        results[result.cell] = Scored(rows, values, shown)
    return results, queries


def _levels(result: Result, majority: dict[str, float]) -> dict[str, dict[str, float]]:
    """Returns the scores of a random choice, and of always giving the same answer."""
    if not result.gold:
        return {"chance": {}, "majority": majority}
    # Where choices differ from query to query, the same answer is the same place among them.
    same = max(np.bincount(result.gold).max() / len(result.gold), majority.get(ACCURACY, 0))
    chance = np.mean([1 / len(scores) for scores in result.scores])
    return {"chance": {ACCURACY: float(chance)}, "majority": majority | {ACCURACY: float(same)}}


def _shown(result: Result, places: dict[int, int], queries: Sequence[Query]) -> Shown:
    wrong: list[bool] = []
    answers: list[int | str | None] = []
    scores: list[list[float]] = []
    for query in queries:
        place = places.get(query.row)
        scores.append([] if place is None or result.answers else result.scores[place])
        if place is None:
            answers.append(None)
            wrong.append(False)
        elif result.answers:
            answers.append(answer := result.answers[place])
            wrong.append(METRICS["exact-match"]([query.target], [answer]) < 1)
        else:
            answers.append(choice := scores[-1].index(max(scores[-1])))
            wrong.append(choice != result.gold[place])
    padded = np.array([*zip_longest(*scores, fillvalue=np.nan)], np.float32).T
    return Shown(np.array(wrong, bool), answers, padded)
