"""The one place where examples become the token sequences that the model sees."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from fidicl_jax.data.examples import Answer, Example, Ids
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.fusion.methods import Method
from fidicl_jax.model.record import CAUSAL_LAYOUTS, LAYOUTS
from fidicl_jax.model.tokenizer import EOS, Tokenizer


def _join(*pieces: Ids) -> Ids:
    return np.concatenate(pieces, dtype=np.int32, casting="unsafe")


@lru_cache(maxsize=4096)
def _ids(*pieces: Answer) -> Ids:
    """Joins tuples into an array. It is cached, since markers and labels recur."""
    return np.array(sum(pieces, ()), np.int32)


def _span(example: Example, start: int, limit: int) -> tuple[int, int]:
    first, last = example.span or (0, len(example.input))
    return start + min(first, limit), start + min(last, limit)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The marker tokens around shots and queries, and the limits on their lengths in tokens.

    Limits on inputs count `Example.input` without the markers, and those on answers count EOS too.
    """

    input_marker: tuple[int, ...]
    output_marker: tuple[int, ...]
    query_start: tuple[int, ...]
    query_end: tuple[int, ...]
    shot_input: int = 256
    shot_target: int = 64
    query_input: int = 256
    answer: int = 256
    zero_shot_input: int = 1024
    zero_shot_answer: int = 1024
    cut_answers_keep_eos: bool = True
    zero_shot_start: tuple[int, ...] = ()
    cue: tuple[int, ...] = ()  # ends a classifier's default prompt

    @classmethod
    def named(cls, name: str, tokenizer: Tokenizer) -> "Layout":
        """Returns the "paper" layout, which marks a query's start, or "t5", which adds EOS."""
        if name in CAUSAL_LAYOUTS:
            raise InputError(f"the {name} layout is for decoder-only models; a T5 has paper or t5")
        if name not in LAYOUTS:
            raise unknown("layout", name, LAYOUTS)
        return cls(
            input_marker=tuple(tokenizer.encode("# Input #")),
            output_marker=tuple(tokenizer.encode("# Output #")),
            query_start=(tokenizer.mark,) if name == "paper" else (),
            query_end=() if name == "paper" else (EOS,),
        )

    def for_training(self) -> "Layout":
        """Returns the layout with the limits of the paper's meta-training and of T0."""
        return replace(
            self,
            shot_input=252,
            shot_target=60,
            query_input=255,
            answer=64,
            zero_shot_answer=256,
            cut_answers_keep_eos=False,
        )

    def input_limit(self, method: Method) -> int:
        return self.zero_shot_input if method.shots == "ignored" else self.query_input

    def cut(self, ids: Ids, limit: int) -> Ids:
        return ids[:limit]

    def probe_tokens(self, probe: Answer, method: Method) -> Answer:
        """Returns a probe's tokens and one more, so that the state after the probe is computed."""
        return self.answer_tokens(probe, method)

    def answer_tokens(self, answer: Answer, method: Method) -> Answer:
        """Returns the decoder's target tokens for a choice or a target: cut, and with EOS."""
        return self._with_eos(
            answer, self.zero_shot_answer if method.shots == "ignored" else self.answer
        )

    def shot(self, example: Example) -> Ids:
        """Returns a shot's tokens. A missing input or target is left out with its marker."""
        start = self.input_marker if len(example.input) else ()
        target = self._with_eos(example.target, self.shot_target)
        end = _ids(self.output_marker, target) if example.target else _ids()
        return _join(_ids(start), example.input[: self.shot_input], end)

    def shot_span(self, example: Example) -> tuple[int, int]:
        """Returns the start and end of the shot's text within `shot(example)`."""
        return _span(example, len(self.input_marker) if len(example.input) else 0, self.shot_input)

    def target_start(self, example: Example) -> int:
        """Returns where the target's marker stands within `shot(example)`."""
        return len(self.shot(replace(example, target=())))

    def _with_eos(self, answer: Answer, limit: int) -> Answer:
        if self.cut_answers_keep_eos:
            return (*answer[: limit - 1], EOS)
        return (*answer, EOS)[:limit]


class Pass(NamedTuple):
    """One run of the decoder: it attends to `segments`, each encoded alone, and to any cache."""

    segments: tuple[Ids, ...]
    answers: tuple[Answer, ...]  # the tokens of each choice, with EOS
    span: tuple[int, int]  # the query's text within the first segment
    num_probes: int = 0  # how many of the last answers are probes, whose decoder states are kept


class Arrangement:
    """How one method lays out one support set.

    A query is scored by each of its `passes` against each of the `cached` sets of shots.
    """

    def __init__(self, method: Method, layout: Layout, supports: Sequence[Example]) -> None:
        self.method, self.layout = method, layout
        shots = [] if method.shots == "ignored" else [layout.shot(shot) for shot in supports]
        if not shots and (method.pass_per_shot or method.shots == "paired"):
            raise InputError(f"{method.name} needs at least one shot")
        groups = [[shot] for shot in shots] if method.pass_per_shot else [shots]
        self.cached: list[list[Ids]] = groups if method.shots == "cached" and shots else []
        self._supports, self._limit = supports, layout.input_limit(method)
        start = layout.zero_shot_start if method.shots == "ignored" else layout.query_start
        self._around = _ids(start), _ids(layout.query_end)
        # A number for each shot, which is equal for shots with equal targets.
        seen: dict[Answer, int] = {}
        self.shot_classes = [seen.setdefault(shot.target, len(seen)) for shot in supports]
        # For each pass, what stands before the query in each of its segments.
        self.prefixes: list[list[Ids]] = [[_ids()]]
        if method.shots == "joined":
            self.prefixes = [[_join(_ids(), *group)] for group in groups]
        elif method.shots == "paired":
            self.prefixes = groups

    @cached_property
    def shot_spans(self) -> list[tuple[int, int]]:
        return [self.layout.shot_span(shot) for shot in self._supports] if self.cached else []

    @cached_property
    def target_starts(self) -> list[int]:
        return [self.layout.target_start(shot) for shot in self._supports] if self.cached else []

    def segments(self, query: Example) -> list[list[Ids]]:
        """Returns, for each pass, the sequences that the encoder reads for `query`."""
        text, (start, end) = self.layout.cut(query.input, self._limit), self._around
        return [[_join(prefix, start, text, end) for prefix in group] for group in self.prefixes]

    def passes(self, query: Example, answers: Sequence[Answer]) -> list[Pass]:
        """Returns the decoder's passes that score `answers` for `query`."""
        labels = tuple(self.layout.answer_tokens(answer, self.method) for answer in answers)
        return [
            Pass(tuple(own), labels, _span(query, len(first) + len(self._around[0]), self._limit))
            for own, (first, *_) in zip(self.segments(query), self.prefixes, strict=True)
        ]
