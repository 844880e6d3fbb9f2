"""A trained multi-task encoder: each task's classifier, and new labels by entailment."""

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

from fidicl_jax.crosstask.heads import scores
from fidicl_jax.crosstask.heads.batch import HeadBatch, HeadBatcher, outputs
from fidicl_jax.crosstask.heads.tasks import (
    MULTI_LABEL,
    NLI,
    REGRESSION,
    Head,
    HeadTable,
    target_numbers,
)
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
    values: Float[np.ndarray, " candidates"]  # log-probabilities, labels' logits or one number
    gold: int | None


def _replicated(model: T5, heads: Params, batch: HeadBatch, where: NamedSharding) -> Array:
    return jax.lax.with_sharding_constraint(outputs(model, heads, batch), where)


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
            if (head := self.table[task]).kind == REGRESSION:
                values = head.mean + head.deviation * values.astype(float)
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
        odds = (verdict.values[0] - verdict.values[1] for (verdict,) in verdicts)
        while of_text := list(islice(odds, len(labels))):
            yield log_softmax(of_text)

    def score(self, store: Store, task: StoredTask, limit: int | None) -> dict[str, Any]:
        """Returns the head's scores on validation rows, the main one first."""
        file = store.open(task, "validation")
        rows = [file[i] for i in sorted(np.random.default_rng(0).permutation(len(file))[:limit])]
        kind, decided = self.table[task.name].kind, self.decide(task.name, rows)
        if kind in (REGRESSION, MULTI_LABEL):
            values = np.array([decision.values for (decision,) in decided])
            gold = [target_numbers(row, self.tokenizer) for row in rows]
            if kind == REGRESSION:
                found = scores.of_numbers(values[:, 0], np.array(gold)[:, 0])
            else:
                flags = np.array([np.isin(range(values.shape[1]), labels) for labels in gold])
                found = scores.of_label_sets(values > 0, flags)
            return found | {"decisions": len(rows)}
        known = [(d.values.argmax(), d.gold) for one in decided for d in one if d.gold is not None]
        if not known:
            raise InputError(f"{task.name} has no validation row with an answer")
        return scores.of_classes(*zip(*known, strict=True)) | {"decisions": len(known)}


@dataclass(frozen=True)
class HeadValidator:
    store: Store
    tasks: Sequence[StoredTask]
    limit: int | None

    @property
    def fingerprint(self) -> str:
        return key_of([data_hash(task) for task in self.tasks])

    def __call__(self, checkpoint: Checkpoint, between: Callable[[], None]) -> dict[str, float]:
        trained, found = TrainedHeads(checkpoint), {}
        for task in self.tasks:
            found[task.name], *_ = trained.score(self.store, task, self.limit).values()
            between()
        return found
