"""Finds each task's route through a mixture of experts, and scores or exports it."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fidicl_jax.config.experiment import Experiment
from fidicl_jax.crosstask.crossfit.partition import Partition, registered
from fidicl_jax.crosstask.crossfit.scoring import AnswerValidator
from fidicl_jax.crosstask.experts.trained import TrainedExperts
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.io.outputs import claimed
from fidicl_jax.model import runtime
from fidicl_jax.model.checkpoint import export_checkpoint
from fidicl_jax.model.loading import open_model

log = logging.getLogger(__name__)


class TaskRoutes(NamedTuple):
    layers: list[str]
    shares: dict[str, list[list[float]]]  # by task, layer and expert
    scores: list[tuple[str, str, float]]  # each task, its metric and its score


@runtime.compile_cache()
def route_tasks(
    config: Experiment,
    model: str,
    tasks: Sequence[str] | None = None,
    *,
    disable: Sequence[str] = (),
    score: bool = False,
    limit: int | None = None,
    output: Path | None = None,
    dtype: str | None = None,
) -> TaskRoutes:
    """Returns each task's shares of the experts, with its score if that is asked for.

    Args:
        config: the data, `Partition.metrics`, and `Downstream`'s settings for generation.
        model: the export of a mixture of experts.
        tasks: registered tasks, seen in training or not. The default is those that were.
        disable: experts that no route may take, such as "encoder.3.1".
        score: whether to generate answers to each task's validation rows, or to `limit` of them.
        output: a folder for the plain T5 that one task's experts make.
        dtype: "auto", "float32" or "bfloat16". The default is "auto", but float32 for an export.

    Raises:
        InputError: the model has no experts, a name is unknown, or `output` is in use.
    """
    if dtype == runtime.INT8:
        raise InputError("experts do not run in int8; export a task's T5 with --output, which does")
    if unregistered := [name for name in tasks or () if not registered(name)]:
        raise InputError(f"CrossFit's {unregistered[0]} has no registered task")
    with claimed(output, inputs=[model]):
        checkpoint = open_model(model, dtype or ("float32" if output else "auto"), whole=True)
        experts, tokenizer = TrainedExperts(checkpoint, disable), checkpoint.tokenizer
        router, hard, scores = experts.router, bool(output), []
        names = [registered(name) or name for name in tasks or router.tasks]
        if score or set(names) - set(router.tasks):
            data, skip = config.data, config.training.skip_absent
            store = data.open_store(tokenizer, names, build=data.can_build(), skip_absent=skip)
            partition = Partition(test=tasks or names, metrics=config.partition.metrics)
            members = partition.members(store, "test")
            shares = {m.name: experts.shares(m.task, store, hard=hard) for m in members}
        else:
            shares = {name: router.shares(name, hard=hard) for name in names}
        if output and len(shares) != 1:
            raise InputError("--output exports one task's experts; name it with --tasks")
        if score:
            layout = Layout.named(checkpoint.record.layout, tokenizer)
            layout, search = replace(layout, zero_shot_input=512), config.downstream.search
            validator = AnswerValidator(store, members, layout, limit, search)
            for member in members:
                routed = replace(checkpoint, model=experts.model(shares[member.name]))
                scores.append((member.name, member.metric, validator.score(routed, member)))
        if output:
            plain = replace(checkpoint, model=experts.model(*shares.values()), method_params={})
            export_checkpoint(replace(plain, record=replace(plain.record, system=None)), output)
            log.info("Wrote %s.", output)
    return TaskRoutes(router.layers, {name: x.tolist() for name, x in shares.items()}, scores)
