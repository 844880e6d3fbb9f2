"""Trials of prediction: each method's speed, one query's latency, and fine-tuning's set-up."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import jax
import numpy as np

from fidicl_jax.bench.cost import scoring_flops
from fidicl_jax.bench.meter import measured
from fidicl_jax.bench.rounds import Figures, Trial
from fidicl_jax.bench.workload import SHOTS, Workload
from fidicl_jax.data.examples import Example
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.layout import Arrangement, Layout
from fidicl_jax.fusion.learner import Fusion, FusionScorer, Scorer
from fidicl_jax.fusion.methods import AUTO, FINETUNE, METHODS, ZERO_SHOT
from fidicl_jax.predict.readout.learner import Readout
from fidicl_jax.training.finetuning import FineTuner
from fidicl_jax.training.tuning import FineTune

_FEWEST_QUERIES = 3
_TIMED_UPDATES = 2


@dataclass(frozen=True)
class Scoring:
    engine: Engine
    workload: Workload
    queries: int  # of zero-shot. A method that needs over twice its FLOPs gets fewer.

    def speed(self, fusion: str, shots: int, **labels: Any) -> Trial:
        method = METHODS.get(fusion, ZERO_SHOT)
        arrangement = Arrangement(method, self._layout, self.workload.shots(shots))
        self.engine.planner.check(arrangement, self.engine.model.dtype.itemsize)
        queries = self.workload.sample(self.queries)
        dearer = self._flops(arrangement, queries) / self._flops(self._plain.arrangement, queries)
        if dearer > 2:
            queries = self.workload.sample(max(_FEWEST_QUERIES, round(self.queries / dearer)))
        flops = self._flops(arrangement, queries)

        def run() -> dict[str, float]:
            began = time.perf_counter()
            scorer = self._learn(fusion, shots)
            ready, before = time.perf_counter(), self.engine.encoded.copy()
            list(scorer(queries))
            seconds, encoded = time.perf_counter() - ready, self.engine.encoded - before
            figures = {
                "setup_seconds": ready - began,
                "queries_per_second": len(queries) / seconds,
                "padding": 1 - encoded["tokens"] / encoded["places"],
            }
            # The readout's work depends on what it learnt.
            return figures if fusion == AUTO else figures | {"flops_per_second": flops / seconds}

        return Trial({"fusion": fusion, "shots": shots, "queries": len(queries), **labels}, run)

    def latency(self, fusion: str, count: int) -> Figures:
        scorer = self._learn(fusion, SHOTS)

        def seconds(query: Example) -> float:
            with measured() as reading:
                list(scorer([query]))
            return seconds(query) if reading.compile_seconds else reading.seconds

        times = [seconds(query) for query in self.workload.sample(count)]
        middle, tail = np.percentile(times, [50, 99]).tolist()
        return {"fusion": fusion, "queries": count, "median_seconds": middle, "p99_seconds": tail}

    def fine_tuning(self) -> Trial:
        """Times a few of the paper's updates, and scales that to all of them."""
        times: list[float] = []

        def clock(steps: Iterator[Any], _: int) -> Iterator[Any]:
            for step in steps:
                began = time.perf_counter()
                yield step
                times.append(time.perf_counter() - began)

        few = FineTune(steps=_TIMED_UPDATES)
        tuner = FineTuner(self.engine, self.workload.tokenizer, few, clock)

        def run() -> dict[str, float]:
            times.clear()
            tuner.train([[shot] for shot in self.workload.shots(SHOTS)])
            return {"setup_seconds": fmean(times) * FineTune.steps}

        return Trial({"fusion": FINETUNE, "shots": SHOTS, "timed_updates": few.steps}, run)

    def _learn(self, fusion: str, shots: int) -> Scorer:
        supports = self.workload.shots(shots)
        if fusion == AUTO:
            return Readout(self._plain, self.workload.tokenizer)(supports)
        scorer = Fusion(self.engine, METHODS[fusion], self._layout)(supports)
        jax.block_until_ready([memory.pairs for memory in scorer.memories if memory])
        return scorer

    def _flops(self, arrangement: Arrangement, queries: Sequence[Example]) -> int:
        return scoring_flops(self.engine.model.config, arrangement, queries)

    @cached_property
    def _layout(self) -> Layout:
        return Layout.named("paper", self.workload.tokenizer)

    @cached_property
    def _plain(self) -> FusionScorer:
        return Fusion(self.engine, ZERO_SHOT, self._layout)([])


def relative_time(row: Figures, zero_shot: Figures, queries: int) -> float:
    """The paper's measure: setting up and scoring so many queries, against zero-shot."""
    seconds = row["setup_seconds"] + queries / row["queries_per_second"]
    return seconds * zero_shot["queries_per_second"] / queries


def break_even(row: Figures, tuned: Figures) -> float | None:
    """The queries after which fine-tuning has taken less time. None if it never has."""
    extra = 1 / row["queries_per_second"] - 1 / tuned["queries_per_second"]
    return max(0, tuned["setup_seconds"] - row["setup_seconds"]) / extra if extra > 0 else None
