import json
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fidicl_jax import load_checkpoint
from fidicl_jax.cli.main import main
from fidicl_jax.crosstask.crossfit.upstream import CrossFit, Upstream
from fidicl_jax.crosstask.experts import routing, vectors
from fidicl_jax.crosstask.experts.recipe import ExpertTraining
from fidicl_jax.crosstask.experts.settings import Experts
from fidicl_jax.crosstask.experts.trained import TrainedExperts
from fidicl_jax.data.episodes import Sampler
from fidicl_jax.model import sharding
from fidicl_jax.model.record import Record
from fidicl_jax.training.params import Skeleton, method_params_of, params_of
from tests import stores
from tests.fusion.cases import assert_close, score
from tests.training import cases

GIN = "runs/moe_smoke.gin"
CONFLICT = [
    'Partition.train=["same", "opposite"]',
    'Partition.test=["new"]',
    "Experts.count=2",
    "Experts.width=8",
    "Experts.router_rate=1e-2",
    "Episodes.count=16",
    "Validation.tasks=[]",
    "Training.log_every=100",
]
SHORT = ["Downstream.beams=1", "Downstream.max_new_tokens=2"]


def test_identical_experts_are_the_dense_model(checkpoint, store):
    sampler = Sampler(store, {"same": 1, "opposite": 1}, shots=0, queries=2, seed=0)
    episodes, settings = (
        [sampler.episode(0, slot) for slot in range(4)],
        cases.settings("zero-shot"),
    )
    recipe = ExpertTraining(
        Experts(selection="gumbel", noise=0, width=4), CrossFit(), store, sampler.tasks
    )
    losses = []
    for one in (Upstream(CrossFit()), recipe):
        trainer = cases.trainer_for(
            checkpoint.tokenizer, checkpoint.model.config, settings, recipe=one
        )
        params = one.init_params(
            trainer,
            params_of(
                jax.device_put(checkpoint.model, jax.sharding.NamedSharding(trainer.mesh, jax.P()))
            ),
        )
        (batch,) = trainer.pack(episodes).batches
        loss = jax.jit(one.objective(trainer))({}, params, batch, jax.random.key(0), 0)[1]
        losses.append(float(loss["loss"]))
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)

    params, system = recipe.to_export(trainer.skeleton.config, params, recipe.system(trainer), 0)
    own = {name: np.asarray(value) for name, value in method_params_of(params).items()}
    trained = TrainedExperts(replace(checkpoint, record=Record(system=system), method_params=own))
    mixed, chosen = (trained.model(np.array([row] * 5)) for row in ([0.2, 0.5, 0.3], [0, 0, 1.0]))
    assert_close(score(replace(checkpoint, model=mixed), "fid"), score(checkpoint, "fid"))
    # A hard route leaves a plain T5, with nothing of the other experts.
    assert jax.tree.all(
        jax.tree.map(np.array_equal, params_of(chosen), params_of(checkpoint.model))
    )


@pytest.mark.parametrize(
    "selection", ["straight-through", "gumbel", "softmax", "equal", "random-example", "random-task"]
)
def test_selection(selection):
    experts = Experts(selection=selection, temperature=4, cooling=np.log(2))
    logits, noise = jnp.array([2.0, 0, 0]) * (selection != "equal"), jnp.array([0, 4.0, 0])
    shares, slope = jax.jvp(
        lambda x: routing.in_training(experts, x, noise, 1), (logits,), (jnp.eye(3)[0],)
    )
    expected = {
        "gumbel": jax.nn.softmax(jnp.array([1.0, 2, 0])),
        "softmax": jax.nn.softmax(jnp.array([1.0, 0, 0])),
        "equal": [1 / 3] * 3,
        "random-task": [1, 0, 0],
    }
    np.testing.assert_allclose(shares, expected.get(selection, [0, 1, 0]), atol=1e-6)
    assert (slope[0] > 0) == (not selection.startswith("random"))
    used = routing.in_use(experts, logits[None], 99, np.array([[True, False, False]]))
    assert used.tolist() == [[0, 0.5, 0.5] if selection in ("softmax", "equal") else [0, 1, 0]]


@pytest.mark.parametrize("kind", ["text", "fisher"])
def test_like_tasks_get_like_vectors(checkpoint, store, kind):
    config = replace(checkpoint.model.config, d_model=8, encoder_layers=1, decoder_layers=1)
    skeleton, experts = Skeleton(config), Experts(vectors=kind, fisher_steps=2, vector_examples=8)
    model = skeleton.model(skeleton.random(0, sharding.make_mesh(jax.devices()[:1])))
    stores.add_task(store, "unlike", {"train": stores.examples(40)})
    describe = vectors.TaskEmbedder(model, store, experts)
    same, unlike, twin = (
        describe(*store.select(name).tasks) for name in ("same", "unlike", "twin")
    )
    assert same.shape == (vectors.feature_count(experts, config),)
    own = vectors.projection(np.stack([same, unlike]), 1)
    placed = vectors.projected(np.stack([same, unlike, twin]), own)[:, 0]
    np.testing.assert_allclose(placed * np.sign(placed[0]), [1, -1, 1], atol=1e-3)


@pytest.fixture(scope="module")
def mixture(fidicl, tmp_path_factory):
    work = tmp_path_factory.mktemp("mixture")
    assert fidicl("train", "--workdir", work, gin=GIN, bind=[*CONFLICT, "Training.steps=150"]) == 0
    return work


def system_of(work):
    return json.loads((work / "export/fidicl.json").read_text())["system"]


def test_the_router_parts_conflicting_tasks(fidicl, mixture, capsys):
    def scores(*flags):
        assert fidicl("experts", "--model", mixture / "export", "--score", *flags, bind=SHORT) == 0
        return {
            name: float(x)
            for name, x in re.findall(r"(\w+) +macro-f1 +([\d.]+)", capsys.readouterr().out)
        }

    system = system_of(mixture)
    same, opposite = (np.argmax(system["routes"][task], 1) for task in ("same", "opposite"))
    own = [
        f"{name}.{a}" for name, a, b in zip(system["layers"], same, opposite, strict=True) if a != b
    ]
    assert own
    assert scores() == {"same": 100, "opposite": 100}
    assert scores("--disable", ",".join(own)) == {"same": 0, "opposite": 100}


def test_a_task_exports_as_a_plain_t5(fidicl, mixture, tmp_path, capsys):
    model = "--model", mixture / "export"
    assert fidicl("experts", *model, "--tasks", "new", "--output", tmp_path / "new") == 0
    assert load_checkpoint(tmp_path / "new").record.system is None
    assert main(["report", str(mixture)]) == 0
    assert "Routes of" in capsys.readouterr().out
    assert 'id="routes"' in (mixture / "report.html").read_text()
    for flags, cause in (
        (["--disable", "encoder.0.0,encoder.0.1"], "every expert of encoder.0"),
        (["--disable", "encoder.0.2"], "unknown expert"),
        (["--tasks", "sane"], "did you mean same"),
        (["--output", tmp_path / "both"], "one task's experts"),
        (["--model", tmp_path / "new"], "not the export of a mixture"),
    ):
        assert fidicl("experts", *model, *flags) == 1
        assert cause in capsys.readouterr().err


def test_the_second_stage_keeps_the_routes(fidicl, mixture, tmp_path):
    stage = [f'Experts.routes_from="{mixture / "export"}"', 'Experts.selection="softmax"']
    stage += ["Experts.router_rate=0", "Experts.vector_rate=0", "Training.steps=2"]
    stage += ['Validation.tasks=["train"]', *SHORT]
    assert fidicl("train", "--workdir", tmp_path, gin=GIN, bind=[*CONFLICT, *stage]) == 0
    first, second = (load_checkpoint(work / "export").method_params for work in (mixture, tmp_path))
    assert {name for name in first if np.array_equal(first[name], second[name])} == {
        name for name in first if name.startswith(("router", "vectors"))
    }
    before, after = (
        np.array(list(system_of(work)["routes"].values())) for work in (mixture, tmp_path)
    )
    assert (before.argmax(2) == after.argmax(2)).all()
    assert set(json.loads((tmp_path / "validation.jsonl").read_text())["tasks"]) == {
        "same",
        "opposite",
    }
