"""Registers tasksource's catalogs, English and multilingual, under each recast."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import tasksource
from tasksource.access import RAW_BUILDERS, lmtasks
from tasksource.metadata.originals import ORIGINALS
from tasksource.recast import improper_labels

from fidicl_jax.data.mirror import mirror
from fidicl_jax.errors import InputError
from fidicl_jax.tasks import annotated, registry
from fidicl_jax.tasks.annotated import SPLITS, AnnotatedSource, AnnotatedSplits
from fidicl_jax.tasks.file_splits import LIBRARY_VERSION
from fidicl_jax.tasks.held_out import held_out_reason
from fidicl_jax.tasks.hub import HubSet, Unreachable
from fidicl_jax.tasks.recasts import MULTI_LABEL, RECASTS, REGRESSION
from fidicl_jax.tasks.rows import Absent, files_version, in_mirror

_OFFERED = 4  # as in tasksource-instruct: the gold label and three others
_UNREADABLE = {"tweet_eval/emoji"}
_SEVERAL_LABELS = {"lex_glue/eurlex"}  # nothing in an annotation says so
# Mirror folders whose names do not follow from the repository's.
_FOLDERS = {
    "openbookqa": "openbookqa/main",
    "amazon_polarity/amazon_polarity": "amazon_polarity",
    "dbpedia_14/dbpedia_14": "dbpedia_14",
    "yelp_review_full/yelp_review_full": "yelp_review_full",
}
_MIXTURES = {  # by (multilingual, recast)
    (False, "instruction"): "tasksource_train",
    (False, "nli"): "tasksource_nli",
    (False, "symbols"): "tasksource_symbols",
    **{(False, recast): "tasksource_heads" for recast in ("classes", "choices", "tags")},
    (True, "instruction"): "tasksource_multilingual",
    (False, "number"): "tasksource_numbers",
    (False, "list"): "tasksource_lists",
    (True, "number"): "tasksource_multilingual_numbers",
    **{(False, recast): "tasksource_all_heads" for recast in ("regression", "multilabel")},
}


class Entry(NamedTuple):
    """A task of the library. It holds no annotation, so it is cheap to send to a worker."""

    id: str
    multilingual: bool
    kind: str
    folder: str  # in a mirror
    source_splits: tuple[str, str]

    @property
    def name(self) -> str:
        prefix = ["tasksource", "multilingual"] if self.multilingual else ["tasksource"]
        parts = [*prefix, *self.id.split("/")]
        return "_".join(re.findall("[a-z0-9]+", " ".join(dict.fromkeys(parts)).lower()))

    def annotation(self) -> tasksource.Preprocessing:
        catalog = lmtasks if self.multilingual else tasksource.tasks
        return annotated.hard_view(tasksource.load_preprocessing(catalog, id=self.id))

    def mirror_files(self) -> dict[str, Path]:
        """Returns its files in the mirror, by role. Only the train file is required."""
        train, validation = (f"{self.folder}/{split}.jsonl" for split in self.source_splits)
        files = {"train": in_mirror(self.name, train)}
        others = {"validation": validation, "labels": f"{self.folder}/labels.json"}
        paths = {role: Path(mirror() or "", path) for role, path in others.items()}
        return files | {role: path for role, path in paths.items() if path.is_file()}


class LibrarySource(AnnotatedSource):
    built_in = True

    def __init__(self, entry: Entry, recast: str) -> None:
        super().__init__(entry.name, entry.kind, recast, SPLITS, _OFFERED)
        self.entry = entry

    def is_mirrored(self) -> bool:
        try:
            return mirror() is not None and bool(self.entry.mirror_files())
        except Absent:
            return False

    def on_hub(self, split: str) -> Sequence[HubSet]:
        return [] if mirror() else annotated.hub_sets(_annotation(self.entry))

    def version(self, split: str) -> str:
        return self._known_version() or super().version(split)

    def load(self) -> AnnotatedSplits:
        return _load(self.entry, mirror() is not None, self._known_version())

    def _known_version(self) -> str | None:
        """Returns a version without loading rows, or None for plain URLs, which have no commit."""
        if mirror():
            return f"{files_version(self.entry.mirror_files().values())} {LIBRARY_VERSION}"
        commits = [data.version() for data in self.on_hub("train")]
        return f"{commits} {LIBRARY_VERSION}" if commits else None


_annotation = cache(Entry.annotation)  # the library searches a table for it


@lru_cache(maxsize=4)  # a task's splits and recasts all ask
def _load(entry: Entry, mirrored: bool, _version: str | None) -> AnnotatedSplits:
    if mirrored:
        files = entry.mirror_files()
        labels = files.pop("labels", None)
        with annotated.library(entry.name):
            names = json.loads(labels.read_bytes()) if labels else {}
            return annotated.annotate_files(
                entry.annotation(), entry.kind, files, class_names=names
            )
    try:
        with annotated.library(entry.name):
            return annotated.annotate_hub(entry.name, entry.annotation(), entry.kind)
    except (Absent, Unreachable):
        raise
    except InputError as error:  # one of hundreds has changed on the Hub: let a run go without it
        raise Absent(entry.name, f"{error}; a newer tasksource may read it") from None


def reason_to_leave_out(task: Any) -> str | None:
    """Returns why a row of the library's catalog is not registered, or None if it is."""
    if task.id in _UNREADABLE:
        return "has labels that T5 reads as the unknown token"
    files = re.findall(r"hf://datasets/([\w.-]+/[\w.-]+)", str(task.mapping.load_dataset_kwargs))
    names = [task.id, task.dataset_name, task.config_name or "", *files]
    return held_out_reason(
        [*names, *(first for name in names for first in ORIGINALS.get(name, ()))]
    )


def _kind(task: Any) -> str:
    if task.id in _SEVERAL_LABELS:
        return MULTI_LABEL
    # The library's other improper labels are numbers, or belong to tasks that are left out.
    numeric = task.mapping.get("regression") or any(name in task.id for name in improper_labels)
    return REGRESSION if numeric else task.task_type


def entries(multilingual: bool) -> Iterator[Entry]:
    """Yields the tasks of a catalog that are to be registered."""
    for task in tasksource.list_tasks(multilingual=multilingual).itertuples():
        if reason_to_leave_out(task):
            continue
        folder = "/".join(filter(None, [task.dataset_name.split("/")[-1], task.config_name]))
        folder = task.id if task.dataset_name in RAW_BUILDERS else _FOLDERS.get(folder, folder)
        train, validation, _ = task.mapping.splits
        splits = train or "train", validation or "validation"
        yield Entry(task.id, multilingual, _kind(task), f"raw/{folder}", splits)


def register() -> None:
    members: dict[str, list[str]] = {name: [] for name in _MIXTURES.values()}
    for entry in sorted([*entries(False), *entries(True)]):  # the library's order varies by run
        for index, recast in enumerate(RECASTS[entry.kind]):
            name = f"{entry.name}_{recast}" if index else entry.name
            registry.add_task(name, LibrarySource(entry, recast))
            if mixture := _MIXTURES.get((entry.multilingual, recast)):
                members[mixture].append(name)
    members["tasksource_all_heads"] += members["tasksource_heads"]
    for name, tasks in members.items():
        registry.add_mixture(name, tasks, rate=registry.by_capped_size)
