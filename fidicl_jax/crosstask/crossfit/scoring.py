"""Scores a model on a task by the answers that it generates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fidicl_jax.crosstask.crossfit.partition import Member
from fidicl_jax.data.examples import Example
from fidicl_jax.data.metrics import measure
from fidicl_jax.data.store import Store
from fidicl_jax.fusion.beams import Search
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.generation import generate
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.methods import ZERO_SHOT
from fidicl_jax.fusion.scorer import Fusion, FusionScorer
from fidicl_jax.io.identity import data_hash, key_of
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.model.t5 import T5
from fidicl_jax.model.tokenizer import Tokenizer

SEARCH = Search(beams=4, max_new_tokens=64)
ModelFor = Callable[[Member], T5]


def score(
    scorer: FusionScorer, rows: Sequence[Example], metric: str, tokenizer: Tokenizer, search: Search
) -> float:
    """Generates an answer to each row, and returns the `metric` of those against the targets."""
    answers = [tokenizer.decode(answer) for answer in generate(scorer, rows, search)]
    return measure(metric, answers, [tokenizer.decode(row.target) for row in rows])


@dataclass(frozen=True)
class AnswerValidator:
    """Scores each task by its own metric on its validation rows, with no fine-tuning."""

    store: Store
    members: Sequence[Member]
    layout: Layout
    limit: int | None
    search: Search = SEARCH
    models: Callable[[Checkpoint], ModelFor] = lambda checkpoint: lambda _: checkpoint.model

    @property
    def fingerprint(self) -> str:
        return key_of([[data_hash(member.task), member.metric] for member in self.members])

    @property
    def inputs(self) -> dict[str, int]:
        """The settings besides its data that decide its scores."""
        return {f"Downstream.{n}": getattr(self.search, n) for n in ("beams", "max_new_tokens")}

    def __call__(self, checkpoint: Checkpoint, between: Callable[[], None]) -> dict[str, float]:
        model_for, scores = self.models(checkpoint), {}
        for member in self.members:
            scores[member.name] = self.score(replace(checkpoint, model=model_for(member)), member)
            between()
        return scores

    def score(self, checkpoint: Checkpoint, member: Member) -> float:
        """Returns the checkpoint's zero-shot score on one task."""
        engine = Engine(checkpoint.model, attention=checkpoint.attention)
        scorer = Fusion(engine, ZERO_SHOT, self.layout)([])
        rows = member.test_rows(self.store, self.limit)
        return score(scorer, rows, member.metric, checkpoint.tokenizer, self.search)
