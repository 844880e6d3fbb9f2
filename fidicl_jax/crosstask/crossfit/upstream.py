"""Upstream learning, as a recipe for the shared loop."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from jax import Array

from fidicl_jax.crosstask.crossfit.meta import MetaLearner
from fidicl_jax.data.examples import Episode
from fidicl_jax.data.few_shot import SEEDS, FewShot
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.fusion.batch import Batch, build_batch
from fidicl_jax.io.checked import Checked, NonNegative, Share, within
from fidicl_jax.io.identity import settings_of
from fidicl_jax.training.batching import Update
from fidicl_jax.training.cost import Work
from fidicl_jax.training.objectives import Metrics, Objective, from_node_losses
from fidicl_jax.training.params import Params
from fidicl_jax.training.recipe import Recipe
from fidicl_jax.training.setup import StepSetup
from fidicl_jax.training.task_losses import SLOT_TOTALS, slot_totals

METHODS = MULTI_TASK, MAML, FIRST_ORDER, REPTILE = "multi-task", "maml", "fo-maml", "reptile"


@dataclass(frozen=True, kw_only=True)
class CrossFit(Checked):
    """How the model learns upstream, from few-shot samples of the partition's training tasks."""

    method: str = MULTI_TASK
    seeds: Sequence[int] = SEEDS  # each gives one few-shot sample of every task
    inner_rate: NonNegative = 3e-5
    inner_steps: Annotated[int, within(1, 64)] = 1
    label_smoothing: Share = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.method not in METHODS:
            raise unknown("upstream method", self.method, METHODS)
        if not self.seeds or not all(0 <= seed < 2**32 for seed in self.seeds):
            raise InputError("CrossFit.seeds is a list of whole numbers from 0")

    @property
    def few_shot(self) -> FewShot:
        return FewShot(self.seeds, self.method in (MULTI_TASK, REPTILE), self.method == MULTI_TASK)

    def shots(self, queries: int) -> int:
        """Returns the number of rows that an episode needs besides its last batch."""
        return queries * {MULTI_TASK: 0, REPTILE: self.inner_steps - 1}.get(self.method, 1)


def summed(update: Update) -> Update:
    """Reweights an update so that its loss is a sum over the tokens, as CrossFit's is."""
    batches = [b._replace(weights=(b.weights > 0).astype(np.float32)) for b in update.batches]
    return update._replace(batches=batches, loss_divisor=sum(e.nodes for e in update.episodes))


class Upstream(Recipe):
    def __init__(self, crossfit: CrossFit) -> None:
        self.crossfit, self.name = crossfit, crossfit.method
        # Second derivatives keep each inner step's forward and backward passes.
        self.copies = 1 + 2 * crossfit.inner_steps if crossfit.method == MAML else 1

    def settings(self) -> dict[str, Any]:
        return settings_of(self.crossfit)

    def objective(self, setup: StepSetup) -> Objective:
        crossfit, count = self.crossfit, setup.run.episodes.count
        if crossfit.method == MAML and setup.kernel:
            raise InputError("MAML needs second derivatives, which only plain attention has")
        if crossfit.method == MULTI_TASK:
            terms = setup.cross_entropy(crossfit.label_smoothing, by_node=True)
            return from_node_losses(terms, count)
        loss = setup.cross_entropy(crossfit.label_smoothing)
        meta = MetaLearner(loss, crossfit.inner_rate, crossfit.inner_steps)
        kinds = {MAML: meta.maml, FIRST_ORDER: meta.first_order, REPTILE: meta.reptile}

        def objective(
            trainable: Params, frozen: Params, batches: Sequence[Batch], key: Array, step: Array
        ) -> tuple[Params, Metrics]:
            grads, metrics = kinds[crossfit.method](trainable, frozen, batches, key, step)
            # The micro-batch is one episode, and its loss is that of its last batch.
            weight, slot = batches[-1].weights.sum(keepdims=True), batches[-1].node_slot[:1]
            totals = slot_totals(metrics["loss"][None], weight, slot, count)
            return grads, metrics | {SLOT_TOTALS: totals}

        return objective

    def shapes(self, setup: StepSetup, sample: Iterable[Sequence[Episode]]) -> list[Any]:
        if self.crossfit.method == MULTI_TASK:
            return super().shapes(setup, sample)
        batcher, episodes = setup.batcher, [_steps(e) for update in sample for e in update]
        alike = ([part for step in steps for part in batcher.parts([step])] for steps in episodes)
        batcher.fit(alike, setup.max_shapes)
        return [(build_batch([], shape),) * len(episodes[0]) for shape in batcher.shapes]

    def pack(self, setup: StepSetup, episodes: Sequence[Episode]) -> Update:
        if self.crossfit.method == MULTI_TASK:
            return summed(setup.batcher(episodes))
        parts = [summed(setup.batcher.alike(_steps(episode))) for episode in episodes]
        return Update(
            [episode for part in parts for episode in part.episodes],
            [
                tuple(b._replace(node_slot=np.full_like(b.node_slot, slot)) for b in part.batches)
                for slot, part in enumerate(parts)
            ],
            sum(part.episodes[-1].nodes for part in parts),
            Work.total(part.needed for part in parts),
        )


def _steps(episode: Episode) -> list[Episode]:
    """Splits an episode's rows into the batches of a meta-learner's steps."""
    rows, size = [*episode.supports, *episode.queries], len(episode.queries)
    return [Episode(episode.task, [], rows[at : at + size]) for at in range(0, len(rows), size)]
