"""Generates free-text answers to users' texts."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import tee
from pathlib import Path
from typing import Any

from fidicl_jax.data.examples import Example
from fidicl_jax.errors import InputError, warn
from fidicl_jax.fusion import generation
from fidicl_jax.fusion.beams import Search
from fidicl_jax.fusion.methods import AUTO, METHODS, ZERO_SHOT
from fidicl_jax.fusion.scorer import Fusion
from fidicl_jax.io import progress as progress_bar
from fidicl_jax.learners import registry
from fidicl_jax.model import runtime
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.model.loading import DEFAULT_MODEL, open_model
from fidicl_jax.predict.inputs import Inputs, read_answered, read_items
from fidicl_jax.predict.prompt import Prompt, Prompter, Tally
from fidicl_jax.predict.settings import Settings
from fidicl_jax.predict.task import Item

log = logging.getLogger(__name__)


def generate(
    texts: Inputs,
    *,
    shots: Iterable[tuple[str | Mapping[str, Any], str]] = (),
    model: str | Path | Checkpoint = DEFAULT_MODEL,
    dtype: str = "auto",
    fusion: str = AUTO,
    template: str | Path | None = None,
    layout: str | None = None,
    beams: int = 1,
    max_new_tokens: int = 64,
    progress: bool = False,
) -> list[str | None]:
    """Writes a free-text answer to each text, as `fidicl predict --generate` does for a file.

    Args:
        texts: strings, or mappings (or a data frame) with the columns that `template` reads.
        shots: examples, as pairs of a text and its answer.
        model: a Hub name, a folder or a URL. To load it only once for many calls, pass a
            checkpoint from `load_checkpoint`, which keeps its float type.
        dtype: "auto", "float32", "bfloat16" or "int8".
        fusion: how the model reads the shots, such as "fid" or "concat". "auto" is the method that
            it was trained for; if there is none, the shots are unused, with a warning.
        template: Jinja over a text's columns, or a file that holds it. Without one, the text is
            the model's whole input.
        layout: "paper" or "t5". The default is the one that the model records.
        beams: the width of the beam search, up to 64. One beam is greedy decoding.
        max_new_tokens: the most tokens in an answer, up to 1,024.
        progress: whether to show a progress bar.

    Returns:
        The answers, in the order of `texts`. An empty text gets None.

    Raises:
        InputError: an argument, a text or a shot is not allowed, or the model cannot be read.
    """
    settings, search = Settings(fusion=fusion, layout=layout), Search(beams, max_new_tokens)
    settings.check()
    check_generates(fusion)
    prompt = Prompt.of(template)
    supports, items = read_answered(shots, prompt), list(read_items(texts, prompt, "query"))
    with runtime.compile_cache(), progress_bar.shown(progress):
        checkpoint = model if isinstance(model, Checkpoint) else open_model(str(model), dtype)
        answerer = Answerer(checkpoint, supports, prompt, settings, search)
        return list(progress_bar.track(answerer(items), len(items), "texts"))


def check_generates(fusion: str) -> None:
    """Raises for a learner that can only rank choices, such as the readout."""
    if fusion not in (AUTO, *METHODS):
        raise InputError(f"generation needs a fusion method, such as fid, not {fusion}")


class Answerer:
    """Encodes the shots once, and then answers queries. A shot's label is its answer."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        shots: Sequence[Item],
        prompt: Prompt,
        settings: Settings,
        search: Search,
    ) -> None:
        if checkpoint.is_causal:
            raise InputError(
                f"{checkpoint.name} is a decoder-only model, and only a T5 can generate"
            )
        self.checkpoint, self.shots = checkpoint, shots
        self.settings, self.search = settings, search
        name = _choose_method(checkpoint, settings, has_shots=bool(shots))
        record = replace(
            checkpoint.record,
            layout=settings.layout or checkpoint.record.layout,
            ensemble_rule=settings.ensemble_rule or checkpoint.record.ensemble_rule,
        )
        learner = registry.make_learner(name, replace(checkpoint, record=record))
        assert isinstance(learner, Fusion)  # `check_generates` has refused the other kinds
        prompt = replace(prompt, template=prompt.template or "{{ text }}")
        self._prompter = Prompter(prompt, checkpoint.tokenizer, learner.layout, learner.method)
        tally = Tally()
        supports = [self._support(shot, tally) for shot in shots]
        tally.report("shots", self._prompter.text_limit)
        self._scorer = learner(supports)

    def __call__(self, items: Iterable[Item]) -> Iterator[str | None]:
        """Yields each item's answer, in order, or None for an item with no text."""
        tally = Tally()
        inputs, examples = tee(self._prompter.example(item, (), tally) for item in items)
        answers = generation.generate(self._scorer, filter(None, inputs), self.search)
        for example in examples:
            yield self.checkpoint.tokenizer.decode(next(answers)) if example else None
        tally.report("queries", self._prompter.text_limit)

    def _support(self, item: Item, tally: Tally) -> Example:
        example = self._prompter.example(item, (), tally)
        target = tuple(self.checkpoint.tokenizer.encode(item.label))
        if not (example and target):
            raise InputError(
                f"{item.where}: the shot has an empty {'answer' if example else 'text'}"
            )
        return replace(example, target=target)


def _choose_method(checkpoint: Checkpoint, settings: Settings, *, has_shots: bool) -> str:
    name = settings.fusion
    if name == AUTO:
        name, _ = registry.resolve_auto(checkpoint, has_shots=has_shots, fallback=ZERO_SHOT.name)
        if has_shots and not checkpoint.record.fusion:
            note = registry.layout_note(checkpoint, settings.layout)
            warn(f"{checkpoint.name} was not trained for fusion, so the shots are unused. {note}")
    elif name != ZERO_SHOT.name:
        if not has_shots:
            raise InputError(f"{name} needs shots; give some, or use zero-shot")
        registry.warn_if_untrained(name, checkpoint, settings.layout)
    log.info("Generating with %s.", name)
    return name
