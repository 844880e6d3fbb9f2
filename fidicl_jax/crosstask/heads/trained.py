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

from fidicl_jax.crosstask.heads.batch import HeadBatch, HeadBatcher, log_probs
from fidicl_jax.crosstask.heads.tasks import NLI, Head, HeadTable
from fidicl_jax.data import entailment
from fidicl_jax.data.examples import Example
from fidicl_jax.data.store import Store, StoredTask
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.engine import Engine, compiled
from fidicl_jax.io.identity import data_hash, key_of
from fidicl_jax.model import sharding
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.model.t5 import T5
from fidicl_jax.training.params import Params

NAME = "heads"
_EXAMPLES = 16  # in a batch, on each device


class Decided(NamedTuple):
    log_probs: Float[np.ndarray, " candidates"]
    gold: int | None


def _replicated(model: T5, heads: Params, batch: HeadBatch, where: NamedSharding) -> Array:
    return jax.lax.with_sharding_constraint(log_probs(model, heads, batch), where)


class TrainedHeads:
    """An exported multi-task encoder, with the head of each task."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        system, self.tokenizer = checkpoint.record.system or {}, checkpoint.tokenizer
        if system.get("name") != NAME:
            raise InputError(f"{checkpoint.name} is not the export of a multi-task encoder")
        self.table = HeadTable([Head(**head) for head in system["heads"]])
        self.length: int = system["length"]
        self._engine = Engine(checkpoint.model, attention=checkpoint.attention)
        self._params = dict(checkpoint.method_params)
        shapes = {name: value.shape for name, value in self._params.items()}
        if shapes != self.table.shapes(checkpoint.model.config.d_model):
            raise InputError(f"the heads of {checkpoint.name} are missing or damaged")

    def decide(
        self, task: str, examples: Iterable[Example], *, embedded: bool = True
    ) -> Iterator[list[Decided]]:
        """Yields each example's decisions: a single one, or from a tagger one for each word."""
        engine, waiting, where = self._engine, iter(examples), sharding.along(self._engine.mesh)
        build = HeadBatcher(self.table, self.tokenizer, self.length, engine.planner.devices)
        program = compiled(_replicated, "where", sharding.platform(engine.mesh))
        while chunk := list(islice(waiting, _EXAMPLES * engine.planner.devices)):
            batch, _, decisions = build(task, chunk, np.full(len(chunk), embedded))
            values = np.asarray(
                program(engine.inference_model, self._params, engine.upload(batch), where)
            )
            found: list[list[Decided]] = [[] for _ in chunk]
            for example, candidates, gold in decisions:
                found[example].append(Decided(values[candidates], gold))
            yield from found

    def entail(
        self, texts: Iterable[str], labels: Sequence[str]
    ) -> Iterator[Float[np.ndarray, " labels"]]:
        """Yields each text's log-probabilities of the labels, from their odds of entailment.

        The softmax over the labels cancels the head's bias.
        """
        task = next((head.task for head in self.table.heads.values() if head.kind == NLI), None)
        if task is None:
            raise InputError("new labels need training on the NLI recast, as in tasksource_nli")
        questions = (entailment.question(text, label) for text in texts for label in labels)
        examples = (Example(np.array(self.tokenizer.encode(text), np.int32)) for text in questions)
        verdicts = self.decide(task, examples, embedded=False)
        odds = (verdict.log_probs[0] - verdict.log_probs[1] for (verdict,) in verdicts)
        while of_text := list(islice(odds, len(labels))):
            yield log_softmax(of_text)

    def score(self, store: Store, task: StoredTask, limit: int | None) -> dict[str, Any]:
        """Returns the accuracy on validation rows, beside that of their commonest answer."""
        file = store.open(task, "validation")
        rows = [file[i] for i in sorted(np.random.default_rng(0).permutation(len(file))[:limit])]
        known = [d for found in self.decide(task.name, rows) for d in found if d.gold is not None]
        if not known:
            raise InputError(f"{task.name} has no validation row with an answer")
        return {
            "accuracy": float(np.mean([d.log_probs.argmax() == d.gold for d in known])),
            "majority": max(Counter(d.gold for d in known).values()) / len(known),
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
        trained, scores = TrainedHeads(checkpoint), {}
        for task in self.tasks:
            scores[task.name] = trained.score(self.store, task, self.limit)["accuracy"]
            between()
        return scores
