"""What meta-training, or a cross-task system, hands to the training loop."""

from typing import Any, NamedTuple

from fidicl_jax.data.episodes import Sampler
from fidicl_jax.data.store import Store
from fidicl_jax.training.config import RunConfig
from fidicl_jax.training.job import Validator
from fidicl_jax.training.recipe import Recipe


class Prepared(NamedTuple):
    config: RunConfig  # a system may fill in settings, such as the mixtures
    sampler: Sampler
    validator: Validator | None
    recipe: Recipe


def make_sampler(config: RunConfig, store: Store, **overrides: Any) -> Sampler:
    """Returns the sampler that `config.episodes` describes, with some arguments overridden."""
    names = "shots", "queries", "rates", "exclude", "symbol_tuning", "classes"
    options = {name: getattr(config.episodes, name) for name in names} | overrides
    return Sampler(store, config.episodes.mixtures, seed=config.training.seed, **options)
