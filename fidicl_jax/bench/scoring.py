"""Trials of prediction: each method's speed, one query's latency, and fine-tuning's set-up."""

import time
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fidicl_jax.bench.cost import scoring_flops
from fidicl_jax.bench.rounds import Figures, Trial
from fidicl_jax.bench.workload import SHOTS, Workload
from fidicl_jax.data.examples import Example
from fidicl_jax.fusion.causal_engine import CausalEngine
from fidicl_jax.fusion.causal_layout import layout_for
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.layout import Arrangement
from fidicl_jax.fusion.methods import AUTO, FINETUNE, METHODS, READOUT, ZERO_SHOT
from fidicl_jax.fusion.scorer import FusionScorer
from fidicl_jax.learners.base import Scorer
from fidicl_jax.learners.causal import causal_method
from fidicl_jax.learners.finetuning import FineTuner
from fidicl_jax.learners.registry import make_learner
from fidicl_jax.learners.tuning import FineTune
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.model.meter import measured
from fidicl_jax.model.record import Record

_FEWEST_QUERIES = 3
_TIMED_UPDATES = 2


@dataclass(frozen=True)
class ScoringTrials:
    engine: Engine
    workload: Workload
    queries: int  # of zero-shot. A method that needs over twice its FLOPs gets fewer.

    @property
    def is_causal(self) -> bool:
        return isinstance(self.engine, CausalEngine)

    @property
    def _layout(self) -> str:
        return "space" if self.is_causal else "paper"

    def speed(self, fusion: str, shots: int, **labels: Any) -> Trial:
        """Returns a trial of learning from so many shots, and then scoring the queries."""
        config, layout = self.engine.model.config, layout_for(self._layout, self.workload.tokenizer)
        method = METHODS.get(fusion, ZERO_SHOT)
        method = causal_method(method.name, None) if self.is_causal else method
        arranged = Arrangement(method, layout, self.workload.shots(shots))
        self.engine.planner.check(arranged, self.engine.model.dtype.itemsize)
        queries = self.workload.sample(self.queries)
        zero_shot_flops = scoring_flops(config, Arrangement(ZERO_SHOT, layout, []), queries)
        ratio = scoring_flops(config, arranged, queries) / zero_shot_flops
        if method.select or method.memory or self.is_causal:
            ratio = len(arranged.cached)
        if ratio > 2:
            queries = self.workload.sample(max(_FEWEST_QUERIES, round(self.queries / ratio)))
        flops = scoring_flops(config, arranged, queries)
        # The readout's work depends on what it learnt, and the count knows a T5 with no hooks.
        is_counted = not (fusion == AUTO or self.is_causal or method.select or method.memory)

        def run() -> dict[str, float]:
            began = time.perf_counter()
            scorer = self._learn(fusion, shots)
            ready, before = time.perf_counter(), self.engine.token_counts.copy()
            list(scorer(queries))
            seconds, encoded = time.perf_counter() - ready, self.engine.token_counts - before
            figures = {
                "setup_seconds": ready - began,
                "queries_per_second": len(queries) / seconds,
                "padding": 1 - encoded["tokens"] / encoded["places"],
            }
            return figures | {"flops_per_second": flops / seconds} if is_counted else figures

        return Trial({"fusion": fusion, "shots": shots, "queries": len(queries), **labels}, run)

    def latency(self, fusion: str, count: int) -> Figures:
        scorer = self._learn(fusion, SHOTS)

        def seconds(query: Example) -> float:
            with measured() as used:
                list(scorer([query]))
            return seconds(query) if used.compile_seconds else used.seconds

        times = [seconds(query) for query in self.workload.sample(count)]
        middle, tail = np.percentile(times, [50, 99]).tolist()
        return {"fusion": fusion, "queries": count, "median_seconds": middle, "p99_seconds": tail}

    def fine_tuning(self) -> Trial:
        """Times a few of the paper's updates, and scales that to all of them."""
        few = FineTune(steps=1 + _TIMED_UPDATES)
        tuner = FineTuner(self.engine, self.workload.tokenizer, few)

        def run() -> dict[str, float]:
            updates = tuner.updates([[shot] for shot in self.workload.shots(SHOTS)])
            ends = [time.perf_counter() for _ in map(jax.block_until_ready, updates)]
            # The first update also copies the weights, so the clock starts when it ends.
            return {"setup_seconds": (ends[-1] - ends[0]) / _TIMED_UPDATES * FineTune.steps}

        return Trial({"fusion": FINETUNE, "shots": SHOTS, "timed_updates": _TIMED_UPDATES}, run)

    def _learn(self, fusion: str, shots: int) -> Scorer:
        model, name = self.engine.model, READOUT if fusion == AUTO else fusion
        checkpoint = Checkpoint(
            "bench", model, self.workload.tokenizer, Record(layout=self._layout), ""
        )
        scorer = make_learner(name, checkpoint, engine=self.engine)(self.workload.shots(shots))
        if isinstance(scorer, FusionScorer):  # whose shots are encoded in the background
            jax.block_until_ready(jax.tree.leaves(scorer.memories))
        return scorer


def relative_time(row: Figures, zero_shot: Figures, queries: int) -> float:
    """Returns the paper's measure: the time to set up and score `queries`, over zero-shot's."""
    seconds = row["setup_seconds"] + queries / row["queries_per_second"]
    return seconds * zero_shot["queries_per_second"] / queries


def break_even(row: Figures, tuned: Figures) -> float | None:
    """Returns the number of queries after which fine-tuning has taken less time, or None."""
    extra = 1 / row["queries_per_second"] - 1 / tuned["queries_per_second"]
    return max(0, tuned["setup_seconds"] - row["setup_seconds"]) / extra if extra > 0 else None
