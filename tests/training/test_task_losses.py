"""The logged loss of each task, against an update of that task's episodes alone."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from fidicl_jax.crosstask.crossfit.upstream import CrossFit, Upstream
from fidicl_jax.crosstask.experts.recipe import ExpertTraining
from fidicl_jax.crosstask.experts.settings import Experts
from fidicl_jax.data.episodes import Sampler
from fidicl_jax.data.examples import Example
from fidicl_jax.data.store import Store
from fidicl_jax.model import runtime, sharding
from fidicl_jax.model.config import T5Config
from fidicl_jax.training import feed
from fidicl_jax.training.config import Batching, Model, Optimizer, Training
from fidicl_jax.training.stepping import take_steps
from fidicl_jax.training.stopping import StopRequest
from tests import stores
from tests.training import cases

CONFIG = T5Config(
    vocab_size=32128,
    d_model=8,
    d_ff=8,
    num_heads=2,
    head_size=4,
    encoder_layers=1,
    decoder_layers=1,
)
DATASETS = {"b_first": "b", "b_second": "b", "a_only": "a", "rare_only": "rare"}
SHARES = dict.fromkeys(DATASETS, 1.0) | {"rare_only": 1e-9}


@pytest.fixture(scope="module")
def store(tmp_path_factory, checkpoint):
    """Its targets have unequal lengths, so that the weighting matters."""
    made, rng = (
        Store(tmp_path_factory.mktemp("store"), checkpoint.tokenizer),
        np.random.default_rng(0),
    )
    for name, dataset in DATASETS.items():
        rows = [
            Example(rng.integers(3, 500, rng.integers(9, 26)), (n + 3,) * rng.integers(1, 6), row=n)
            for n in range(20)
        ]
        stores.add_task(made, name, {"train": rows}, dataset=dataset)
    return made


@pytest.mark.parametrize(
    ("kind", "fusion", "loss_group", "devices"),
    [
        ("plain", "fid", 1, 2),
        ("hooked", "fid-compressed", None, 2),  # an odd count leaves a spare place
        ("reptile", "zero-shot", None, 1),
        ("experts", "zero-shot", None, 1),
    ],
)
def test_a_tasks_loss_is_that_of_its_episodes_alone(
    checkpoint, store, monkeypatch, kind, fusion, loss_group, devices
):
    monkeypatch.setattr(runtime, "matmul_ceiling", lambda _: SimpleNamespace(best=1.0))
    settings = cases.settings(fusion, count=7, loss_group=loss_group)
    sampler = Sampler(store, SHARES, shots=settings.shots, queries=settings.queries, seed=3)
    recipes = {
        "reptile": Upstream(CrossFit(method="reptile")),
        "experts": ExpertTraining(
            Experts(count=2, selection="equal"), CrossFit(), store, sampler.tasks
        ),
    }
    trainer = cases.trainer_for(
        checkpoint.tokenizer,
        CONFIG,
        settings,
        sharding.make_mesh(jax.devices()[:devices]),
        recipe=recipes.get(kind),
        # With little to differentiate, the step compiles sooner.
        model=Model(shape=CONFIG, dropout_rate=0.0, frozen=["embedding", "encoder", "decoder"]),
        batching=Batching(tokens_per_device=1),
        optimizer=Optimizer(learning_rate=0),
        training=Training(steps=1),
    )
    state = trainer.step.start(trainer.recipe.init_params(trainer, trainer.random_params()))
    ((_, line, state),) = take_steps(
        trainer, state, feed.updates(trainer, sampler, 0), 0, StopRequest()
    )

    episodes, expected = feed.draw(sampler, settings.count, 0), {}
    assert {episode.task for episode in episodes} == DATASETS.keys() - {"rare_only"}
    for dataset in ("a", "b"):
        alone = trainer.pack([episode for episode in episodes if DATASETS[episode.task] == dataset])
        state, metrics = trainer.step(state, alone.batches, 0, 1, 0.0)
        expected[dataset] = float(metrics["loss"]) / alone.loss_divisor
    assert line["micro_batches"] > 1 and abs(expected["a"] - expected["b"]) > 1e-2
    assert line["tasks"] == pytest.approx(expected, abs=1e-4)
