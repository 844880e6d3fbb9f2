"""One task's examples as a batch, and its outputs and loss.

Each kind of task comes down to decisions among candidates. A candidate is a token's state and a
label: classes share a token, options share a label, and a tagger decides at each word. The
candidates of a regression or multi-label head do not compete: each has a target of its own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Bool, Float, Int

from fidicl_jax.crosstask.heads.tasks import (
    CHOICES,
    MULTI_LABEL,
    REGRESSION,
    TAGS,
    Head,
    HeadTable,
    target_numbers,
)
from fidicl_jax.data.examples import Example, Ids
from fidicl_jax.fusion import core
from fidicl_jax.fusion.core import NONE, AnyArray, Rows
from fidicl_jax.fusion.packing import Packer, bucket, rows_needed
from fidicl_jax.model.dropout import Dropout
from fidicl_jax.model.t5 import T5
from fidicl_jax.model.tokenizer import EOS, Tokenizer
from fidicl_jax.training.params import Params

_OPTION_TOKENS = 64
_SOFTMAX, _SIGMOID, _LINEAR = range(3)
_LINKS = {MULTI_LABEL: _SIGMOID, REGRESSION: _LINEAR}


class HeadBatch(NamedTuple):
    rows: Rows
    task: Int[AnyArray, "rows length"]  # whose embedding is added at a token, or NONE
    token: Int[AnyArray, " candidates"]
    weight_row: Int[AnyArray, " candidates"]
    bias_row: Int[AnyArray, " candidates"]
    decision: Int[AnyArray, " candidates"]  # the place of its first candidate
    gold: Float[AnyArray, " candidates"]  # its weight in the loss
    link: Int[AnyArray, " candidates"]  # data, so that one program serves every kind of head
    target: Float[AnyArray, " candidates"]  # a flag or a standard score, unless it is in a softmax


class Decision(NamedTuple):
    example: int
    candidates: slice
    gold: int | None


@dataclass(frozen=True)
class HeadBatcher:
    table: HeadTable
    tokenizer: Tokenizer
    length: int  # the most tokens in a segment
    shards: int
    few_shapes: bool = False  # at the price of more padding

    def __call__(
        self, task: str, examples: Sequence[Example], embedded: Bool[np.ndarray, " examples"]
    ) -> tuple[HeadBatch, list[Ids], list[Decision]]:
        """Returns the batch, its segments and its decisions.

        Where `embedded` is false, the example goes without its task's embedding.
        """
        kind, number = self.table[task].kind, list(self.table.heads).index(task)
        labels = list(zip(self.table.weight_rows[task], self.table.bias_rows[task], strict=True))
        groups = [self._segments(example, kind) for example in examples]
        segments = [segment for group in groups for segment in group]
        sizes = [len(segment) for segment in segments]
        longest, bits, step = (self.length, 1, 1024) if self.few_shapes else (max(sizes), 2, 256)
        packer, length = Packer(segments), bucket(longest, 128)
        rows = packer.take(bucket(rows_needed(sizes, length), self.shards, bits), length)
        places = iter(packer.tokens([[segment] for segment in segments]))
        tasks = np.full(rows.ids.size, NONE, np.int32)
        lines: list[tuple[int, ...]] = []  # each candidate's token, weight row, bias row, decision
        decisions = []
        for index, (example, group) in enumerate(zip(examples, groups, strict=True)):
            tokens = list(islice(places, len(group)))
            firsts = [segment[0] for segment in tokens]
            tasks[firsts] = number if embedded[index] else NONE
            asked = [(firsts, example.gold)]
            if kind == TAGS:
                asked = [([tokens[0][1 + at]], tag) for at, tag in self._words(example)]
            for readers, gold in asked:
                first = len(lines)
                lines += [(token, *label, first) for token in readers for label in labels]
                decisions.append(Decision(index, slice(first, len(lines)), gold))
        size = bucket(len(lines), math.lcm(step, self.shards), 1)
        lines += [(0, 0, 0, at) for at in range(len(lines), size)]
        token, weight_row, bias_row, decision = np.array(lines, np.int32).T
        right = np.zeros(size, np.float32)
        right[[d.candidates.start + d.gold for d in decisions if d.gold is not None]] = 1
        link = np.full(size, _LINKS.get(kind, _SOFTMAX), np.int32)
        target = np.zeros(size, np.float32)
        for index, candidates, _ in decisions if kind in _LINKS else ():
            if examples[index].target:
                right[candidates] = 1
                target[candidates] = self._targets(self.table[task], examples[index])
        by_token = tasks.reshape(rows.ids.shape)
        batch = HeadBatch(
            rows, by_token, token, weight_row, bias_row, decision, right, link, target
        )
        return batch, segments, decisions

    def _targets(self, head: Head, example: Example) -> list[float]:
        numbers = target_numbers(example, self.tokenizer)
        if head.kind == REGRESSION:
            return [(numbers[0] - head.mean) / head.deviation]
        return [label in numbers for label in range(len(head.labels))]

    def _segments(self, example: Example, kind: str) -> list[Ids]:
        """Returns the input, once for each option if it has any. A sentinel is the class token."""
        room = min(_OPTION_TOKENS, self.length // 2)
        endings = [option[:room] for option in example.choices] if kind == CHOICES else [()]
        texts = ([*example.input[: self.length - 2 - len(end)], *end] for end in endings)
        return [np.array([self.tokenizer.mark, *text, EOS], np.int32) for text in texts]

    def _words(self, example: Example) -> list[tuple[int, int | None]]:
        """Returns the place of each word's first token, with its tag if that is known."""
        starts = [at for at, token in enumerate(example.input) if self.tokenizer.starts_word(token)]
        tags: list[Any] = list(map(int, target_numbers(example, self.tokenizer)))
        if len(tags) != len(starts):  # a word that the tokenizer drops or splits
            tags = [None] * len(starts)
        return [pair for pair in zip(starts, tags, strict=True) if pair[0] < self.length - 2]


def total_loss(batch: HeadBatch, values: Float[Array, " candidates"]) -> Float[Array, ""]:
    """Returns the weighted loss of `outputs`: cross-entropy, or half the squared error."""
    binary = optax.sigmoid_binary_cross_entropy(values, batch.target)
    own = jnp.where(batch.link == _SIGMOID, binary, optax.l2_loss(values, batch.target))
    return (jnp.where(batch.link == _SOFTMAX, -values, own) * batch.gold).sum()


def outputs(
    model: T5, heads: Params, batch: HeadBatch, key: Array | None = None, **options: Any
) -> Float[Array, " candidates"]:
    """Returns each candidate's log-probability within its decision. `key` turns on dropout.

    A multi-label head gives each label's logit, and a regression head a standard score.
    """
    numbers = jnp.arange(batch.task.size).reshape(batch.task.shape)
    dropout = Dropout() if key is None else Dropout.of(model.config.dropout_rate, key, numbers)
    added = jnp.where(batch.task[..., None] == NONE, 0, heads["tasks"][batch.task])
    encoded = core.encode(model, batch.rows, dropout, added=added, **options)
    weights, biases = heads["labels/weight"][batch.weight_row], heads["labels/bias"][batch.bias_row]
    logits = (core.gather(encoded, batch.token) * weights).sum(1) + biases
    peak = jax.ops.segment_max(jax.lax.stop_gradient(logits), batch.decision, len(logits))
    shifted = logits - peak[batch.decision]
    totals = jax.ops.segment_sum(jnp.exp(shifted), batch.decision, len(logits))
    return jnp.where(batch.link == _SOFTMAX, shifted - jnp.log(totals[batch.decision]), logits)
