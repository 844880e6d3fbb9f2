"""Writes tasks' examples as text, in JSON Lines or Parquet."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from fidicl_jax.data.mirror import mirror
from fidicl_jax.data.tables.cells import as_json
from fidicl_jax.data.tables.parquet import write_parquet
from fidicl_jax.errors import InputError, unknown, warn
from fidicl_jax.io import progress
from fidicl_jax.io.atomic import check_writable, replacing
from fidicl_jax.io.outputs import claimed
from fidicl_jax.io.paths import is_remote
from fidicl_jax.tasks import catalog, own
from fidicl_jax.tasks.build import absence
from fidicl_jax.tasks.rows import Absent
from fidicl_jax.tasks.source import TextSource

_SUFFIXES = (".jsonl", ".ndjson", ".parquet")
_MIRRORED_ROWS = ("raw", "fewshot")  # the mirror's folders that hold files with those suffixes
_SCHEMA = pa.schema(
    dict.fromkeys(["task", "dataset", "template", "split"], pa.string())
    | {"row": pa.int64(), "input": pa.string(), "target": pa.string()}
    | {"choices": pa.list_(pa.string())}
)


def export(
    names: Sequence[str], output: Path, split: str | None, max_rows: int | None, skip_absent: bool
) -> dict[str, int]:
    """Writes the tasks and mixtures `names`, and returns each task's number of examples."""
    if output.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{output}: unknown format; the name must end in {', '.join(_SUFFIXES)}")
    check_writable(output)
    sources = {t.name: catalog.source_of(t) for name in names for t in catalog.tasks_of(name)}
    _check_not_read(output, sources)
    splits = _choose_splits(sources, split)
    counts: Counter[str] = Counter()
    absent: dict[str, Absent] = {}
    with claimed(output, inputs=own.files()), _writing(output) as write:
        for name in splits:  # so that no time goes on an export that must fail
            with _noting(absent, name, sources[name]):
                for part in splits[name]:
                    sources[name].version(part)
        present = [name for name in splits if name not in absent]
        for name in progress.track(present, len(present), "tasks"):
            if absent and not skip_absent:
                break
            with _noting(absent, name, sources[name]):  # some only show once they are read
                for cells in _examples(name, sources[name], splits[name], max_rows):
                    write(cells)
                    counts[name] += 1
        if absent and not skip_absent:
            raise InputError(
                f"{absence(absent.values())}. To go on without them, pass --skip-absent"
            )
        if not counts:
            raise InputError(absence(absent.values()) or "no row gives an example to write")
    if absent:
        warn(f"{output} was written without some tasks; {absence(absent.values())}")
    return {name: counts[name] for name in splits if name not in absent}


def _check_not_read(output: Path, sources: Mapping[str, TextSource]) -> None:
    """Refuses an output in a folder of rows, or one that may replace an input of unknown name."""
    folders = [path for path in own.files() if path.is_dir()]
    folders += [root / name for root in filter(None, [mirror()]) for name in _MIRRORED_ROWS]
    for folder in () if is_remote(output) else folders:
        if any(
            place.resolve().is_relative_to(folder.resolve()) for place in (output, output.parent)
        ):
            raise InputError(f"{output} is in {folder}, which tasks read; write it elsewhere")
    for name, source in sources.items():
        if source.own_files() is None and output.exists():
            raise InputError(f"{output} exists, and {name} may read it; delete it or name another")


def _choose_splits(
    sources: Mapping[str, TextSource], split: str | None
) -> dict[str, Sequence[str]]:
    if split is None:
        return {name: source.stored_splits() for name, source in sources.items()}
    having = [name for name, source in sources.items() if split in source.splits]
    if not having:
        raise unknown("split", split, sorted({s for one in sources.values() for s in one.splits}))
    if lacking := len(sources) - len(having):
        warn(f"{lacking:,} of the {len(sources):,} tasks have no {split} split, and are left out")
    return dict.fromkeys(having, (split,))


@contextmanager
def _noting(absent: dict[str, Absent], name: str, source: TextSource) -> Iterator[None]:
    try:
        yield
    except Absent as error:
        absent[name] = Absent(source.dataset, error.remedy)


def _examples(
    name: str, source: TextSource, splits: Sequence[str], max_rows: int | None
) -> Iterator[list[Any]]:
    """Yields the cells of the examples that a store would hold."""
    for split in splits:
        try:
            for row, texts in source.texts(split, max_rows if split == "train" else None):
                place = name, source.dataset, source.template, split, row
                for text in texts:
                    if text.input.strip() and text.target.strip():
                        yield [*place, text.input, text.target, list(text.choices)]
        except Absent:
            raise
        except InputError as error:
            raise InputError(f"{name}, {split}: {error}") from None


@contextmanager
def _writing(output: Path) -> Iterator[Callable[[Sequence[Any]], object]]:
    with replacing(output) as temporary:
        if output.suffix.lower() == ".parquet":
            with write_parquet(temporary, _SCHEMA) as write:
                yield write
            return
        with temporary.open("w", encoding="utf-8", newline="") as file:
            names = _SCHEMA.names
            yield lambda cells: file.write(as_json(dict(zip(names, cells, strict=True))) + "\n")
