import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fidicl_jax.crosstask.crossfit.meta import MetaLearner
from fidicl_jax.fusion.batch import Shape, build_batch, lay_out
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.loss import batch_log_probs
from fidicl_jax.fusion.methods import ZERO_SHOT
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.sharding import make_mesh
from fidicl_jax.training import objectives
from fidicl_jax.training.params import Skeleton
from tests.training import cases

KEY = jax.random.key(0)
SKELETON = Skeleton(
    T5Config(
        vocab_size=512,
        d_model=16,
        d_ff=16,
        num_heads=2,
        head_size=4,
        encoder_layers=1,
        decoder_layers=1,
    )
)


@pytest.fixture(scope="module")
def small(checkpoint):
    episodes = cases.episodes(cases.settings("zero-shot", count=2))
    laid = lay_out(episodes, ZERO_SHOT, Layout.named("t5", checkpoint.tokenizer), 1)
    params = SKELETON.random(0, make_mesh(jax.devices()[:1]))
    return params, jax.device_put(
        [build_batch([one], Shape(2, 32, 24)) for one in laid], jax.devices()[0]
    )


def squares(params, target, *_):
    return ((params["x"] - target) ** 2).sum() / 2


@pytest.mark.parametrize(
    ("method", "steps", "targets", "gradient"),
    [
        # From 1, a step of a half towards 5 reaches 3, where the slope towards 2 is 1.
        ("first_order", 1, [5, 2], 1),
        ("maml", 1, [5, 2], 0.5),  # since that step halves any change of the start
        ("first_order", 2, [5, 2], 2),  # 1, 3, 4
        ("reptile", 2, [5, 2], -1.5),  # 1, 3, 2.5
    ],
)
def test_a_worked_example(method, steps, targets, gradient):
    objective = getattr(MetaLearner(squares, 0.5, steps), method)
    grads, _ = objective({"x": jnp.ones(())}, {}, jnp.array(targets, float), KEY, 0)
    assert grads["x"] == pytest.approx(gradient)


def test_mamls_gradient_agrees_with_finite_differences(small):
    params, batches = small
    loss = objectives.cross_entropy(SKELETON, np.float32, remat=lambda _: 1, smoothing=0.1)
    learner = MetaLearner(loss, 0.3, 1)
    maml = jax.jit(lambda own: learner.maml(own, {}, batches, KEY, 0))
    exact, _ = maml(params)
    rough, _ = jax.jit(learner.first_order)(params, {}, batches, KEY, 0)
    # Along the second-order term, where leaving it out shows most.
    way = optax.tree.sub(exact, rough)
    way = optax.tree.scale(1 / optax.tree.norm(way), way)
    ahead, behind = (
        maml(optax.tree.add_scale(params, size, way))[1]["loss"] for size in (3e-3, -3e-3)
    )
    slope = float(ahead - behind) / 6e-3
    assert float(optax.tree.vdot(exact, way)) == pytest.approx(slope, rel=0.01)
    assert float(optax.tree.vdot(rough, way)) != pytest.approx(slope, rel=0.2)


def test_label_smoothing_mixes_in_every_token(small):
    params, (batch, _) = small
    score = jax.jit(batch_log_probs, static_argnames="smoothing")
    model = SKELETON.model(params)
    each = jax.vmap(lambda token: score(model, batch._replace(targets=0 * batch.targets + token)))
    expected = 0.9 * score(model, batch) + 0.1 * each(jnp.arange(512)).mean(0)
    np.testing.assert_allclose(score(model, batch, smoothing=0.1), expected, atol=1e-4)
