"""Predicts a table's rows into an output file, and resumes where an interrupted call stopped."""

import hashlib
import json
import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import islice, tee
from pathlib import Path
from typing import Any

from fidicl_jax.data.tables import Columns, Row, Table, write_with_columns
from fidicl_jax.errors import InputError
from fidicl_jax.io import progress
from fidicl_jax.io.atomic import naming_full_disk
from fidicl_jax.io.outputs import sidecar
from fidicl_jax.predict.rows import RowReader
from fidicl_jax.predict.task import Item

log = logging.getLogger(__name__)

RowRecord = dict[str, Any]  # what was predicted for a row, as JSON values
_STAMP_CHARACTERS = 16


def predict_rows(
    table: Table,
    reader: RowReader,
    predict: Callable[[Iterator[Item]], Iterable[RowRecord]],
    output: Path | None,
    *,
    columns: Columns,
    identity: bytes,
    to_cells: Callable[[RowRecord], RowRecord] = dict,
    on_row: Callable[[Row, Item, RowRecord], object] | None = None,
    announce: bool = True,
) -> None:
    """Runs `predict` over a table, and writes each row to `output` with `columns` added.

    Records go to a journal first, and the output appears only once all of them are there.

    Args:
        predict: yields one record for each item that it is given, in order.
        output: a file that the caller has claimed. With None, nothing is written or resumed.
        identity: everything besides the row that decides a record. A journal that was written
            under another identity is dropped.
        to_cells: turns a record into cells, by column name. A missing cell is left empty.
        on_row: is called for every row in order, resumed ones too. With no output, that is as
            soon as the row is predicted.
        announce: whether to tell the user that the output was written.
    """

    def predicted(start: int) -> Generator[tuple[RowRecord, Item], None, None]:
        inputs, items = tee(islice(reader.items(table), start, None))
        with closing(progress.track(predict(inputs), len(table) - start, "rows", kept=True)) as bar:
            yield from zip(bar, items, strict=True)

    journal = Journal(output, identity) if output else None
    if done := journal.resume(reader.items(table)) if journal else 0:
        log.info("Resuming: %s of %s rows are done already.", f"{done:,}", f"{len(table):,}")
    with ExitStack() as stack:
        results: Iterator[tuple[RowRecord, Item]] = stack.enter_context(closing(predicted(done)))
        if output and journal:
            journal.add(results)
            results = journal.read(reader.items(table))
            write = stack.enter_context(write_with_columns(output, table, columns))
        for (record, item), row in zip(results, table, strict=True):
            if output:
                write(row, *map(to_cells(record).get, columns))
            if on_row:
                on_row(row, item, record)
    if journal:
        journal.path.unlink(missing_ok=True)
        log.log(logging.INFO if announce else logging.DEBUG, "Wrote %s.", output)


class Journal:
    """The records so far, one a line. A line starts with a hash of the row, record and identity."""

    def __init__(self, output: Path, identity: bytes, kind: str = "resume") -> None:
        self._key = hashlib.blake2s(identity).digest()
        self.path = sidecar(output, kind)

    def resume(self, items: Iterable[Item]) -> int:
        """Returns how many leading items are done, and drops the lines from the first stale one."""
        if not self.path.exists():
            return 0
        count = size = 0
        with self.path.open("r+b") as file:
            for line, item in zip(file, items, strict=False):
                if self._record(line, item) is None:
                    break
                count, size = count + 1, size + len(line)
            file.truncate(size)
        return count

    def add(self, results: Iterable[tuple[RowRecord, Item]]) -> None:
        for record, item in results:
            text = json.dumps(record).encode() + b"\n"
            with naming_full_disk(self.path), self.path.open("ab") as file:
                file.write(self._stamp(item, text) + text)

    def read(self, items: Iterable[Item]) -> Iterator[tuple[RowRecord, Item]]:
        self.path.touch()
        with self.path.open("rb") as file:
            for item in items:
                if (record := self._record(file.readline(), item)) is None:
                    raise InputError(f"{item.where} changed during the run; run this again")
                yield record, item

    def _stamp(self, item: Item, text: bytes) -> bytes:
        row = json.dumps([item.fields, item.choices], default=str).encode()
        row += b"" if item.vector is None else item.vector.tobytes()
        digest = hashlib.blake2s(row + text, key=self._key, digest_size=_STAMP_CHARACTERS // 2)
        return digest.hexdigest().encode()

    def _record(self, line: bytes, item: Item) -> RowRecord | None:
        stamp, text = line[:_STAMP_CHARACTERS], line[_STAMP_CHARACTERS:]
        return json.loads(text) if stamp == self._stamp(item, text) else None
