"""What must not change a score."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx

from fidicl_jax.data.examples import Episode
from fidicl_jax.fusion import core
from fidicl_jax.fusion.batch import Shape, build_batch, lay_out
from fidicl_jax.fusion.layout import Arrangement, Layout
from fidicl_jax.fusion.loss import batch_log_probs, batch_loss
from fidicl_jax.fusion.methods import METHODS
from fidicl_jax.fusion.trie import build_tries
from fidicl_jax.model.t5 import T5
from tests.fusion.cases import PAPERS, QUERIES, SHOTS, assert_close, engine_for, examples, score

every_method = pytest.mark.parametrize("method", [*PAPERS, "fid-matched"])
# Between them, these take every path through the planner. Each new shape is slow to compile.
every_path = pytest.mark.parametrize(
    "method", ["ensemble", "fid-pairwise", "fid-ensemble", "fid-matched"]
)


@every_path
def test_batch_size(checkpoint, method):
    # So small a budget also gives each pass a window, and splits the choices.
    one_at_a_time = engine_for(checkpoint, batch_bytes=1)
    assert_close(score(checkpoint, method, engine=one_at_a_time), score(checkpoint, method))


@every_path
def test_padding_and_query_order(checkpoint, method):
    long = ("padding " * 200, ["one " * 20, "two"])
    mixed = score(checkpoint, method, queries=[long, *QUERIES[::-1]])
    assert_close(mixed[:0:-1], score(checkpoint, method))


@every_path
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
    laid = lay_out(episodes, METHODS[method], Layout.named("paper", checkpoint.tokenizer))
    return build_batch(laid, Shape(rows=4, length=160, nodes=20))


@pytest.mark.parametrize("method", PAPERS)
def test_uncached_batch_agrees_with_the_cache(checkpoint, method):
    one = METHODS[method].pass_per_shot
    sets = [(SHOTS[:1] if one else SHOTS, QUERIES), (SHOTS[1:2], QUERIES[1:])]
    batch = episodes_of(checkpoint, method, sets)
    log_probs = jax.jit(batch_log_probs)(checkpoint.model, batch)
    sums = np.add.reduceat(log_probs, np.flatnonzero(batch.nodes.depth == 0))
    cached = [[row[0] for row in score(checkpoint, method, *both)] for both in sets]
    assert_close([sums[:3], sums[3:5]], cached)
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
    def hidden(shots, shot_bias):
        engine, layout = engine_for(checkpoint), Layout.named("paper", checkpoint.tokenizer)
        supports, (query,) = examples(checkpoint.tokenizer, shots, QUERIES[:1])
        arrangement = Arrangement(METHODS["fid"], layout, supports)
        (memory,), (one,) = engine.cache(arrangement, {}), arrangement.passes(query, [(7, 8)])
        encoded = engine.encode([one.segments])
        own = core.gather(encoded.states, encoded.indices[0][None])
        nodes = jax.tree.map(lambda x: x[None], build_tries(one.answers, 8)[0].nodes)
        return core.decode(
            engine.inference_model, memory, own, np.ones(own.shape[:2], bool), nodes, shot_bias
        )

    masked = hidden(SHOTS, np.array([[0, -1e9, 0]], np.float32))
    np.testing.assert_allclose(masked, hidden(SHOTS[::2], None), atol=1e-4)


def test_the_program_does_not_grow_with_depth(checkpoint):
    batch = episodes_of(checkpoint, "fid", [(SHOTS, QUERIES)])

    def lines(depth):
        config = replace(checkpoint.model.config, encoder_layers=depth, decoder_layers=depth)
        model = nnx.eval_shape(lambda: T5(config, nnx.Rngs(0)))
        return jax.jit(batch_loss).lower(model, batch).as_text().count("\n")

    assert lines(24) == lines(2)
