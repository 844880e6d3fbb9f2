"""Reads and renders promptsource's templates, which are fetched and never shipped."""

import random
import re
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import yaml
from jinja2.runtime import Context

from fidicl_jax.data.mirror import mirror
from fidicl_jax.data.store import file_hash
from fidicl_jax.data.templates import Sandbox, Template
from fidicl_jax.errors import InputError, quote, unknown
from fidicl_jax.io.atomic import replacing
from fidicl_jax.io.identity import text_of
from fidicl_jax.io.paths import cache_dir
from fidicl_jax.tasks.rows import RawRow
from fidicl_jax.tasks.source import Text

ARCHIVE = "promptsource==0.2.3"
ARCHIVE_HASH = "f106c889778a0fe5590e7183904bf964e1a01691c8a29451e44f3df5ddef05f5"
SEPARATOR = "|||"
_HIDDEN = "\ue000"  # a private-use character stands in for a separator within the data
_FROM_END = "\ue001"
_RNG = "_rng"


class _Choices(list[str]):
    """Marks a choice found by a negative index: as a target, that is a hidden label."""

    def __getitem__(self, index: Any) -> Any:
        try:
            found = super().__getitem__(index)
        except IndexError:
            why = f"the {len(self)} choices count from 0 to {len(self) - 1}"
            return jinja2.StrictUndefined(f"the label {index} names no choice; {why}")
        except TypeError:
            if isinstance(index, jinja2.Undefined):
                return index
            why = "a choice's number is needed, as in answer_choices[label | int]"
            return jinja2.StrictUndefined(f"the label {quote(index)} is not a whole number; {why}")
        return _FROM_END + found if isinstance(index, int) and index < 0 else found


@jinja2.pass_context
def _pick(context: Context, options: Sequence[Any]) -> Any:
    return context[_RNG].choice(options)


def _most_frequent(items: Sequence[Any]) -> list[Any] | None:
    counts = Counter(items)
    return [item for item, count in counts.items() if count == max(counts.values())] or None


@cache
def _compile(source: str, *, strict: bool) -> Template:
    environment = Sandbox(undefined=jinja2.StrictUndefined if strict else jinja2.Undefined)
    environment.globals["zip"] = zip
    environment.filters |= {"choice": _pick, "random": _pick, "most_frequent": _most_frequent}
    return Template(source, environment)


@dataclass(frozen=True)
class PromptTemplate:
    """`input ||| target`, and choices as `a ||| b`.

    `strict` is for users' templates: an undefined name is an error, and no value is cut short.
    """

    jinja: str
    answer_choices: str | None = None
    strict: bool = False

    def __str__(self) -> str:
        """Returns the text by which it counts in its token files' keys."""
        return text_of(self)

    @property
    def variables(self) -> list[str]:
        sources = filter(None, (self.jinja, self.answer_choices))
        names = {name for text in sources for name in _compile(text, strict=self.strict).variables}
        return sorted(names - {"answer_choices"})

    def render(self, row: RawRow, rng: random.Random) -> Text | None:
        """Renders a row, or returns None if the template does not apply or the label is hidden."""
        if "answer_choices" in row:
            raise InputError("a column may not be named answer_choices")
        values = {
            name.replace("-", "_"): cell.replace(SEPARATOR, _HIDDEN)
            if isinstance(cell, str)
            else cell
            for name, cell in row.items()
        }
        values[_RNG] = rng
        choices = self._parts(self.answer_choices, values) if self.answer_choices else []
        hidden = [choice.replace(SEPARATOR, _HIDDEN) for choice in choices]
        if self.strict:
            source, values["answer_choices"] = self.jinja, _Choices(hidden)
        else:
            # As text, since promptsource's filters bind to an expression's last operand only.
            source = re.sub(r"(-?)\}\}", r" | string | truncate(2048) \1}}", self.jinja)
            values["answer_choices"] = hidden or None
        parts = self._parts(source, values)
        if len(parts) != 2 or not all(parts) or _FROM_END in parts[1]:
            return None
        return Text(parts[0].replace(_FROM_END, ""), parts[1], choices)

    def _parts(self, source: str, values: RawRow) -> list[str]:
        text = _compile(source, strict=self.strict).render(values)
        return [part.replace(_HIDDEN, SEPARATOR).strip() for part in text.split(SEPARATOR)]


class _Loader(yaml.SafeLoader):
    """promptsource's two tags mark plain mappings."""


for _tag in ("!Template", "!TemplateMetadata"):
    _Loader.add_constructor(_tag, lambda loader, node: loader.construct_mapping(node, deep=True))


def templates(dataset: str) -> dict[str, PromptTemplate]:
    """Returns a data set's templates by name. It includes any subset, as in `super_glue/copa`."""
    relative = f"templates/{dataset}/templates.yaml"
    if (folder := mirror()) and (folder / relative).exists():
        return _parse((folder / relative).read_bytes())
    if relative not in (files := _archive_files(cache_dir() / "promptsource-0.2.3.tar.gz")):
        raise InputError(f"promptsource has no templates for {dataset}")
    return _parse(files[relative])


def template(dataset: str, name: str) -> PromptTemplate:
    if name not in (known := templates(dataset)):
        raise unknown(f"template of {dataset}", name, known)
    return known[name]


@cache
def _parse(content: bytes) -> dict[str, PromptTemplate]:
    entries = yaml.load(content, _Loader)["templates"].values()
    return {
        entry["name"]: PromptTemplate(entry["jinja"], entry["answer_choices"]) for entry in entries
    }


@cache
def _archive_files(path: Path) -> dict[str, bytes]:
    if not path.exists():
        _download(path)
    if file_hash(path) != ARCHIVE_HASH:
        raise InputError(f"{path} does not match promptsource's hash; delete it and try again")
    with tarfile.open(path) as archive:
        return {
            member.name.partition("/promptsource/")[2]: file.read()
            for member in archive
            if member.name.endswith(".yaml") and (file := archive.extractfile(member))
        }


def _download(path: Path) -> None:
    """Fetches the archive with pip, which knows the user's index and checks the hash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, replacing(path) as temporary:
        wanted = Path(scratch, "requirements.txt")
        wanted.write_text(f"{ARCHIVE} --hash=sha256:{ARCHIVE_HASH}")
        command = [sys.executable, "-m", "pip", "download", "-r", str(wanted), "-d", scratch]
        command += ["--no-deps", "--ignore-requires-python", "--no-binary", "promptsource"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2]
            raise InputError(
                f"pip could not fetch the templates in {ARCHIVE} ({cause}); "
                f"put its source archive at {path}"
            )
        temporary.write_bytes(next(Path(scratch).glob("*.tar.gz")).read_bytes())
