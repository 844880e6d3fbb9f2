"""Builds a run's compiled step from its settings and its recipe. It touches no files."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh

from fidicl_jax.data.examples import Episode
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.model import sharding
from fidicl_jax.model.config import T5Config
from fidicl_jax.training import optimizers
from fidicl_jax.training.batching import Update
from fidicl_jax.training.config import RunConfig
from fidicl_jax.training.cost import Work
from fidicl_jax.training.hooked import recipe_for
from fidicl_jax.training.params import Params, Skeleton
from fidicl_jax.training.recipe import Recipe
from fidicl_jax.training.setup import StepSetup
from fidicl_jax.training.step import Step, abstract_state, device_bytes

_SAMPLE = 160  # updates that the shapes are fitted to


class Trainer(StepSetup):
    """`pack` puts episodes into micro-batches, and `step` makes one optimiser step on them."""

    def __init__(
        self,
        run: RunConfig,
        model: T5Config,
        layout: Layout,
        mesh: Mesh,
        dtype: jnp.dtype,
        memory: int,
        *,
        cpu: bool = False,
        attention: str | None = None,
        recipe: Recipe | None = None,
    ) -> None:
        """`memory` is each device's, in bytes. `cpu` sizes the micro-batches for a CPU's caches."""
        sharding.check_divides(model, mesh)
        self.recipe = recipe = recipe or recipe_for(run)
        model = replace(model, dropout_rate=run.model.dropout_rate)
        skeleton = recipe.skeleton(model, run.episodes.method)
        trainable, frozen, rate_factors = _split_params(run, skeleton, recipe.rates(skeleton))
        optimizer = optimizers.make_optimizer(run.optimizer, skeleton.axes, rate_factors)
        parts = optimizer, trainable, frozen, skeleton.axes, mesh
        self.state_bytes = device_bytes(abstract_state(*parts))
        super().__init__(
            run,
            skeleton,
            layout,
            mesh,
            dtype,
            device_bytes=memory,
            state_bytes=self.state_bytes,
            activation_copies=recipe.copies,
            cpu=cpu,
            attention=attention,
        )
        self.step = Step(recipe.objective(self), *parts)

    def choose_shapes(self, draw: Callable[[int], Sequence[Episode]]) -> list[Any]:
        """Fits the micro-batches' shapes to the first updates, and returns a blank batch of each.

        `draw` gives a step's episodes. A resumed run draws the same ones, and so finds its programs
        in the compile cache.
        """
        return self.recipe.shapes(self, map(draw, range(min(self.run.training.steps, _SAMPLE))))

    def pack(self, episodes: Sequence[Episode]) -> Update:
        """Packs one step's episodes into micro-batches."""
        return self.recipe.pack(self, episodes)

    def needed_flops(self, update: Update) -> int:
        """Returns the FLOPs that an update would take with no padding or recomputation."""
        return self.flops(update.needed)

    def flops(self, work: Work) -> int:
        """Returns the FLOPs of the forward and backward passes over `work`."""
        trainable = self.step.abstract.trainable
        frozen_encoder = not any(name.startswith(("encoder", "embedding")) for name in trainable)
        config = self.recipe.effective_shape(self.skeleton.config)
        return work.flops(config, frozen_encoder=frozen_encoder)

    def random_params(self) -> Params:
        """Returns a randomly initialised T5's parameters, with the method's initial ones."""
        config = self.skeleton.config
        of_method = self.replicated(self.run.episodes.method.initial(config.d_model))
        return Skeleton(config).random(self.run.training.seed, self.mesh) | of_method


def _split_params(
    run: RunConfig, skeleton: Skeleton, own_rates: dict[str, float]
) -> tuple[Params, Params, dict[str, float]]:
    """Returns the trainable and the frozen shapes, and any factors on the learning rate."""
    rates = {name: rate for prefix, rate in own_rates.items() for name in skeleton.under([prefix])}
    fixed = skeleton.under(run.model.frozen) | {name for name, rate in rates.items() if not rate}
    trainable = {name: shape for name, shape in skeleton.shapes.items() if name not in fixed}
    frozen = {name: shape for name, shape in skeleton.shapes.items() if name in fixed}
    if not trainable:
        raise InputError("Model.frozen leaves nothing to train")
    if any(rates.values()) and not run.optimizer.learning_rate:
        raise InputError("Optimizer.learning_rate is 0; to hold weights still, use Model.frozen")
    factors = {name: rate / run.optimizer.learning_rate for name, rate in rates.items() if rate}
    return trainable, frozen, factors
