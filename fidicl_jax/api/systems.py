"""Asks the system that an experiment selects for its sampler, validator and recipe."""

from fidicl_jax.config.experiment import Experiment
from fidicl_jax.crosstask.crossfit import system as crossfit
from fidicl_jax.crosstask.crossfit.partition import Partition
from fidicl_jax.crosstask.experts import system as experts
from fidicl_jax.crosstask.experts.settings import Experts
from fidicl_jax.crosstask.heads import system as heads
from fidicl_jax.crosstask.heads.recipe import Heads
from fidicl_jax.crosstask.system import Prepared, make_sampler
from fidicl_jax.data.store import Store
from fidicl_jax.evaluation.validation import StoreValidator
from fidicl_jax.training.hooked import recipe_for
from fidicl_jax.training.origin import Origin


def prepare(config: Experiment, store: Store, origin: Origin) -> Prepared:
    """Returns what the run trains with. With no cross-task system, it is meta-training or T0."""
    run, selected = config.run_config(), config.crosstask_sections()
    if Heads in selected:
        return heads.prepare(run, store, config.heads)
    if Partition in selected:
        search = config.downstream.search
        upstream = crossfit.prepare(run, store, origin, config.partition, config.crossfit, search)
        if Experts in selected:
            return experts.prepare(upstream, store, config.experts, config.crossfit)
        return upstream
    sampler = make_sampler(run, store)
    validator = StoreValidator(store, run) if run.validation.tasks else None
    return Prepared(run, sampler, validator, recipe_for(run))
