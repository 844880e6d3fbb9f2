"""A user's task as text, checked before any model is loaded."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fidicl_jax.errors import InputError, quote, warn
from fidicl_jax.fusion.planner import MAX_CHOICES, MAX_SHOTS

log = logging.getLogger(__name__)


class Item(NamedTuple):
    """A shot or a query."""

    where: str  # for messages
    fields: Mapping[str, Any]  # what the prompt reads: `text`, or a template's variables
    label: str = ""
    choices: Sequence[str] = ()  # its own, in place of the task's

    @property
    def is_empty(self) -> bool:
        return not any(str(value).strip() for value in self.fields.values())


def label_key(label: str) -> str:
    """Labels with the same key are one label."""
    return unicodedata.normalize("NFKC", label).strip().casefold()


def check_shot_count(count: int, source: str) -> None:
    if count > MAX_SHOTS:
        raise InputError(f"{source} has more than the limit of {MAX_SHOTS:,} shots; use a sample")


def clean_choices(choices: Sequence[str], where: str) -> tuple[str, ...]:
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
class Task:
    shots: Sequence[Item]
    classes: tuple[str, ...]  # the choices of any row without its own

    @classmethod
    def build(
        cls,
        shots: Sequence[Item],
        choices: Sequence[str] = (),
        *,
        source: str,
        queries_have_choices: bool = False,
    ) -> "Task":
        """Without `choices`, the classes are the shots' labels, sorted."""
        check_shot_count(len(shots), source)
        given = clean_choices(choices, "the list of choices") if choices else ()
        spelling = _first_spellings([*given, *(shot.label for shot in shots)])
        classes = tuple(dict.fromkeys(spelling[label_key(choice)] for choice in given))
        classes = classes or tuple(spelling[key] for key in sorted(spelling))
        checked = [_check_shot(shot, classes, spelling) for shot in shots]
        task = cls(checked, classes)
        if not given and any(shot.choices for shot in checked) and not task.shots_share_classes:
            return cls(checked, ())  # answers to different questions are no classes
        if len(classes) < 2 and not queries_have_choices:
            found = f"a single label, {quote(classes[0])}" if classes else "no rows"
            raise InputError(f"{source} has {found}; two or more labels are needed")
        task._describe()
        return task

    @property
    def shots_share_classes(self) -> bool:
        """False for multiple choice, where each shot's label is one of its own options."""
        classes = set(self.classes)
        return len(classes) > 1 and all(set(s.choices or classes) == classes for s in self.shots)

    @property
    def unshown(self) -> set[str]:
        """The classes with no shot."""
        return set(self.classes) - {shot.label for shot in self.shots}

    def _describe(self) -> None:
        """A mistyped label makes a class of its own, so show the rarest."""
        counts = Counter(shot.label for shot in self.shots).most_common()
        shown = [f"{quote(label, 30)} {count}" for label, count in counts]
        if shown:
            listed = shown if len(shown) <= 8 else [*shown[:3], "...", *shown[-4:]]
            log.info("%d shots, %d labels: %s.", len(self.shots), len(shown), ", ".join(listed))
        keys = set(map(label_key, self.classes))
        for name in self.classes:
            if name.endswith(".") and label_key(name[:-1]) in keys:
                warn(f"{quote(name)} and {quote(name[:-1])} are taken as two labels")


def _check_shot(shot: Item, classes: Sequence[str], spelling: Mapping[str, str]) -> Item:
    key = label_key(shot.label)
    if not key or shot.is_empty:
        raise InputError(f"{shot.where}: the shot has an empty {'text' if key else 'label'}")
    options = clean_choices(shot.choices, shot.where) if shot.choices else ()
    label = next((option for option in options if label_key(option) == key), spelling[key])
    if label not in (options or classes):
        hint = "; give the choice's text, not its index" if key.isdecimal() else ""
        raise InputError(
            f"{shot.where}: the label {quote(shot.label)} is not among the choices{hint}"
        )
    return shot._replace(label=label, choices=options)


def _first_spellings(labels: Iterable[str]) -> dict[str, str]:
    spelling: dict[str, str] = {}
    merged = {}
    for label in labels:
        first = spelling.setdefault(label_key(label), label.strip())
        if label != first and first:
            merged[label] = f"{quote(label)} as {quote(first)}"
    if merged:
        shown = ", ".join(list(merged.values())[:3]) + (", ..." if len(merged) > 3 else "")
        log.info(
            "Labels that differ only in case or outer spaces are one label: reading %s.", shown
        )
    return spelling
