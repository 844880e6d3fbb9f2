"""`predict_file`: from users' files to a classifier, and from that to a file of predictions."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fidicl_jax.data.tables import ReadOptions, Table, as_text
from fidicl_jax.data.tables.file import STDIN
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.beams import Search
from fidicl_jax.fusion.methods import AUTO, READOUT
from fidicl_jax.io.outputs import sidecar
from fidicl_jax.io.paths import as_path
from fidicl_jax.io.progress import shown
from fidicl_jax.model import runtime
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.model.hardware import Hardware
from fidicl_jax.model.loading import DEFAULT_MODEL
from fidicl_jax.predict import fast as students
from fidicl_jax.predict import storage
from fidicl_jax.predict.answers import Answerer, check_generates
from fidicl_jax.predict.arguments import check_arguments, guard_files
from fidicl_jax.predict.corrections import revised
from fidicl_jax.predict.estimate import estimate_job
from fidicl_jax.predict.inputs import plain_number, read_by_class, read_labels
from fidicl_jax.predict.models import NONE, ModelLoader
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.records import OnRow, answer_table, check_rows, classify_table
from fidicl_jax.predict.rows import LabelledRows, RowReader, read_descriptions
from fidicl_jax.predict.settings import Settings
from fidicl_jax.predict.summary import PredictionSummary, rejected_label
from fidicl_jax.predict.task import FewShotTask, Item

log = logging.getLogger(__name__)


def predict_file(
    queries: str | Path | None = None,
    output: str | Path | None = None,
    *,
    support: str | Path | None = None,
    classifier: str | Path | None = None,
    add: str | Path | None = None,
    remove: str | Path | Sequence[int] | None = None,
    save_classifier: str | Path | None = None,
    include_model: bool = False,
    descriptions: str | Path | None = None,
    limit: int | None = None,
    top: int | None = None,
    shard: tuple[int, int] | None = None,
    unlabelled: str | Path | None = None,
    fast: bool | None = None,
    agreement: float | None = None,
    estimate: bool = False,
    model: str | Path | Checkpoint | None = None,
    encoder: str | Path | None = None,
    dtype: str | None = None,
    fusion: str | None = None,
    template: str | Path | None = None,
    choices: Sequence[Any] | None = None,
    layout: str | None = None,
    ensemble_rule: str | None = None,
    length_normalize: bool | None = None,
    windows: int | None = None,
    tuning: Mapping[str, Any] | None = None,
    threshold: float | Mapping[Any, float | None] | None = None,
    none_label: Any = None,
    priors: Mapping[Any, float] | str | None = None,
    multi_label: bool = False,
    explain: int | None = None,
    max_tokens: int | None = None,
    keep_tail: bool = False,
    generate: bool = False,
    beams: int | None = None,
    max_new_tokens: int | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    choices_column: str | None = None,
    embedding_column: str | None = None,
    columns: Sequence[str] | None = None,
    query_columns: Sequence[str] | None = None,
    format: str | None = None,
    sheet: str | None = None,
    query_sheet: str | None = None,
    separator: str | None = None,
    quoting: bool = True,
    encoding: str | None = None,
    fsdp: int | None = None,
    tensor: int | None = None,
    attention: str | None = None,
    on_row: OnRow | None = None,
    progress: bool = False,
) -> PredictionSummary:
    """Classifies the rows of a file from a few labelled rows, as `fidicl predict` does.

    Input files may be CSV, TSV, JSON, Parquet or workbooks, and "-" is standard input. Rows are
    streamed, so memory does not grow with the file. If a call with an `output` is interrupted,
    the same call goes on from the last finished row.

    Args:
        queries: the rows to classify. They may be left out if `save_classifier` is given.
        output: a .csv, .jsonl or .parquet file or URL, which gets every row with `prediction`,
            `scores`, `probabilities`, `confidence`, `runner_up` and `reason` added. It appears
            only once it is complete.
        support: the labelled rows to learn from (the shots).
        classifier: a saved classifier, in place of `support` and the settings that it was
            fitted with. `threshold` and `priors` can still be changed.
        add: more labelled rows for `classifier`, which may bring new classes. A row with the text
            of a shot replaces that shot's label.
        remove: shots to drop from `classifier`: their numbers, or a file of their texts.
        save_classifier: where to save the classifier. With `add` or `remove`, it may be
            `classifier` itself.
        include_model: makes `save_classifier` a folder that holds the models' weights too.
        descriptions: a file with the columns `label` and `description`. The model reads a label's
            description in place of its name.
        limit: reads only this many rows of `queries`.
        top: keeps only this many of a row's likeliest choices in `scores` and `probabilities`.
        shard: `(3, 16)` classifies the third of 16 runs of consecutive rows. The shards' outputs,
            in order, are the whole job's.
        unlabelled: a file of rows like the queries, or the queries' own. The readout refines its
            fit on a sample of them, unless that predicts the left-out shots worse.
        fast: has the classifier label a sample of `queries` for a quick student, which sends only
            its doubtful rows back. It adds the column `answered_by`. By default, a saved
            classifier uses the student that it was saved with; False goes without.
        agreement: the share of rows on which `fast` is to agree with the full classifier. The
            default is 0.95.
        estimate: only times a sample of the rows, and writes nothing.
        model: a Hub name, a folder, a URL, or a checkpoint from `load_checkpoint`, which keeps its
            float type and devices. The default is `classifier`'s model, or google/flan-t5-base. A
            sentence encoder here is used alone, and "none" leaves just `embedding_column`.
        encoder: a sentence encoder whose vectors join the T5's features, or "none". By default,
            one is chosen by the shots' language for the default model, and none for another.
        dtype: "auto" (the default), "float32", "bfloat16" or "int8".
        fusion: the method, such as "readout", "fid", "zero-shot" or a name from `add_learner`. The
            default, "auto", is the one that the model was trained for, or else the readout.
        template: Jinja over a row's columns, or a file that holds it.
        choices: the classes. The default is the labels in `support`.
        layout: "paper" or "t5"; for a decoder-only model, "space" or "newline". This and the next
            two default to what the model records.
        ensemble_rule: how an ensemble joins its passes: "mean-log-prob" or "sum-prob".
        length_normalize: whether a choice's score is the mean over its tokens, not their sum.
        windows: for "fid" on a decoder-only model, how many groups of shots are cached apart.
        tuning: settings for the methods "finetune" and "t-few", as in `{"steps": 100}`.
        threshold: the probability below which a row gets no label, or one for each class.
        none_label: the label of rows that ought to get none, so that rejecting them is correct.
        priors: each class's share of the queries, or "uniform".
        multi_label: whether a row may have several labels.
        explain: adds the columns `explanation` and `runner_up_explanation`, each with this many
            of that class's shots that weighed most.
        max_tokens: cuts longer texts to this many tokens.
        keep_tail: cuts the middle of a long text, not its end.
        generate: writes a free-text answer as `prediction`. A shot's label is then its answer.
        beams: the width of the beam search. The default, 1, is greedy decoding.
        max_new_tokens: the most tokens in an answer. The default is 64.
        text_column: the default is "text" or "input".
        label_column: the default is "label" or "target".
        choices_column: a column with each row's own list of choices. The default is "choices".
        embedding_column: a column of your own vectors, which the readout reads in place of an
            encoder's. The text is then optional.
        columns: the columns' names, for files with no header.
        query_columns: the same, for `queries` alone.
        format: such as "jsonl", for standard input or a misnamed file.
        sheet: the workbook's sheet. The default is the one that has the wanted columns.
        query_sheet: the same, for `queries` alone.
        separator: the character between cells. The default is found from the header.
        quoting: False reads quote marks as ordinary text.
        encoding: for text that is not Unicode or Windows-1252.
        fsdp: the number of devices that share out the weights.
        tensor: the number of devices that split each matrix product.
        attention: the encoder's kernel: "plain" (the default), "cudnn" or "pallas".
        on_row: is called with a `PredictedRow` for each row, in order. Without `output`, that is
            as soon as the row is predicted; with it, while the finished file is written.
        progress: whether to show a progress bar.

    Returns:
        The numbers of rows and abstentions, and the accuracy on the rows that have a label.

    Raises:
        InputError: arguments do not go together, a file or the model cannot be read, or an output
            is also an input or is being written by another call. No earlier output is lost.
    """
    # All that can be checked without the model comes first, as loading it is slow.
    check_arguments(dict(locals()), predict_file.__kwdefaults__ or {})
    began = time.perf_counter()
    settings = Settings(
        fusion=fusion or AUTO,
        layout=layout,
        ensemble_rule=ensemble_rule,
        length_normalize=length_normalize,
        tuning=tuning,
        windows=plain_number(windows),
        priors=read_by_class(priors),
        threshold=read_by_class(threshold),
    )
    settings.check()
    if generate:
        check_generates(settings.fusion)
    if explain and settings.fusion not in (AUTO, READOUT):
        raise InputError(f"only the readout explains itself, not {settings.fusion}")
    search = Search(**_without_none(beams=beams, max_new_tokens=max_new_tokens))
    loader = ModelLoader(Hardware(fsdp=fsdp, tensor=tensor, attention=attention))
    dtype, encoder = dtype or AUTO, encoder or AUTO

    output, save_classifier, classifier = (
        None if name is None else as_path(name) for name in (output, save_classifier, classifier)
    )
    shots_file, queries, descriptions, unlabelled = (
        None if name is None else Path(name)
        for name in (add if support is None else support, queries, descriptions, unlabelled)
    )
    reading = partial(ReadOptions, encoding=encoding, separator=separator, quoting=quoting)
    # Where one file is standard input, `format` is for that one, and the other goes by its name.
    is_piped = STDIN in (shots_file, queries, unlabelled)

    def format_of(file: Path | None) -> str | None:
        return None if is_piped and file != STDIN else format

    shot_options = reading(columns=columns, sheet=sheet, format=format_of(shots_file))
    query_options = reading(
        columns=query_columns or columns, sheet=query_sheet or sheet, format=format_of(queries)
    )

    removals = Path(remove) if isinstance(remove, str | Path) else None
    inputs = [shots_file, queries, descriptions, template, removals]
    inputs += [] if unlabelled == queries else [unlabelled]
    is_extended = bool(add or remove or unlabelled or fast or include_model)
    guard = guard_files(
        output,
        save_classifier,
        classifier,
        inputs,
        extending=is_extended,
        include_model=include_model,
    )
    with guard, runtime.compile_cache(), shown(progress):
        saved = storage.read_classifier(classifier) if classifier else None
        if saved:
            reader = saved.reader(text_column, label_column, embedding_column, choices_column)
            classes = saved.task.classes
        else:
            prompt = replace(
                Prompt.of(template).with_columns(text_column, label_column),
                max_tokens=max_tokens,
                keep_tail=keep_tail,
                embedding_column=embedding_column or None,
            )
            classes = () if choices is None else (*map(as_text, read_labels(choices, "choices")),)
            needs_text = False if model == NONE and encoder in (AUTO, NONE) else None
            reader = RowReader(prompt, choices_column, multi_label, generate, needs_text=needs_text)
        wording = read_descriptions(descriptions, encoding) if descriptions else {}
        labelled = LabelledRows("--choices", {}, classes)
        if shots_file:
            labelled, reader = reader.support(shots_file, shot_options, classes)
        table, others, removed = None, None, list[int | Item]()
        if saved and removals:
            naming = replace(reader, prompt=reader.prompt.for_naming_shots(saved.task))
            removed += naming.items(naming.open(removals, shot_options, labelled=False))
        elif remove is not None and not isinstance(remove, str | Path):
            removed += map(int, remove)
        if queries:
            table = reader.open(queries, query_options, labelled=False, limit=limit)
        if unlabelled:
            options = replace(query_options, format=format_of(unlabelled))
            same = table if unlabelled == queries else None
            others = reader.items(same or reader.open(unlabelled, options, labelled=False))
        if table is not None and shard:
            table = table.shard(*shard)

        if generate and table is not None:
            shots, checkpoint = [*labelled.shots.values()], loader.t5(model or DEFAULT_MODEL, dtype)
            answerer = Answerer(checkpoint, shots, reader.prompt, settings, search)
            return answer_table(answerer, reader, table, output, on_row)
        if saved:
            moved = encoder if saved.pins.encoder or saved.pins.student or not fast else AUTO
            predictor = saved.restore(loader.restore(saved.pins, dtype, model, moved))
            log.info("Using %s: %s was fitted with it.", predictor.settings.fusion, classifier)
            if encoder == AUTO and predictor.models.student:
                encoder = predictor.models.student.name  # for a new student too
            if fast is False or agreement:
                predictor = predictor.without_student()
            predictor = _changed(predictor, settings, labelled, removed, others, wording)
        else:
            task = _new_task(labelled, table, wording, settings, multi_label=multi_label)
            task = task if others is None else task.with_unlabelled(others)
            # With another method than the readout, an encoder can only be meant for the student.
            is_readout = task.shots and settings.fusion in (AUTO, READOUT)
            is_students = (fast or estimate) and not is_readout
            own = NONE if is_students else encoder
            models = loader.for_task(task, model or DEFAULT_MODEL, own, dtype, settings.fusion)
            prompt = replace(reader.prompt, wording=wording)
            predictor = Predictor.fit(models, task, prompt, settings)

        def teach(rows: int, journalled: Path | None = None) -> Predictor:
            assert table is not None
            sample = students.sample_for_student(predictor, reader, table.whole, rows)
            wanted = agreement or students.AGREEMENT
            return students.with_student(predictor, loader, encoder, sample, wanted, journalled)

        summary, spent = PredictionSummary(), time.perf_counter() - began
        if fast and table is not None and not (estimate or predictor.student):
            check_rows(predictor, reader, table.whole)
            predictor = teach(students.taught_rows(table.length), output or save_classifier)
        if save_classifier:
            values = predictor.task.values(saved.class_values if saved else ())
            storage.save_classifier(
                save_classifier,
                predictor,
                values,
                saved and saved.abstain_label,
                include_model=include_model,
            )
            log.info("Saved the classifier to %s.", save_classifier)
        if table is not None and estimate:
            found = estimate_job(
                predictor, reader, table, teach, spent=spent, top=top, is_thorough=bool(fast)
            )
            return PredictionSummary(rows=len(table), estimate=found)
        if table is not None:
            how: dict[str, Any] = {"top": top, "explain": explain or 0, "fast": bool(fast)}
            how["none_label"] = rejected_label(
                predictor.task, none_label, saved and saved.abstain_label
            )
            summary = classify_table(predictor, reader, table, output, on_row, **how)
        if fast and (journalled := output or save_classifier):
            sidecar(journalled, students.SAMPLE_JOURNAL).unlink(missing_ok=True)
        return summary


def _new_task(
    support: LabelledRows,
    queries: Table | None,
    descriptions: Mapping[str, str],
    settings: Settings,
    *,
    multi_label: bool,
) -> FewShotTask:
    """Builds the task, and checks that the descriptions and priors name its classes."""
    own_choices = queries is not None and "choices" in queries.found
    if not (support.shots or support.classes or own_choices):
        raise InputError("give labelled rows with --support, or --choices, or --classifier")
    task = FewShotTask.build(
        [*support.shots.values()],
        support.classes,
        source=support.source,
        rows=[*support.shots],
        queries_have_choices=own_choices,
        multi_label=multi_label,
    )
    task.by_class(descriptions, "descriptions")
    settings.log_priors(task)
    settings.thresholds(task, ())
    return task


def _changed(
    saved: Predictor,
    asked: Settings,
    added: LabelledRows,
    removed: Sequence[int | Item],
    unlabelled: Iterable[Item] | None,
    descriptions: Mapping[str, str],
) -> Predictor:
    """Returns a saved classifier with the threshold and priors asked for, and any changed rows."""
    changes = _without_none(threshold=asked.threshold, priors=asked.priors)
    settings, task = replace(saved.settings, **changes), saved.task
    if added.shots or removed:
        named = [*saved.named_classes, *asked.named_classes, *descriptions]
        task = revised(task, added.shots, removed, added.source, named)
    if unlabelled is not None:
        task = task.with_unlabelled(unlabelled)
    if task is saved.task:
        return saved.with_decision_rule(settings.threshold, settings.priors)
    return saved.refitted(task, descriptions, settings.priors, settings.threshold)


def _without_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
