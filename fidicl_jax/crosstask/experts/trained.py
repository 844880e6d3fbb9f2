"""A trained mixture: its routes, and the T5 that each task gets."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import Float

from fidicl_jax.crosstask.crossfit.scoring import ModelFor
from fidicl_jax.crosstask.experts import routing, vectors
from fidicl_jax.crosstask.experts.settings import RANDOM, Experts
from fidicl_jax.data.store import Store, StoredTask
from fidicl_jax.errors import InputError
from fidicl_jax.model import sharding
from fidicl_jax.model.checkpoint import Checkpoint, load_checkpoint
from fidicl_jax.model.t5 import T5
from fidicl_jax.training.params import Skeleton, params_of

NAME = "experts"
OTHERS = "experts/"  # the prefix of the stored experts, which are all but each layer's first

Shares = Float[np.ndarray, "layers experts"]


class TaskRouter:
    """A trained router, which gives each task its shares of each layer's experts."""

    def __init__(
        self,
        system: Mapping[str, Any],
        params: Mapping[str, np.ndarray],
        disable: Sequence[str] = (),
    ) -> None:
        self.experts, self._params = Experts(**system["settings"]), params
        self._step = system["step"]
        self.tasks: list[str] = system["tasks"]
        self.layers: list[str] = system["layers"]
        self._disabled = routing.disabled_mask(disable, self.layers, self.experts.count)

    def shares(
        self, task: str, features: Float[np.ndarray, " n"] | None = None, *, hard: bool = False
    ) -> Shares:
        """Routes a task. An unseen one goes by its `features`, or by the mean task vector."""
        if not self.experts.is_learnt:
            logits = routing.fixed_logits(self.experts, [task], len(self.layers))
        else:
            table = self._params["vectors"]
            vector = table[self.tasks.index(task)] if task in self.tasks else table.mean(0)
            vector = vector if features is None else vectors.projected(features, self._params)
            logits = routing.router_logits(self._params, vector[None], self.experts.count)
        shares = routing.in_use(self.experts, logits[0], self._step, self._disabled, hard=hard)
        return shares.astype(float)


class TrainedExperts:
    """An exported mixture of experts, with its router. No route takes an expert in `disable`."""

    def __init__(self, checkpoint: Checkpoint, disable: Sequence[str] = ()) -> None:
        self._system = checkpoint.record.system or {}
        if self._system.get("name") != NAME:
            raise InputError(f"{checkpoint.name} is not the export of a mixture of experts")
        self._checkpoint, self._plain = checkpoint, Skeleton(checkpoint.model.config)
        try:
            self.router = TaskRouter(self._system, checkpoint.method_params, disable)
            self._others = {
                name: checkpoint.method_params[OTHERS + name]
                for name, axes in self._plain.axes.items()
                if "layer" in axes
            }
        except (KeyError, TypeError) as error:
            raise InputError(f"the experts of {checkpoint.name} are incomplete: {error}") from None

    def shares(self, task: StoredTask, store: Store, *, hard: bool = False) -> Shares:
        experts, features = self.router.experts, None
        if task.name not in self.router.tasks and experts.is_learnt and experts.vectors != RANDOM:
            features = vectors.TaskEmbedder(self._origin, store, experts)(task)
        return self.router.shares(task.name, features, hard=hard)

    def model(self, shares: Shares) -> T5:
        """Returns the T5 with these shares. With hard routes it holds only the chosen experts."""
        depth, params = self._plain.config.encoder_layers, params_of(self._checkpoint.model)
        hard = bool((shares.max(1) == 1).all())
        skeleton = self._plain if hard else replace(self._plain, experts=shares.shape[1])
        sides = {"encoder": shares[:depth], "decoder": shares[depth:]}
        mesh: Any = params["embedding"].sharding.mesh  # type: ignore[attr-defined]
        for name, others in self._others.items():
            first = sharding.download(params[name])
            value = np.concatenate([first[:, None], others.astype(first.dtype)], 1)
            if hard:
                value = value[np.arange(len(value)), sides[name.partition("/")[0]].argmax(1)]
            params[name] = sharding.upload(value, sharding.along(mesh, *skeleton.axes[name]))
        model = skeleton.model(params)
        for side, mix in () if hard else sides.items():
            placed = sharding.upload(mix.astype(np.float32), sharding.along(mesh))
            getattr(model, side).mix = nnx.data(nnx.Param(placed, axes=("layer", "expert")))
        return model

    @cached_property
    def _origin(self) -> T5:
        """The pre-trained model, which embedded the training tasks."""
        if not (name := self._system["origin"]):
            raise InputError("this mixture began with random weights, so it cannot route new tasks")
        return load_checkpoint(name).model


def models_of(checkpoint: Checkpoint, store: Store, *, hard: bool = False) -> ModelFor:
    """Returns a function from a task to its T5. Without experts, that is the checkpoint's own."""
    if (checkpoint.record.system or {}).get("name") != NAME:
        return lambda _: checkpoint.model
    trained = TrainedExperts(checkpoint)
    return lambda member: trained.model(trained.shares(member.task, store, hard=hard))
