"""Turns a row in tasksource's standard columns into text. Pure functions.

The library's own recasts give no choices to rank, and it has no symbol tuning.
"""

import math
from collections.abc import Callable, Sequence
from random import Random
from string import ascii_uppercase
from typing import NamedTuple

from tasksource.jev.options import normalize_all_none, refers_to_other_options

from fidicl_jax.data import entailment
from fidicl_jax.data.tables import as_text
from fidicl_jax.errors import InputError
from fidicl_jax.tasks.rows import RawRow
from fidicl_jax.tasks.source import Text

_MOST_LISTED = 10  # a longer list of labels would crowd the text out of the encoder's window
_STEPS = 25  # a number is rounded, but so that its range holds at least this many values
_NO_LABEL = "none"


class Schema(NamedTuple):
    """What a task's rows share. A blank name in `labels` stands for a hidden label."""

    labels: Sequence[str] = ()
    question: str | None = None
    offered: int | None = None  # how many labels an instruction offers, if not all
    bounds: tuple[float, float] = (0, 0)  # a regression task's least and greatest training label

    @property
    def classes(self) -> list[str]:
        return [name for name in dict.fromkeys(self.labels) if name]

    def name(self, label: int | None) -> str:
        return "" if label is None or label < 0 else self.labels[label]


def classify(row: RawRow, schema: Schema, rng: Random) -> list[Text]:
    """Asks for the text's label, in an instruction that offers some of the labels."""
    gold, text = schema.name(row["labels"]), _text(row, schema.question)
    if not (gold and text):
        return []
    options = _offer([gold], schema.classes, schema.offered, rng)
    wanted = _either(options) if len(options) <= _MOST_LISTED else "the label"
    return [Text(f"Answer with {wanted}, and nothing else.\n{text}", gold, options)]


def bare_choice(row: RawRow, schema: Schema, rng: Random) -> list[Text]:
    """Renders a multiple-choice row without listing its options in the prompt."""
    index = row["labels"]
    if schema.labels:  # such as A to D, and perhaps a hidden one that takes up a number
        index = schema.classes.index(name) if (name := schema.name(index)) else None
    if index is None or index < 0:
        return []
    cells = [row[f"choice{i}"] for i in range(len(row)) if f"choice{i}" in row]
    if index >= len(cells):
        raise InputError(f"the label {index} names no choice; choices count from 0")
    # "None of the above" becomes "None of the other options", which reads well in any place.
    given = [normalize_all_none([as_text(cell).strip()])[0] for cell in cells]
    gold = given[index]
    # "Both A and B" would be wrong after a shuffle, and many sources put the gold choice first.
    if not gold or any(map(refers_to_other_options, given)):
        return []
    options = _offer([gold], [*filter(None, dict.fromkeys(given))], len(ascii_uppercase), rng)
    if len(options) < 2:
        return []
    return [Text(_lines(as_text(row["inputs"]), schema.question), gold, options)]


def choose(row: RawRow, schema: Schema, rng: Random) -> list[Text]:
    """Renders a multiple-choice row, with lettered options unless the prompt has them all."""
    return [_listed(*text) for text in bare_choice(row, schema, rng)]


def _listed(prompt: str, gold: str, options: Sequence[str]) -> Text:
    if all(option in prompt for option in options):
        return Text(prompt, gold, options)
    letters = list(ascii_uppercase[: len(options)])
    listed = map("{}: {}".format, letters, options)
    ask = f"Pick the best option. Answer with {_either(letters)}, and nothing else."
    return Text(_lines(ask, prompt, *listed), letters[options.index(gold)], letters)


def _tagged(row: RawRow, schema: Schema) -> tuple[list[str], list[str]]:
    """Returns a row's tokens and tags, with no tags if any is hidden."""
    tokens, labels = row["tokens"] or [], row["labels"] or []
    tags = [label if isinstance(label, str) else schema.name(label) for label in labels]
    if not (tags and all(tags)):
        return tokens, []
    if len(tokens) != len(tags):
        raise InputError(f"there are {len(tokens)} tokens but {len(tags)} tags")
    return tokens, tags


def bare_tags(row: RawRow, schema: Schema, rng: Random) -> list[Text]:
    """Renders the words as the input and their tags' numbers as the target, for a task head."""
    tokens, tags = _tagged(row, schema)
    words = " ".join("_".join(as_text(token).split()) or "_" for token in tokens)
    numbers = " ".join(str(schema.classes.index(name)) for name in tags if name in schema.classes)
    return [Text(words, numbers, schema.classes)] if tags else []


def tag(row: RawRow, schema: Schema, rng: Random) -> list[Text]:
    """Asks for each word to be copied with its tag."""
    tokens, tags = _tagged(row, schema)
    if not tags:
        return []
    options = _offer(list(dict.fromkeys(tags)), schema.classes, _MOST_LISTED, rng)
    ask = f"Copy each word as word:tag, and nothing else. A tag is {_either(options)}."
    target = _lines(*map("{}:{}".format, tokens, tags))
    return [Text(_lines(ask, schema.question, *map(as_text, tokens)), target)]


def entail(row: RawRow, schema: Schema, rng: Random) -> list[Text]:
    """Recasts classification as NLI. Half of the hypotheses name the gold label."""
    gold, text = schema.name(row["labels"]), _text(row, schema.question)
    others = [name for name in schema.classes if name != gold]
    if not (gold and text and others):
        return []
    wrong = rng.random() < 0.5
    label = rng.choice(others) if wrong else gold
    return [Text(entailment.question(text, label), entailment.VERDICTS[wrong], entailment.VERDICTS)]


def bare(row: RawRow, schema: Schema, rng: Random) -> list[Text]:
    """Renders the text with no instruction, so that only shots or a head tell the task."""
    gold, text = schema.name(row["labels"]), _text(row, None)
    return [Text(text, gold, schema.classes)] if gold and text else []


def rate(row: RawRow, schema: Schema, rng: Random) -> list[Text]:
    """Asks for the text's number, rounded so that a model can write it."""
    value, text = row["labels"], _text(row, schema.question)
    if math.isnan(value) or not text:
        return []
    span = schema.bounds[1] - schema.bounds[0] or 1
    decimals = max(0, math.ceil(math.log10(_STEPS / span)))
    low, high, target = (f"{number:z.{decimals}f}" for number in (*schema.bounds, value))
    return [Text(f"Answer with a number from {low} to {high}, and nothing else.\n{text}", target)]


def bare_number(row: RawRow, schema: Schema, rng: Random) -> list[Text]:
    """Renders the text with its exact number as the target, for a task head."""
    value, text = row["labels"], _text(row, None)
    return [Text(text, repr(value))] if text and not math.isnan(value) else []


def _applying(row: RawRow, schema: Schema) -> list[str] | None:
    """Returns a row's labels in the task's order, or None if they are hidden."""
    names = set(map(schema.name, row["labels"]))
    return None if "" in names else [name for name in schema.classes if name in names]


def list_labels(row: RawRow, schema: Schema, rng: Random) -> list[Text]:
    """Asks for every label that applies. Labels keep the task's order, so there is one answer."""
    gold, text = _applying(row, schema), _text(row, schema.question)
    if gold is None or not text:
        return []
    offered = _offer(gold, schema.classes, schema.offered and _MOST_LISTED, rng)
    options = [name for name in schema.classes if name in offered]
    ask = f'List the labels that apply with ";" between them, or "{_NO_LABEL}", and nothing else.'
    if len(options) <= _MOST_LISTED:
        ask += f" A label is {_either(options)}."
    return [Text(_lines(ask, text), "; ".join(gold) or _NO_LABEL)]


def bare_labels(row: RawRow, schema: Schema, rng: Random) -> list[Text]:
    """Renders the text with its labels' numbers as the target, for a task head."""
    gold, text, classes = _applying(row, schema), _text(row, None), schema.classes
    if gold is None or not text:
        return []
    numbers = " ".join(str(classes.index(name)) for name in gold)
    return [Text(text, numbers or _NO_LABEL, classes)]  # a store keeps no empty target


# The library types both as Classification, and only their labels show what they are.
REGRESSION, MULTI_LABEL = "Regression", "MultiLabel"
# By kind of task, then by name. A kind's first recast is its instruction.
RECASTS: dict[str, dict[str, Callable[[RawRow, Schema, Random], list[Text]]]] = {
    "Classification": {"instruction": classify, "nli": entail, "symbols": bare, "classes": bare},
    "MultipleChoice": {"instruction": choose, "choices": bare_choice},
    "TokenClassification": {"instruction": tag, "tags": bare_tags},
    REGRESSION: {"number": rate, "regression": bare_number},
    MULTI_LABEL: {"list": list_labels, "multilabel": bare_labels},
}
# For the recasts whose generated answers the default metrics would misjudge.
METRICS = {"number": ("pearson",), "regression": ("pearson",), "list": ("label-f1", "accuracy")}


def _offer(needed: list[str], pool: Sequence[str], count: int | None, rng: Random) -> list[str]:
    """Returns `needed`, topped up to `count` from `pool`, in a random order."""
    others = [name for name in pool if name not in needed]
    spare = len(others) if count is None else max(0, min(count - len(needed), len(others)))
    options = needed + rng.sample(others, spare)
    rng.shuffle(options)
    return options


def _text(row: RawRow, question: str | None) -> str:
    first, second = (as_text(row.get(column)).strip() for column in ("sentence1", "sentence2"))
    if not (first or second):
        return ""
    if question and "{sentence2}" in question:
        return _lines(first, question.replace("{sentence2}", second))
    if first and second:  # the library's questions call a pair by these names
        first, second = f"text_A: {first}", f"text_B: {second}"
    return _lines(question, first, second)


def _either(options: Sequence[str]) -> str:
    *most, last = (f'"{option}"' for option in options)
    return f"{', '.join(most)} or {last}" if most else last


def _lines(*lines: str | None) -> str:
    return "\n".join(filter(None, lines))
