"""Turns a user's row into the example that a classifier's models read."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fidicl_jax.data.examples import Answer, Example, Ids
from fidicl_jax.learners.base import Learner
from fidicl_jax.predict.models import Models
from fidicl_jax.predict.prompt import MUCH_UNKNOWN, Prompt, Prompter, Tally
from fidicl_jax.predict.task import Item

_NO_TOKENS = np.zeros(0, np.int32)


class ExampleMaker:
    """Adds an encoder's tokens and the user's vector to what `Prompter` makes for a T5.

    An encoder reads the text alone, without the instruction. Under a template, it reads the columns
    that the template does.
    """

    def __init__(self, prompt: Prompt, models: Models, learner: Learner) -> None:
        self._prompt, encoder = prompt, models.encoder or models.student
        self._prompter = models.t5 and Prompter(
            prompt, models.t5.tokenizer, learner.layout, learner.method
        )
        self._tokenizer, self._encoder_counts = encoder and encoder.tokenizer, bool(models.encoder)

    @property
    def text_limit(self) -> int:
        """The most tokens of a text that its main model reads."""
        if self._prompter:
            return self._prompter.text_limit
        own = self._tokenizer.limit if self._tokenizer else 0
        return min(own, self._prompt.max_tokens or own)

    def example(self, item: Item, choices: tuple[str, ...], tally: Tally) -> Example | None:
        """Returns the item with its choices, or None if it has nothing for its models to read."""
        unknown_before = tally["unknown"]
        if self._prompter:
            if (example := self._prompter.example(item, choices, tally)) is None:
                return None
        else:
            tally["rows"] += 1
            if item.is_empty if self._tokenizer else item.vector is None:
                tally["empty"] += 1
                return None
            example = Example(_NO_TOKENS, choices=self.answers(choices))
        if not self._tokenizer:
            return example if item.vector is None else replace(example, vector=item.vector)
        prompt, text = self._prompt, " ".join(map(str, item.fields.values()))
        ids, is_cut = self._tokenizer.encode(text, prompt.max_tokens, keep_tail=prompt.keep_tail)
        if self._encoder_counts:
            is_lost = self._tokenizer.unknown in ids
            is_lost = is_lost and self._tokenizer.unknown_share(text) > MUCH_UNKNOWN
            if not self._prompter:
                tally.update(cut=is_cut, unknown=is_lost)
            elif not is_lost:  # a text counts as unknown only if no model knows it
                tally["unknown"] = unknown_before
        return replace(example, sentence=ids, vector=item.vector)

    def answers(self, choices: tuple[str, ...]) -> tuple[Answer, ...]:
        """Returns the choices' tokens. With no T5, their numbers tell them apart."""
        if self._prompter:
            return self._prompter.answers(choices)
        return tuple((number,) for number in range(len(choices)))

    def name_sentences(self, classes: Sequence[str]) -> list[Ids]:
        """Returns the classes' names or descriptions, as an encoder reads them."""
        names = (self._prompt.wording.get(name, name) for name in classes)
        return [self._tokenizer.encode(name)[0] for name in names] if self._tokenizer else []

    def longest(self, choices: tuple[str, ...]) -> Example:
        """Returns a dummy example as long as the longest that these choices allow."""
        example = self._prompter.longest(choices) if self._prompter else Example(_NO_TOKENS)
        if not self._tokenizer:
            return example
        size = self._tokenizer.room(self._prompt.max_tokens) + 2
        return replace(example, sentence=np.ones(size, np.int32))
