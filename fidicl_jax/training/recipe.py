"""What sets one kind of training run apart from another: its parameters, loss and batches."""

from collections.abc import Iterable, Sequence
from typing import Any

from fidicl_jax.data.examples import Episode
from fidicl_jax.fusion.batch import build_batch
from fidicl_jax.fusion.methods import Method
from fidicl_jax.model.config import T5Config
from fidicl_jax.training import objectives
from fidicl_jax.training.batching import Update
from fidicl_jax.training.params import Params, Skeleton
from fidicl_jax.training.setup import StepSetup

System = dict[str, Any]  # what a checkpoint's record says of its experts or heads


class Recipe:
    """Meta-training, or T0's training. CrossFit, the experts and the heads override parts of it."""

    name = ""
    copies = 1  # of a plain step's activations, for the estimate of memory

    def settings(self) -> dict[str, Any]:
        """Returns the recipe's settings by their gin names. A resumed run must keep them."""
        return {}

    def models(self) -> dict[str, str | None]:
        """Returns the models that it starts from besides `Model.pretrained`, by their gin names."""
        return {}

    def skeleton(self, config: T5Config, method: Method) -> Skeleton:
        """Returns the names and shapes of all the parameters."""
        return Skeleton(config, method)

    def effective_shape(self, config: T5Config) -> T5Config:
        """Returns a T5 with as many layers as a token passes through, for counting FLOPs."""
        return config

    def rates(self, skeleton: Skeleton) -> dict[str, float]:
        """Returns the peak learning rates that differ, by parameter or prefix. Zero freezes."""
        return {}

    def init_params(self, setup: StepSetup, params: Params) -> Params:
        """Returns the skeleton's initial parameters, given a plain T5's."""
        return params

    def objective(self, setup: StepSetup) -> objectives.Objective:
        """Returns the function from parameters and a micro-batch to gradients."""
        loss = setup.cross_entropy(by_node=True)
        return objectives.from_node_losses(loss, setup.run.episodes.count)

    def shapes(self, setup: StepSetup, sample: Iterable[Sequence[Episode]]) -> list[Any]:
        """Fits the micro-batches' shapes to a sample of updates, and returns a batch of each."""
        batcher = setup.batcher
        parts = (part for episodes in sample for part in batcher.parts(episodes))
        batcher.fit(([part] for part in parts), setup.max_shapes)
        return [build_batch([], shape) for shape in batcher.shapes]

    def pack(self, setup: StepSetup, episodes: Sequence[Episode]) -> Update:
        """Packs one step's episodes into micro-batches."""
        return setup.batcher(episodes)

    def system(self, setup: StepSetup) -> System | None:
        """Describes any experts or heads. It is saved with each checkpoint, for `to_export`."""
        return None

    @staticmethod
    def to_export(
        config: T5Config, params: Params, system: System | None, step: int
    ) -> tuple[Params, System | None]:
        """Returns a plain T5's parameters with any others under `method/`, and its `system`."""
        return params, system
