"""Turns users' rows into tokenised examples, and counts those that were empty or cut."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fidicl_jax.data.examples import Answer, Example
from fidicl_jax.data.tables import as_text
from fidicl_jax.data.tables.columns import listing, name_key
from fidicl_jax.data.templates import Template
from fidicl_jax.errors import InputError, quote, warn
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.methods import METHODS, READOUT, Method
from fidicl_jax.model.tokenizer import Tokenizer
from fidicl_jax.predict.task import FewShotTask, Item

_LISTED_TOKENS = 64
MUCH_UNKNOWN = 0.2
# The names that data sets give to the other half of a pair of texts.
_SECOND_TEXT = re.compile(
    r"(text|input|sentence|sent|question|query)_?(pair|b|2|two)|premise|hypothesis|context|passage"
)


@dataclass(frozen=True)
class Prompt:
    """A user's template or, without one, an instruction around the text.

    The wording is in fields so that a saved classifier keeps the one it was fitted with.
    """

    template: str | None = None
    before: str = "Text:"
    after: str = "Which category does this text belong to?"
    listing: str = "OPTIONS:"  # if empty, the choices are never listed
    bullet: str = "-"
    unlisted: str | None = None  # in place of `after`, where they are not
    wording: Mapping[str, str] = field(default_factory=dict)  # what the model reads for a label
    max_tokens: int | None = None  # of the text
    keep_tail: bool = False
    # The names that the text and the label go by in a file, in order of preference.
    text_columns: Sequence[str] = ("text", "input")
    label_columns: Sequence[str] = ("label", "target")
    # These two are not in the `repr`, which a run that generates answers is resumed by.
    embedding_column: str | None = field(default=None, repr=False)  # of the user's own vectors
    # What a T5 reads for a label whose words it cannot, in place of `wording`.
    stand_ins: Mapping[str, str] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        count = self.max_tokens
        if count is not None and not (isinstance(count, int) and count > 0):
            raise InputError(f"max_tokens must be a whole number of 1 or more, not {quote(count)}")

    def with_columns(self, text: str | None, label: str | None = None) -> "Prompt":
        """Returns a copy that takes the text and the label from these columns, where named."""
        return replace(
            self,
            text_columns=[text] if text else self.text_columns,
            label_columns=[label] if label else self.label_columns,
        )

    def for_naming_shots(self, task: FewShotTask) -> "Prompt":
        """Returns a copy that needs no vector, if the shots can be told apart by their text."""
        return self if any(s.is_empty for s in task.shots) else replace(self, embedding_column=None)

    @property
    def descriptions(self) -> dict[str, str]:
        """The part of `wording` that the user gave."""
        return {name: words for name, words in self.wording.items() if words != _spaced(name)}

    def with_descriptions(self, task: FewShotTask, descriptions: Mapping[str, str]) -> "Prompt":
        """Returns a copy in which the model reads these descriptions in place of the labels."""
        given = task.by_class(descriptions, "descriptions")
        kept = {name: words for name, words in given.items() if words.strip()}
        return replace(self, wording={**self.wording, **kept})

    def for_learner(self, fusion: str, classes: Sequence[str]) -> "Prompt":
        """Returns a copy whose default instruction is the one that suits the method `fusion`."""
        if self.template is not None:
            return self
        if fusion in METHODS and METHODS[fusion].weighs_shots:
            # Every shot would hold every label, and the model copies from the shots.
            return replace(self, listing="")
        if fusion != READOUT:
            return self
        spaced = {name: _spaced(name) for name in classes}
        counts = Counter(" ".join(words.split()) for words in spaced.values())
        changed = {n: w for n, w in spaced.items() if w != n and counts[" ".join(w.split())] == 1}
        return replace(
            self,
            after="Which of these best describes the text?",
            unlisted="What is the topic or intent of this text?",
            wording=changed | dict(self.wording),
        )

    def with_stand_ins(self, classes: Sequence[str], tokenizer: Tokenizer) -> "Prompt":
        """Returns a copy that numbers the classes whose names the tokenizer loses or confuses."""
        words = [self.wording.get(name, name) for name in classes]
        tokens = [tuple(tokenizer.encode(text)) for text in words]
        counts = Counter(tokens)
        stand_ins = {
            name: f"class {number}"
            for number, (name, text, ids) in enumerate(zip(classes, words, tokens, strict=True), 1)
            if tokenizer.unk in ids and (counts[ids] > 1 or tokenizer.unknown_share(text) > 0.5)
        }
        return replace(self, stand_ins=stand_ins)

    @classmethod
    def of(cls, template: str | Path | None) -> "Prompt":
        """Makes a prompt from Jinja text, or from a file that holds it."""
        # Unlike Path.is_file, this does not raise on a template longer than a file name can be.
        if template is None or not os.path.isfile(template):  # noqa: PTH113
            return cls(template if template is None else str(template))
        try:
            return cls(Path(template).read_text("utf-8-sig"))
        except UnicodeDecodeError:
            raise InputError(f"{template}: a template file must be saved as UTF-8") from None

    @cached_property
    def compiled(self) -> Template | None:
        return None if self.template is None else Template(self.template)

    @cached_property
    def fields(self) -> list[str]:
        """The names of the columns that the prompt reads."""
        if self.compiled is None:
            return ["text"]
        if "label" in self.compiled.variables:
            raise InputError(
                "the template reads the label column, which would give the answer away"
            )
        if names := [name for name in self.compiled.variables if name != "choices"]:
            return names
        raise InputError(
            f"the template {quote(self.template)} is no file and reads no column; "
            "write one as in {{ text }}"
        )

    def read(self, cells: Mapping[str, Any], where: str) -> dict[str, Any]:
        """Returns an item's fields. Only a template gets numbers and lists as they are."""
        if self.template is not None:
            return {name: _variable(cell) for name, cell in cells.items()}
        if isinstance(text := cells["text"], list | tuple | set | dict):
            raise InputError(
                f"{where}: the text is a {type(text).__name__}, {quote(text)}; "
                "give a string, or a template that reads its parts"
            )
        return {"text": as_text(text)}

    def warn_of_second_text(self, where: str, text: str, columns: Iterable[str]) -> None:
        """Warns if a column looks like the second of a pair of texts, and no template reads it."""
        own = name_key(text)
        stem = re.escape(re.sub(r"_?1$|_a$", "", own))
        pattern = rf"{_SECOND_TEXT.pattern}|{stem}(_?2|_b|_pair)"
        if own != "text":
            pattern += "|question"
        others = [name for name in columns if name_key(name) != own]
        unread = [name for name in others if re.fullmatch(pattern, name_key(name))]
        if unread and self.template is None:
            example = " ".join(f"{{{{ {name_key(name)} }}}}" for name in (text, *unread))
            warn(
                f"{where}: only {quote(text)} is read, and {listing(unread)} is ignored; "
                f"to read more, give a template such as '{example}'"
            )


def _spaced(name: str) -> str:
    return name.replace("_", " ").strip() or name


def _variable(cell: Any) -> Any:
    """Returns a cell as a template sees it. A missing value is empty text."""
    if isinstance(cell, float) and cell.is_integer():  # a column of whole numbers with a gap
        return int(cell)
    kept = isinstance(cell, int | float | list | tuple | dict) and as_text(cell)
    return cell if kept else as_text(cell)


class Tally(Counter[str]):
    """Counts of rows by what happened to them."""

    def report(self, kind: str, limit: int) -> None:
        """Gives one warning for each kind of loss. `kind` is "shots" or "queries"."""
        notes = {
            "empty": "have no text, and so no prediction",
            "cut": f"were cut to at most {limit:,} tokens",
            "unknown": "have much text that is unknown to the tokenizer, and so to the model",
            "unlearned": "have choices that are not the shots' labels, and were scored zero-shot",
        }
        for key, note in notes.items():
            if self[key]:
                warn(f"{self[key]:,} of {self['rows']:,} {kind} {note}")


class Prompter:
    """Applies a prompt to items and tokenises them, within the layout's limits on length."""

    def __init__(
        self, prompt: Prompt, tokenizer: Tokenizer, layout: Layout, method: Method
    ) -> None:
        self.prompt, self.tokenizer, self.layout, self.method = prompt, tokenizer, layout, method
        self.limit = layout.input_limit(method)
        self.text_limit = min(self.limit, prompt.max_tokens or self.limit)
        self._before = tokenizer.encode(prompt.before)
        # Most rows share their choices.
        self.answers = lru_cache(maxsize=16)(self._answers)
        self._after = lru_cache(maxsize=16)(self._closing)

    def example(self, item: Item, choices: tuple[str, ...], tally: Tally) -> Example | None:
        """Returns the tokenised item with its choices, or None if it has no text."""
        tally["rows"] += 1
        template = self.prompt.compiled
        if item.is_empty:
            text = ""
        elif template is None:
            text = item.fields["text"]
        else:
            text = template.render({**item.fields, "choices": self._worded(choices)}, item.where)
        # A T5 reads the same with or without a space, but other models join it to the next word.
        ids = self.tokenizer.encode(text if template or not text else f" {text}")
        if not ids:
            tally["empty"] += 1
            return None
        before, after = ([], []) if template else (self._before, self._after(choices))
        room = min(self.limit - len(before) - len(after), self.text_limit)
        tally["cut"] += len(ids) > room
        if self.tokenizer.unk in ids:
            tally["unknown"] += self.tokenizer.unknown_share(text) > MUCH_UNKNOWN
        try:
            answers = self.answers(choices)
        except InputError as error:
            raise InputError(f"{item.where}: {error}" if item.choices else str(error)) from None
        if len(ids) > room:
            tail = room // 2 if self.prompt.keep_tail else 0
            ids = ids[: room - tail] + ids[len(ids) - tail :]
        gold = choices.index(item.label) if item.label in choices else None
        return Example(
            np.array([*before, *ids, *after], np.int32),
            target=() if gold is None else answers[gold],
            choices=answers,
            gold=gold,
            span=(len(before), len(before) + len(ids)),
        )

    def longest(self, choices: tuple[str, ...]) -> Example:
        """Returns a dummy example as long as the longest that these choices allow."""
        around = 0 if self.prompt.template else len(self._before) + len(self._after(choices))
        size = min(self.limit, around + self.text_limit)
        return Example(np.ones(size, np.int32), choices=self.answers(choices))

    def _worded(self, choices: Sequence[str]) -> list[str]:
        wording = {**self.prompt.wording, **self.prompt.stand_ins}
        return [wording.get(choice, choice) for choice in choices]

    def _answers(self, choices: Sequence[str]) -> tuple[Answer, ...]:
        """Tokenises the choices, and refuses any that the model could not tell apart."""
        answers = tuple(tuple(self.tokenizer.encode(words)) for words in self._worded(choices))
        seen: dict[Answer, int] = {}
        for index, (choice, answer) in enumerate(zip(choices, answers, strict=True)):
            if not answer:
                raise InputError(f"the choice {quote(choice)} is empty once tokenised")
            first = seen.setdefault(self.layout.answer_tokens(answer, self.method), index)
            if first != index:
                how = "tokenise alike" if answers[first] == answer else "are alike once truncated"
                shown = quote(self.tokenizer.decode(answer))
                raise InputError(
                    f"the choices {quote(choices[first])} and {quote(choice)} {how} "
                    f"(the model sees {shown}); rename one"
                )
        return answers

    def _closing(self, choices: Sequence[str]) -> list[int]:
        """Returns the tokens after the text: the question and, if they are short, the choices."""
        prompt, cue = self.prompt, self.layout.cue

        def encode(text: str) -> list[int]:
            return self.tokenizer.encode(f" {text}")

        names = encode(" ".join(f"{prompt.bullet} {name}" for name in self._worded(choices)))
        if prompt.listing and len(names) <= _LISTED_TOKENS:
            return [*encode(prompt.after), *encode(prompt.listing), *names, *cue]
        return [*encode(prompt.unlisted or prompt.after), *cue]
