"""Learns a held-out task from one few-shot sample: by a grid of fine-tunings, or in context."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from fidicl_jax.crosstask.crossfit.partition import Member
from fidicl_jax.crosstask.crossfit.scoring import SEARCH, score
from fidicl_jax.data.examples import Example
from fidicl_jax.data.few_shot import SEEDS, samples
from fidicl_jax.data.store import Store
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.beams import Search
from fidicl_jax.fusion.scorer import Fusion
from fidicl_jax.io.checked import Checked, Count
from fidicl_jax.learners.finetuning import FineTuner
from fidicl_jax.learners.tuning import FineTune
from fidicl_jax.training.config import Optimizer


@dataclass(frozen=True, kw_only=True)
class Downstream(Checked):
    """The grid of fine-tunings on each held-out sample, and how answers are generated."""

    rates: Sequence[float] = (1e-5, 2e-5, 5e-5)
    batches: Sequence[int] = (2, 4, 8)
    steps: int = 1000
    warmup: float = 0.1  # a share of the steps
    check_every: Count = 100  # and at the last step
    beams: int = SEARCH.beams
    max_new_tokens: int = SEARCH.max_new_tokens
    limit: Count | None = None  # of each task's test rows

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.grid:
            raise InputError("Downstream.rates and Downstream.batches must not be empty")
        _ = self.search  # which checks its own fields

    @property
    def search(self) -> Search:
        return Search(self.beams, self.max_new_tokens)

    @property
    def grid(self) -> list[FineTune]:
        return [
            _Tuning(steps=self.steps, batch=batch, learning_rate=rate, warmup=self.warmup)
            for rate, batch in product(self.rates, self.batches)
        ]


@dataclass(frozen=True, kw_only=True)
class _Tuning(FineTune):
    max_input: ClassVar[int] = 511
    max_target: ClassVar[int] = 64
    smoothing: ClassVar[float] = 0.1
    summed: ClassVar[bool] = True

    @property
    def optimizer(self) -> Optimizer:
        return Optimizer(learning_rate=self.learning_rate, warmup=self.warmup, clip_norm=0.1)


class HeldOutSample:
    """One few-shot sample of a held-out task: its train and dev rows, and the task's test rows."""

    def __init__(self, store: Store, member: Member, seed: int, settings: Downstream) -> None:
        file, self._settings = store.open(member.task, member.task.few_shot_split), settings
        (sample,) = samples(member.name, file, store.tokenizer, [seed])
        self.train, self.dev = ([file[row] for row in rows] for rows in sample)
        self.test: list[Example] = member.test_rows(store, settings.limit, [*SEEDS, seed])
        self._score = partial(
            score, metric=member.metric, tokenizer=store.tokenizer, search=settings.search
        )

    def in_context(self, fusion: Fusion) -> dict[str, Any]:
        return {"test": self._score(fusion(self.train), self.test)}

    def fine_tuned(self, tuner: FineTuner) -> dict[str, Any]:
        """Searches the grid, and tests only the checkpoint that is best on dev, or the earliest."""
        best: dict[str, Any] = {"dev": -math.inf}
        for tuning in self._settings.grid:
            tuner.settings = tuning
            for step, params in enumerate(tuner.updates([[row] for row in self.train]), 1):
                if step % self._settings.check_every and step != tuning.steps:
                    continue
                if (dev := self._score(tuner.scorer(params), self.dev)) > best["dev"]:
                    kept = jax.tree.map(jnp.copy, params)
                    best = {"rate": tuning.learning_rate, "batch": tuning.batch}
                    best |= {"step": step, "dev": dev}
        return best | {"test": self._score(tuner.scorer(kept), self.test)}
