"""Trains the experts, and the router with them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from fidicl_jax.crosstask.crossfit.upstream import MULTI_TASK, CrossFit, summed
from fidicl_jax.crosstask.experts import routing, vectors
from fidicl_jax.crosstask.experts.settings import RANDOM, Experts
from fidicl_jax.crosstask.experts.trained import NAME, OTHERS, TaskRouter
from fidicl_jax.data.examples import Episode
from fidicl_jax.data.store import Store, StoredTask
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.batch import Batch
from fidicl_jax.fusion.core import AnyArray
from fidicl_jax.fusion.loss import batch_loss
from fidicl_jax.fusion.methods import Method
from fidicl_jax.io.identity import fields_of, settings_of
from fidicl_jax.model import sharding
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.files import locate
from fidicl_jax.model.method_file import read_params
from fidicl_jax.model.record import Record
from fidicl_jax.training.batching import Update
from fidicl_jax.training.objectives import Objective, from_node_losses
from fidicl_jax.training.params import (
    METHOD_PREFIX,
    Params,
    Skeleton,
    method_params_of,
    with_method_prefix,
)
from fidicl_jax.training.recipe import Recipe, System
from fidicl_jax.training.setup import StepSetup


class RoutedBatch(NamedTuple):
    batch: Batch
    token_task: Int[AnyArray, "rows length"]
    node_task: Int[AnyArray, " nodes"]


class ExpertTraining(Recipe):
    name = NAME

    def __init__(
        self, experts: Experts, crossfit: CrossFit, store: Store, tasks: Sequence[StoredTask]
    ) -> None:
        if crossfit.method != MULTI_TASK:
            raise InputError(f"experts learn by {MULTI_TASK}, not {crossfit.method}")
        self._experts, self._crossfit, self._store, self._tasks = experts, crossfit, store, tasks
        self._names, self.copies = [task.name for task in tasks], experts.count

    def settings(self) -> dict[str, Any]:
        return settings_of(self._experts, self._crossfit)

    def models(self) -> dict[str, str | None]:
        return {"Experts.routes_from": self._experts.routes_from}

    def skeleton(self, config: T5Config, method: Method) -> Skeleton:
        experts, width, shapes = self._experts, self._experts.width, {}
        if experts.is_learnt:
            if experts.vectors != RANDOM:
                features = vectors.feature_count(experts, config)
                width = min(width, len(self._tasks), features)
                shapes = {"projection/mean": (features,), "projection/basis": (features, width)}
            shapes |= routing.router_shapes(experts, width, len(routing.layer_names(config)))
            shapes["vectors"] = len(self._tasks), width
        return Skeleton(config, method, experts.count, shapes)

    def effective_shape(self, config: T5Config) -> T5Config:
        encoder, decoder = (self.copies * n for n in (config.encoder_layers, config.decoder_layers))
        return replace(config, encoder_layers=encoder, decoder_layers=decoder)

    def rates(self, skeleton: Skeleton) -> dict[str, float]:
        rates = {"router": self._experts.router_rate, "vectors": self._experts.vector_rate}
        return {
            METHOD_PREFIX + n: rates.get(n.partition("/")[0], 0)
            for n in skeleton.extra_param_shapes
        }

    def init_params(self, setup: StepSetup, params: Params) -> Params:
        experts, axes = self._experts, setup.skeleton.axes
        layers = {name: params[name] for name in params if "expert" in axes[name]}

        def copied(layers: Params, key: Array) -> Params:
            stacks = {n: jnp.repeat(x[:, None], experts.count, 1) for n, x in layers.items()}
            keys = dict(zip(stacks, jax.random.split(key, len(stacks)), strict=True))
            noise = {n: jax.random.normal(keys[n], x.shape) for n, x in stacks.items()}
            return {n: x + experts.noise * noise[n] for n, x in stacks.items()}

        router = self._load(setup.skeleton) if experts.routes_from else self._new(setup, params)
        where = {name: sharding.along(setup.mesh, *axes[name]) for name in layers}
        key = jax.random.key(setup.run.training.seed)
        layers = jax.jit(copied, out_shardings=where)(layers, key)
        router = {name: value.astype(np.float32) for name, value in router.items()}
        return params | layers | setup.replicated(router)

    def objective(self, setup: StepSetup) -> Objective:
        experts, skeleton = self._experts, setup.skeleton
        depth, layers = skeleton.config.encoder_layers, len(routing.layer_names(skeleton.config))

        def loss(params: Params, routed: RoutedBatch, key: Array, step: Array) -> Array:
            batch, router, (key, noise) = (
                routed.batch,
                method_params_of(params),
                jax.random.split(key),
            )
            if experts.is_learnt:
                logits = routing.router_logits(router, router["vectors"], experts.count)
            else:
                logits = jnp.asarray(routing.fixed_logits(experts, self._names, layers))

            def shares(task: Array, example: Array) -> Array:
                # Seeded by the example, so that all its tokens take one route, however packed.
                gumbel = jax.random.gumbel(jax.random.fold_in(noise, example), logits.shape[1:])
                return routing.in_training(experts, logits[task], gumbel, step)

            mixes = (
                jax.vmap(jax.vmap(shares))(routed.token_task, batch.token_group)[:, :, :depth],
                jax.vmap(shares)(routed.node_task, batch.node_groups[:, 1])[:, depth:],
            )
            return batch_loss(
                skeleton.model(skeleton.cast(params, setup.dtype)),
                batch,
                key,
                remat=setup.remat_for(batch.rows.ids.size),
                smoothing=self._crossfit.label_smoothing,
                mixes=mixes,
                by_node=True,
                **setup.encoder_options,
            )

        return from_node_losses(loss, setup.run.episodes.count, lambda routed: routed.batch)

    def shapes(self, setup: StepSetup, sample: Iterable[Sequence[Episode]]) -> list[Any]:
        return [RoutedBatch(b, b.token_group, b.targets) for b in super().shapes(setup, sample)]

    def pack(self, setup: StepSetup, episodes: Sequence[Episode]) -> Update:
        update = summed(setup.batcher(episodes))
        firsts = [episode.first_number for episode in update.episodes]
        tasks = np.array([self._names.index(episode.task) for episode in episodes], np.int32)

        def task_of(groups: Int[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
            return tasks[np.searchsorted(firsts, groups, "right") - 1]

        def routed(batch: Batch) -> RoutedBatch:
            return RoutedBatch(batch, task_of(batch.token_group), task_of(batch.node_groups[:, 1]))

        return update._replace(batches=list(map(routed, update.batches)))

    def system(self, setup: StepSetup) -> System:
        pretrained = setup.run.model.pretrained
        return {
            "name": NAME,
            "settings": fields_of(self._experts),
            "step": None,  # `to_export` gives this, and the routes
            "origin": pretrained and locate(pretrained, cached=True).name,
            "tasks": self._names,
            "layers": routing.layer_names(setup.skeleton.config),
        }

    @staticmethod
    def to_export(
        config: T5Config, params: Params, system: System | None, step: int
    ) -> tuple[Params, System]:
        """The T5 gets each layer's first expert, and the others go beside the router."""
        assert system
        axes = Skeleton(config, experts=system["settings"]["count"]).axes
        stacked = {name: x for name, x in params.items() if "expert" in axes.get(name, ())}
        router = {
            name: sharding.download(value) for name, value in method_params_of(params).items()
        }
        system = system | {"step": step}
        shares = TaskRouter(system, router).shares
        system["routes"] = {task: shares(task).round(3).tolist() for task in system["tasks"]}
        others = with_method_prefix({OTHERS + name: x[:, 1:] for name, x in stacked.items()})
        return params | {name: x[:, 0] for name, x in stacked.items()} | others, system

    def _new(self, setup: StepSetup, params: Params) -> dict[str, np.ndarray]:
        """Returns a random router, and the tasks' first vectors."""
        shapes = setup.skeleton.extra_param_shapes
        rng, router = np.random.default_rng(setup.run.training.seed), {}
        for name, shape in shapes.items():
            is_weight = name.endswith("weight")
            router[name] = rng.normal(0, shape[1] ** -0.5, shape) if is_weight else np.zeros(shape)
        if "projection/mean" in shapes:
            model = Skeleton(setup.skeleton.config).model(params)
            embed = vectors.TaskEmbedder(model, self._store, self._experts)
            features = np.stack([embed(task) for task in self._tasks])
            router |= vectors.projection(features, shapes["vectors"][1])
            router["vectors"] = vectors.projected(features, router)
        elif shapes:
            router["vectors"] = rng.standard_normal(shapes["vectors"])
        return router

    def _load(self, skeleton: Skeleton) -> dict[str, np.ndarray]:
        """Returns the router and the vectors of the export `Experts.routes_from`."""
        files = locate(str(self._experts.routes_from))
        system = Record.from_files(files).system or {}
        if system.get("name") != NAME:
            raise InputError(f"{files.name} is not the export of a mixture of experts")
        if system["tasks"] != self._names:
            raise InputError(f"{files.name} learnt the routes of other tasks than this run's")
        router = {n: x for n, x in read_params(files).items() if not n.startswith(OTHERS)}
        if {name: value.shape for name, value in router.items()} != skeleton.extra_param_shapes:
            raise InputError(
                f"the router of {files.name} has another shape; keep its Experts.count, .router, "
                ".hidden, .vectors and .width"
            )
        return router
