"""An update does not depend on how it is cut up, or on where it runs."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx

from fidicl_jax.errors import InputError
from fidicl_jax.model import sharding
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.dropout import Dropout
from fidicl_jax.model.t5 import T5
from fidicl_jax.training.config import Batching, Model, Optimizer
from tests.training import cases

CONFIG = T5Config(
    vocab_size=32128,
    d_model=16,
    d_ff=24,
    num_heads=4,
    head_size=4,
    encoder_layers=2,
    decoder_layers=1,
)
SETTINGS = cases.settings()
# Adam's first update is only the gradient's signs, so the moments are compared too.
TOLERANCE = {"atol": 2e-6, "rtol": 1e-4}


@pytest.fixture(scope="module")
def update(checkpoint):
    model = T5(CONFIG, nnx.Rngs(0))

    def run(mesh=None, settings=SETTINGS, **options):
        trainer = cases.trainer_for(checkpoint.tokenizer, CONFIG, settings, mesh, **options)
        batches = trainer.batcher(cases.episodes(settings)).batches
        state, metrics = trainer.step(cases.start(trainer, model), batches, 0, 1, 1e-5)
        return state, metrics, len(batches)

    return run


@pytest.fixture(scope="module")
def with_dropout(update):
    return update(dropout=0.1)


def assert_same(first, second):
    for one, other in zip(*(jax.tree.leaves(x[:2]) for x in (first, second)), strict=True):
        np.testing.assert_allclose(one, other, **TOLERANCE)


def test_accumulation_and_dropout(update, with_dropout):
    # Whole rows and targets, so that only one episode fits a micro-batch.
    apart = Batching(tokens_per_device=1, row_sizes=1, node_sizes=1)
    whole, parts = update(), update(batching=apart)
    assert (whole[2], parts[2]) == (1, 4)
    assert_same(whole, parts)
    assert abs(whole[1]["loss"] - with_dropout[1]["loss"]) > 1e-3
    assert_same(with_dropout, update(dropout=0.1, batching=replace(apart, remat=True)))


@pytest.mark.parametrize(("fsdp", "tensor"), [(1, 1), (4, 1), (1, 4), (2, 2)])
def test_meshes(update, with_dropout, fsdp, tensor):
    sharded = update(sharding.make_mesh(fsdp=fsdp, tensor=tensor), dropout=0.1)
    assert_same(with_dropout, sharded)
    state = sharded[0]
    for array in (state.trainable["head"], state.moments[1].nu["encoder/layers/feed_forward/wo"]):
        assert array.addressable_shards[0].data.size == array.size // (fsdp * tensor)


def test_bfloat16_keeps_float32_weights_and_frozen_ones_stay(update, with_dropout):
    model = Model(shape=CONFIG, frozen=["embedding", "encoder"])
    state, metrics, _ = update(dtype="bfloat16", model=model, optimizer=Optimizer(name="adafactor"))
    assert {leaf.dtype for leaf in state.trainable.values()} == {np.dtype("float32")}
    assert 0 < abs(metrics["loss"] - with_dropout[1]["loss"]) < 0.05
    assert {name.split("/")[0] for name in state.trainable} == {"decoder", "head"}
    np.testing.assert_array_equal(state.frozen["embedding"], T5(CONFIG, nnx.Rngs(0)).embedding[...])


def test_random_weights_are_made_sharded_and_alike_on_any_mesh(checkpoint):
    one, four = (
        cases.trainer_for(checkpoint.tokenizer, CONFIG, SETTINGS, mesh).random_params()["head"]
        for mesh in (None, sharding.make_mesh(fsdp=2, tensor=2))
    )
    np.testing.assert_array_equal(one, four)
    assert four.addressable_shards[0].data.shape == (8, 16064)


def test_a_mesh_that_does_not_divide_the_model_is_refused(checkpoint):
    with pytest.raises(InputError, match=r"num_heads of 3; on these devices tensor can be 1$"):
        sharding.check_divides(checkpoint.model.config, sharding.make_mesh(tensor=2))
    with pytest.raises(InputError, match="must divide that count"):
        sharding.make_mesh(fsdp=3)


def test_dropout_masks_are_fair_and_independent():
    def mask(key, site):
        dropout = Dropout.of(0.25, jax.random.key(key), np.arange(400)).at(site)
        return np.asarray(dropout(np.ones((400, 400), np.float32)))

    first = mask(0, 0)
    assert set(first.ravel()) == {0, np.float32(1 / 0.75)}
    assert first.mean() == pytest.approx(1, abs=0.01)
    for other in (mask(1, 0), mask(0, 1), np.roll(first, 1, 0), np.roll(first, 1, 1), first.T):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.012
