"""A user's shots and classes as text, checked before any model is loaded."""

import heapq
import logging
import random
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool, Float

from fidicl_jax.data.labels import (
    WITHHELD,
    first_spellings,
    folded,
    label_key,
    warn_of_lookalikes,
)
from fidicl_jax.data.tables import as_text
from fidicl_jax.data.tables.output import undefused
from fidicl_jax.errors import InputError, quote, unknown, warn
from fidicl_jax.fusion.planner import MAX_CHOICES, MAX_SHOTS
from fidicl_jax.learners.base import Kept

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_UNLABELLED = 400  # each costs as much as a query, and more gain little
_LEAST_WEIGHT = 1e-6  # against the largest; less would make the regression singular


class Item(NamedTuple):
    """A shot or a query, as text."""

    where: str  # for messages
    fields: Mapping[str, Any]  # what the prompt reads: `text`, or a template's variables
    label: str = ""
    choices: Sequence[str] = ()  # its own, in place of the task's
    labels: Sequence[str] = ()  # in place of `label`, where a row may have several
    vector: Float[np.ndarray, " width"] | None = None  # the user's own embedding
    weight: float = 1.0  # of a shot, against the others

    @property
    def all_labels(self) -> list[str]:
        return [label for label in (self.label, *self.labels) if label.strip()]

    @property
    def label_keys(self) -> frozenset[str]:
        return frozenset(map(label_key, self.all_labels))

    @property
    def text(self) -> str:
        """The fields joined into one text, to show to the user."""
        return " | ".join(map(str, self.fields.values()))

    @property
    def is_empty(self) -> bool:
        return not any(str(value).strip() for value in self.fields.values())

    @property
    def has_input(self) -> bool:
        return self.vector is not None or not self.is_empty

    @property
    def key(self) -> Hashable:
        """It is equal for rows that a classifier cannot tell apart."""
        return (
            self.text,
            tuple(self.choices),
            None if self.vector is None else self.vector.tobytes(),
        )


def sample_items(items: Iterable[Item], count: int) -> list[Item]:
    """Draws rows at random, the same ones each time, and drops the empty and the repeated."""
    rng = random.Random(0)
    drawn = heapq.nsmallest(count, (i for i in items if i.has_input), key=lambda _: rng.random())
    return list({item.key: item for item in drawn}.values())


def labelled(rows: Iterable[Item | None], source: str) -> dict[int, Item]:
    """Returns the shots by their number among `rows`, from 1. None is a row with no label."""
    shots, count = {}, 0
    for count, row in enumerate(rows, 1):
        if row is not None:
            shots[count] = row
            check_shot_count(len(shots), source)
    if count and not shots:
        raise InputError(f"{source} has no row with a label")
    if left := count - len(shots):
        warn(
            f"{left:,} of {count:,} rows of {source} have no label, and are left out; "
            f"the other {len(shots):,} are the shots"
        )
    return shots


def check_shot_count(count: int, source: str) -> None:
    if count > MAX_SHOTS:
        raise InputError(f"{source} has more than the limit of {MAX_SHOTS:,} shots; use a sample")


def clean_choices(choices: Sequence[str], where: str) -> tuple[str, ...]:
    """Returns the choices without outer spaces or repeats, and refuses too few or too many."""
    if len(choices) > MAX_CHOICES:
        raise InputError(f"{where}: {len(choices):,} choices are past the limit of {MAX_CHOICES:,}")
    keys = [label_key(choice) for choice in choices]
    if "" in keys:
        raise InputError(f"{where}: choice {keys.index('') + 1} is empty")
    # Case stays: in a question, "Polish" and "polish" can be different answers.
    cleaned = tuple(dict.fromkeys(choice.strip() for choice in choices))
    if len(cleaned) < 2:
        raise InputError(f"{where}: a single choice, {quote(cleaned[0])}, leaves nothing to decide")
    return cleaned


@dataclass(frozen=True)
class FewShotTask:
    """The shots that a classifier learns from, and the classes that it chooses among."""

    shots: Sequence[Item]
    classes: tuple[str, ...]  # the choices of any row without its own
    multi_label: bool = False
    rows: Sequence[int] = ()  # each shot's number, if rows with no label lay between the shots
    unlabelled: Sequence[Item] = ()  # a sample of rows that may refine the readout's fit

    @classmethod
    def build(
        cls,
        shots: Sequence[Item],
        choices: Sequence[str] = (),
        *,
        source: str,
        queries_have_choices: bool = False,
        multi_label: bool = False,
        rows: Sequence[int] = (),
    ) -> "FewShotTask":
        """Checks the shots, and gives each label one spelling.

        Args:
            choices: the classes. The default is the shots' labels, sorted.
            source: the name of the shots' origin, for messages.
            queries_have_choices: whether queries bring their own choices, and so need no classes.
            rows: each shot's number among the rows of its file.
        """
        check_shot_count(len(shots), source)
        given = clean_choices(choices, "the list of choices") if choices else ()
        spelling = first_spellings([*given, *_labels(shots, multi_label=multi_label)])
        classes = tuple(dict.fromkeys(spelling[label_key(choice)] for choice in given))
        classes = classes or tuple(spelling[key] for key in sorted(spelling))
        check = _check_multi_label_shot if multi_label else _check_shot
        checked = [check(shot, classes, spelling) for shot in shots]
        rows = () if list(rows) == list(range(1, len(rows) + 1)) else tuple(rows)
        task = cls(checked, classes, multi_label, rows)
        for shot in checked:
            task.check_vector(shot)
        if not given and any(shot.choices for shot in checked) and not task.shots_share_classes:
            return cls(checked, (), rows=rows)  # answers to different questions are no classes
        if len(classes) < 2 and not queries_have_choices:
            found = f"a single label, {quote(classes[0])}" if classes else "no rows"
            raise InputError(f"{source} has {found}; two or more labels are needed")
        task._log_labels()
        if not given and len(classes) > 2 and task.find(WITHHELD) is not None:
            warn(
                f"the label -1 in {source} is taken as a class; if it marks rows with no label, "
                "leave those labels empty, and if not, list the choices to say so"
            )
        return task

    def with_unlabelled(self, items: Iterable[Item]) -> "FewShotTask":
        """Returns the task with a sample of these rows, without their labels or any shots."""
        fresh = (Item(i.where, i.fields, vector=i.vector) for i in items if not self.has_shot(i))
        sample = sample_items(map(self.check_vector, fresh), MAX_UNLABELLED)
        return replace(self, unlabelled=sorted(sample, key=lambda item: item.text))

    def kept_of(self, old: "FewShotTask") -> Kept:
        """Returns where its leading shots and classes were in an earlier version of the task."""

        def places(now: Iterable[Hashable], before: Iterable[Hashable]) -> list[int]:
            index = {key: place for place, key in enumerate(before)}
            return [index[key] for key in takewhile(index.__contains__, now)]

        shots = places((shot.key for shot in self.shots), (shot.key for shot in old.shots))
        same = [item.key for item in self.unlabelled] == [item.key for item in old.unlabelled]
        return Kept(shots, places(self.classes, old.classes), same)

    def is_like(self, other: "FewShotTask") -> bool:
        """Whether the two teach the same."""
        ours, theirs = (
            (
                task.classes,
                [(i.key, i.all_labels, i.weight) for i in (*task.shots, *task.unlabelled)],
            )
            for task in (self, other)
        )
        return ours == theirs

    @cached_property
    def vector_width(self) -> int:
        """The length of the user's own vectors, or 0 if the shots have none."""
        return next((len(shot.vector) for shot in self.shots if shot.vector is not None), 0)

    def check_vector(self, item: Item) -> Item:
        """Returns `item`, unless it has a text or a vector, and its vector is unlike the shots'."""
        width = 0 if item.vector is None else len(item.vector)
        if item.has_input and width != self.vector_width:
            found = f"a vector of {width:,} numbers" if width else "no vector"
            raise InputError(
                f"{item.where} has {found}, but the first shot's has {self.vector_width:,}"
            )
        return item

    @property
    def numbers(self) -> Sequence[int]:
        """Each shot's number among the rows that the user gave, from 1."""
        return self.rows or range(1, len(self.shots) + 1)

    def listed_shots(self, values: Mapping[str, Any] = {}) -> list[dict[str, Any]]:
        """Returns each shot's number, text, label and weight. `values` respells the classes."""
        found = []
        for number, shot in zip(self.numbers, self.shots, strict=True):
            labels = [values.get(label, label) for label in shot.all_labels]
            label = labels if self.multi_label else labels[0]
            found.append({"shot": number, "text": shot.text, "label": label, "weight": shot.weight})
        return found

    def find(self, label: str) -> int | None:
        """Returns the index of a label's class, or None if it is no class."""
        return self._places.get(folded(label), self._places.get(label_key(label)))

    @cached_property
    def _places(self) -> dict[str, int]:
        # A saved classifier may have both "1" and "1.0", and each then finds its own class.
        keys = label_key, folded
        return {key(name): place for key in keys for place, name in enumerate(self.classes)}

    def values(self, given: Iterable[Any]) -> list[Any]:
        """Returns the classes as they are in `given`: as numbers, or with their outer spaces."""
        found: dict[int | None, Any] = {}
        for value in sorted(given, key=lambda value: isinstance(value, str)):
            place = self.find(as_text(value))
            if place is not None and (
                not isinstance(value, str) or value.strip() == self.classes[place]
            ):
                found.setdefault(place, value)
        return [found.get(place, name) for place, name in enumerate(self.classes)]

    def by_class(self, given: Mapping[str, T], kind: str) -> dict[str, T]:
        """Returns `given` keyed by the classes' own spellings, and refuses any other key."""
        found = {}
        for name, value in given.items():
            if (place := self.find(name)) is None:
                raise InputError(f"in the {kind}: {unknown('class', name, self.classes)}")
            found[self.classes[place]] = value
        if len(found) < len(given):
            raise InputError(f"in the {kind}: a class is named twice")
        return found

    def has_shot(self, item: Item) -> bool:
        """Whether a shot has the same fields and choices, apart from case and spacing."""
        return self.question(item) in self._questions

    @cached_property
    def _questions(self) -> set[Hashable]:
        return set(map(self.question, self.shots))

    def question(self, item: Item) -> Hashable:
        """Returns a key that is equal for rows that ask the same, even via a CSV of ours."""
        own = frozenset(map(label_key, item.choices))
        # A row that lists the task's classes asks the same as a row with no choices of its own.
        choices = None if not own or own == self._class_keys else own
        texts = (" ".join(folded(undefused(value)).split()) for value in item.fields.values())
        return tuple(texts), choices, None if item.vector is None else item.vector.tobytes()

    def text_key(self, item: Item) -> Hashable:
        """Like `question`, but a vector, which may be rounded, counts only without a text."""
        return self.question(item if item.is_empty else item._replace(vector=None))

    @cached_property
    def _class_keys(self) -> frozenset[str]:
        return frozenset(map(label_key, self.classes))

    @cached_property
    def label_table(self) -> Bool[np.ndarray, "shots classes"]:
        """Which classes each shot has, as a multi-hot matrix."""
        column = {name: index for index, name in enumerate(self.classes)}
        table = np.zeros((len(self.shots), len(column)), bool)
        for row, shot in zip(table, self.shots, strict=True):
            row[[column[name] for name in _labels([shot], multi_label=self.multi_label)]] = True
        return table

    @property
    def weights(self) -> Float[np.ndarray, " shots"] | None:
        """The shots' weights, with a mean of one, or None if they are all alike."""
        weights = np.array([shot.weight for shot in self.shots])
        if len(set(weights)) < 2:
            return None
        weights = np.maximum(weights / weights.max(), _LEAST_WEIGHT)
        return weights / weights.mean()

    @property
    def shots_share_classes(self) -> bool:
        """Whether all shots choose among the classes, and not, as in a quiz, their own options."""
        classes = set(self.classes)
        return len(classes) > 1 and all(set(s.choices or classes) == classes for s in self.shots)

    @property
    def unshown(self) -> set[str]:
        """The classes with no shot."""
        return set(self.classes) - set(_labels(self.shots, multi_label=self.multi_label))

    def _log_labels(self) -> None:
        """Logs the commonest and rarest labels, since a mistyped one makes a class of its own."""
        counts = Counter(_labels(self.shots, multi_label=self.multi_label)).most_common()
        shown = [f"{quote(label, 30)} {count}" for label, count in counts]
        if shown:
            listed = shown if len(shown) <= 8 else [*shown[:3], "...", *shown[-4:]]
            log.info("%d shots, %d labels: %s.", len(self.shots), len(shown), ", ".join(listed))
        if single := [label for label, count in counts if count == 1]:
            others = f" ({len(single):,} classes do)" if single[1:] else ""
            warn(f"{quote(single[0])} has a single shot{others}; give two or more, to be checked")
        if self.multi_label and (bare := sum(not shot.labels for shot in self.shots)):
            log.info("%d shots have no label, and are examples of text that has no class.", bare)
        warn_of_lookalikes(self.classes)


def _labels(shots: Iterable[Item], *, multi_label: bool) -> list[str]:
    return [label for shot in shots for label in (shot.labels if multi_label else [shot.label])]


def _check_multi_label_shot(
    shot: Item, classes: Sequence[str], spelling: Mapping[str, str]
) -> Item:
    if shot.choices:
        raise InputError(f"{shot.where}: a row with several labels cannot have its own choices")
    if not shot.has_input:
        raise InputError(f"{shot.where}: the shot has an empty text")
    singles = (_check_shot(shot._replace(label=label), classes, spelling) for label in shot.labels)
    return shot._replace(labels=tuple(dict.fromkeys(single.label for single in singles)))


def _check_shot(shot: Item, classes: Sequence[str], spelling: Mapping[str, str]) -> Item:
    """Returns the shot with its label spelt as in its choices, among which it must be."""
    key = label_key(shot.label)
    if not (key and shot.has_input):
        raise InputError(f"{shot.where}: the shot has an empty {'text' if key else 'label'}")
    options = clean_choices(shot.choices, shot.where) if shot.choices else ()
    alike = [option for option in options if label_key(option) == key] or [spelling[key]]
    label = shot.label.strip() if shot.label.strip() in alike else alike[0]
    if label not in (options or classes):
        hint = "; give the choice's text, not its index" if key.isdecimal() else ""
        raise InputError(
            f"{shot.where}: the label {quote(shot.label)} is not among the choices{hint}"
        )
    return shot._replace(label=label, choices=options)
