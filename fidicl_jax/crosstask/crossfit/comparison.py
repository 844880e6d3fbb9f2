"""Runs every method on every sample of the held-out tasks, into a folder that can be resumed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from fidicl_jax import hosts
from fidicl_jax.crosstask.crossfit.downstream import Downstream, Trial
from fidicl_jax.crosstask.crossfit.partition import Member
from fidicl_jax.crosstask.experts.trained import models_of
from fidicl_jax.data.store import Store
from fidicl_jax.evaluation.evaluate import data_hash, make_learners
from fidicl_jax.evaluation.gains import Comparison
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.learner import Fusion
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.predict.settings import own_method
from fidicl_jax.training.finetuning import FineTuner

Track = Callable[[Iterator[Any], int], Iterable[Any]]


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
    track: Track,
) -> None:
    """Every process calls this alike. The first alone uses `folder`."""
    tasks = {one.name: {"metric": one.metric, "data": data_hash(one.task)} for one in members}
    for entrant in entrants:
        checkpoint = load(entrant.model)
        fusion = None
        if entrant.in_context:
            fusion = own_method(checkpoint) if checkpoint.record.fusion else "fid"
        about = {
            "model": checkpoint.name,
            "fingerprint": checkpoint.fingerprint,
            "dtype": checkpoint.model.dtype_name,
            "fusion": fusion,
        }
        new = Comparison(
            asdict(settings) | {"part": part}, {entrant.name: about}, tasks, list(left_out)
        )
        done = hosts.from_first(lambda: new.merge_into(folder).done(entrant.name))  # noqa: B023
        waiting = [(one, seed) for one in members for seed in seeds if [one.name, seed] not in done]
        results = _results(checkpoint, fusion, store, waiting, settings)
        for result in track(results, len(waiting)):
            new.results = [{"method": entrant.name, **result}]
            hosts.from_first(lambda: new.merge_into(folder) and None)  # noqa: B023


def _results(
    checkpoint: Checkpoint,
    fusion: str | None,
    store: Store,
    waiting: Sequence[tuple[Member, int]],
    settings: Downstream,
) -> Iterator[dict[str, Any]]:
    model_for, tuner, tuned = models_of(checkpoint, store, hard=True), None, None
    learner = fusion and make_learners(checkpoint, [fusion])[fusion]
    for member, pairs in groupby(waiting, lambda pair: pair[0]):
        # One tuner compiles once for all tasks, unless each has experts of its own.
        if not fusion and (model := model_for(member)) is not tuned:
            tuner, tuned = FineTuner(Engine(model), checkpoint.tokenizer, settings.grid[0]), model
        for _, seed in pairs:
            trial = Trial(store, member, seed, settings)
            if isinstance(learner, Fusion):
                yield {"task": member.name, "seed": seed, **trial.in_context(learner)}
            elif tuner:
                yield {"task": member.name, "seed": seed, **trial.fine_tuned(tuner)}
