"""`check_file`: describes a saved classifier, scores it on labelled rows, and calibrates it."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from fidicl_jax.data.tables import ReadOptions, Table, write_with_columns
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.methods import AUTO
from fidicl_jax.io.atomic import check_writable, replacing
from fidicl_jax.io.outputs import check_distinct, claimed
from fidicl_jax.io.paths import as_path
from fidicl_jax.io.progress import shown
from fidicl_jax.model import runtime
from fidicl_jax.predict import storage
from fidicl_jax.predict.arguments import check_arguments_of, guard_files
from fidicl_jax.predict.description import describe
from fidicl_jax.predict.evaluation import Evaluation, evaluate
from fidicl_jax.predict.held_out import HeldOut
from fidicl_jax.predict.inputs import plain_number
from fidicl_jax.predict.models import Model, ModelLoader
from fidicl_jax.predict.records import GROUNDS, check_rows, free_name
from fidicl_jax.predict.settings import Threshold
from fidicl_jax.predict.summary import rejected_label
from fidicl_jax.predict.thresholds import Calibration, check_precision
from fidicl_jax.report import page

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Check:
    """What `check_file` returns.

    Attributes:
        classifier: the saved classifier's models, settings, classes, shots and self-check.
        evaluation: how it did on the labelled rows, with the threshold that it was saved with.
        threshold: with `precision`, the threshold that was found, or one for each class.
        calibration: what that threshold promises.
    """

    classifier: dict[str, Any]
    evaluation: Evaluation | None = None
    threshold: Threshold = None
    calibration: Calibration | None = None


def check_file(
    classifier: str | Path,
    labelled: str | Path | None = None,
    *,
    none_label: Any = None,
    errors: str | Path | None = None,
    report: str | Path | None = None,
    precision: float | None = None,
    per_class: bool = False,
    save_classifier: str | Path | None = None,
    include_model: bool = False,
    model: Model | None = None,
    encoder: str | Path | None = None,
    dtype: str | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    embedding_column: str | None = None,
    progress: bool = False,
    **reading: Any,
) -> Check:
    """Describes a saved classifier, and scores it on held-out rows, as `fidicl check` does.

    Arguments that are not listed below are those of `predict_file`, and so are the keywords in
    `reading`: `columns`, `format`, `sheet`, `separator`, `quoting` and `encoding`.

    Args:
        classifier: the saved classifier.
        labelled: held-out rows with their labels. Without them, no model is loaded.
        none_label: the label of rows that ought to be rejected.
        errors: a .csv, .jsonl or .parquet file, which gets the rows that it got wrong.
        report: an .html file, which gets the evaluation as a page.
        precision: finds the lowest threshold at which this share of its answers are right, with
            90% confidence. That holds for rows that are drawn as `labelled` was.
        per_class: finds a threshold for each class, as it always does with several labels a row.
        save_classifier: where to save the classifier with that threshold. It may be `classifier`.

    Raises:
        InputError: a file or the model cannot be read, or the rows are too few for `precision`.
            In that case `errors` and `report` have been written, and the classifier has not.
    """
    given = dict(locals())
    check_arguments_of(given, check_file.__kwdefaults__ or {})
    for names, needed in (
        (("none_label", "errors", "report", "precision"), "labelled"),
        (("per_class", "save_classifier"), "precision"),
    ):
        for name in names:
            if given[name] is not None and given[name] is not False and given[needed] is None:
                raise InputError(f"--{name.replace('_', '-')} needs --{needed}")
    if precision is not None:
        check_precision(precision := plain_number(precision))
    options, classifier = ReadOptions(**reading), as_path(classifier)
    saved = storage.read_classifier(classifier)
    if labelled is None:
        return Check(describe(saved))

    errors, report, save_to = (
        as_path(name) if name else None for name in (errors, report, save_classifier)
    )
    if report:
        check_writable(report)
        if report.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"{report}: the report's name must end in .html")
        check_distinct([report], [labelled, classifier, errors, save_to])
    inputs = [Path(labelled)]
    guard = guard_files(
        errors, save_to, classifier, inputs, extending=True, include_model=include_model
    )
    with guard, claimed(report), runtime.compile_cache(), shown(progress):
        reader = saved.reader(text_column, label_column, embedding_column)
        table = reader.open(Path(labelled), options, labelled=True)
        reader = reader.for_labels(table, saved.task.classes)
        models = ModelLoader().restore(saved.pins, dtype or AUTO, model, encoder or AUTO)
        predictor = saved.restore(models)
        predictor = predictor.dropping_student() if precision else predictor
        check_rows(predictor, reader, table)
        items = ((row, reader.item(table, row)) for row in table)
        rows = ((item, reader.is_labelled(table, row, item)) for row, item in items)
        none_label = rejected_label(saved.task, none_label, saved.abstain_label)
        held_out = HeldOut.of(predictor, rows, none_label, len(table))
        found = Check(describe(saved), evaluate(held_out))
        if errors:
            _write_mistakes(errors, table, held_out)
        try:
            if precision:
                predictor = held_out.calibrated(precision, per_class=per_class)
                found = Check(
                    found.classifier,
                    found.evaluation,
                    predictor.settings.threshold,
                    predictor.calibration,
                )
        finally:
            if report:
                with replacing(report) as temporary:
                    html = page.of_check(asdict(found), table.name)
                    temporary.write_text(html, "utf-8", "replace")
                log.info("Wrote %s.", report)
        if save_to:
            storage.save_classifier(
                save_to,
                predictor,
                saved.class_values,
                saved.abstain_label,
                include_model=include_model,
            )
            log.info("Saved the classifier to %s.", save_to)
        return found


def _write_mistakes(path: Path, table: Table, held_out: HeldOut) -> None:
    """Writes them with all their columns, the most confident first."""
    wrong = {o.row: o for o in held_out.outcomes if not o.is_right}
    rows = {number: row for number, row in enumerate(table, 1) if number in wrong}
    columns = {"prediction": pa.string()} | {free_name(n, table): t for n, t in GROUNDS.items()}
    with write_with_columns(path, table, columns) as write:
        for one in sorted(wrong.values(), key=lambda outcome: -outcome.confidence):
            labels = ", ".join(one.labels) or None
            write(rows[one.row], labels, one.confidence, one.runner_up, one.reason)
    log.info("Wrote %s mistakes to %s.", f"{len(wrong):,}", path)
