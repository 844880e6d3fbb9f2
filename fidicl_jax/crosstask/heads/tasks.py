"""What each task's head is, and where its weights lie among all the heads'."""

from collections.abc import Sequence
from typing import NamedTuple

from fidicl_jax.data.store import Store, StoredTask
from fidicl_jax.errors import InputError, unknown

KINDS = CLASSES, CHOICES, TAGS, NLI = "classes", "choices", "tags", "nli"


class Head(NamedTuple):
    task: str
    kind: str
    labels: Sequence[str]  # none for multiple choice

    @classmethod
    def of(cls, store: Store, task: StoredTask) -> "Head":
        if task.template not in KINDS:
            raise InputError(
                f"{task.name} is a prompted task; a head needs one with the recast "
                f"{', '.join(KINDS[:-1])} or {KINDS[-1]}, as in the mixture tasksource_heads"
            )
        choices = () if task.template == CHOICES else store.open(task, "train")[0].choices
        return cls(task.name, task.template, [store.tokenizer.decode(ids) for ids in choices])


class HeadTable:
    """Heads with the same set of labels share their weights, but not their biases."""

    def __init__(self, heads: Sequence[Head]) -> None:
        self.heads = {head.task: head for head in heads}
        weights: dict[object, int] = {}
        self.weight_rows: dict[str, list[int]] = {}
        self.bias_rows: dict[str, list[int]] = {}
        self.biases = 0
        for head in heads:
            owner = frozenset(head.labels) or head.task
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
