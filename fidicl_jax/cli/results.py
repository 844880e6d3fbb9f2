"""Sends predictions to a file or the terminal, and scores them where the rows have labels."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import tee
from pathlib import Path

import numpy as np
from rich.cells import cell_len

from fidicl_jax.cli import terminal
from fidicl_jax.data.tables import Row, Table, write_predictions
from fidicl_jax.errors import quote, warn
from fidicl_jax.predict.predictor import Prediction, Predictor
from fidicl_jax.predict.rows import RowReader
from fidicl_jax.predict.task import Item, label_key

Sink = Callable[[Row, Item, Prediction | None], None]


def classify(
    predictor: Predictor, reader: RowReader, table: Table, output: Path | None, top: int | None
) -> None:
    ahead, behind = tee((row, reader.item(table, row)) for row in table)
    predictions = predictor.predict(item for _, item in ahead)
    right = labelled = strangers = 0
    stranger = ""
    with (
        _to_file(output, table, top) if output else _to_terminal(predictor, table, top) as sink,
        closing(terminal.progress(predictions, len(table), "rows")) as tracked,
    ):
        for prediction, (row, item) in zip(tracked, behind, strict=True):
            sink(row, item, prediction)
            if prediction is not None and (gold := label_key(item.label)):
                labelled += 1
                right += gold == label_key(prediction.label)
                if gold not in map(label_key, prediction.choices):
                    strangers, stranger = strangers + 1, stranger or item.label
    if strangers:
        warn(
            f"{strangers:,} of {labelled:,} rows have a label that is not among their choices, "
            f"such as {quote(stranger)}; they count as wrong"
        )
    if output:
        terminal.say(f"Wrote {output}.")
    if labelled:
        print(f"Accuracy: {right / labelled:.1%} ({right:,} of {labelled:,} labelled rows)")


def _ranked(prediction: Prediction) -> list[int]:
    return np.argsort(-prediction.probabilities, kind="stable").tolist()


@contextmanager
def _to_file(path: Path, table: Table, top: int | None) -> Iterator[Sink]:
    def sink(row: Row, _: Item, prediction: Prediction | None) -> None:
        if prediction is None:
            return write(row, None, None, None)
        kept = _ranked(prediction)[:top] if top else range(len(prediction.choices))
        scores, probabilities = (
            {prediction.choices[index]: values[index] for index in kept}
            for values in (prediction.scores.tolist(), prediction.probabilities.tolist())
        )
        return write(row, prediction.label, scores, probabilities)

    with write_predictions(path, table) as write:
        yield sink


@contextmanager
def _to_terminal(predictor: Predictor, table: Table, top: int | None) -> Iterator[Sink]:
    own = "choices" in table.found
    name = 48 if own else max(map(cell_len, ["prediction", *predictor.task.classes]))
    columns = {"prediction": name, "probability": 11}
    if "label" in table.found:
        columns["label"] = name
    columns = {
        "text": max(20, terminal.width() - sum(columns.values()) - 2 * len(columns))
    } | columns
    widths = list(columns.values())

    def line(*cells: str) -> None:
        terminal.print_row(cells[: len(widths)], widths)

    def sink(_: Row, item: Item, prediction: Prediction | None) -> None:
        text, label = " | ".join(map(str, item.fields.values())), item.label
        if prediction is None:
            return line(text, "", "", label)
        for index in _ranked(prediction)[: top or 1]:
            line(text, prediction.choices[index], f"{prediction.probabilities[index]:.2f}", label)
            text = label = ""

    line(*columns)
    line(*("-" * size for size in widths))
    yield sink
