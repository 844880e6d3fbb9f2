"""Lists, shows, builds and exports a config's tasks."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from fidicl_jax.config.experiment import Experiment, File, as_config
from fidicl_jax.data import transfer
from fidicl_jax.data.store import Store
from fidicl_jax.errors import InputError, unknown, warn
from fidicl_jax.fusion.causal_layout import CausalLayout, layout_for
from fidicl_jax.fusion.layout import Arrangement
from fidicl_jax.fusion.methods import get_method
from fidicl_jax.io.paths import as_path
from fidicl_jax.io.progress import shown as progress_shown
from fidicl_jax.learners.causal import causal_method
from fidicl_jax.model.checkpoint import load_tokenizer
from fidicl_jax.model.files import locate
from fidicl_jax.model.record import Record
from fidicl_jax.model.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def list_mixtures(config: Experiment) -> list[str]:
    """Returns the names of all the mixtures."""
    with config.data.registries():
        from fidicl_jax.tasks import catalog

        return catalog.mixture_names()


def list_tasks(config: Experiment, mixture: str | None = None) -> dict[str, str]:
    """Maps each task's name to its template's name, for one mixture or for all the tasks."""
    with config.data.registries():
        from fidicl_jax.tasks import catalog

        tasks = catalog.tasks_of(mixture) if mixture else catalog.all_tasks()
        return {task.name: getattr(task.source, "template", "") for task in tasks}


def list_left_out(config: Experiment) -> list[tuple[str, str, str]]:
    """Returns the catalog, id and reason of each tasksource annotation that is not registered."""
    with config.data.registries():
        from fidicl_jax.tasks.left_out import left_out

        return list(left_out())


def export_tasks(
    tasks: str | Sequence[str],
    output: File,
    *,
    split: str | None = None,
    config: Experiment | File | Sequence[File] | None = None,
    max_rows: int | None = None,
    skip_absent: bool | None = None,
    data_dir: File | None = None,
    progress: bool = False,
) -> dict[str, int]:
    """Writes tasks' examples as text, as `fidicl tasks export` does. It needs no model.

    The columns are `task`, `dataset`, `template`, `split`, `row`, `input`, `target` and `choices`.
    An argument that is None takes its value from `config`.

    Args:
        tasks: tasks or mixtures. Each task is written once, whatever its rate.
        output: a .jsonl or .parquet file, or its URL. It appears only once it is whole.
        split: the one split to write. The default is every split that a token store would hold.
        config: an `Experiment`, or gin files, which may add tasks and modules.
        max_rows: the most rows to keep of each train split.
        skip_absent: whether to go on, with a warning, without tasks whose data is not to be had.
        data_dir: a local mirror of the data sets. The default is `$FIDICL_DATA_DIR`, or the Hub.
        progress: whether to show a progress bar.

    Returns:
        The number of examples that were written, by task.

    Raises:
        InputError: a name or the split is unknown, data is absent or damaged, or `output` cannot
            be written or is among the tasks' inputs.
    """
    given = {
        "Data.max_rows": max_rows,
        "Data.data_dir": data_dir,
        "Training.skip_absent": skip_absent,
    }
    config = as_config(config).override(
        {n: value for n, value in given.items() if value is not None}
    )
    data, names = config.data, [tasks] if isinstance(tasks, str) else list(tasks)
    if not names:
        raise InputError("name a task or a mixture to export")
    with data.registries(), progress_shown(progress):
        from fidicl_jax.tasks import export, hub

        with hub.Pins(revisions=data.revisions).in_use():
            skip = config.training.skip_absent
            return export.export(names, as_path(str(output)), split, data.max_rows, skip)


def show_task(
    config: Experiment, name: str, split: str | None = None, rows: int = 3, fusion: str = "fid"
) -> list[tuple[str, list[tuple[str, str]]]]:
    """Renders a task's first rows, with the tokenizer and layout of `config.evaluation`.

    Args:
        name: a task, or a mixture for its first task.
        split: by default, the first that a store would hold.
        fusion: the method whose token sequences to give.

    Returns:
        For each row a title, and pairs of a role, such as "input" or "as a shot", and its text.
        The text of a token sequence is followed by its ids, with no role.
    """
    model = config.evaluation.model
    with config.data.registries():
        from fidicl_jax.tasks import build, catalog, hub

        task, *others = catalog.tasks_of(name)
        if others:
            log.info("%s is a mixture of %d tasks; showing %s.", name, len(others) + 1, task.name)
        source, tokenizer = catalog.source_of(task), load_tokenizer(model)
        method, split = get_method(fusion), split or source.stored_splits()[0]
        if split not in source.splits:
            raise unknown(f"split of {task.name}", split, source.splits)
        layout_name = config.evaluation.layout or Record.from_files(locate(model)).layout
        layout = layout_for(layout_name, tokenizer)
        method = causal_method(fusion, None) if isinstance(layout, CausalLayout) else method
        rendered = ((row, text) for row, texts in source.texts(split) for text in texts)
        with hub.Pins(revisions=config.data.revisions).in_use():
            first = list(islice(rendered, rows))
    if not first:
        raise InputError(f"{task.name} has no rows in {split} that its template applies to")
    shown = []
    for row, text in first:
        example = build.to_example(text, row, tokenizer.encode)
        arrangement = Arrangement(method, layout, [example])
        (query,) = arrangement.passes(example, example.choices or [example.target])
        lines = [("input", text.input), ("target", text.target)]
        lines += [("choice", choice) for choice in text.choices]
        sequences = [("as a shot", list(ids)) for shots in arrangement.cached for ids in shots]
        sequences += [("as a query", list(ids)) for ids in query.segments]
        sequences += [("decoded", list(ids)) for ids in query.answers]
        for role, ids in sequences:
            lines += [(role, tokenizer.decode(ids)), ("", " ".join(map(str, ids)))]
        shown.append((f"{task.name}, {split}, row {row}", lines))
    return shown


def build_tasks(
    config: Experiment,
    wanted: Iterable[tuple[str, Sequence[str], bool, bool]] | None = None,
    *,
    model: str | None = None,
    refresh: bool = False,
    publish: str | None = None,
) -> list[tuple[Store, list[str]]]:
    """Checks tasks against their sources, and tokenises what the store lacks or has outdated.

    Args:
        wanted: for each model, its tasks and mixtures, whether absent ones may be skipped, and
            whether they are for `Protocol.pool`. By default, what the config's training run reads.
        model: whose tokenizer to use for all of them. No weights are fetched.
        refresh: move to the latest commits of the Hub's data sets.
        publish: a folder or a bucket to copy the store to.

    Returns:
        For each tokenizer, its part of the store and the names that were built there.

    Raises:
        InputError: a name is unknown, data is absent or damaged, or `publish` cannot be written.
    """
    if "://" in (config.data.store or ""):
        raise InputError("a store is built in a folder; copy it to a URL with --publish")
    if publish:
        transfer.check_target(publish)
    if wanted is None:
        run = config.run_config()
        own = run.model.pretrained or run.model.tokenizer
        wanted = [(own, config.training_tasks(), run.training.skip_absent, False)]
    skip_absent, groups = False, dict[tuple[str, bool], tuple[Tokenizer, list[str]]]()
    for own, names, may_skip, pools in wanted:
        tokenizer = load_tokenizer(model or own)
        _, group = groups.setdefault(
            (tokenizer.fingerprint, config.data.pools or pools), (tokenizer, [])
        )
        group += [name for name in dict.fromkeys(names) if name not in group]
        skip_absent |= may_skip
    data = replace(config.data, workers=config.data.workers or min(os.cpu_count() or 1, 16))
    built = []
    for (_, has_pools), (tokenizer, names) in groups.items():
        data = replace(data, pools=has_pools)
        store = data.build_store(tokenizer, names, skip_absent=skip_absent, refresh=refresh)
        for name in names:
            if absent := store.select(name).absent:
                warn(f"{name} was built without {', '.join(absent)}")
        if publish:
            transfer.publish(store, names, data.within(publish))
        built.append((store, names))
    return built
