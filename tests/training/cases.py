"""Small runs that need neither gin nor seqio."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from fidicl_jax.data.examples import Episode, Example
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.model import sharding
from fidicl_jax.training.config import Batching, Episodes, Model, Optimizer, RunConfig
from fidicl_jax.training.params import params_of, with_method_prefix
from fidicl_jax.training.trainer import Trainer

SHOTS = {"zero-shot": 0, "ensemble": 1, "fid-ensemble": 1}


def settings(fusion="fid", **changes):
    own = {
        "shots": SHOTS.get(fusion, 3),
        "queries": 2,
        "count": 4,
        "max_input": 20,
        "max_target": 6,
    }
    return Episodes(fusion=fusion, **own | changes)


def episodes(settings, seed=0):
    """Of unequal lengths, some of them past the limits."""
    rng = np.random.default_rng(seed)

    def example():
        text, target = (rng.integers(3, 500, rng.integers(1, most)) for most in (26, 9))
        return Example(text.astype(np.int32), tuple(target.tolist()))

    return [
        Episode(
            "task", *([example() for _ in range(n)] for n in (settings.shots, settings.queries))
        )
        for _ in range(settings.count)
    ]


def trainer_for(
    tokenizer, config, settings, mesh=None, *, dtype="float32", dropout=0.0, recipe=None, **parts
):
    run = RunConfig(Model(shape=config, dropout_rate=dropout), settings, Optimizer(), Batching())
    mesh = mesh or sharding.make_mesh(jax.devices()[:1])
    layout = Layout.named("paper", tokenizer)
    return Trainer(
        replace(run, **parts), config, layout, mesh, jnp.dtype(dtype), 1 << 33, recipe=recipe
    )


def start(trainer, model):
    """From a copy, since updates overwrite their inputs."""
    where = params_of(sharding.of_model(model, trainer.mesh))
    params = {
        name: sharding.upload(np.array(x), where[name]) for name, x in params_of(model).items()
    }
    own = trainer.skeleton.method.initial(model.config.d_model)
    everywhere = sharding.along(trainer.mesh)
    return trainer.step.start(params | with_method_prefix(jax.device_put(own, everywhere)))
