"""Classifies a user's file with one task's head, or with new labels by entailment."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import tee
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Float
from scipy.special import log_expit

from fidicl_jax.crosstask.heads.tasks import CHOICES, CLASSES, MULTI_LABEL, REGRESSION, TAGS
from fidicl_jax.crosstask.heads.trained import TrainedHeads
from fidicl_jax.data.examples import Example
from fidicl_jax.data.tables import ReadOptions, Row, check_output, prediction_columns
from fidicl_jax.errors import InputError
from fidicl_jax.io.outputs import claimed
from fidicl_jax.model import runtime
from fidicl_jax.model.loading import open_model
from fidicl_jax.predict.journal import predict_rows
from fidicl_jax.predict.prompt import Prompt, Tally
from fidicl_jax.predict.rows import RowReader
from fidicl_jax.predict.task import Item, clean_choices

Cells = dict[str, Any]  # a row's output, by column; empty for a row with no text


@runtime.compile_cache()
def classify_file(
    model: str,
    queries: Path,
    output: Path | None,
    *,
    task: str = "",
    labels: Sequence[str] = (),
    template: str | None = None,
    text_column: str | None = None,
    reading: ReadOptions | None = None,
    limit: int | None = None,
    dtype: str = "auto",
    on_row: Callable[[Row, Item, Cells], None] | None = None,
) -> None:
    """Writes each row of `queries` to `output` with its prediction. A repeated call resumes.

    Args:
        model: the export of a multi-task encoder.
        task: the task whose head to use.
        labels: new labels to rank by entailment, in place of `task`.
        template: Jinja over a row's columns, or a file that holds it.
        text_column: the column to classify, if it is not called text or input.
        reading: how to read `queries`, of which only the first `limit` rows are classified.
        on_row: gets each row with its prediction, in order. With it, `output` may be None.

    Raises:
        InputError: a file cannot be read or written, or the model has no such head.
    """
    if bool(task) == bool(labels):
        raise InputError("--queries takes either --task or --labels")
    if output:
        check_output(output)
    with claimed(output, inputs=[queries, template]):
        prompt = Prompt.of(template)
        reader = RowReader(replace(prompt, text_columns=[text_column]) if text_column else prompt)
        table = reader.open(queries, reading or ReadOptions(), labelled=False, limit=limit)
        labels = labels and clean_choices(labels, "--labels")
        checkpoint = open_model(model, dtype, whole=True)
        trained = TrainedHeads(checkpoint)
        predict = partial(_by_head, task) if task else partial(_by_entailment, labels)
        kind = trained.table[task].kind if task else CLASSES
        columns = prediction_columns(multi_label=kind in (TAGS, MULTI_LABEL))
        identity = checkpoint.fingerprint, checkpoint.model.dtype_name, task, labels, prompt
        predict_rows(
            table,
            reader,
            lambda items: predict(trained, _texts(trained, prompt, items)),
            output,
            columns={"prediction": pa.float64()} if kind == REGRESSION else columns,
            identity=repr(identity).encode(),
            on_row=on_row,
        )


def _ranked(names: Sequence[str], log_probs: Float[np.ndarray, " names"]) -> Cells:
    return {
        "prediction": names[int(log_probs.argmax())],
        "scores": dict(zip(names, log_probs.tolist(), strict=True)),
        "probabilities": dict(zip(names, np.exp(log_probs).tolist(), strict=True)),
    }


def _texts(
    trained: TrainedHeads, prompt: Prompt, items: Iterable[Item]
) -> Iterator[tuple[Item, str]]:
    """Yields each item with its text, and then warns of any that were empty or too long."""
    tally = Tally()
    for item in items:
        text = "" if item.is_empty else item.fields.get("text", "")
        if prompt.compiled and not item.is_empty:
            text = prompt.compiled.render({**item.fields, "choices": item.choices}, item.where)
        size = len(trained.tokenizer.encode(text))
        tally.update(rows=1, empty=not size, cut=size > trained.length - 2)
        yield item, text if size else ""
    tally.report("queries", trained.length - 2)


def _by_head(task: str, trained: TrainedHeads, rows: Iterable[tuple[Item, str]]) -> Iterator[Cells]:
    head, encode = trained.table[task], trained.tokenizer.encode

    def names(item: Item) -> Sequence[str]:
        if head.kind == CHOICES and not item.choices:
            raise InputError(f"{item.where}: {task} is multiple choice, and the row has no choices")
        return clean_choices(item.choices, item.where) if head.kind == CHOICES else head.labels

    def example(item: Item, text: str) -> Example:
        choices = tuple(tuple(encode(name)) for name in names(item))
        return Example(np.array(encode(text), np.int32), choices=choices)

    ahead, behind = tee(rows)
    decided = trained.decide(task, (example(item, text) for item, text in ahead if text))
    for item, text in behind:
        if not text:
            yield {}
        elif head.kind == TAGS:
            yield {"prediction": [head.labels[int(d.values.argmax())] for d in next(decided)]}
        elif head.kind == REGRESSION:
            yield {"prediction": next(decided)[0].values.item()}
        elif head.kind == MULTI_LABEL:
            logits = next(decided)[0].values
            applying = [name for name, logit in zip(head.labels, logits, strict=True) if logit > 0]
            yield _ranked(head.labels, log_expit(logits)) | {"prediction": applying}
        else:
            yield _ranked(names(item), next(decided)[0].values)


def _by_entailment(
    labels: Sequence[str], trained: TrainedHeads, rows: Iterable[tuple[Item, str]]
) -> Iterator[Cells]:
    ahead, behind = tee(text for _, text in rows)
    scores = trained.entail(filter(None, ahead), labels)
    return (_ranked(labels, next(scores)) if text else {} for text in behind)
