"""What each task's head is, and where its weights lie among all the heads'."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fidicl_jax.data.examples import Example
from fidicl_jax.data.store import Store, StoredTask
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.model.tokenizer import Tokenizer

KINDS = ("classes", "choices", "tags", "nli", "regression", "multilabel")
CLASSES, CHOICES, TAGS, NLI, REGRESSION, MULTI_LABEL = KINDS


def target_numbers(example: Example, tokenizer: Tokenizer) -> list[float]:
    """Returns the numbers that a target spells: a value, or those of tags or of labels."""
    return [float(word) for word in tokenizer.decode(example.target).split() if word != "none"]


class Head(NamedTuple):
    task: str
    kind: str
    labels: Sequence[str]  # none for multiple choice and regression
    # A regression head learns standard scores, so that no task's units outweigh the others.
    mean: float = 0.0
    deviation: float = 1.0

    @classmethod
    def of(cls, store: Store, task: StoredTask) -> "Head":
        if task.template not in KINDS:
            raise InputError(
                f"{task.name} is a prompted task; a head needs one with the recast "
                f"{', '.join(KINDS[:-1])} or {KINDS[-1]}, as in the mixture tasksource_heads"
            )
        if task.template == REGRESSION:
            rows = store.open(task, "train")
            values = np.array([target_numbers(row, store.tokenizer) for row in rows])
            deviation = float(values.std()) if np.ptp(values) else 1.0
            return cls(task.name, REGRESSION, [], float(values.mean()), deviation)
        choices = () if task.template == CHOICES else store.open(task, "train")[0].choices
        return cls(task.name, task.template, [store.tokenizer.decode(ids) for ids in choices])

    def record(self) -> dict[str, Any]:
        """Returns the fields that its kind uses, as a checkpoint records them."""
        unused = () if self.kind == REGRESSION else self._field_defaults
        return {name: value for name, value in self._asdict().items() if name not in unused}


class HeadTable:
    """Heads with the same set of labels share their weights, but not their biases."""

    def __init__(self, heads: Sequence[Head]) -> None:
        self.heads = {head.task: head for head in heads}
        weights: dict[object, int] = {}
        self.weight_rows: dict[str, list[int]] = {}
        self.bias_rows: dict[str, list[int]] = {}
        self.biases = 0
        for head in heads:
            # A softmax sets its labels against each other, so a multi-label head keeps apart.
            owner = frozenset(head.labels) or head.task, head.kind == MULTI_LABEL
            rows = [weights.setdefault((owner, name), len(weights)) for name in head.labels or [""]]
            self.weight_rows[head.task] = rows
            self.bias_rows[head.task] = list(range(self.biases, self.biases + len(rows)))
            self.biases += len(rows)
        self.weights = len(weights)

    def __getitem__(self, task: str) -> Head:
        if task not in self.heads:
            raise unknown("task", task, self.heads)
        return self.heads[task]

    def shapes(self, embed: int) -> dict[str, tuple[int, ...]]:
        return {
            "labels/weight": (self.weights, embed),
            "labels/bias": (self.biases,),
            "tasks": (len(self.heads), embed),
        }
