"""Runs every model on every few-shot sample of CrossFit's held-out tasks, into a result folder."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, cast

from fidicl_jax.config.experiment import Experiment
from fidicl_jax.crosstask.crossfit.downstream import Downstream, HeldOutSample
from fidicl_jax.crosstask.crossfit.partition import Member
from fidicl_jax.crosstask.experts.settings import EQUAL
from fidicl_jax.crosstask.experts.trained import models_of
from fidicl_jax.data.store import Store
from fidicl_jax.errors import InputError, warn
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.scorer import Fusion
from fidicl_jax.io import hosts, lock, progress
from fidicl_jax.io.identity import data_hash, fields_of
from fidicl_jax.learners.finetuning import FineTuner
from fidicl_jax.learners.registry import make_learner, resolve_auto
from fidicl_jax.model import runtime
from fidicl_jax.model.checkpoint import Checkpoint, load_tokenizer
from fidicl_jax.model.files import locate
from fidicl_jax.model.loading import open_model
from fidicl_jax.model.record import Record
from fidicl_jax.model.tokenizer import Tokenizer
from fidicl_jax.results.gains import DIRECT, Comparison, is_in
from fidicl_jax.results.summary import listed


class Entrant(NamedTuple):
    """A model to compare with direct fine-tuning, and its name in the results."""

    name: str
    model: str
    in_context: bool = False  # whether it gets each sample as shots, in place of fine-tuning


def compare(
    config: Experiment, output: Path, entrants: Sequence[Entrant] = (), part: str = "test"
) -> None:
    """Fine-tunes `Model.pretrained` on each held-out sample, and scores each entrant beside it.

    A repeated call resumes. Every process calls it alike, and the first alone writes.

    Args:
        config: the partition, `CrossFit.seeds`, `Downstream`, the data and the devices.
        output: the result folder.
        entrants: the other models, such as the exports of upstream runs.
        part: the partition's held-out tasks to use, "dev" or "test".

    Raises:
        InputError: the models do not go together, or `output` is in use or holds another run.
    """
    data, partition, training = config.data, config.partition, config.training
    runtime.check_dtype(training.dtype, training=True)
    if not config.model.pretrained:
        raise InputError("name the model to fine-tune directly with --model")
    entrants = [Entrant(DIRECT, config.model.pretrained), *entrants]
    tokenizer, settings = _check(config, entrants), fields_of(config.downstream) | {"part": part}
    with lock.holding(output), runtime.compile_cache():
        names, skip = partition.to_build([part]), training.skip_absent
        store = data.open_store(tokenizer, names, build=data.can_build(), skip_absent=skip)
        members = partition.members(store, part)
        if left_out := [*partition.missing(part), *partition.absent(store, part)]:
            warn(f"going on without {listed(left_out)}")
        tasks = {m.name: {"metric": m.metric, "data": data_hash(m.task)} for m in members}
        samples = [(member, seed) for member in members for seed in config.crossfit.seeds]
        for name, model, in_context in entrants:
            checkpoint = open_model(model, training.dtype, config.hardware, whole=True)
            identity, learner = _identity(name, checkpoint, output, in_context=in_context)
            new = Comparison(settings, {name: identity}, tasks, left_out)
            done = hosts.from_first(lambda: new.merge_into(output).done(name))  # noqa: B023
            waiting = [(m, seed) for m, seed in samples if [m.name, seed] not in done]
            results = _results(checkpoint, learner, store, waiting, config.downstream)
            for result in progress.track(results, len(waiting), "samples", kept=True):
                new.results = [{"method": name, **result}]
                hosts.from_first(lambda: new.merge_into(output) and None)  # noqa: B023


def _check(config: Experiment, entrants: Sequence[Entrant]) -> Tokenizer:
    """Refuses models that cannot be compared, before reading weights. Returns their tokenizer."""
    if len({entrant.name for entrant in entrants}) < len(entrants):
        raise InputError(f"each model needs a name of its own, other than {DIRECT}")
    tokenizer = load_tokenizer(entrants[0].model)
    for _, model, in_context in entrants:
        if load_tokenizer(model).fingerprint != tokenizer.fingerprint:
            raise InputError(f"{model} has another tokenizer than {entrants[0].model}")
        record = Record.from_files(locate(model))
        if in_context:
            config.data.find_methods([record.fusion])
        if (record.system or {}).get("settings", {}).get("selection") == EQUAL:
            raise InputError(f"{model} weighs its experts equally, so it has no route to fine-tune")
    return tokenizer


def _identity(
    name: str, checkpoint: Checkpoint, output: Path, *, in_context: bool
) -> tuple[dict[str, Any], Fusion | None]:
    """Returns all that decides an entrant's results, and its learner if it learns in context."""
    record, dtype = checkpoint.record, checkpoint.model.dtype_name
    identity = {"model": checkpoint.name, "fingerprint": checkpoint.fingerprint, "dtype": dtype}
    if not in_context:
        return identity | {"fusion": None}, None
    if record.is_inferred:  # then a folder keeps the layout that it began in
        old = hosts.from_first(lambda: is_in(output) and Comparison.read(output).methods.get(name))
        record = record.continuing(output, old.get("layout", "t5") if old else None)
    fusion = resolve_auto(checkpoint, fallback="fid").name
    learner = make_learner(fusion, checkpoint := replace(checkpoint, record=record))
    identity |= {"fusion": fusion, "layout": record.layout, "ensemble_rule": record.ensemble_rule}
    return identity | learner.identity(checkpoint), cast(Fusion, learner)


def _results(
    checkpoint: Checkpoint,
    learner: Fusion | None,
    store: Store,
    samples: Sequence[tuple[Member, int]],
    settings: Downstream,
) -> Iterator[dict[str, Any]]:
    model_for, tuned = models_of(checkpoint, store, hard=True), None
    for member, pairs in groupby(samples, lambda pair: pair[0]):
        # One tuner compiles once for all tasks, unless each has experts of its own.
        if not learner and (model := model_for(member)) is not tuned:
            engine, tuned = Engine(model, attention=checkpoint.attention), model
            tuner = FineTuner(engine, checkpoint.tokenizer, settings.grid[0])
        for _, seed in pairs:
            sample = HeldOutSample(store, member, seed, settings)
            scores = sample.in_context(learner) if learner else sample.fine_tuned(tuner)
            yield {"task": member.name, "seed": seed, **scores}
