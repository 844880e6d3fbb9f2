"""What must not change a score."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx

from fidicl_jax.data.examples import Episode
from fidicl_jax.fusion import core
from fidicl_jax.fusion.batch import batch_log_probs, batch_loss, build_batch
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.methods import METHODS
from fidicl_jax.model.t5 import T5
from tests.fusion.cases import QUERIES, SHOTS, assert_close, engine_for, examples, score

every_method = pytest.mark.parametrize("method", METHODS)


@every_method
def test_batch_size(checkpoint, method):
    # So small a budget also gives each pass a window, and splits the choices.
    one_at_a_time = engine_for(checkpoint, batch_bytes=1)
    assert_close(score(checkpoint, method, engine=one_at_a_time), score(checkpoint, method))


@every_method
def test_padding_and_query_order(checkpoint, method):
    long = ("padding " * 200, ["one " * 20, "two"])
    mixed = score(checkpoint, method, queries=[long, *QUERIES[::-1]])
    assert_close(mixed[:0:-1], score(checkpoint, method))


@every_method
def test_device_count(checkpoint, method):
    assert len(jax.devices()) == 4
    sharded = score(checkpoint, method, engine=engine_for(checkpoint, devices=4))
    assert_close(sharded, score(checkpoint, method))


@every_method
def test_shot_order_matters_to_concat_alone(checkpoint, method):
    forward, backward = score(checkpoint, method), score(checkpoint, method, SHOTS[::-1])
    gap = np.abs(np.concatenate(forward) - np.concatenate(backward)).max()
    assert (gap > 1e-4) == (method == "concat")


def test_many_choices_score_as_they_do_apart(checkpoint):
    choices = [f"item {n} of {n % 7}" for n in range(150)]
    together = score(checkpoint, "fid", queries=[("Which?", choices)])
    apart = score(checkpoint, "fid", queries=[("Which?", [choice]) for choice in choices])
    assert_close(together, [np.concatenate(apart)])


def episodes_of(checkpoint, method, shot_sets):
    episodes = [Episode("task", *examples(checkpoint.tokenizer, *both)) for both in shot_sets]
    return build_batch(episodes, METHODS[method], Layout.named("paper", checkpoint.tokenizer))


@every_method
def test_uncached_batch_agrees_with_the_cache(checkpoint, method):
    one = METHODS[method].pass_per_shot
    sets = [(SHOTS[:1] if one else SHOTS, QUERIES), (SHOTS[1:2], QUERIES[1:])]
    batch = episodes_of(checkpoint, method, sets)
    log_probs = jax.jit(batch_log_probs)(checkpoint.model, batch)
    sums = np.where(batch.weights > 0, log_probs, 0).sum(-1)
    cached = [[row[0] for row in score(checkpoint, method, *both)] for both in sets]
    assert_close([sums[0], sums[1, :2]], cached)
    assert batch.weights.sum() == pytest.approx(1)


def test_gradients_reach_the_shots(checkpoint):
    batch = episodes_of(checkpoint, "fid", [(SHOTS, QUERIES)])
    loss, model = jax.jit(batch_loss), checkpoint.model
    gradient = jax.jit(jax.grad(batch_loss))(model, batch)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))

    (only_in_a_shot,) = checkpoint.tokenizer.encode("soup")
    row = gradient.embedding[only_in_a_shot]
    step = 0.1 * row / np.linalg.norm(row)

    def moved(by):
        other = nnx.clone(model)
        other.embedding[...] = model.embedding[...].at[only_in_a_shot].add(by)
        return loss(other, batch)

    assert (moved(step) - moved(-step)) / 2 == pytest.approx(float(row @ step), rel=0.02)


def test_shot_bias_can_hide_a_shot(checkpoint):
    model = checkpoint.model

    def hidden(shots, shot_bias):
        batch = episodes_of(checkpoint, "fid", [(shots, QUERIES[:1])])
        states, queries = (
            core.encode(model, batch.rows),
            jax.tree.map(lambda x: x[0], batch.queries),
        )
        support = core.gather(states, batch.support_tokens[0])
        memory = core.project(model, support, batch.support_shot[0])
        own = core.gather(states, queries.tokens)
        return core.decode(model, memory, own, queries.tokens >= 0, queries.nodes, shot_bias)

    masked = hidden(SHOTS, np.array([[0, -1e9, 0]], np.float32))
    np.testing.assert_allclose(masked, hidden(SHOTS[::2], None), atol=1e-4)


def test_the_program_does_not_grow_with_depth(checkpoint):
    batch = episodes_of(checkpoint, "fid", [(SHOTS, QUERIES)])

    def lines(depth):
        config = replace(checkpoint.model.config, encoder_layers=depth, decoder_layers=depth)
        model = nnx.eval_shape(lambda: T5(config, nnx.Rngs(0)))
        return jax.jit(batch_loss).lower(model, batch).as_text().count("\n")

    assert lines(24) == lines(2)
