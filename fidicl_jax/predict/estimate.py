"""Estimates what classifying a file would take, from a sample of its rows."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fidicl_jax.data.tables import Table, prediction_columns
from fidicl_jax.errors import InputError
from fidicl_jax.io import progress
from fidicl_jax.model.meter import measured
from fidicl_jax.predict import fast
from fidicl_jax.predict.journal import RowRecord, predict_rows
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.prompt import Tally
from fidicl_jax.predict.records import check_rows, record_of
from fidicl_jax.predict.rows import RowReader
from fidicl_jax.predict.summary import Estimate
from fidicl_jax.predict.task import Item, sample_items

log = logging.getLogger(__name__)

_MOST_TIMED, _FIRST_TIMED = 4096, 48
_ENOUGH_SECONDS = 4.0  # shorter trials overstate the cost of a job's half-empty last batches
_WRITTEN_ROWS, _QUICKLY_TAUGHT = 2000, 400
_BYTES_A_PAIR = 24  # of taught rows: the three float64 matrices of the student's solve


def estimate_job(
    predictor: Predictor,
    reader: RowReader,
    table: Table,
    teach: Callable[[int], Predictor],
    *,
    spent: float,
    top: int | None,
    is_thorough: bool,
) -> Estimate:
    """Times the parts of the job, once they are compiled, and scales them to the whole table.

    Args:
        teach: returns the predictor with a student that has learnt from so many rows.
        spent: the seconds that loading, checking and fitting took, as they would again.
        is_thorough: whether the student learns from as many rows as in the real job. From fewer,
            it sends more back.
    """
    began = time.perf_counter()
    check_rows(predictor, reader, table)
    spent += time.perf_counter() - began
    timer, full = _Timer(reader, table, top), predictor.without_student()
    each = timer.seconds_a_row(full)
    spent += timer.file_seconds(full)
    rows = timer.distinct_rows
    found = Estimate(
        distinct_rows=rows,
        seconds=spent + each * rows,
        row_seconds=each,
        peak_bytes=timer.peak_bytes,
    )

    taught = 0 if predictor.student else fast.taught_rows(table.length)
    try:
        if taught:
            predictor = teach(taught if is_thorough else min(taught, _QUICKLY_TAUGHT))
    except InputError as error:
        log.info("There is no estimate for --fast: %s.", error)
    if not (student := predictor.student):
        return found
    sent_back = float(student.sent_back[0])
    each_fast = timer.seconds_a_row(predictor.student_alone()) + sent_back * each
    return replace(
        found,
        fast_seconds=spent + taught * each + each_fast * rows,
        fast_row_seconds=each_fast,
        fast_peak_bytes=timer.peak_bytes + _BYTES_A_PAIR * taught**2,
        sent_back=sent_back,
    )


class _Timer:
    """Times work on a sample of a table. `peak_bytes` is the most memory that it has seen."""

    def __init__(self, reader: RowReader, table: Table, top: int | None) -> None:
        self._reader, self._table, self._top, self.peak_bytes = reader, table, top, 0
        self._sample = sorted(
            sample_items(reader.items(table), _MOST_TIMED), key=lambda item: len(item.text)
        )
        keys = (hash(item.key) for item in reader.items(table) if item.has_input)
        self.distinct_rows = len(np.unique(np.fromiter(keys, np.int64)))
        self._records: list[RowRecord] = [{}]

    def seconds_a_row(self, predictor: Predictor) -> float:
        size, count = len(self._sample), _FIRST_TIMED
        while count := min(count, size):
            # Evenly spaced by length, so that even a few rows have the file's mix of lengths.
            items = [self._sample[int(at)] for at in (np.arange(count) + 0.5) * size / count]
            self._time(predictor, items)  # which compiles
            if (seconds := self._time(predictor, items)) >= _ENOUGH_SECONDS or count == size:
                return seconds / count
            count = int(count * 1.5 * _ENOUGH_SECONDS / seconds)
        return 0.0

    def file_seconds(self, predictor: Predictor) -> float:
        """Returns the time to read, journal and write every row, with no model."""
        first = replace(self._table.whole, length=min(self._table.length, _WRITTEN_ROWS))
        with TemporaryDirectory(prefix="fidicl-") as folder, progress.hidden():
            began = time.perf_counter()
            predict_rows(
                first,
                self._reader,
                lambda items: (record for _, record in zip(items, cycle(self._records))),
                Path(folder, "sample.csv"),
                columns=prediction_columns(multi_label=predictor.task.multi_label),
                identity=b"",
                announce=False,
            )
            return (time.perf_counter() - began) * len(self._table) / len(first)

    def _time(self, predictor: Predictor, items: Sequence[Item]) -> float:
        with measured() as used:
            found = predictor.predict(items, tally=Tally())
            self._records = [record_of(prediction, self._top) for prediction in found]
        self.peak_bytes = max(self.peak_bytes, used.peak_bytes)
        return used.seconds
