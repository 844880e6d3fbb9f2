"""Every packaged gin file, at full size, with nothing downloaded or allocated."""

import csv

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType

from fidicl_jax import load_config
from fidicl_jax.config import gin_files
from fidicl_jax.crosstask.crossfit.upstream import CrossFit
from fidicl_jax.data import paper
from fidicl_jax.fusion.batch import build_batch
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.model import sharding
from fidicl_jax.training.trainer import Trainer

FILES = sorted(
    path.relative_to(gin_files.PACKAGED).as_posix()
    for folder in ("models", "methods", "hardware", "runs")
    for path in (gin_files.PACKAGED / folder).rglob("*.gin")
)
# Of the published T5 1.1s, by their width.
PARAMETERS = {
    512: 76_961_152,
    768: 247_577_856,
    1024: 783_150_080,
    2048: 2_849_757_184,
    4096: 11_135_332_352,
}
traced = {}


def run_of(*files):
    return load_config(files).run_config()


@pytest.mark.parametrize("name", FILES)
def test_it_parses_and_its_step_traces(checkpoint, name):
    config = load_config(["models/base.gin", name])
    if name.startswith("methods/") and config.binds(CrossFit):
        config = config.override({"Partition.name": "random"})
    run, hardware, shape = config.run_config(), config.hardware, config.model.shape
    if config.crosstask_sections():  # their steps need data; tests/crosstask runs them
        assert config.training_tasks()
        return
    mesh = AbstractMesh(
        hardware.grid(shape, hardware.devices or 8), sharding.AXES, (AxisType.Auto,) * 3
    )
    layout = Layout.named("paper", checkpoint.tokenizer)
    trainer = Trainer(run, shape, layout, mesh, jnp.dtype("bfloat16"), 32 << 30)
    # Files that differ only in their starting weights, data or schedule have the same program.
    key = shape, trainer.batcher.largest, trainer.remat, tuple(run.model.frozen), run.optimizer.name
    key += (run.episodes.method.shot_bias, run.episodes.method.select, run.episodes.method.memory)
    if key not in traced:
        batch = build_batch([], trainer.batcher.largest)
        if run.episodes.method.needs_whole_episodes:
            batch = trainer.recipe.shapes(trainer, ())[0]
        traced[key] = trainer.step.trace(batch)[0].out_info
    grads, metrics = traced[key]
    assert metrics["loss"].shape == ()
    size = sum(leaf.size for leaf in jax.tree.leaves((grads, trainer.step.abstract.frozen)))
    own = sum(value.size for value in run.episodes.method.initial(shape.d_model).values())
    assert size - own == PARAMETERS.get(shape.d_model, size - own)


def test_each_trained_model_of_the_paper_has_a_run_file():
    rows = csv.DictReader(paper.RESULTS.read_text().splitlines())
    for size, init, method in {(row["size"], row["init"], row["method"]) for row in rows}:
        is_trained = init != "public"
        if is_trained and method in ("concat", "fid", "ensemble", "fid_pairwise", "fid_ensemble"):
            start = "" if init == "t5_lm" else f"_{init}"
            run = run_of(f"runs/paper/{method}{start}_{size}.gin")
            assert run.episodes.fusion == method.replace("_", "-")
            assert ("lm-adapt" in run.model.pretrained) == (init == "t5_lm")


@pytest.mark.parametrize(
    ("name", "queries", "means", "rate", "steps"),
    [
        ("fid_base", 128, 8, 5e-5, 50_000),
        ("concat_t0_large", 8, 2, 1e-4, 50_000),
        ("ensemble_xl", 32, 2, 1e-4, 10_000),
        ("t0_large", 32, 4, 1e-3, 50_000),
    ],
)
def test_the_papers_settings(name, queries, means, rate, steps):
    run = run_of(f"runs/paper/{name}.gin")
    episodes = run.episodes
    assert (episodes.count * episodes.queries, episodes.count // episodes.loss_group) == (
        queries,
        means,
    )
    assert (run.optimizer.learning_rate, run.training.steps) == (rate, steps)
