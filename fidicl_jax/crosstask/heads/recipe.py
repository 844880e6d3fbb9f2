"""Trains the encoder and its heads. Each episode is a batch of one task."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import jax
import numpy as np
from jax import Array

from fidicl_jax.crosstask.heads.batch import HeadBatch, HeadBatcher, outputs, total_loss
from fidicl_jax.crosstask.heads.tasks import Head, HeadTable
from fidicl_jax.crosstask.heads.trained import NAME
from fidicl_jax.data.examples import Episode
from fidicl_jax.data.store import Store, StoredTask
from fidicl_jax.fusion.batch import LaidOut
from fidicl_jax.fusion.methods import Method
from fidicl_jax.io.checked import Checked, NonNegative, Share, within
from fidicl_jax.io.identity import settings_of
from fidicl_jax.model import sharding
from fidicl_jax.model.config import T5Config
from fidicl_jax.training.batching import Update
from fidicl_jax.training.cost import Work
from fidicl_jax.training.objectives import Objective, from_loss
from fidicl_jax.training.params import METHOD_PREFIX, Params, Skeleton, method_params_of
from fidicl_jax.training.recipe import Recipe, System
from fidicl_jax.training.setup import StepSetup


@dataclass(frozen=True, kw_only=True)
class Heads(Checked):
    """A multi-task encoder's settings. `length` is the most tokens in an input."""

    length: Annotated[int, within(8, 1024)] = 256
    task_dropout: Share = 0.1
    rate: NonNegative = 1e-2  # of the heads and the task embeddings, which start at zero


class HeadTraining(Recipe):
    name = NAME

    def __init__(self, heads: Heads, store: Store, tasks: Sequence[StoredTask]) -> None:
        self._heads, self._tokenizer = heads, store.tokenizer
        self.table = HeadTable([Head.of(store, t) for t in {t.name: t for t in tasks}.values()])

    def settings(self) -> dict[str, Any]:
        return settings_of(self._heads)

    def skeleton(self, config: T5Config, method: Method) -> Skeleton:
        return Skeleton(config, method, extra_param_shapes=self.table.shapes(config.d_model))

    def effective_shape(self, config: T5Config) -> T5Config:
        return replace(config, decoder_layers=0)

    def rates(self, skeleton: Skeleton) -> dict[str, float]:
        """Freezes the decoder, which is kept only so that the export is a whole T5."""
        unused = {name: 0.0 for name in skeleton.axes if name.startswith(("decoder", "head"))}
        return unused | {
            METHOD_PREFIX + name: self._heads.rate for name in skeleton.extra_param_shapes
        }

    def init_params(self, setup: StepSetup, params: Params) -> Params:
        shapes = setup.skeleton.extra_param_shapes
        return params | setup.replicated({n: np.zeros(s, np.float32) for n, s in shapes.items()})

    def objective(self, setup: StepSetup) -> Objective:
        def loss(params: Params, batch: HeadBatch, key: Array, _: Array) -> Array:
            model = setup.skeleton.model(setup.skeleton.cast(params, setup.dtype))
            options = {"remat": setup.remat_for(batch.rows.ids.size), **setup.encoder_options}
            return total_loss(
                batch, outputs(model, method_params_of(params), batch, key, **options)
            )

        return from_loss(loss)

    def shapes(self, setup: StepSetup, sample: Iterable[Sequence[Episode]]) -> list[Any]:
        """Returns a batch of each shape in the sample. A rare task's shape may compile later."""
        updates = (self.pack(setup, episodes) for episodes in sample if setup.compiles_ahead)
        batches = (batch for update in updates for batch in update.batches)
        return [*{tuple(map(np.shape, jax.tree.leaves(b))): b for b in batches}.values()]

    def pack(self, setup: StepSetup, episodes: Sequence[Episode]) -> Update:
        shards, few = sharding.batch_shards(setup.mesh), setup.compiles_ahead
        build = HeadBatcher(self.table, self._tokenizer, self._heads.length, shards, few)
        laid, batches = [], []
        for episode in episodes:
            # The rows seed this, so that a batch depends on its episode alone.
            rng = np.random.default_rng([zlib.crc32(q.input.tobytes()) for q in episode.queries])
            kept = rng.random(len(episode.queries)) >= self._heads.task_dropout
            batch, segments, _ = build(episode.task, episode.queries, kept)
            laid.append(LaidOut([segments], [], []))
            weights = batch.gold / max(1, batch.gold.sum()) / len(episodes)
            batches.append(batch._replace(gold=weights))
        return Update(laid, batches, 1, Work.of(laid))

    def system(self, setup: StepSetup) -> System:
        heads = [head.record() for head in self.table.heads.values()]
        return {"name": NAME, "length": self._heads.length, "heads": heads}
