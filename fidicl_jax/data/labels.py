"""Reads labels from cells, and says which spellings are the same label."""

import ast
import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

from fidicl_jax.data.tables import as_text
from fidicl_jax.data.tables.columns import listing
from fidicl_jax.errors import InputError, quote, warn

log = logging.getLogger(__name__)

_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)\.0+")  # as pandas writes a column with a gap in it
# A sign that starts a word is no gap: "-1" is not "1", and ".net" is not "net".
_WORD_GAPS = re.compile(r"(?<=\w)[\s_./\u2010-\u2015-]+(?=\w)|[.,;:]+$")
_FLAGS = {"0": False, "1": True, "false": False, "true": True}
_UNPARSABLE = (SyntaxError, TypeError, ValueError, MemoryError, RecursionError)
_SHOWN = 3
_STRING = re.compile(r"""("(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?)""")  # if left open, to the end
WITHHELD = "-1"  # how GLUE and scikit-learn mark a row whose label is not given


def folded(text: str) -> str:
    """Returns the text without case, outer spaces or Unicode's variant forms."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def label_key(label: str) -> str:
    """Returns a key that ignores case, outer spaces and a final .0. Equal keys are one label."""
    key = folded(label)
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(key)) else key


def first_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Maps each `label_key` to the label as it was first written."""
    spelling: dict[str, str] = {}
    merged = {}
    for label in labels:
        first = spelling.setdefault(label_key(label), label.strip())
        if label.strip() != first:
            merged[label] = f"{quote(label)} as {quote(first)}"
    if merged:
        log.info(
            "Labels that differ only in case or a final .0 are one label: reading %s.",
            _first_few(list(merged.values()), ", "),
        )
    return spelling


def warn_of_lookalikes(classes: Sequence[str]) -> None:
    """Warns of labels that may be one class typed in several ways. Only the user can tell."""
    groups: dict[Decimal | str, list[str]] = {}
    for name in classes:
        groups.setdefault(_loose_key(name), []).append(name)
    if alike := [listing(names) for names in groups.values() if names[1:]]:
        warn(
            f"the labels {_first_few(alike, '; also ')} look alike, but each is a class of its "
            "own; if they mean the same, spell them the same"
        )


def _loose_key(name: str) -> Decimal | str:
    """Returns a key that also ignores accents, word gaps and how a number is written."""
    key = label_key(name)
    with suppress(InvalidOperation):
        if "_" not in key and (number := Decimal(key)).is_finite():
            return number
    letters = unicodedata.normalize("NFKD", key)
    plain = re.sub(r"(?<=[a-z])[\u0300-\u036f]+|[\u00ad\u200b-\u200d\ufeff]", "", letters)
    return _WORD_GAPS.sub("", plain).replace("_", "")


def _first_few(parts: Sequence[str], between: str) -> str:
    return between.join(parts[:_SHOWN]) + (", ..." if parts[_SHOWN:] else "")


def check_abstain_label(label: Any, classes: Sequence[Any]) -> None:
    is_text = any(isinstance(value, str) for value in classes)
    if label is not None and not isinstance(label, str if is_text else int | float):
        raise InputError(
            f"abstain_label is {quote(label)}, but must be of the labels' own kind, such as "
            "'human' for text or -1 for numbers: scikit-learn's metrics cannot mix them"
        )


def name_of(cell: Any, kind: str, where: str) -> str:
    """Returns a cell as text, and refuses a list or an object. `kind` is for the message."""
    if isinstance(cell, list | dict):
        raise InputError(f"{where}: a {kind} must be text or a number, not {quote(cell)}")
    return as_text(cell)


def one_label(cell: Any, where: str, *, verbatim: bool = False) -> str:
    """Reads a label, or a list that holds one. With `verbatim`, text is never read as a list."""
    listed = cell if verbatim or not isinstance(cell, str) else _written_list(cell)
    # "[0, 10]" is more likely the name of a range than two labels.
    if not isinstance(listed, list) or (listed is not cell and listed[1:] and _numbers(listed)):
        return name_of(cell, "label", where)
    if listed[1:]:
        remedy = "keep one" if verbatim else "if a row may have several, give --multi-label"
        raise InputError(f"{where}: {quote(cell)} is more than one label; {remedy}")
    return name_of(listed[0], "label", where) if listed else ""


def split_labels(cell: Any, where: str) -> tuple[str, ...]:
    """Reads several labels: a list as JSON or pandas writes it, or names between , ; or |."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        if (listed := _written_list(cell)) is None:
            raise InputError(f'{where}: labels must be like a,b or ["a", "b"], not {quote(cell)}')
        cell = listed
    elif isinstance(cell, str) and cell.startswith(("(", "{", "set(")):
        with suppress(*_UNPARSABLE):  # as pandas writes a column of tuples or sets
            if isinstance(parsed := ast.literal_eval(cell), tuple | set):
                cell = list(parsed) if isinstance(parsed, tuple) else sorted(parsed, key=str)
    parts = cell if isinstance(cell, list) else re.split("[,;|]", name_of(cell, "label", where))
    return tuple(filter(None, (name_of(part, "label", where).strip() for part in parts)))


def _numbers(values: Iterable[Any]) -> bool:
    return all(isinstance(value, int | float) for value in values)


def _written_list(text: str) -> list[Any] | None:
    """Returns the list that JSON, Python or NumPy would write as `text`, if there is one."""
    text = text.strip()
    if not text.startswith("["):
        return None
    # NumPy writes no commas, and Python would join its strings into one.
    text = "".join(part if part.strip() else "," for part in _STRING.split(text))
    if re.fullmatch(r"\[([0-9.\s]|True|False)+\]", text):
        text = f"[{', '.join(text[1:-1].split())}]"
    for parse in (json.loads, ast.literal_eval):
        with suppress(*_UNPARSABLE):
            return parsed if isinstance(parsed := parse(text), list) else None
    return None


def flag_classes(rows: Iterable[tuple[str, Sequence[Any]]], classes: Sequence[Any]) -> list[Any]:
    """Returns the class at each position if the rows are multi-hot (a 0 or 1 a class), else [].

    A row is its place and its labels. Without `classes`, the positions are numbered from 0.
    """
    width, certain, odd = len(classes), False, ""
    seen = False
    for where, row in rows:
        if not row:
            continue
        flags = [_FLAGS.get(label_key(as_text(cell))) for cell in row]
        binary = len(row) > 1 and None not in flags
        seen = True
        if binary and not width:
            width = len(row)
        # [0, 1] may name the classes 0 and 1, but no list of names has a repeat.
        certain |= binary and len(set(flags)) < len(flags)
        if not (binary and len(row) == width):
            odd = odd or f"{where} has {quote(list(row))}"
    if certain and odd:
        raise InputError(
            f"{odd}, but labels given as zeros and ones need a 0 or 1 for each of {width} classes"
        )
    return list(classes or range(width)) if seen and not odd else []


def flagged(row: Sequence[Any], classes: Sequence[Any]) -> list[Any]:
    """Returns the classes that have a 1 in a row that `flag_classes` accepted."""
    pairs = zip(classes, row, strict=False)
    return [name for name, flag in pairs if _FLAGS.get(label_key(as_text(flag)))]
