"""Picks a training run's recipe from its gin files, and gives it its data and validation."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from fidicl_jax.cli import gin_files, run_setup
from fidicl_jax.config.data import Data
from fidicl_jax.crosstask.crossfit.downstream import Downstream
from fidicl_jax.crosstask.crossfit.partition import Partition
from fidicl_jax.crosstask.crossfit.scoring import AnswerValidator
from fidicl_jax.crosstask.crossfit.upstream import CrossFit, Upstream
from fidicl_jax.crosstask.experts.recipe import ExpertTraining
from fidicl_jax.crosstask.experts.settings import Experts
from fidicl_jax.crosstask.experts.trained import models_of
from fidicl_jax.crosstask.heads.recipe import Heads, HeadTraining
from fidicl_jax.crosstask.heads.trained import HeadValidator
from fidicl_jax.data.episodes import Sampler
from fidicl_jax.data.store import Store
from fidicl_jax.errors import InputError, warn
from fidicl_jax.evaluation.summary import listed
from fidicl_jax.evaluation.validation import StoreValidator
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.training.config import RunConfig
from fidicl_jax.training.origin import Origin
from fidicl_jax.training.recipe import Recipe
from fidicl_jax.training.run import Validator


class Prepared(NamedTuple):
    config: RunConfig
    sampler: Sampler
    validator: Validator | None
    recipe: Recipe


def prepare(config: RunConfig, data: Data, origin: Origin, *, build: bool = True) -> Prepared:
    store = data.open_store(
        origin.tokenizer,
        run_setup.task_names(config),
        build=build and data.can_build(),
        skip_absent=config.training.skip_absent,
    )
    names = run_setup.task_names(config)
    if absent := listed([name for one in names for name in store.select(one).absent]):
        if not config.training.skip_absent:
            raise InputError(f"the store was built without {absent}; to go on, pass --skip-absent")
        warn(f"going on without {absent}")
    system = run_setup.system(config)
    if Partition in system:
        return _on_partition(config, store, origin, system)
    sampler, validation = _sampler(config, store), config.validation
    if Heads not in system:
        return Prepared(
            config, sampler, StoreValidator(store, config) if validation.tasks else None, Recipe()
        )
    recipe = HeadTraining(system[Heads], store, sampler.tasks)
    tasks = [task for name in validation.tasks for task in store.select(name).tasks]
    for task in tasks:
        recipe.table[task.name]
    return Prepared(
        config, sampler, HeadValidator(store, tasks, validation.limit) if tasks else None, recipe
    )


def _on_partition(
    config: RunConfig, store: Store, origin: Origin, system: dict[type, Any]
) -> Prepared:
    partition, crossfit = system[Partition], system[CrossFit]
    if missing := partition.missing("train"):
        warn(f"going on without {len(missing)} tasks that are not registered: {listed(missing)}")
    mixtures = {member.task.name: 1 for member in partition.members(store, "train")}
    config = replace(config, episodes=replace(config.episodes, mixtures=mixtures, exclude=()))
    shots = crossfit.shots(config.episodes.queries)
    sampler = _sampler(config, store, shots=shots, few_shot=crossfit.few_shot)
    recipe: Recipe = Upstream(crossfit)
    if Experts in system:
        recipe = ExpertTraining(system[Experts], crossfit, store, sampler.tasks)
    checked = [one for part in config.validation.tasks for one in partition.members(store, part)]
    layout = config.episodes.limited(Layout.named(origin.layout, origin.tokenizer))
    search = gin_files.make(Downstream).search
    validator = AnswerValidator(
        store, checked, layout, config.validation.limit, search, partial(models_of, store=store)
    )
    return Prepared(config, sampler, validator if checked else None, recipe)


def _sampler(config: RunConfig, store: Store, **changes: Any) -> Sampler:
    episodes = config.episodes
    names = "shots", "queries", "rates", "exclude", "symbol_tuning", "classes"
    options = {name: getattr(episodes, name) for name in names} | changes
    return Sampler(store, episodes.mixtures, seed=config.training.seed, **options)
