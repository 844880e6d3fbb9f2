"""A trial of the meta-training step, on random weights, which take as long as any."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from fidicl_jax.bench.rounds import Trial
from fidicl_jax.bench.workload import Workload
from fidicl_jax.data.examples import Episode
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.model import runtime
from fidicl_jax.model.config import T5Config
from fidicl_jax.training.batching import Update
from fidicl_jax.training.config import RunConfig
from fidicl_jax.training.step import State
from fidicl_jax.training.trainer import Trainer

_PADDING_UPDATES = 50


def training_trial(
    run: RunConfig,
    model: T5Config,
    workload: Workload,
    mesh: Mesh,
    dtype: jnp.dtype,
    attention: str,
) -> Trial:
    layout, settings = Layout.named("paper", workload.tokenizer), run.episodes
    memory, cpu = runtime.training_bytes(), jax.default_backend() == "cpu"
    trainer = Trainer(run, model, layout, mesh, dtype, memory, cpu=cpu, attention=attention)
    rng = np.random.default_rng(0)

    def episode() -> Episode:
        places = rng.integers(len(workload.queries), size=settings.shots + settings.queries)
        drawn = [workload.queries[place] for place in places]
        return Episode("", drawn[: settings.shots], drawn[settings.shots :])

    def draw(_: int) -> list[Episode]:
        return [episode() for _ in range(settings.count)]

    def tokens(update: Update) -> int:
        return sum(episode.tokens for episode in update.episodes)

    trainer.choose_shapes(draw)
    updates = [trainer.batcher(draw(step)) for step in range(_PADDING_UPDATES)]
    # It times the update whose padding is the median, so that luck does not decide the result.
    updates.sort(key=lambda update: tokens(update) / update.places)
    update = updates[len(updates) // 2]
    flops = trainer.needed_flops(update)
    states: list[State] = []

    def step() -> dict[str, float]:
        if not states:
            states.append(trainer.step.start(trainer.random_params()))
        began = time.perf_counter()
        states[0], _ = jax.block_until_ready(trainer.step(states[0], update.batches, 0, 1, 1e-5))
        seconds = time.perf_counter() - began
        return {"step_seconds": seconds, "flops_per_second": flops / seconds}

    labels: dict[str, Any] = {
        "fusion": settings.fusion,
        "attention": attention,
        "parameters": trainer.skeleton.size,
        "episodes": settings.count,
        "tokens": tokens(update),
        "dropout_rate": run.model.dropout_rate,
        "optimizer": run.optimizer.name,
        "recomputes": max(trainer.remat_for(b.rows.ids.size) for b in update.batches).name.lower(),
        "padding": 1 - sum(map(tokens, updates)) / sum(update.places for update in updates),
    }
    return Trial(labels, step)
