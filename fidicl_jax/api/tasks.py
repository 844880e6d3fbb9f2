"""Lists, shows and builds a config's tasks."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from fidicl_jax.config.experiment import Experiment
from fidicl_jax.data import transfer
from fidicl_jax.data.store import Store
from fidicl_jax.errors import InputError, unknown, warn
from fidicl_jax.fusion.causal_layout import CausalLayout, layout_for
from fidicl_jax.fusion.layout import Arrangement
from fidicl_jax.fusion.methods import get_method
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
