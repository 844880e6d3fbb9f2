"""Sets up upstream learning on a partition's training tasks."""

from dataclasses import replace

from fidicl_jax.crosstask.crossfit.partition import Partition
from fidicl_jax.crosstask.crossfit.scoring import AnswerValidator
from fidicl_jax.crosstask.crossfit.upstream import CrossFit, Upstream
from fidicl_jax.crosstask.system import Prepared, make_sampler
from fidicl_jax.data.store import Store
from fidicl_jax.errors import warn
from fidicl_jax.fusion.beams import Search
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.results.summary import listed
from fidicl_jax.training.config import RunConfig
from fidicl_jax.training.origin import Origin


def prepare(
    config: RunConfig,
    store: Store,
    origin: Origin,
    partition: Partition,
    crossfit: CrossFit,
    search: Search,
) -> Prepared:
    """Trains on the partition's "train" part, and validates on the parts in `Validation.tasks`."""
    if missing := partition.missing("train"):
        warn(f"going on without {len(missing)} tasks that are not registered: {listed(missing)}")
    mixtures = {member.task.name: 1 for member in partition.members(store, "train")}
    config = replace(config, episodes=replace(config.episodes, mixtures=mixtures, exclude=()))
    shots = crossfit.shots(config.episodes.queries)
    sampler = make_sampler(config, store, shots=shots, few_shot=crossfit.few_shot)
    members = [m for part in config.validation.tasks for m in partition.members(store, part)]
    layout = config.episodes.limited(Layout.named(origin.layout, origin.tokenizer))
    validator = AnswerValidator(store, members, layout, config.validation.limit, search)
    return Prepared(config, sampler, validator if members else None, Upstream(crossfit))
