"""`evaluate`: from settings and a model's name to a result folder."""

import logging
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fidicl_jax.config.experiment import Experiment, File, as_config
from fidicl_jax.errors import InputError
from fidicl_jax.evaluation.evaluate import evaluate_learners
from fidicl_jax.evaluation.protocol import TRAIN
from fidicl_jax.fusion.causal_layout import layout_for
from fidicl_jax.fusion.methods import AUTO, METHODS, ZERO_SHOT, identity_of
from fidicl_jax.io import hosts, lock, modules
from fidicl_jax.io.paths import as_path, is_remote
from fidicl_jax.io.progress import shown
from fidicl_jax.learners import registry
from fidicl_jax.learners.causal import causal_method
from fidicl_jax.model import runtime
from fidicl_jax.model.causal_tokenizer import CausalTokenizer
from fidicl_jax.model.checkpoint import Checkpoint, load_tokenizer, load_width
from fidicl_jax.model.loading import open_model
from fidicl_jax.model.record import Record
from fidicl_jax.model.tokenizer import Tokenizer
from fidicl_jax.results.folder import ResultFolder, Row
from fidicl_jax.results.loading import Results

log = logging.getLogger(__name__)


def evaluate(
    model: File | Checkpoint | None = None,
    *,
    config: Experiment | File | Sequence[File] | None = None,
    tasks: str | Sequence[str] | None = None,
    templates: str | Sequence[str] | None = None,
    fusion: str | Sequence[str] | None = None,
    seeds: int | Sequence[int] | None = None,
    shots: int | Sequence[int] | None = None,
    perturbations: str | Sequence[str] | None = None,
    limit: int | None = None,
    pool: str | None = None,
    split: str | None = None,
    windows: int | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    store: File | None = None,
    data_dir: File | None = None,
    output: File | None = None,
    progress: bool = False,
) -> Results:
    """Scores a model on held-out tasks by the paper's protocol, as `fidicl evaluate` does.

    Each task is scored with every template, method, number of shots, seed and perturbation. An
    argument that is None takes its value from `config`, and one name or number stands for a list
    of one. Calling it again with the same `output` resumes, or adds tasks and methods.

    Args:
        model: a Hub name, a folder, a URL, or a checkpoint from `load_checkpoint`. A checkpoint
            keeps its float type and devices, and is known by its `fingerprint`: if you change its
            weights, use a new `output`.
        config: an `Experiment`, or gin files. It holds every setting, also those with no argument
            here, such as `Protocol.keep_overlap`.
        tasks: suites, tasks or mixtures. The default is the paper's "meta_test_11".
        templates: the names of promptsource's templates. The default is all of them.
        fusion: the methods, such as "fid", "zero-shot", "readout" or a name from `add_learner`.
            The default, "auto", is the one that the model was trained for, or else the readout.
        seeds: the seeds that choose the shots. The default is the paper's five.
        shots: the numbers of shots. The default is 16.
        perturbations: changes to the shots, such as "random_label". The default is "none".
        limit: scores a seeded sample of this many queries of each task, and not all of them.
        pool: "train" draws any number of shots by seed from a held-out task's train split. The
            default, "published", takes the paper's sets.
        split: whose rows are the queries: "validation", the default, or "test".
        windows: for "fid" on a decoder-only model, how many groups of shots are cached apart.
        dtype: "auto", "float32", "bfloat16" or "int8".
        layout: "paper" or "t5"; for a decoder-only model, "space" or "newline". The default is the
            one that the model records.
        store: the token store's folder or URL. The default is in the user's cache.
        data_dir: a local mirror of the data sets. The default is `$FIDICL_DATA_DIR`, or the Hub.
        output: the result folder, or its URL. Without one, the results lie in a temporary folder,
            which lasts as long as the returned object.
        progress: whether to show a progress bar.

    Returns:
        Everything in the result folder, including what earlier calls put there.

    Raises:
        InputError: a setting is not allowed, the model or the data cannot be read, or `output` is
            in use or holds results of another model, other data or other settings.
    """
    loaded = model if isinstance(model, Checkpoint) else None
    arguments = {
        "Evaluation.model": loaded.name if loaded else _as_name(model),
        "Evaluation.fusion": fusion,
        "Evaluation.dtype": dtype,
        "Evaluation.layout": layout,
        "Evaluation.output": _as_name(output),
        "Protocol.tasks": _as_list(tasks),
        "Protocol.templates": _as_list(templates),
        "Protocol.seeds": _as_list(seeds),
        "Protocol.shots": _as_list(shots),
        "Protocol.perturbations": _as_list(perturbations),
        "Protocol.limit": limit,
        "Protocol.pool": pool,
        "Protocol.split": split,
        "Evaluation.windows": windows,
        "Data.store": _as_name(store),
        "Data.data_dir": data_dir,
    }
    given = {name: value for name, value in arguments.items() if value is not None}
    config = as_config(config).override(given)
    check_evaluation(config, needs_output=False)
    if loaded and config.evaluation.dtype not in ("auto", loaded.model.dtype_name):
        raise InputError(
            f"{loaded.name} was loaded in {loaded.model.dtype_name}; to evaluate it in "
            f"{config.evaluation.dtype}, give its name and not the checkpoint"
        )
    config.hardware.announce()
    with ExitStack() as stack:
        name = config.evaluation.output or stack.enter_context(TemporaryDirectory(prefix="fidicl-"))
        folder = as_path(name)
        with lock.holding(folder), runtime.compile_cache(folder), shown(progress):
            results = Results(folder, _evaluate(config, loaded, folder))
        results.is_temporary = not config.evaluation.output
        weakref.finalize(results, stack.pop_all().close)  # a temporary folder goes with them
    return results


def check_evaluation(config: Experiment, *, needs_output: bool = True) -> None:
    """Checks an evaluation's settings against each other, with no device, model or data.

    Raises:
        InputError: a method is unknown, a setting does not suit it, or no output is named.
    """
    settings = config.evaluation
    if settings.output == "" or (needs_output and settings.output is None):
        raise InputError("name the result folder with --output")
    runtime.check_dtype(settings.dtype, training=bool(config.tunings()))
    if not settings.fusions:
        raise InputError("the list of fusion methods is empty")
    config.data.find_methods(settings.fusions)
    for name in settings.fusions:
        registry.check_name(name)
    Record(**settings.rules)  # which checks the layout and the ensemble rule


def _as_name(value: Any) -> Any:
    """Turns a path into text. A local one becomes absolute, so it is never taken for a Hub name."""
    if is_remote(value):
        return str(value)
    return str(value.expanduser().absolute()) if isinstance(value, Path) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | Integral) else value


def _evaluate(config: Experiment, loaded: Checkpoint | None, output: Path) -> list[Row]:
    """Opens the store, the model and the learners, and returns the rows of the result table."""
    settings, protocol, data = config.evaluation, config.protocol, config.data
    tokenizer = loaded.tokenizer if loaded else load_tokenizer(settings.model)
    _check_methods(config, tokenizer, loaded)
    # The store comes first, so that a mistyped task is refused before the weights download.
    store = replace(data, pools=protocol.pool == TRAIN).open_store(
        tokenizer,
        protocol.task_names,
        build=settings.build and data.can_build(),
        skip_absent=protocol.skip_absent,
    )
    data.find_metrics(store, protocol.task_names)
    checkpoint = loaded or open_model(settings.model, settings.dtype, config.hardware)
    record = checkpoint.record
    if record.is_inferred and not settings.layout:
        record = record.continuing(output, hosts.from_first(ResultFolder(output).layout))
    checkpoint = replace(
        checkpoint,
        record=replace(record, **settings.rules),
        attention=config.hardware.attention or checkpoint.attention,
    )
    with modules.lock:  # or another thread's modules could replace this config's learners
        data.find_methods(settings.fusions)
        names = [_resolve(name, checkpoint, config) for name in settings.fusions]
        learners = registry.make_learners(checkpoint, names, tunings=config.tunings())
    return evaluate_learners(checkpoint, learners, store, protocol, output)


def _check_methods(config: Experiment, tokenizer: Tokenizer, loaded: Checkpoint | None) -> None:
    """Refuses what does not suit the model, before any data is read."""
    settings, is_causal = config.evaluation, isinstance(tokenizer, CausalTokenizer)
    if settings.layout:
        layout_for(settings.layout, tokenizer)
    if settings.windows and not (is_causal and "fid" in settings.fusions):
        raise InputError("--windows is for the fusion fid, on a decoder-only model")
    with modules.lock:
        config.data.find_methods(settings.fusions)
        for method in (METHODS[name] for name in settings.fusions if name in METHODS):
            if is_causal:
                causal_method(method.name, None)
            elif identity_of(method):
                width = loaded.model.config.d_model if loaded else load_width(settings.model)
                for count in config.protocol.shots:
                    method.check(width, count)


def _resolve(name: str, checkpoint: Checkpoint, config: Experiment) -> str:
    """Returns the learner that `name` stands for, and warns if the model is not trained for it."""
    record = checkpoint.record
    if name == AUTO:
        config.data.find_methods([record.fusion])
        name, reason = registry.resolve_auto(checkpoint)
        layout = f"It is read in the {record.layout} layout"
        note = layout if record.fusion else registry.layout_note(checkpoint)
        log.info("auto is %s: %s. %s.", name, reason, note)
    elif name != ZERO_SHOT.name:
        registry.warn_if_untrained(name, checkpoint)
    return name
