"""How shots and queries become a decoder-only model's tokens, and which shots share a window."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fidicl_jax.data.examples import Answer, Example, Ids
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.methods import Method
from fidicl_jax.model.causal_tokenizer import CausalTokenizer
from fidicl_jax.model.record import CAUSAL_LAYOUTS
from fidicl_jax.model.tokenizer import PAD, Tokenizer

_MOST_INPUT, _MOST_ANSWER = 1024, 256


@dataclass(frozen=True, kw_only=True)
class CausalLayout(Layout):
    """An answer follows its input after `gap`, and a blank line follows each shot."""

    tokenizer: CausalTokenizer
    gap: str

    @classmethod
    def of(cls, name: str, tokenizer: CausalTokenizer) -> "CausalLayout":
        if name not in CAUSAL_LAYOUTS:
            raise InputError(f"the {name} layout is for T5; this model has space or newline")
        answer = min(_MOST_ANSWER, tokenizer.context // 16)
        newline = tuple(tokenizer.following("\n", ""))
        end = newline if name == "newline" else ()
        # One position is for the first token.
        room = min(_MOST_INPUT, tokenizer.context - answer - len(end) - 1)
        return cls(
            tokenizer=tokenizer,
            gap="" if end else " ",
            input_marker=(),
            output_marker=2 * newline,
            query_start=(),
            query_end=end,
            zero_shot_start=tokenizer.start,
            cue=tuple(tokenizer.following("\n", "Answer:")),
            shot_input=room,
            query_input=room,
            zero_shot_input=room,
            shot_target=answer,
            answer=answer,
            zero_shot_answer=answer,
        )

    def cut(self, ids: Ids, limit: int) -> Ids:
        """Keeps the end, which the answer continues."""
        return ids[-limit:]

    def answer_tokens(self, answer: Answer, method: Method | None = None) -> Answer:
        return _continuation(self.tokenizer, self.gap, answer)[: self.answer]

    def probe_tokens(self, probe: Answer, method: Method) -> Answer:
        return (*(self.answer_tokens(probe) if probe else ()), PAD)

    def shot(self, example: Example) -> Ids:
        answer = self.answer_tokens(example.target) if example.target else ()
        end = np.array([*self.query_end, *answer, *self.output_marker], np.int32)
        return np.concatenate([self.cut(example.input, self.shot_input), end], dtype=np.int32)

    def windows(
        self, sizes: Sequence[int], classes: Sequence[Hashable], count: int | None
    ) -> list[list[int]]:
        """Deals the shots, of these sizes, to `count` windows, each class evenly.

        By default, there are as few as leave a quarter of the context to the query. Several windows
        end at one position, so any shot that would take more than that is left out.
        """
        context = self.tokenizer.context
        room = context - 2 if count == 1 else context - min(context // 4, _MOST_INPUT) - 1
        first: dict[Hashable, int] = {}
        order = np.argsort([first.setdefault(one, len(first)) for one in classes], kind="stable")
        order = order[np.array(sizes)[order] <= room]
        tried = max(1, min(count or -(-sum(sizes[n] for n in order) // room), len(order)))
        while True:
            dealt = [sorted(order[start::tried].tolist()) for start in range(tried)]
            kept = [one[: (np.cumsum([sizes[n] for n in one]) <= room).sum()] for one in dealt]
            if count or kept == dealt:
                return kept
            tried += 1


def layout_for(name: str, tokenizer: Tokenizer) -> Layout:
    """Returns the layout of this name, for either kind of model."""
    if isinstance(tokenizer, CausalTokenizer):
        return CausalLayout.of(name, tokenizer)
    return Layout.named(name, tokenizer)


@lru_cache(maxsize=16_384)
def _continuation(tokenizer: CausalTokenizer, gap: str, answer: Answer) -> Answer:
    """A choice was tokenised alone, but a space before it belongs to its first token."""
    if not gap:
        return answer
    return tuple(tokenizer.following(gap, tokenizer.decode(answer)))
