"""Teaches a student on a sample of a file, for `--fast`."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fidicl_jax.data.tables import Table
from fidicl_jax.errors import InputError, quote
from fidicl_jax.io import progress
from fidicl_jax.predict import storage
from fidicl_jax.predict.journal import Journal, RowRecord
from fidicl_jax.predict.models import ModelLoader
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.prompt import Tally
from fidicl_jax.predict.rows import RowReader
from fidicl_jax.predict.task import Item, sample_items

log = logging.getLogger(__name__)

AGREEMENT = 0.95
LEAST_TAUGHT = 200  # fewer rows can neither teach a student nor measure its agreement
_USUAL_TAUGHT, _MOST_TAUGHT = 3000, 5000  # the fit's memory grows with the square
SAMPLE_JOURNAL = "sample"


def check_agreement(agreement: object) -> None:
    if isinstance(agreement, bool) or not (
        isinstance(agreement, int | float) and 0 < agreement < 1
    ):
        raise InputError(f"the agreement must lie between 0 and 1, not {quote(agreement)}")


def taught_rows(rows: int) -> int:
    """Returns how many of a file's rows the full classifier labels for the student."""
    return min(rows // 3, max(_USUAL_TAUGHT, rows // 100), _MOST_TAUGHT)


def sample_for_student(
    predictor: Predictor, reader: RowReader, table: Table, count: int
) -> list[Item]:
    """Returns a sample of the rows that choose among the classifier's classes."""
    classes = predictor.task.classes
    return sample_items((i for i in reader.items(table) if i.choices in ((), classes)), count)


def with_student(
    predictor: Predictor,
    loader: ModelLoader,
    encoder: str | Path,
    sample: Sequence[Item],
    agreement: float,
    output: Path | None = None,
) -> Predictor:
    """Returns the predictor with a student, or with none if that could not be faster.

    The teacher's labels are journalled beside `output`, so a repeated call does not redo them.
    """
    teacher = predictor.without_student()
    if not teacher.fitted.runs_t5:
        log.info("No student is needed, since this classifier runs no T5.")
        return teacher
    if len(sample) < LEAST_TAUGHT:
        log.info(
            "The full classifier answers every row, since a student needs a file of %d or more "
            "different rows that choose among the classes.",
            3 * LEAST_TAUGHT,
        )
        return teacher
    reads = loader.for_student(teacher.models, teacher.task, encoder)

    def label(items: Sequence[Item]) -> Iterator[RowRecord]:
        for found in progress.track(
            teacher.predict(items, tally=Tally()), len(items), "rows of the sample"
        ):
            # A rejected text teaches the student that no class fits.
            yield {"taught": found and (found.probabilities * (not found.fits_no_class)).tolist()}

    if output:
        journal = Journal(output, storage.identity(teacher), SAMPLE_JOURNAL)
        if done := journal.resume(sample):
            log.info("Resuming: %s rows of the sample are labelled already.", f"{done:,}")
        journal.add(zip(label(sample[done:]), sample[done:], strict=True))
        records = [record for record, _ in journal.read(sample)]
    else:
        records = list(label(sample))
    items = [item for item, record in zip(sample, records, strict=True) if record["taught"]]
    taught = np.array([record["taught"] for record in records if record["taught"]])
    found = teacher.with_student(reads, items, taught, agreement)
    log.info("%s", found.fitted.notes()[-1])
    return found
