"""The columns that classifying and generating add to a table's rows, and the values in them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fidicl_jax.data.tables import Row, Table, prediction_columns
from fidicl_jax.fusion.methods import AUTO
from fidicl_jax.learners.registry import code_identity
from fidicl_jax.predict import storage
from fidicl_jax.predict.answers import Answerer
from fidicl_jax.predict.journal import RowRecord, predict_rows
from fidicl_jax.predict.prediction import Prediction, grounds
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.rows import RowReader
from fidicl_jax.predict.summary import AccuracyCounter, PredictionSummary
from fidicl_jax.predict.task import Item

GROUNDS = {"confidence": pa.float64(), "runner_up": pa.string(), "reason": pa.string()}
_BY_STUDENT = "student"


@dataclass(frozen=True)
class PredictedRow:
    """What `predict_file` passes to `on_row`.

    Attributes:
        values: the row's own cells, by column name.
        added: the cells that an output file adds, such as `prediction` and `probabilities`.
        text: the columns that the model read, joined by " | ".
        label: the row's own label, or labels joined by ", ". None if the file has no such column.
        classes: the classifier's classes. Empty for free-text answers, and for a file whose rows
            have their own choices.
    """

    values: dict[str, Any]
    added: dict[str, Any]
    text: str
    label: str | None
    classes: Sequence[str] = ()


OnRow = Callable[[PredictedRow], object]


def classify_table(
    predictor: Predictor,
    reader: RowReader,
    table: Table,
    output: Path | None,
    on_row: OnRow | None,
    *,
    top: int | None = None,
    explain: int = 0,
    fast: bool = False,
    none_label: str | None = None,
) -> PredictionSummary:
    """Classifies every row of `table`, and scores those that have a label.

    With `fast` or a student, a column says which classifier answered.
    """
    task, student = predictor.task, predictor.student
    reader, own_choices = reader.for_labels(table, task.classes), "choices" in table.found
    check_rows(predictor, reader, table)
    columns = prediction_columns(multi_label=task.multi_label)
    if explain:
        predictor.check_explains()
        columns["explanation"] = pa.string()
    if fast := fast or bool(student):
        columns["answered_by"] = pa.string()
    later = GROUNDS | ({"runner_up_explanation": pa.string()} if explain else {})
    keys = {name: name for name in columns} | {free_name(key, table): key for key in later}
    columns = {name: (columns | later)[key] for name, key in keys.items()}
    counter = AccuracyCounter(task, saw_shots=predictor.saw_shots, none_label=none_label)

    def predict(items: Iterator[Item]) -> Iterator[RowRecord]:
        return (record_of(found, top, fast=fast) for found in predictor.predict(items, explain))

    def to_cells(record: RowRecord) -> RowRecord:
        labels = record.get("labels")
        prediction = labels if task.multi_label else next(iter(labels or ()), None)
        record = record if "reason" in record else _with_grounds(record, predictor)
        return {name: record.get(key) for name, key in keys.items()} | {"prediction": prediction}

    def count(row: Row, item: Item, record: RowRecord) -> None:
        if record:
            is_labelled = reader.is_labelled(table, row, item)
            by_student = record.get("answered_by") == _BY_STUDENT
            counter.add(item, record["labels"], labelled=is_labelled, by_student=by_student)
        if on_row:
            classes = () if own_choices else task.classes
            on_row(PredictedRow(row.values, to_cells(record), *_shown(table, item), classes))

    # A change to this text discards existing journals, so a new option may join it only when set.
    options = repr((top, explain, predictor.models.dtype_name))
    options += "by class" * bool(explain)
    if fast:  # by what it was asked to learn, which rounding does not change
        options += repr(student and (len(student.points), student.wanted.tolist()))
    predict_rows(
        table,
        reader,
        predict,
        output,
        columns=columns,
        identity=storage.identity(predictor, options),
        to_cells=to_cells,
        on_row=count,
    )
    summary = counter.summarize(len(table))
    return replace(summary, agreement=float(student.agreement[0])) if student else summary


def check_rows(predictor: Predictor, reader: RowReader, table: Table) -> None:
    """Reads ahead wherever a row could be refused, since a bad last one would cost a whole run."""
    if "choices" in table.found or reader.prompt.template or reader.prompt.embedding_column:
        predictor.check(reader.items(table))


def answer_table(
    answerer: Answerer, reader: RowReader, table: Table, output: Path | None, on_row: OnRow | None
) -> PredictionSummary:
    """Generates a free-text answer to every row of `table`."""
    checkpoint, settings, empty = answerer.checkpoint, answerer.settings, 0

    def to_cells(record: RowRecord) -> RowRecord:
        return {"prediction": record["answer"]}

    def count(row: Row, item: Item, record: RowRecord) -> None:
        nonlocal empty
        empty += record["answer"] is None
        if on_row:
            on_row(PredictedRow(row.values, to_cells(record), *_shown(table, item)))

    model = checkpoint.fingerprint, checkpoint.model.dtype_name
    fusion = checkpoint.record.fusion if settings.fusion == AUTO else settings.fusion
    identity = repr((*model, settings, answerer.search, reader, answerer.shots))
    identity = identity.replace(
        ", vector=None, weight=1.0", ""
    )  # which earlier releases' items lack
    predict_rows(
        table,
        reader,
        lambda items: ({"answer": answer} for answer in answerer(items)),
        output,
        columns={"prediction": pa.string()},
        identity=(identity + code_identity(fusion or "")).encode(),
        to_cells=to_cells,
        on_row=count,
    )
    return PredictionSummary(rows=len(table), empty=empty)


def record_of(prediction: Prediction | None, top: int | None, *, fast: bool = False) -> RowRecord:
    """Returns what the journal keeps of a prediction."""
    if prediction is None:
        return {}
    choices = prediction.choices
    kept = prediction.ranked[:top] if top else range(len(choices))
    scores, probabilities = prediction.scores.tolist(), prediction.probabilities.tolist()
    return {
        "labels": prediction.labels,
        "scores": {choices[index]: scores[index] for index in kept},
        "probabilities": {choices[index]: probabilities[index] for index in kept},
        "explanation": prediction.explanation,
        "runner_up_explanation": prediction.runner_up_explanation,
        **grounds(prediction),
        **({"answered_by": _BY_STUDENT if prediction.by_student else "full"} if fast else {}),
    }


def free_name(column: str, table: Table) -> str:
    """Returns the name for an added column that must leave the table's own as they are."""
    return f"prediction_{column}" if column in table.columns else column


def _with_grounds(record: RowRecord, predictor: Predictor) -> RowRecord:
    """Completes the record of an empty row, or one that an earlier release journalled."""
    if not record:
        return grounds(None)
    odds, threshold = record["probabilities"], predictor.settings.threshold
    assert not isinstance(threshold, Mapping)
    with np.errstate(divide="ignore"):
        # As independent probabilities, since `top` may have left out the rest of the softmax.
        found = Prediction((*odds,), np.log([*odds.values()]), True, 0.0)
    least = 0.5 * predictor.task.multi_label if threshold is None else threshold
    is_far = not record["labels"] and max(odds.values()) >= least
    given = np.array([0 if name in record["labels"] else np.inf for name in odds])
    return record | grounds(found._replace(threshold=given, fits_no_class=is_far))


def _shown(table: Table, item: Item) -> tuple[str, str | None]:
    """Returns a row's text and its own label, as `PredictedRow` gives them."""
    label = ", ".join(item.labels) or item.label
    return item.text, label if "label" in table.found else None
