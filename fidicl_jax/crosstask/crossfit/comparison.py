"""Runs every method on every sample of the held-out tasks, into a folder that can be resumed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from fidicl_jax.crosstask.crossfit.downstream import Downstream, Trial
from fidicl_jax.crosstask.crossfit.partition import Member
from fidicl_jax.crosstask.experts.trained import models_of
from fidicl_jax.data.store import Store
from fidicl_jax.evaluation.evaluate import data_hash, make_learners, method_inputs
from fidicl_jax.evaluation.gains import Comparison, is_in
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.learner import Fusion, Learner
from fidicl_jax.io import hosts, lock, progress
from fidicl_jax.io.identity import fields_of
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.predict.settings import own_method
from fidicl_jax.training.finetuning import FineTuner


class Entrant(NamedTuple):
    name: str
    model: str
    in_context: bool = False


def compare(
    entrants: Sequence[Entrant],
    load: Callable[[str], Checkpoint],
    store: Store,
    members: Sequence[Member],
    part: str,
    seeds: Sequence[int],
    settings: Downstream,
    folder: Path,
    left_out: Sequence[str],
) -> None:
    """Every process calls this alike. The first alone uses `folder`."""
    tasks = {one.name: {"metric": one.metric, "data": data_hash(one.task)} for one in members}
    with lock.holding(folder):
        for entrant in entrants:
            about, checkpoint, learner = _prepared(entrant, load(entrant.model), folder)
            new = Comparison(
                fields_of(settings) | {"part": part}, {entrant.name: about}, tasks, list(left_out)
            )
            done = hosts.from_first(lambda: new.merge_into(folder).done(entrant.name))  # noqa: B023
            waiting = [(m, seed) for m in members for seed in seeds if [m.name, seed] not in done]
            results = _results(checkpoint, learner, store, waiting, settings)
            for result in progress.track(results, len(waiting), "samples", kept=True):
                new.results = [{"method": entrant.name, **result}]
                hosts.from_first(lambda: new.merge_into(folder) and None)  # noqa: B023


def _prepared(
    entrant: Entrant, checkpoint: Checkpoint, folder: Path
) -> tuple[dict[str, Any], Checkpoint, Learner | None]:
    """All that decides its results, and its learner if it learns in context."""
    about: dict[str, Any] = {
        "model": checkpoint.name,
        "fingerprint": checkpoint.fingerprint,
        "dtype": checkpoint.model.dtype_name,
        "fusion": None,
    }
    if not entrant.in_context:
        return about, checkpoint, None
    record = checkpoint.record
    if record.is_inferred:
        old = hosts.from_first(
            lambda: is_in(folder) and Comparison.read(folder).methods.get(entrant.name)
        )
        record = record.continuing(folder, old.get("layout", "t5") if old else None)
    checkpoint = replace(checkpoint, record=record)
    fusion = own_method(checkpoint) if record.fusion else "fid"
    learner = make_learners(checkpoint, [fusion])[fusion]
    about |= {"fusion": fusion, "layout": record.layout, "ensemble_rule": record.ensemble_rule}
    return about | method_inputs(checkpoint, fusion, learner), checkpoint, learner


def _results(
    checkpoint: Checkpoint,
    learner: Learner | None,
    store: Store,
    waiting: Sequence[tuple[Member, int]],
    settings: Downstream,
) -> Iterator[dict[str, Any]]:
    model_for, tuner, tuned = models_of(checkpoint, store, hard=True), None, None
    for member, pairs in groupby(waiting, lambda pair: pair[0]):
        # One tuner compiles once for all tasks, unless each has experts of its own.
        if not learner and (model := model_for(member)) is not tuned:
            tuner, tuned = FineTuner(Engine(model), checkpoint.tokenizer, settings.grid[0]), model
        for _, seed in pairs:
            trial = Trial(store, member, seed, settings)
            if isinstance(learner, Fusion):
                yield {"task": member.name, "seed": seed, **trial.in_context(learner)}
            elif tuner:
                yield {"task": member.name, "seed": seed, **trial.fine_tuned(tuner)}
