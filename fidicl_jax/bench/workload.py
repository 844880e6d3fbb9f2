"""What is timed: a task's examples, or random tokens of RTE's lengths."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import cast

import numpy as np

from fidicl_jax.data.examples import Example
from fidicl_jax.data.store import Store
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.evaluation.task_data import TaskData
from fidicl_jax.model.tokenizer import Tokenizer

SHOTS = 16
TEMPLATE = "GPT-3 style"
# Under that template: every twentieth quantile of the 277 queries' tokens, and seed 0's shots.
_QUERY_TOKENS = (
    24, 36, 42, 44, 48, 50, 53, 56, 58, 61, 63, 67, 71,
    77, 83, 92, 113, 138, 157, 175, 256,
)  # fmt: skip
_SHOT_TOKENS = (63, 126, 126, 140, 74, 63, 56, 208, 46, 43, 106, 54, 213, 67, 103, 152)
_QUERIES, _CHOICES = 277, ((5,), (6, 7, 8))
_IDS = 10, 100  # within any vocabulary


class _Words:
    """Stands in for a tokenizer, with as many tokens as T5's gives the markers and the probes."""

    mark = 2

    def encode(self, text: str) -> list[int]:
        words = text.replace("Input", "In put").replace("Output", "Out put").split()
        return [_IDS[0] + sum(word.encode()) % (_IDS[1] - _IDS[0]) for word in words]


@dataclass(frozen=True)
class Workload:
    name: str
    tokenizer: Tokenizer
    supports: Sequence[Example]
    queries: Sequence[Example]

    @classmethod
    def random(cls) -> "Workload":
        rng = np.random.default_rng(0)

        def example(size: float, number: int) -> Example:
            ids, gold = rng.integers(*_IDS, round(size), np.int32), number % len(_CHOICES)
            return Example(ids, _CHOICES[gold], _CHOICES, gold)

        places = rng.permutation(np.linspace(0, len(_QUERY_TOKENS) - 1, _QUERIES))
        sizes = np.interp(places, range(len(_QUERY_TOKENS)), _QUERY_TOKENS)
        shots, queries = ([example(n, i) for i, n in enumerate(s)] for s in (_SHOT_TOKENS, sizes))
        return cls("random tokens of RTE's lengths", cast(Tokenizer, _Words()), shots, queries)

    @classmethod
    def stored(cls, store: Store, name: str, template: str | None) -> "Workload":
        tasks = {task.template: task for task in store.select(name).tasks}
        template = template or (TEMPLATE if TEMPLATE in tasks else next(iter(tasks), ""))
        if template not in tasks:
            raise unknown("template", template, tasks)
        data = TaskData(store, tasks[template])
        supports, (queries, _) = data.supports(SHOTS, 0), data.queries(None)
        if not supports or not queries:
            raise InputError(f"{name} lacks {SHOTS} shots, or queries with choices, in {template}")
        return cls(f"{data.task.dataset}, {template}", store.tokenizer, supports, queries)

    def shots(self, count: int) -> list[Example]:
        """Returns `count` shots, repeated if need be. The engine saves no time on a repeat."""
        return list(islice(cycle(self.supports), count))

    def sample(self, count: int) -> list[Example]:
        """Returns `count` queries, in order, whose lengths are spread like those of all."""
        by_length = np.argsort([len(query.input) for query in self.queries], kind="stable")
        rounds, rest = divmod(count, len(by_length))
        places = ((np.arange(rest) + 0.5) * len(by_length) / max(rest, 1)).astype(int)
        return [*self.queries] * rounds + [self.queries[i] for i in sorted(by_length[places])]
