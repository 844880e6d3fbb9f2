"""A trained multi-task encoder: each task's classifier, and new labels by entailment."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jaxtyping import Float
from scipy.special import log_softmax

from fidicl_jax.crosstask.heads.batch import Builder, HeadBatch, log_probs
from fidicl_jax.crosstask.heads.tasks import NLI, Head, HeadTable
from fidicl_jax.data import entailment
from fidicl_jax.data.examples import Example
from fidicl_jax.data.store import Store, StoredTask
from fidicl_jax.errors import InputError
from fidicl_jax.evaluation.evaluate import data_hash
from fidicl_jax.fusion.engine import Engine, compiled
from fidicl_jax.io.identity import key_of
from fidicl_jax.model import sharding
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.model.t5 import T5
from fidicl_jax.training.params import Params

NAME = "heads"
_EXAMPLES = 16  # in a batch, on each device


class Decided(NamedTuple):
    log_probs: Float[np.ndarray, " candidates"]
    gold: int | None


def _everywhere(model: T5, own: Params, batch: HeadBatch, where: NamedSharding) -> Array:
    return jax.lax.with_sharding_constraint(log_probs(model, own, batch), where)


class Trained:
    def __init__(self, checkpoint: Checkpoint) -> None:
        system, self.tokenizer = checkpoint.record.system or {}, checkpoint.tokenizer
        if system.get("name") != NAME:
            raise InputError(f"{checkpoint.name} is not the export of a multi-task encoder")
        self.table, self._engine = (
            HeadTable([Head(**one) for one in system["heads"]]),
            Engine(checkpoint.model),
        )
        self._own = dict(checkpoint.method_params)
        if {n: x.shape for n, x in self._own.items()} != self.table.shapes(
            checkpoint.model.config.d_model
        ):
            raise InputError(f"the heads of {checkpoint.name} are missing or damaged")
        self._build = Builder(
            self.table, self.tokenizer, system["length"], self._engine.planner.devices
        )
        self.length: int = system["length"]

    def decide(
        self, task: str, examples: Iterable[Example], *, embedded: bool = True
    ) -> Iterator[list[Decided]]:
        """For each example: one decision, or one for each word."""
        engine, waiting = self._engine, iter(examples)
        program = compiled(_everywhere, "where", sharding.platform(engine.mesh))
        while some := list(islice(waiting, _EXAMPLES * engine.planner.devices)):
            batch, _, decisions = self._build(task, some, np.full(len(some), embedded))
            values = np.asarray(
                program(
                    engine.running,
                    self._own,
                    engine.split(batch),
                    where=sharding.along(engine.mesh),
                )
            )
            found: list[list[Decided]] = [[] for _ in some]
            for one in decisions:
                found[one.example].append(Decided(values[one.candidates], one.gold))
            yield from found

    def entail(
        self, texts: Iterable[str], labels: Sequence[str]
    ) -> Iterator[Float[np.ndarray, " labels"]]:
        """Log-probabilities from each hypothesis's odds, in which the head's bias cancels."""
        task = next((head.task for head in self.table.heads.values() if head.kind == NLI), None)
        if task is None:
            raise InputError(
                "new labels need a model that was trained on the NLI recast, as in tasksource_nli"
            )
        questions = (entailment.question(text, label) for text in texts for label in labels)
        examples = (Example(np.array(self.tokenizer.encode(one), np.int32)) for one in questions)
        odds = (
            one.log_probs[0] - one.log_probs[1]
            for (one,) in self.decide(task, examples, embedded=False)
        )
        while of_text := list(islice(odds, len(labels))):
            yield log_softmax(of_text)

    def score(self, store: Store, task: StoredTask, limit: int | None) -> dict[str, Any]:
        """On its validation rows. The majority answer is the commonest there."""
        file = store.open(task, "validation")
        rows = [file[i] for i in sorted(np.random.default_rng(0).permutation(len(file))[:limit])]
        known = [
            one for found in self.decide(task.name, rows) for one in found if one.gold is not None
        ]
        if not known:
            raise InputError(f"{task.name} has no validation row with an answer")
        return {
            "accuracy": float(np.mean([one.log_probs.argmax() == one.gold for one in known])),
            "majority": max(Counter(one.gold for one in known).values()) / len(known),
            "decisions": len(known),
        }


@dataclass(frozen=True)
class HeadValidator:
    store: Store
    tasks: Sequence[StoredTask]
    limit: int | None

    @property
    def fingerprint(self) -> str:
        return key_of([data_hash(task) for task in self.tasks])

    def __call__(self, checkpoint: Checkpoint, between: Callable[[], None]) -> dict[str, float]:
        trained, scores = Trained(checkpoint), {}
        for task in self.tasks:
            scores[task.name] = trained.score(self.store, task, self.limit)["accuracy"]
            between()
        return scores
