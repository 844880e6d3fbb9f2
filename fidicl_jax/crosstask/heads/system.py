"""Sets up a multi-task encoder, with a head for each task of the mixtures."""

from fidicl_jax.crosstask.heads.recipe import Heads, HeadTraining
from fidicl_jax.crosstask.heads.trained import HeadValidator
from fidicl_jax.crosstask.system import Prepared, make_sampler
from fidicl_jax.data.store import Store
from fidicl_jax.training.config import RunConfig


def prepare(config: RunConfig, store: Store, heads: Heads) -> Prepared:
    """Validates by each head's score, so every validation task must also be trained on."""
    sampler = make_sampler(config, store)
    recipe = HeadTraining(heads, store, sampler.tasks)
    tasks = [task for name in config.validation.tasks for task in store.select(name).tasks]
    for task in tasks:
        recipe.table[task.name]  # raises if the task has no head
    validator = HeadValidator(store, tasks, config.validation.limit) if tasks else None
    return Prepared(config, sampler, validator, recipe)
