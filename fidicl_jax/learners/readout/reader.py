"""Runs the T5 for the readout. One zero-shot pass gives a text's states and its names' scores."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, tee
from typing import NamedTuple

from fidicl_jax.data.examples import Answer, Example
from fidicl_jax.fusion.engine import Encoded, Engine, Outcome
from fidicl_jax.fusion.layout import Arrangement, Layout, Pass
from fidicl_jax.fusion.methods import ZERO_SHOT, Scoring
from fidicl_jax.fusion.scorer import Fusion, FusionScorer, Scores
from fidicl_jax.model.tokenizer import Tokenizer

# The decoder is made to begin an answer in each of these ways. Its state then holds the word that
# would follow, which describes the text even where the labels' names say nothing.
PROBES = ("", "I feel", "It is very", "How to", "Feeling")


class Window(NamedTuple):
    """Examples that the T5 has read together, with what it gave for each."""

    examples: list[Example]
    encoded: Encoded
    outcomes: list[Outcome]
    name_scores: list[Scores]


@dataclass(frozen=True)
class T5Reader:
    """Reads each example alone. A name is the tokens of a class's label, scored as an answer."""

    engine: Engine
    tokenizer: Tokenizer
    layout: Layout
    scoring: Scoring
    probes: Sequence[str] = PROBES

    def read(
        self, examples: Iterable[Example], names_for: Callable[[Example], Sequence[Answer]]
    ) -> Iterator[Window]:
        """Reads the examples a window at a time, and scores the names that `names_for` picks."""
        ahead, behind = tee(examples)
        passes = (self.probing_pass(example, names_for(example)) for example in ahead)
        windows = self.engine.planner.windows(passes, 1)
        return self.engine.map(self._run, ((list(islice(behind, len(w))), w) for w in windows))

    def score_names(self, window: Window, names: Iterable[Sequence[Answer]]) -> list[Scores]:
        """Scores further names for each of a window's examples, without encoding it again."""
        passes = list(map(self.scoring_pass, window.examples, names))
        outcomes = self.engine.decode(passes, window.encoded, None)
        return list(map(self._name_scores, passes, outcomes))

    def scoring_pass(self, example: Example, names: Sequence[Answer]) -> Pass:
        """Returns the pass that only scores `names`."""
        return self._arrangement.passes(example, names)[0]

    def probing_pass(self, example: Example, names: Sequence[Answer]) -> Pass:
        """Returns the pass that scores `names`, and also keeps the states after the probes."""
        scoring = self.scoring_pass(example, names)
        return scoring._replace(
            answers=(*scoring.answers, *self._probe_ids), num_probes=len(self.probes)
        )

    def zero_shot(self) -> FusionScorer:
        """Returns a plain scorer of choices, which uses no shots."""
        return Fusion(self.engine, ZERO_SHOT, self.layout, self.scoring)([])

    def _run(self, window: tuple[list[Example], list[Pass]]) -> Window:
        examples, passes = window
        encoded = self.engine.encode([pass_.segments for pass_ in passes])
        outcomes = self.engine.decode(passes, encoded, None)
        scores = list(map(self._name_scores, passes, outcomes))
        return Window(examples, encoded, outcomes, scores)

    def _name_scores(self, pass_: Pass, outcome: Outcome) -> Scores:
        count = len(pass_.answers) - pass_.num_probes
        lengths = [len(label) for label in pass_.answers[:count]]
        return self.scoring.combine(outcome.log_probs[None, :count], lengths)

    @cached_property
    def _arrangement(self) -> Arrangement:
        return Arrangement(ZERO_SHOT, self.layout, [])

    @cached_property
    def _probe_ids(self) -> list[Answer]:
        return [
            self.layout.probe_tokens(tuple(self.tokenizer.encode(probe)), ZERO_SHOT)
            for probe in self.probes
        ]
