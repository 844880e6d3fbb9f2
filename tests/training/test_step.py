"""An update does not depend on how it is cut up, or on where it runs."""

import math
from dataclasses import replace

import jax
import jax.extend
import numpy as np
import pytest
from flax import nnx

from fidicl_jax.data.examples import Episode, Example
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.loss import batch_loss
from fidicl_jax.model import sharding
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.dropout import Dropout
from fidicl_jax.model.t5 import T5
from fidicl_jax.training.config import Batching, Model, Optimizer
from fidicl_jax.training.cost import Work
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

    def run(mesh=None, settings=SETTINGS, fitted=False, **options):
        trainer = cases.trainer_for(checkpoint.tokenizer, CONFIG, settings, mesh, **options)
        if fitted:
            trainer.choose_shapes(lambda step: cases.episodes(settings, step))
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

    apart = Batching(tokens_per_device=1, row_sizes=1, node_sizes=1)
    whole, parts = update(), update(batching=apart)
    assert whole[2] == 1 < parts[2]
    assert_same(whole, parts)
    assert abs(whole[1]["loss"] - with_dropout[1]["loss"]) > 1e-3
    assert_same(with_dropout, update(dropout=0.1, batching=replace(apart, remat=True)))


@pytest.mark.parametrize(("fsdp", "tensor"), [(1, 1), (4, 1), (1, 4), (2, 2)])
def test_meshes(update, with_dropout, fsdp, tensor):
    sharded = update(sharding.make_mesh(fsdp=fsdp, tensor=tensor), dropout=0.1, fitted=tensor == 1)
    assert_same(with_dropout, sharded)
    state = sharded[0]
    for array in (state.trainable["head"], state.opt_state[1].nu["encoder/layers/feed_forward/wo"]):
        assert array.addressable_shards[0].data.size == array.size // (fsdp * tensor)


def test_nothing_compiles_once_the_shapes_are_ready(checkpoint, caplog):
    settings = cases.settings(max_input=None, max_target=None, count=6)
    mesh, batching = sharding.make_mesh(fsdp=2), Batching(tokens_per_device=1, shapes=2)
    trainer = cases.trainer_for(checkpoint.tokenizer, CONFIG, settings, mesh, batching=batching)
    blanks = trainer.choose_shapes(lambda step: cases.episodes(settings, step))
    state = cases.start(trainer, T5(CONFIG, nnx.Rngs(0)))
    longest = [Example(np.ones(300, np.int32), (5,) * 70)] * 3
    updates = [cases.episodes(settings, 1000), [Episode("", longest, longest[:2])] * 2]
    with jax.log_compiles():
        assert len(list(trainer.step.compile(blanks))) == 3
        assert "Compiling" in caplog.text
        caplog.clear()
        for step, update in enumerate(map(trainer.pack, updates)):
            state, metrics = trainer.step(state, update.batches, 0, step, 1e-5)
    assert len(update.batches) == 2 and np.isfinite(metrics["loss"])
    assert "Compiling" not in caplog.text


def products(jaxpr):
    """The FLOPs of a program's matrix products."""
    total = 0
    for step in jaxpr.eqns:
        if step.primitive.name == "dot_general":
            (summed, _), _ = step.params["dimension_numbers"]
            sizes = [step.invars[0].aval.shape[axis] for axis in summed]
            total += 2 * step.outvars[0].aval.size * math.prod(sizes)
        inner = sum(map(products, jax.extend.core.jaxprs_in_params(step.params)))
        total += inner * step.params.get("length", 1)
    return total


def test_executed_flops_are_those_of_the_program(checkpoint):
    config = replace(CONFIG, d_model=256, d_ff=512, head_size=64, vocab_size=512, decoder_layers=2)
    settings = cases.settings(shots=8, queries=8)
    trainer = cases.trainer_for(checkpoint.tokenizer, config, settings, sharding.make_mesh())
    trainer.choose_shapes(lambda step: cases.episodes(settings, step))
    update = trainer.pack(cases.episodes(settings))
    forward = jax.make_jaxpr(batch_loss)(trainer.skeleton.abstract, update.batches[0])
    executed = trainer.flops(Work.executed(update.shapes[0]))
    assert 3 * products(forward.jaxpr) == pytest.approx(executed, rel=0.005)
    assert executed > trainer.needed_flops(update)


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
