"""Runs tasks once into a token store."""

import logging
import shutil
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import replace
from functools import lru_cache, partial
from itertools import repeat
from pathlib import Path
from typing import cast

import joblib
import numpy as np
import seqio
from rich.filesize import decimal

from fidicl_jax.data.examples import Example
from fidicl_jax.data.mirror import mirror, using_mirror
from fidicl_jax.data.provenance import content_of, stamps_of
from fidicl_jax.data.store import Manifest, Provenance, Receipt, Store, StoredTask
from fidicl_jax.errors import InputError, warn
from fidicl_jax.io import progress
from fidicl_jax.io.identity import key_of
from fidicl_jax.io.paths import cache_dir
from fidicl_jax.model.tokenizer import Tokenizer
from fidicl_jax.tasks import catalog
from fidicl_jax.tasks.hub import Cost, Pins
from fidicl_jax.tasks.own import TemplatedSource
from fidicl_jax.tasks.rows import Absent
from fidicl_jax.tasks.source import Text, TextSource

# Raise this when a change to the code changes any task's examples, so that none is reused.
RENDERING = 1
_UNKNOWN_SAMPLE = 200  # rows
_REQUESTS_AT_ONCE = 8


def build(
    store: Store,
    names: Sequence[str],
    *,
    max_rows: int | None = None,
    skip_absent: bool = False,
    workers: int = 1,
    revisions: Mapping[str, str] = {},
    refresh: bool = False,
    mark: str | None = None,
    every_split: bool = False,
) -> None:
    """Tokenises what `store` lacks of the tasks and mixtures `names`.

    Args:
        max_rows: the most rows to keep of each train split.
        skip_absent: go on without the tasks whose data is not to be had.
        workers: how many processes may tokenise at once.
        revisions: a commit, tag or branch by Hub data set. Any other data set is read at the
            commit that the store records for it.
        refresh: ask the Hub again which commit each revision stands for.
        mark: a hash of what all the tasks depend on, which `provenance.is_current` compares.
        every_split: also build the held-out tasks' train splits.
    """
    providers = [catalog.find(name) for name in names]
    sources = {t.name: catalog.source_of(t) for name in names for t in catalog.tasks_of(name)}
    with (pins := Pins(store.root.absolute(), revisions, refresh)).in_use():
        survey = _Survey(store, sources, max_rows, pins, mark, every_split)
        absent = survey.absent
        _check_absent(absent, len(sources), skip_absent)
        _announce(store, survey.costs())
        for name, task, rebuilt in progress.track(survey.run(workers), len(survey.keys), "tasks"):
            if isinstance(task, Absent):  # some only show once they are read
                absent[name] = task
                _check_absent(absent, len(sources), skip_absent)
                continue
            # Without this record, a build that stops now would seem to be version 0.1.0's.
            store.write(name, Provenance())
            store.write(name, task)
            for path in rebuilt:
                warn(f"{path} was damaged, and has been built again")
        for name in sources.keys() - absent.keys():
            for split, receipt in cast(StoredTask, store.task(name)).splits.items():
                sources[name].sizes[split] = receipt.source_rows
                store.is_whole(receipt)  # so that the first start need not hash it
        for provider in providers:
            _write_manifests(store, provider, survey)


class _Survey:
    """What each task depends on, and which of its token files the store lacks."""

    def __init__(
        self,
        store: Store,
        sources: dict[str, TextSource],
        max_rows: int | None,
        pins: Pins,
        mark: str | None,
        every_split: bool,
    ) -> None:
        self._every_split = every_split
        self._store, self._sources, self._max_rows, self._pins = store, sources, max_rows, pins
        self.absent: dict[str, Absent] = {}
        self.keys: dict[str, dict[str, str]] = {}  # by task and split
        self.lacking: dict[str, list[str]] = {}  # splits, by task
        self.inputs: dict[str, Provenance] = {}
        read, inherited = set(), 0
        for name, source in sources.items():
            source.sizes.clear()  # they may be another mirror's
            sets = [data for split in self._splits(source) for data in source.on_hub(split)]
            read |= {data.repo for data in sets}
            # Files are stamped before they are read, so that a change during the build shows.
            files = source.own_files()
            inputs = Provenance() if files is None else Provenance(mark, files=stamps_of(files))
            self.inputs[name] = inputs
            chosen = pins.refresh or any(data.repo in pins.revisions for data in sets)
            if sets and not chosen and self._can_inherit(name, source):
                self.inputs[name] = replace(inputs, inherited=True)
                inherited += store.provenance(name) is None
                continue
            try:
                self._add(name, source)
                inputs.commits.update({data.pin: data.commit() for data in sets})
            except Absent as error:
                self.absent[name] = Absent(source.dataset, error.remedy)
        if inherited:
            warn(
                f"{store.root} does not record the source of {inherited:,} tasks, as version 0.1.0 "
                "built them. They are taken to be the Hub's; to build them again, run "
                "`fidicl tasks build` with --refresh"
            )
        if unread := pins.revisions.keys() - read:
            warn(f"a revision is given for {', '.join(sorted(unread))}, which no task here reads")

    def costs(self) -> list[Cost]:
        """Returns the cost of each download that the lacking files need."""

        def of_task(name: str) -> dict[Hashable, Cost]:
            costs: dict[Hashable, Cost] = {}
            with suppress(Absent):  # which its build will find again
                for split in self.lacking[name]:
                    costs |= self._sources[name].costs(split, _cap(split, self._max_rows))
            return costs

        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            contexts = [copy_context() for _ in self.lacking]  # with the mirror and the pins
            found = list(pool.map(Context.run, contexts, repeat(of_task), self.lacking))
        return list({key: cost for costs in found for key, cost in costs.items()}.values())

    def run(self, workers: int) -> Iterator[tuple[str, StoredTask | Absent, list[Path]]]:
        """Yields the result of `_build_task` for each task."""
        store, sources = self._store, self._sources
        build_task = partial(_build_task, max_rows=self._max_rows, pins=self._pins, folder=mirror())
        # A worker may be unable to import a user's code, or to unpickle TensorFlow's objects.
        sent = [
            n for n in self.lacking if sources[n].built_in or type(sources[n]) is TemplatedSource
        ]
        count = max(1, min(workers, len(sent)))
        sent = sent if count > 1 else []
        # Jobs are pickled in another thread, while this one adds to `store`'s records.
        job = joblib.delayed(partial(build_task, Store(store.root.absolute(), store.tokenizer)))
        yield from joblib.Parallel(count, return_as="generator")(
            job(name, sources[name], self.keys[name]) for name in sent
        )
        for name, keys in self.keys.items():
            if name not in sent:
                yield build_task(store, name, sources[name], keys)

    def _splits(self, source: TextSource) -> Sequence[str]:
        return source.splits if self._every_split else source.stored_splits()

    def _add(self, name: str, source: TextSource) -> None:
        keys = {}
        for split in self._splits(source):
            caps = source.caps.get(split), _cap(split, self._max_rows)
            keys[split] = key_of(RENDERING, name, split, source.version(split), *caps)
        self.keys[name] = keys
        for split, key in keys.items():
            receipt = self._store.receipt(key)
            if not (receipt and self._store.is_whole(receipt, rehash=True)):
                self.lacking.setdefault(name, []).append(split)

    def _can_inherit(self, name: str, source: TextSource) -> bool:
        """Whether version 0.1.0 built the task whole. Only a download could give its old key."""
        recorded, task = self._store.provenance(name), self._store.task(name)
        ours = not recorded.inherited if recorded else self._store.path("sources", name).exists()
        if ours or task is None or not source.built_in or RENDERING != 1:
            return False
        if list(task.splits) != list(self._splits(source)):
            return False
        for split, receipt in task.splits.items():
            if not self._store.is_whole(receipt, rehash=True):
                return False
            kept = len(np.unique(self._store.open(task, split).source_rows)) + receipt.skipped
            if kept != source.kept_count(receipt.source_rows, split, _cap(split, self._max_rows)):
                return False
        return True


def _cap(split: str, max_rows: int | None) -> int | None:
    return max_rows if split == "train" else None


def _check_absent(absent: dict[str, Absent], tasks: int, skip_absent: bool) -> None:
    if absent and not skip_absent:
        raise InputError(f"{absence(absent.values())}. To go on without them, pass --skip-absent")
    if len(absent) == tasks:
        raise InputError(absence(absent.values()))


def _announce(store: Store, costs: Sequence[Cost]) -> None:
    """Logs what the build will download and store, and warns if a disk is too small."""
    if not costs:
        return
    total = Cost(*map(sum, zip(*costs, strict=True)))
    wanted = total.cache + total.store
    places = {path: _free(path) for path in (cache_dir(), store.root)}
    logging.getLogger(__name__).info(
        f"This build downloads about {decimal(total.download)} and wants about {decimal(wanted)} "
        f"of disk: {decimal(total.cache)} in caches, and {decimal(total.store)} in {store.root}."
    )
    for path, free in places.items():
        if free < wanted:
            warn(f"the disk of {path} has only {decimal(free)} free; --max-rows needs less")


def _free(path: Path) -> int:
    path = path.absolute()
    return shutil.disk_usage(
        next(folder for folder in (path, *path.parents) if folder.exists())
    ).free


def absence(absent: Iterable[Absent]) -> str:
    """Describes absent data sets, in one clause for all that share a remedy."""
    by_remedy: dict[str, list[str]] = {}
    for dataset, remedy in dict.fromkeys((error.dataset, error.remedy) for error in absent):
        by_remedy.setdefault(remedy, []).append(dataset)
    return "; ".join(
        f"absent: {', '.join(names)} ({remedy})" for remedy, names in by_remedy.items()
    )


def _write_manifests(store: Store, provider: seqio.Task | seqio.Mixture, survey: _Survey) -> None:
    """Records a task or mixture and its members, so that a machine without seqio can name any."""
    tasks, absent = seqio.get_subtasks(provider), survey.absent
    mixed = isinstance(provider, seqio.Mixture)
    for name in provider.rate_per_task_name if mixed else ():
        if name in seqio.MixtureRegistry.names() or name in seqio.TaskRegistry.names():
            _write_manifests(store, seqio.get_mixture_or_task(name), survey)
    rates = {t.name: provider.get_rate(t) if mixed else 1.0 for t in tasks if t.name not in absent}
    lacking = {absent[t.name].dataset: absent[t.name].remedy for t in tasks if t.name in absent}
    # Data that is out of reach today must not hide the tokens that an earlier build made of it.
    keep_older = bool(lacking) and store.has_more_than(provider.name, rates)
    store.write(provider.name, Manifest(rates, lacking), to_disk=not keep_older)
    if keep_older:
        return
    inputs = [survey.inputs[task.name] for task in tasks]
    provenance = Provenance(
        inputs[0].mark if all(task.mark for task in inputs) else None,
        content_of(store.select(provider.name)),
        {path: stamp for task in inputs for path, stamp in task.files.items()},
        {pin: commit for task in inputs for pin, commit in task.commits.items()},
        any(task.inherited for task in inputs),
    )
    store.write(provider.name, provenance)


def _build_task(
    store: Store,
    name: str,
    source: TextSource,
    keys: dict[str, str],
    max_rows: int | None,
    pins: Pins,
    folder: Path | None,
) -> tuple[str, StoredTask | Absent, list[Path]]:
    """Writes the task's lacking splits, and returns its name, its record and any damaged files."""
    receipts, rebuilt = {}, []
    try:
        with pins.in_use(), using_mirror(folder):
            for split, key in keys.items():
                receipt = store.receipt(key)
                if receipt is None or not store.is_whole(receipt):
                    rebuilt += [store.tokens(key)] if receipt else []
                    receipt = _build_split(store, name, source, split, key, _cap(split, max_rows))
                receipts[split] = receipt
            before = store.task(name)  # which spares a download of the rows that the sets count
            same = before and before.splits == receipts
            sets = before.support_sets if before and same else source.support_sets()
    except Absent as error:
        return name, Absent(source.dataset, error.remedy), rebuilt
    about = sets, source.symbols, tuple(source.metrics)
    task = StoredTask(name, source.dataset, source.template, receipts, *about)
    return name, task, rebuilt


def _build_split(
    store: Store, name: str, source: TextSource, split: str, key: str, cap: int | None
) -> Receipt:
    counts: Counter[str] = Counter()
    try:
        sha256 = store.write_tokens(key, _examples(source, split, cap, store.tokenizer, counts))
    except Absent:
        raise
    except InputError as error:
        raise InputError(f"{name}, {split}: {error}") from None
    receipt = Receipt(key, sha256, counts["rows"], counts["skipped"], source.sizes[split])
    store.write(key, receipt)
    return receipt


def to_example(text: Text, row: int, encode: Callable[[str], Sequence[int]]) -> Example:
    """Tokenises a rendered row. It has a gold choice only if its choices can be ranked."""
    choices = tuple(tuple(encode(choice)) for choice in text.choices)
    # Choices that differ only in what the tokenizer drops cannot be ranked.
    rankable = text.target in text.choices and len(set(choices)) == len(set(text.choices))
    gold = text.choices.index(text.target) if rankable else None
    ids = np.array(encode(text.input), np.int32)
    return Example(ids, tuple(encode(text.target)), choices, gold, row=row)


def _examples(
    source: TextSource, split: str, cap: int | None, tokenizer: Tokenizer, counts: Counter[str]
) -> Iterator[Example]:
    encode = lru_cache(256)(tokenizer.encode)
    shares: list[float] = []
    for row, texts in source.texts(split, cap):
        examples = [to_example(text, row, encode) for text in texts]
        kept = [example for example in examples if len(example.input) and example.target]
        counts["rows"] += len(kept)
        counts["skipped"] += not kept
        if len(shares) < _UNKNOWN_SAMPLE:
            shares += [tokenizer.unknown_share(text.input) for text in texts]
        yield from kept
    if not counts["rows"]:
        raise InputError(
            f"no rows are left: all {counts['skipped']:,} have hidden labels, or the template "
            "does not apply to them"
        )
    if np.mean(shares) > 0.5:
        raise InputError(
            f"the tokenizer does not know {np.mean(shares):.0%} of the text; "
            "use a multilingual model, such as mT5"
        )
