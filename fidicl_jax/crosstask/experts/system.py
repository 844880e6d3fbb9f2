"""Sets up a mixture of experts, which trains on CrossFit's episodes."""

from dataclasses import replace
from functools import partial

from fidicl_jax.crosstask.crossfit.scoring import AnswerValidator
from fidicl_jax.crosstask.crossfit.upstream import CrossFit
from fidicl_jax.crosstask.experts.recipe import ExpertTraining
from fidicl_jax.crosstask.experts.settings import Experts
from fidicl_jax.crosstask.experts.trained import models_of
from fidicl_jax.crosstask.system import Prepared
from fidicl_jax.data.store import Store


def prepare(upstream: Prepared, store: Store, experts: Experts, crossfit: CrossFit) -> Prepared:
    """Returns CrossFit's run with the experts' recipe. Each task is validated on its own route."""
    validator = upstream.validator
    if isinstance(validator, AnswerValidator):
        validator = replace(validator, models=partial(models_of, store=store))
    recipe = ExpertTraining(experts, crossfit, store, upstream.sampler.tasks)
    return upstream._replace(validator=validator, recipe=recipe)
