"""Free-text answers to users' rows."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import tee

from fidicl_jax.data.examples import Example
from fidicl_jax.errors import InputError, warn
from fidicl_jax.fusion.beams import Search
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.generation import generate
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.learner import Fusion, own_params
from fidicl_jax.fusion.methods import AUTO, ZERO_SHOT, Method, Scoring, get_method
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.predict.prompt import Prompt, Prompter, Tally
from fidicl_jax.predict.settings import Settings, layout_note, own_method
from fidicl_jax.predict.task import Item

log = logging.getLogger(__name__)


def _method(checkpoint: Checkpoint, settings: Settings, shots: int) -> Method:
    name, own, asked = checkpoint.name, checkpoint.record.fusion, settings.fusion
    note = "" if own else f". {layout_note(checkpoint, settings.layout)}"
    if asked == AUTO:
        asked = own_method(checkpoint) if own and shots else ZERO_SHOT.name
        if shots and not own:
            warn(f"{name} was not trained for fusion, so the shots are unused{note}")
    elif asked != ZERO_SHOT.name:
        if not shots:
            raise InputError(f"{asked} needs shots; give some, or use zero-shot")
        if own != asked:
            warn(f"{name} was not trained for {asked}{note}")
    log.info("Generating with %s.", asked)
    return get_method(asked)


class Answerer:
    """A shot's label is its answer. Without a template, the text is the whole input."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        shots: Sequence[Item],
        prompt: Prompt,
        settings: Settings,
        search: Search,
    ) -> None:
        record, self._tokenizer, self._search = checkpoint.record, checkpoint.tokenizer, search
        method = _method(checkpoint, settings, len(shots))
        layout = Layout.named(settings.layout or record.layout, self._tokenizer)
        prompt = replace(prompt, template=prompt.template or "{{ text }}")
        self._prompter, tally = Prompter(prompt, self._tokenizer, layout, method), Tally()
        supports = [self._shot(shot, tally) for shot in shots]
        tally.report("shots", self._prompter.text_limit)
        scoring = Scoring(settings.ensemble_rule or record.ensemble_rule)
        own = own_params(checkpoint, method)
        self._scorer = Fusion(
            Engine(checkpoint.model, attention=checkpoint.attention), method, layout, scoring, own
        )(supports)

    def __call__(self, items: Iterable[Item]) -> Iterator[str | None]:
        """None for a row with no text."""
        tally = Tally()
        ahead, behind = tee(self._prompter.example(item, (), tally) for item in items)
        answers = generate(self._scorer, filter(None, ahead), self._search)
        for example in behind:
            yield self._tokenizer.decode(next(answers)) if example else None
        tally.report("queries", self._prompter.text_limit)

    def _shot(self, item: Item, tally: Tally) -> Example:
        example = self._prompter.example(item, (), tally)
        target = tuple(self._tokenizer.encode(item.label))
        if not (example and target):
            raise InputError(
                f"{item.where}: the shot has an empty {'answer' if example else 'text'}"
            )
        return replace(example, target=target)
