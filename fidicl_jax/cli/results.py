"""Sends predictions to a file or the terminal, and scores them where the rows have labels."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice, tee
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from fidicl_jax.cli import terminal
from fidicl_jax.cli.accuracy import Accuracy
from fidicl_jax.data.tables import Row, Table, write_predictions
from fidicl_jax.io import progress
from fidicl_jax.predict import storage
from fidicl_jax.predict.journal import Journal
from fidicl_jax.predict.prediction import Prediction
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.rows import RowReader
from fidicl_jax.predict.task import Item

Record = dict[str, Any]  # what is written of a prediction; empty for a row with no text
Sink = Callable[[Row, Item, Record], None]


@dataclass(frozen=True)
class Job:
    predictor: Predictor
    reader: RowReader
    table: Table
    top: int | None = None
    explain: int = 0

    def run(self, output: Path | None) -> None:
        if output is None:
            with self._to_terminal() as sink, closing(self._records(0)) as records:
                accuracy = self._send((record for _, record in records), sink)
            return accuracy.report()
        predictor = self.predictor
        choices = self.top, self.explain, predictor.checkpoint.model.dtype_name
        identity = storage.describe(predictor) + repr(choices).encode()
        journal = Journal(output, identity)
        if done := journal.resume(self.reader.items(self.table)):
            terminal.say(f"Resuming: {done:,} of {len(self.table):,} rows are done already.")
        with closing(self._records(done)) as records:
            journal.add((record, item) for item, record in records)
        with self._to_file(output) as sink:
            accuracy = self._send((r for r, _ in journal.read(self.reader.items(self.table))), sink)
        journal.path.unlink(missing_ok=True)
        terminal.say(f"Wrote {output}.")
        return accuracy.report()

    def _records(self, start: int) -> Generator[tuple[Item, Record], None, None]:
        ahead, behind = tee(islice(self.reader.items(self.table), start, None))
        predictions = self.predictor.predict(ahead, self.explain)
        left = len(self.table) - start
        with closing(progress.track(predictions, left, "rows", kept=True)) as tracked:
            for prediction, item in zip(tracked, behind, strict=True):
                yield item, {} if prediction is None else self._record(prediction)

    def _record(self, prediction: Prediction) -> Record:
        kept = prediction.ranked[: self.top] if self.top else range(len(prediction.choices))
        scores, probabilities = (
            {prediction.choices[index]: values[index] for index in kept}
            for values in (prediction.scores.tolist(), prediction.probabilities.tolist())
        )
        return {
            "labels": prediction.labels,
            "scores": scores,
            "probabilities": probabilities,
            "explanation": prediction.explanation,
        }

    def _send(self, records: Iterator[Record], sink: Sink) -> Accuracy:
        accuracy = Accuracy(self.predictor)
        for record, row in zip(records, self.table, strict=True):
            item = self.reader.item(self.table, row)
            sink(row, item, record)
            if record:
                accuracy.add(item, record["labels"], self.reader.is_labelled(self.table, row, item))
        return accuracy

    @contextmanager
    def _to_file(self, path: Path) -> Iterator[Sink]:
        several, explained = self.predictor.task.multi_label, bool(self.explain)

        def sink(row: Row, _: Item, record: Record) -> None:
            labels = record.get("labels")
            more = ["scores", "probabilities", *["explanation"] * explained]
            write(
                row, labels if several else next(iter(labels or ()), None), *map(record.get, more)
            )

        with write_predictions(path, self.table, multi_label=several, explained=explained) as write:
            yield sink

    @contextmanager
    def _to_terminal(self) -> Iterator[Sink]:
        task, found = self.predictor.task, self.table.found
        name = 48 if "choices" in found else max(map(cell_len, ["prediction", *task.classes]))
        columns = {"prediction": name, "probability": 11}
        if "label" in found:
            columns["label"] = name * (1 + task.multi_label)
        rest = terminal.width() - sum(columns.values()) - 2 * len(columns)
        columns = {"text": max(20, rest)} | columns
        widths = list(columns.values())

        def line(*cells: str) -> None:
            terminal.print_row(cells[: len(widths)], widths)

        def sink(_: Row, item: Item, record: Record) -> None:
            text, label = " | ".join(map(str, item.fields.values())), ", ".join(item.labels)
            label, odds = label or item.label, record.get("probabilities", {})
            if not record.get("labels"):
                line(text, "(none)" if record else "", "", label)
                text = label = ""
            ranked = sorted(odds, key=lambda choice: -odds[choice])
            for choice in ranked[: self.top or len(record.get("labels", ()))]:
                line(text, choice, f"{odds[choice]:.2f}", label)
                text = label = ""
            for shot in record.get("explanation", ()):
                about = f"  shot {shot['shot']}: {shot['text']}"
                line(about, shot["label"], f"weight {shot['weight']:.2f}", "")

        line(*columns)
        line(*("-" * size for size in widths))
        yield sink
