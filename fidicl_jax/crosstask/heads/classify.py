"""Users' rows through a task's head."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import tee
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from fidicl_jax.crosstask.heads.tasks import CHOICES, TAGS
from fidicl_jax.crosstask.heads.trained import Trained
from fidicl_jax.data.examples import Example
from fidicl_jax.errors import InputError
from fidicl_jax.predict.prompt import Prompt, Tally
from fidicl_jax.predict.task import Item, clean_choices


class Answer(NamedTuple):
    """All None for a row with no text."""

    prediction: str | list[str] | None = None  # from a tagger, a tag for each word
    scores: dict[str, float] | None = None
    probabilities: dict[str, float] | None = None


def _ranked(names: Sequence[str], log_probs: Float[np.ndarray, " names"]) -> Answer:
    scores, odds = (
        dict(zip(names, x.tolist(), strict=True)) for x in (log_probs, np.exp(log_probs))
    )
    return Answer(names[int(log_probs.argmax())], scores, odds)


def _texts(trained: Trained, prompt: Prompt, items: Iterable[Item]) -> Iterator[tuple[Item, str]]:
    tally = Tally()
    for item in items:
        text = "" if item.is_empty else item.fields.get("text", "")
        if prompt.compiled and not item.is_empty:
            text = prompt.compiled.render({**item.fields, "choices": item.choices}, item.where)
        size = len(trained.tokenizer.encode(text))
        tally.update(rows=1, empty=not size, cut=size > trained.length - 2)
        yield item, text if size else ""
    tally.report("queries", trained.length - 2)


def by_head(trained: Trained, task: str, prompt: Prompt, items: Iterable[Item]) -> Iterator[Answer]:
    head, encode = trained.table[task], trained.tokenizer.encode

    def names(item: Item) -> Sequence[str]:
        if head.kind == CHOICES and not item.choices:
            raise InputError(f"{item.where}: {task} is multiple choice, and the row has no choices")
        return head.labels or clean_choices(item.choices, item.where)

    ahead, behind = tee(_texts(trained, prompt, items))
    examples = (
        Example(
            np.array(encode(text), np.int32), choices=tuple(tuple(encode(n)) for n in names(item))
        )
        for item, text in ahead
        if text
    )
    decided = trained.decide(task, examples)
    for item, text in behind:
        if not text:
            yield Answer()
        elif head.kind == TAGS:
            yield Answer([head.labels[int(one.log_probs.argmax())] for one in next(decided)])
        else:
            yield _ranked(names(item), next(decided)[0].log_probs)


def by_entailment(
    trained: Trained, labels: Sequence[str], prompt: Prompt, items: Iterable[Item]
) -> Iterator[Answer]:
    ahead, behind = tee(text for _, text in _texts(trained, prompt, items))
    scores = trained.entail(filter(None, ahead), labels)
    return (_ranked(labels, next(scores)) if text else Answer() for text in behind)
