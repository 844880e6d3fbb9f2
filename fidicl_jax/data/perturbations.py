"""Seeded changes to an episode: the paper's four perturbations, and symbol tuning.

They change the rendered target, not a raw column, so they work alike on every task.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fidicl_jax.data.examples import Answer, Episode, Example
from fidicl_jax.errors import InputError
from fidicl_jax.model.tokenizer import Tokenizer

_OWN_NAMES = _TWO_WORDS = 0.25


def _relabel(shot: Example, rng: np.random.Generator, *, wrong: bool) -> Example:
    options = [i for i, choice in enumerate(shot.choices) if not wrong or choice != shot.target]
    if not options:
        return shot
    gold = options[rng.integers(len(options))]
    return replace(shot, target=shot.choices[gold], gold=gold)


PERTURBATIONS: dict[str, Callable[[Example, np.random.Generator], Example]] = {
    "none": lambda shot, _: shot,
    "random_label": lambda shot, rng: _relabel(shot, rng, wrong=False),
    "wrong_label": lambda shot, rng: _relabel(shot, rng, wrong=True),
    "no_label": lambda shot, _: replace(shot, target=(), gold=None),
    "no_input": lambda shot, _: replace(shot, input=shot.input[:0], span=None),
}


def perturb(episode: Episode, name: str, seed: int) -> Episode:
    """Perturbs the episode's shots. The draws depend on the task and the seed alone."""
    rng = np.random.default_rng([seed, *episode.task.encode()])
    return replace(episode, supports=[PERTURBATIONS[name](shot, rng) for shot in episode.supports])


def arbitrary_words(tokenizer: Tokenizer) -> list[Answer]:
    """Returns the vocabulary's plain words that are one token long."""
    words = (tokenizer.decode([index]) for index in range(min(tokenizer.size, 32_000)))
    ids = {tuple(tokenizer.encode(word)) for word in words if re.fullmatch("[a-z]{4,}", word)}
    short: list[Answer] = sorted(word for word in ids if len(word) == 1)
    if len(short) < 2:
        raise InputError("arbitrary labels need a vocabulary with whole words as tokens")
    return short


def symbol_tune(
    episode: Episode, label: Answer, words: Sequence[Answer], rng: np.random.Generator
) -> Episode:
    """Calls `label` by one random word and all others by another, so only the shots can tell."""
    symbols = tuple(words[index] for index in rng.choice(len(words), 2, replace=False))
    place = int(rng.integers(2))

    def rename(example: Example) -> Example:
        gold = place if example.target == label else 1 - place
        return replace(example, target=symbols[gold], choices=symbols, gold=gold)

    return Episode(episode.task, [*map(rename, episode.supports)], [*map(rename, episode.queries)])


def rename_classes(episode: Episode, words: Sequence[Answer], rng: np.random.Generator) -> Episode:
    """Gives each class one or two random words or, one time in four, a name of the episode's own.

    The names are dealt at random, so that a model must trust the shots over what a name suggests.
    """
    old = sorted({example.target for example in (*episode.supports, *episode.queries)})
    if rng.random() < _OWN_NAMES:
        new = tuple(old[index] for index in rng.permutation(len(old)))
    else:
        drawn = rng.choice(len(words), (len(old), 2), replace=False)
        new = tuple(words[a] + (words[b] if rng.random() < _TWO_WORDS else ()) for a, b in drawn)

    def rename(example: Example) -> Example:
        gold = old.index(example.target)
        return replace(example, target=new[gold], choices=new, gold=gold)

    return Episode(episode.task, [*map(rename, episode.supports)], [*map(rename, episode.queries)])
