"""`suggest_file`: from a file of unlabelled rows to a sheet of those to label next."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from fidicl_jax.data.labels import WITHHELD, label_key
from fidicl_jax.data.tables import ReadOptions, Table, as_text, write_with_columns
from fidicl_jax.data.tables.columns import unique_names
from fidicl_jax.errors import InputError, warn
from fidicl_jax.fusion.methods import AUTO
from fidicl_jax.io.paths import as_path, is_remote
from fidicl_jax.io.progress import shown
from fidicl_jax.model import runtime
from fidicl_jax.model.loading import DEFAULT_MODEL
from fidicl_jax.predict import storage
from fidicl_jax.predict.arguments import check_arguments_of, guard_files
from fidicl_jax.predict.inputs import plain_number, read_labels
from fidicl_jax.predict.models import Model, ModelLoader
from fidicl_jax.predict.pool import Pool, check_count, models_for
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.prompt import Prompt, Tally
from fidicl_jax.predict.rows import GUESSED_LABELS, RowReader
from fidicl_jax.predict.settings import Settings
from fidicl_jax.predict.task import FewShotTask, Item

log = logging.getLogger(__name__)


def suggest_file(
    pool: str | Path,
    output: str | Path,
    n: int = 16,
    *,
    classifier: str | Path | None = None,
    support: str | Path | None = None,
    model: Model | None = None,
    encoder: str | Path | None = None,
    dtype: str | None = None,
    template: str | Path | None = None,
    choices: Sequence[Any] | None = None,
    multi_label: bool = False,
    max_tokens: int | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    embedding_column: str | None = None,
    progress: bool = False,
    **reading: Any,
) -> list[int]:
    """Writes the rows of a file that are most worth labelling next, as `fidicl suggest` does.

    Arguments that are not listed below are those of `predict_file`, and so are the keywords in
    `reading`: `columns`, `format`, `sheet`, `separator`, `quoting` and `encoding`.

    Args:
        pool: the rows to choose from. Those that have a label are passed over.
        output: a .csv, .jsonl or .parquet file. It gets the chosen rows with an empty label and,
            once two classes are known, a `guess`. Filled in, it serves as `support` or `add`.
        n: how many rows to choose, up to 1,000.
        classifier: a saved classifier, whose shots are the rows that are labelled so far.
        support: a file of those rows, in its place. Give neither to begin.

    Returns:
        The rows' positions in `pool`, from 0, the most useful first.

    Raises:
        InputError: a file or the model cannot be read, or `output` holds labels that would be lost.
    """
    check_arguments_of(dict(locals()), suggest_file.__kwdefaults__ or {})
    check_count(n := plain_number(n))
    options, loader = ReadOptions(**reading), ModelLoader()
    pool, output, saved_at = Path(pool), as_path(output), classifier and as_path(classifier)
    guard = guard_files(output, None, saved_at or None, [pool, support, template], extending=False)
    with guard, runtime.compile_cache(), shown(progress):
        saved = storage.read_classifier(saved_at) if saved_at else None
        if saved:
            reader, task = saved.reader(text_column, label_column, embedding_column), saved.task
        else:
            prompt = replace(
                Prompt.of(template), max_tokens=max_tokens, embedding_column=embedding_column
            )
            reader = RowReader(prompt.with_columns(text_column, label_column), None, multi_label)
            classes = [*map(as_text, read_labels(() if choices is None else choices, "choices"))]
            task, reader = _labelled_so_far(reader, support and Path(support), options, classes)
        table = reader.open(pool, options, labelled=False)
        _check_no_labels_are_lost(output, reader, task)
        skip = _labelled_positions(reader, table)
        rows = Pool.of(reader.items(table), task, n, skip or ())

        names = model or DEFAULT_MODEL, encoder or AUTO, dtype or AUTO
        predictor = None
        if saved:
            models = loader.restore(saved.pins, dtype or AUTO, model, encoder or AUTO)
            predictor = saved.restore(models)
        elif len(task.classes) > 1 and task.shots:
            models = loader.for_task(task, *names, AUTO)
            predictor = Predictor.fit(models, task, reader.prompt, Settings())
        else:
            models = models_for([*rows.rows.values()], loader, *names)
        chosen = rows.choose(models, reader.prompt)
        items = [rows.rows[position] for position in chosen]
        label = _label_column(reader.prompt, table)
        _write(
            output,
            table,
            dict(zip(chosen, _guesses(predictor, items), strict=True)),
            label,
            is_new=skip is None,
            several=reader.multi_label,
        )
        log.info("Wrote %d rows to %s. Fill in its column %r.", len(chosen), output, label)
        if reader.multi_label:
            log.info("Write [] where no class applies. A row with an empty cell is left out.")
        return chosen


def _labelled_so_far(
    reader: RowReader, support: Path | str | None, options: ReadOptions, classes: Sequence[str]
) -> tuple[FewShotTask, RowReader]:
    """Returns their task, which unlike a classifier's may have one class or none."""
    if not support:
        return FewShotTask([], ()), reader
    rows, reader = reader.support(Path(support), replace(options, format=None), classes)
    shots, several = [*rows.shots.values()], reader.multi_label
    if len({label_key(name) for s in shots for name in (*s.all_labels, *rows.classes)}) < 2:
        return FewShotTask([shot for shot in shots if shot.has_input], (), several), reader
    task = FewShotTask.build(
        shots, rows.classes, source=rows.source, multi_label=several, rows=[*rows.shots]
    )
    return task, reader


def _labelled_positions(reader: RowReader, table: Table) -> set[int] | None:
    """Returns the rows that have a label, or None if the pool has no label column to fill in."""
    if "label" not in table.found:
        return None
    marked = (n for n, item in enumerate(reader.items(table)) if {*item.all_labels} - {WITHHELD})
    if len(found := set(marked)) < len(table):
        return found
    warn(f"every row of {table.name} has a label already; choosing as if none had")
    return None


def _check_no_labels_are_lost(output: Path, reader: RowReader, task: FewShotTask) -> None:
    """The last round's sheet may be written over only once the classifier has its labels."""
    if is_remote(output) or not (output.exists() and output.stat().st_size):
        return
    try:
        items = [*reader.items(reader.open(output, ReadOptions(), labelled=True))]
    except InputError as error:
        raise InputError(
            f"{output} exists, and may hold labels that would be lost; delete it, or name another "
            f"output ({error})"
        ) from None
    held = {(task.text_key(shot), shot.label_keys) for shot in task.shots}
    for item in items:
        if item.all_labels and (task.text_key(item), item.label_keys) not in held:
            raise InputError(
                f"{item.where} has a label that would be lost; add that file to the classifier or "
                "the support first, or name another output"
            )


def _label_column(prompt: Prompt, table: Table) -> str:
    return table.found.get("label", prompt.label_columns[0])


def _guesses(predictor: Predictor | None, items: list[Item]) -> list[str | None]:
    """Returns the likeliest labels, whatever the threshold."""
    found = predictor.predict(items, tally=Tally()) if predictor else [None] * len(items)
    return [prediction and ", ".join(prediction.leaders) for prediction in found]


def _write(
    output: Path,
    table: Table,
    guesses: dict[int, str | None],
    label: str,
    *,
    is_new: bool,
    several: bool,
) -> None:
    """Writes the chosen rows in their order. An old label column that is in use gets a new name."""
    rows = {position: row for position, row in enumerate(table) if position in guesses}
    if not is_new:
        table = table.without(label)
    columns = {label: pa.string()}
    if several or any(guesses.values()):
        name = GUESSED_LABELS if several else "guess"
        columns = {unique_names([*table.columns, name])[-1]: pa.string()} | columns
    with write_with_columns(output, table, columns) as write:
        for position, guess in guesses.items():
            write(rows[position], *[guess, None][-len(columns) :])
