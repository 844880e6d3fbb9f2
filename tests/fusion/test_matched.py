"""Shot biases: Matched FiD, and a method from outside the package."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import Ridge

from fidicl_jax import FewShotClassifier, InputError, add_method, load_checkpoint
from fidicl_jax.cli.main import main
from fidicl_jax.fusion import matched
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.loss import batch_log_probs
from fidicl_jax.fusion.methods import METHODS, Method
from fidicl_jax.fusion.scorer import Fusion
from fidicl_jax.model import sharding
from tests import stores
from tests.fusion.cases import QUERIES, SHOTS, assert_close, score
from tests.training import cases
from tests.training.test_run import GIN

EXAMPLE = Path(__file__).parents[2] / "examples/nearest.py"


def test_with_no_bias_added_it_is_fid(checkpoint, monkeypatch):
    flat = replace(METHODS["fid-matched"], shot_bias=lambda _, shots, q: 0 * shots.states[:, 0])
    monkeypatch.setitem(METHODS, "flat", flat)
    fid = score(checkpoint, "fid")
    assert_close(score(checkpoint, "flat"), fid, atol=0)
    assert np.abs(score(checkpoint, "fid-matched")[0] - fid[0]).max() > 0.01


def test_each_labels_attention_follows_a_ridge_regression():
    rng = np.random.default_rng(0)
    states, query, labels = (
        rng.normal(size=(7, 9)),
        rng.normal(size=9),
        np.array([0] * 4 + [1, 1, 2]),
    )
    shots = matched.Shots(jnp.array(states), labels[:, None] == labels)
    bias = matched.shot_bias({"log_sharpness": np.log(3), "log_penalty": 0.0}, shots, query)
    z = np.vstack([states, query]) - states.mean(0)
    z /= np.sqrt(states.var(0) + 0.01 * states.var(0).mean())
    z /= np.linalg.norm(z, axis=1, keepdims=True)
    onehot = np.eye(3)[labels]
    votes = Ridge(1, fit_intercept=False).fit(z[:7], onehot - onehot.mean(0)).predict(z[7:])[0]
    expected = jax.nn.softmax(3 * (votes + onehot.mean(0)))
    np.testing.assert_allclose(np.exp(bias) @ onehot, expected, atol=1e-5)


@pytest.mark.parametrize("shots", [SHOTS[:1], SHOTS[:1] * 2, [("", "good"), ("", "bad")]])
def test_shots_with_no_spread_give_finite_scores(checkpoint, shots):
    assert np.isfinite(score(checkpoint, "fid-matched", shots, QUERIES[:1])).all()


def test_training_agrees_with_the_cache_on_any_mesh(checkpoint):
    settings, method = cases.settings("fid-matched", count=3), METHODS["fid-matched"]
    episodes = cases.episodes(settings)
    for episode in episodes:  # a shared target, and a span
        first, second = episode.supports[:2]
        episode.supports[1] = replace(second, target=first.target, span=(0, 1))
    config, params = checkpoint.model.config, method.initial(0)
    single, split = (
        cases.trainer_for(checkpoint.tokenizer, config, settings, mesh)
        for mesh in (None, sharding.make_mesh(fsdp=2))
    )
    (batch,) = single.batcher(episodes).batches
    shot_bias_fn = jax.tree_util.Partial(method.shot_bias_fn, params)
    log_probs = jax.jit(batch_log_probs)(checkpoint.model, batch, shot_bias_fn=shot_bias_fn)
    layout = settings.limited(Layout.named("paper", checkpoint.tokenizer))
    fusion = Fusion(Engine(checkpoint.model, single.mesh), method, layout)
    cached = [
        scores[0]
        for one in episodes
        for scores in fusion(one.supports)(replace(q, choices=(q.target,)) for q in one.queries)
    ]
    sums = np.add.reduceat(log_probs, np.flatnonzero(batch.nodes.depth == 0))[:6]
    np.testing.assert_allclose(sorted(sums), sorted(cached), atol=1e-3)

    start = cases.start(split, checkpoint.model)
    state, metrics = split.step(start, split.batcher(episodes).batches, 0, 0, 0.1)
    assert float(metrics["loss"]) == pytest.approx(-float(log_probs @ batch.weights), abs=1e-4)
    for name, value in params.items():
        assert 0.05 < abs(state.trainable[f"method/{name}"] - value) < 0.2


def test_a_users_method_trains_exports_evaluates_and_predicts(
    checkpoint, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("fidicl_jax.config.data.has_extra", lambda: False)
    monkeypatch.chdir(tmp_path)
    stores.small_store(tmp_path / "store", checkpoint.tokenizer)
    own = 'Episodes.fusion = "nearest"\nEpisodes.mixtures = {"both": 1}\nTraining.steps = 3\n'
    Path("run.gin").write_text(f"{GIN}\n{own}Episodes.symbol_tuning = 0.5\nValidation.tasks = []")
    flags = ["--store", "store", "--module", str(EXAMPLE)]
    try:
        assert main(["train", "--gin_file", "run.gin", "--workdir", "work", *flags]) == 0
        weights = load_checkpoint("work/export").method_params["weights"]
        assert weights.shape == (8,) and 0 < np.abs(weights - 1).max() < 0.1
        asked = "--model work/export --tasks few --shots 2 --seeds 0 --output out"
        assert main(["evaluate", *asked.split(), *flags]) == 0
        (row,) = csv.DictReader(Path("out/results.csv").read_text().splitlines())
        assert row["fusion"] == "nearest"

        shots = ["a", "b", "c", "d"], ["x", "y"] * 2
        assert FewShotClassifier("work/export").fit(*shots).fusion_ == "nearest"
        shutil.copytree("work/export", "part", ignore=shutil.ignore_patterns("fidicl_method*"))
        with pytest.raises(InputError, match="holds none for it"):
            FewShotClassifier("./part").fit(*shots)
    finally:
        METHODS.pop("nearest", None)
    with pytest.raises(InputError, match="import the module that adds it"):
        FewShotClassifier("work/export").fit(*shots)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("fid", {}, "already a method"),
        ("t-few", {}, "already a method"),
        ("My Own", {}, "only a-z"),
        ("own", {"shots": "cashed"}, "did you mean cached"),
        ("own", {"shots": "joined", "shot_bias": print}, 'needs shots="cached"'),
        ("own", {"params": print}, "it has none"),
    ],
)
def test_a_bad_method_is_refused(name, options, cause):
    with pytest.raises(InputError, match=cause):
        add_method(name, **options)


def test_a_bias_of_the_wrong_shape_is_refused(checkpoint, monkeypatch):
    monkeypatch.setitem(METHODS, "own", Method("own", "cached", shot_bias=lambda _, __, q: q))
    with pytest.raises(InputError, match="one number for each of the 3 shots"):
        score(checkpoint, "own")
