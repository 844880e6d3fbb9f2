"""Lists a multi-task encoder's heads, and scores them on their tasks."""

from typing import Any

from fidicl_jax.config.experiment import Experiment
from fidicl_jax.crosstask.heads.trained import TrainedHeads
from fidicl_jax.model import runtime
from fidicl_jax.model.loading import open_model


@runtime.compile_cache()
def describe_heads(
    config: Experiment,
    model: str,
    task: str | None = None,
    *,
    score: bool = False,
    limit: int | None = None,
    dtype: str = "auto",
) -> list[dict[str, Any]]:
    """Returns the task, kind and labels of each head of `model`, or only of that for `task`.

    With `score`, each also has its kind's scores on the validation rows, or on `limit` of them,
    beside those of a constant answer and the number of decisions.

    Raises:
        InputError: the model has no heads or none for `task`, or a task's data is absent.
    """
    trained = TrainedHeads(open_model(model, dtype, whole=True))
    heads = [trained.table[name] for name in ([task] if task else trained.table.heads)]
    if not score:
        return [head.record() for head in heads]
    data, names, skip = config.data, [head.task for head in heads], config.training.skip_absent
    store = data.open_store(trained.tokenizer, names, build=data.can_build(), skip_absent=skip)
    stored = ((head, task) for head in heads for task in store.select(head.task).tasks)
    return [head.record() | trained.score(store, task, limit) for head, task in stored]
