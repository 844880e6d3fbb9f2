"""Text sources that run a tasksource annotation, the library's or a user's."""

import abc
import copy
import copyreg
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from random import Random
from string import ascii_lowercase, digits
from tempfile import gettempdir
from typing import Any, NamedTuple
from urllib.parse import unquote

import datasets
import numpy as np
import tasksource
from tasksource.access import RAW_BUILDERS, _format_loader_kwargs, pin_hf_urls
from tasksource.preprocess import capped_rows, dotgetter, sample_dataset

from fidicl_jax.errors import InputError, quote, unknown
from fidicl_jax.io.identity import text_of
from fidicl_jax.tasks.file_splits import read_splits
from fidicl_jax.tasks.hub import HubSet, Unreachable, asking, raise_if_passing
from fidicl_jax.tasks.label_columns import with_lists, with_numbers
from fidicl_jax.tasks.recasts import METRICS, MULTI_LABEL, RECASTS, REGRESSION, Schema
from fidicl_jax.tasks.rows import Absent, RawRow, files_version
from fidicl_jax.tasks.source import Text, TextSource

SPLITS = ("train", "validation")
MAX_ROWS = 64_000  # the sampling rule counts no more
_CUT_ROWS = 1_000  # the most that a train split gives up for validation
# The library rejects labels that `label_values` lacks, and wants distinct names.
_HIDDEN = {-1: "", "": " ", None: "  "}
_HUB_URL = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^/\s'\"]+))?/")
_TYPES = ("Classification", "MultipleChoice", "TokenClassification", "SoftLabeling")
_TEXT_COLUMN = {"MultipleChoice": "inputs", "TokenClassification": "tokens"}
_RELABEL = {REGRESSION: with_numbers, MULTI_LABEL: with_lists}

# `get.a.b` answers to every attribute, which sends pickle into endless recursion.
copyreg.pickle(dotgetter, lambda getter: (dotgetter, (getter.path,)))


class AnnotatedSplits(NamedTuple):
    splits: Mapping[str, datasets.Dataset]
    schema: Schema


class AnnotatedSource(TextSource):
    """Rows that a tasksource annotation has put in standard columns, rendered by a recast.

    `kind` is a key of `RECASTS`. An instruction offers `offered` labels, or all if it is None.
    """

    def __init__(
        self, dataset: str, kind: str, recast: str, splits: Sequence[str], offered: int | None
    ) -> None:
        if recast not in RECASTS[kind]:
            raise unknown(f"{kind} recast", recast, RECASTS[kind])
        super().__init__(dataset, recast, splits=splits, symbols=recast == "symbols")
        self._recast, self._schema = RECASTS[kind][recast], Schema(offered=offered)
        self.kind, self.metrics = kind, METRICS.get(recast, ())

    @abc.abstractmethod
    def load(self) -> AnnotatedSplits:
        """Returns the annotated splits. It is called often, so it must cache them."""

    def version(self, split: str) -> str:
        """Returns a hash of the annotated rows, as no hash of a function sees all it calls."""
        splits, schema = self.load()
        digest = hashlib.sha256(f"({self.template!r}, {text_of(schema)})".encode())
        for batch in splits[split].iter(1_000):
            digest.update(json.dumps(batch, sort_keys=True, default=str).encode())
        return digest.hexdigest()

    def rows(self, split: str) -> datasets.Dataset:
        splits, schema = self.load()
        self._schema = schema._replace(offered=self._schema.offered)
        return splits[split]

    def render(self, row: RawRow, rng: Random) -> Sequence[Text]:
        return self._recast(row, self._schema, rng)


class _OwnSource(AnnotatedSource):
    def __init__(
        self,
        name: str,
        annotation: tasksource.Preprocessing,
        kind: str,
        files: dict[str, Path],
        recast: str,
        test: str | None,
    ) -> None:
        splits = list(files or ([*SPLITS, "test"] if test else SPLITS))
        # All labels are offered: accuracy among a sample of them would flatter the model.
        super().__init__(name, kind, recast, splits, offered=None)
        self._annotation, self._files, self._test = annotation, files, test
        self._loaded: dict[str, AnnotatedSplits] = {}

    def own_files(self) -> Sequence[Path] | None:
        if self._files:
            return list(self._files.values())
        return () if _repository(self._annotation) else None  # its options may name any file

    def on_hub(self, split: str) -> Sequence[HubSet]:
        return [] if self._files else hub_sets(self._annotation)

    def load(self) -> AnnotatedSplits:
        for path in self._files.values():
            if not path.is_file():
                raise InputError(f"{path}: no such file")
        commits = [data.version() for data in self.on_hub("train")]
        version = f"{files_version(self._files.values())} {commits}"
        if version not in self._loaded:
            # Uncached, since `datasets` would not notice an edit to a function in a module.
            with library(self.dataset, caching=False):
                self._loaded = {version: self._annotate()}
        return self._loaded[version]

    def _annotate(self) -> AnnotatedSplits:
        if not self._files:
            return annotate_hub(self.dataset, self._annotation, self.kind, self._test)
        return annotate_files(self._annotation, self.kind, self._files, self.splits)


def own_source(
    name: str,
    annotation: tasksource.Preprocessing | Mapping[str, Any],
    *,
    files: Mapping[str, Path] | None = None,
    dataset: str | None = None,
    config: str | None = None,
    recast: str = "instruction",
    test: str | None = None,
) -> TextSource:
    """A user's annotation of `files` (by split), or else of a Hub data set.

    A mapping holds the annotation's arguments and its `type`, such as "Classification". `test`
    names the Hub data set's split to test on, which then serves for nothing else.
    """
    given = _from_mapping(annotation)
    made, (kind, recast) = copy.copy(hard_view(given)), _kind_and_recast(given, recast)
    made.dataset_name, made.config_name = dataset or made.dataset_name, config or made.config_name
    if not (files or made.dataset_name):
        raise InputError(f"the task {name} needs files or a Hub dataset")
    if surplus := set(files or ()) - {*SPLITS, "test"}:
        raise unknown("split", min(surplus), [*SPLITS, "test"])
    return _OwnSource(name, made, kind, dict(files or {}), recast, test)


def _from_mapping(given: Any) -> tasksource.Preprocessing:
    if isinstance(given, tasksource.Preprocessing):  # which is a mapping too
        return given
    if not isinstance(given, Mapping):
        raise InputError(f"an annotation is tasksource's or a dictionary, unlike {quote(given)}")
    arguments = dict(given)
    if (kind := str(arguments.pop("type", ""))) not in _TYPES:
        raise unknown("annotation type", kind, _TYPES)
    known = [field.name for field in dataclasses.fields(getattr(tasksource, kind))]
    if surplus := arguments.keys() - set(known):
        raise unknown(f"{kind} argument", str(min(surplus, key=str)), known)
    try:
        return getattr(tasksource, kind)(**arguments)
    except ValueError as error:
        raise InputError(f"the {kind} annotation is wrong: {error}") from None


def hard_view(annotation: tasksource.Preprocessing) -> tasksource.Preprocessing:
    """Returns the annotation or, for one with soft labels, that of its majority or mean."""
    if not isinstance(annotation, tasksource.SoftLabeling):
        return annotation
    if not annotation.hard_type:
        raise InputError("a SoftLabeling annotation needs `hard` or `regression=True`")
    return annotation.view(soft=False)


def _kind_and_recast(annotation: tasksource.Preprocessing, recast: str) -> tuple[str, str]:
    """Only its recast tells whether a Classification has a class, a number or a list a row."""
    if (kind := type(hard_view(annotation)).__name__) not in _TYPES:
        raise unknown("annotation type", kind, _TYPES)
    if annotation.get("regression"):
        return REGRESSION, "number" if recast == "instruction" else recast
    if kind != "Classification":
        return kind, recast
    kinds = {name: one for one in (kind, *_RELABEL) for name in RECASTS[one]}
    if recast not in kinds:
        raise unknown(f"{kind} recast", recast, kinds)
    return kinds[recast], recast


@contextmanager
def library(task: str, *, caching: bool = True) -> Iterator[None]:
    """Runs `datasets` and tasksource without progress bars, and names the task if they fail."""
    were_quiet, was_caching = datasets.are_progress_bars_disabled(), datasets.is_caching_enabled()
    datasets.disable_progress_bars()
    if not caching:
        datasets.disable_caching()
    try:
        yield
    except (Absent, Unreachable):
        raise
    except Exception as error:  # an annotation is arbitrary code, and may fetch more data
        # Where `datasets` writes its mapped rows.
        raise_if_passing(
            error, task, datasets.config.HF_DATASETS_CACHE if caching else gettempdir()
        )
        raise InputError(f"{task} cannot be annotated: {_cause(error)}") from None
    finally:
        if not were_quiet:
            datasets.enable_progress_bars()
        if was_caching:
            datasets.enable_caching()


def _cause(error: BaseException) -> str:
    if isinstance(error, datasets.exceptions.DatasetGenerationError):
        error = error.__cause__ or error
    line = str(error).strip().partition("\n")[0][:240]
    return line if isinstance(error, ValueError) else f"{type(error).__name__}: {line}"


def _load_options(annotation: tasksource.Preprocessing) -> dict[str, Any]:
    name, config = annotation.dataset_name, annotation.config_name
    options = _format_loader_kwargs(annotation.load_dataset_kwargs, config_name=config or "")
    return {"name": None if name in RAW_BUILDERS else config, **options}


def _repository(annotation: tasksource.Preprocessing) -> HubSet | None:
    """Returns its Hub data set, or None if it names a file format or a local folder."""
    name, options = annotation.dataset_name, _load_options(annotation)
    if name in RAW_BUILDERS or Path(name).is_dir():
        return None
    return HubSet(name, options["name"], options.get("revision") or "main")


def _linked(annotation: tasksource.Preprocessing) -> list[HubSet]:
    """Returns the Hub data sets whose files its options name."""
    found = dict.fromkeys(_HUB_URL.findall(str(_load_options(annotation))))
    return [HubSet(repo, None, unquote(revision) or "main") for repo, revision in found]


def hub_sets(annotation: tasksource.Preprocessing) -> list[HubSet]:
    return [*filter(None, [_repository(annotation)]), *_linked(annotation)]


def annotate_hub(
    task: str, annotation: tasksource.Preprocessing, kind: str, test: str | None = None
) -> AnnotatedSplits:
    """Loads as `tasksource.load_task` does, which cannot be told to keep every choice."""
    commits = {data.repo: data.commit() for data in _linked(annotation)}
    for linked in _linked(annotation):
        linked.files()  # as in `HubSet.load`
    options = pin_hf_urls(_load_options(annotation), commits)
    config = options.pop("name")
    if data := _repository(annotation):
        raw = data.load(**options)
    else:
        with asking(task, datasets.config.HF_DATASETS_CACHE):
            raw = datasets.load_dataset(annotation.dataset_name, config, **options)
    return _annotate(annotation, kind, raw, annotation.splits, SPLITS, test)


def annotate_files(
    annotation: tasksource.Preprocessing,
    kind: str,
    files: Mapping[str, Path],
    wanted: Sequence[str] = SPLITS,
    class_names: Mapping[str, list[str]] = {},
) -> AnnotatedSplits:
    # These annotations have their own names for the labels, or need none.
    numbered = annotation.label_values or kind in ("MultipleChoice", REGRESSION)
    unnamed = "labels" if callable(annotation.labels) else annotation.labels if numbered else None
    raw = read_splits(files, class_names, unnamed)
    test = "test" if "test" in raw else None
    if "train" in raw:
        return _annotate(annotation, kind, raw, SPLITS, [s for s in SPLITS if s in wanted], test)
    # The library insists on a train split.
    raw["train"] = raw.pop("validation") if "validation" in raw else raw["test"]
    splits, schema = _annotate(annotation, kind, raw, SPLITS, ["train"], test)
    found = {**splits, "validation": splits["train"]}
    return AnnotatedSplits({split: found[split] for split in files}, schema)


def _annotate(
    annotation: tasksource.Preprocessing,
    kind: str,
    raw: datasets.DatasetDict,
    names: Sequence[str | None],
    wanted: Sequence[str],
    test: str | None,
) -> AnnotatedSplits:
    """Applies an annotation, and returns the `wanted` splits, with a test split if one is named."""
    chosen = _choose_splits(annotation, annotation.pre_process(raw), names, wanted, test)
    plain = copy.copy(annotation)
    plain.splits, plain.complete_splits = SPLITS, False  # or the library halves validation
    if kind in _RELABEL:
        chosen = _RELABEL[kind](chosen, annotation)
        plain.labels, plain.label_values = "labels", {}
    if plain.label_values:
        hidden = {key: name for key, name in _HIDDEN.items() if key not in plain.label_values}
        plain.label_values = {**plain.label_values, **hidden}
    options = {"gold_first": False, "max_options": None} if kind == "MultipleChoice" else {}
    if plain.labels == "labels" and "labels" not in chosen["train"].features:
        raise InputError("there is no column named labels; give the annotation's `labels`")
    splits = plain(chosen, None, None, pre_processed=True, **options)
    if test and "test" not in splits:  # the library drops such a split
        raise InputError("every label of the test split is hidden")
    if (column := _TEXT_COLUMN.get(kind, "sentence1")) not in splits["train"].features:
        raise InputError(f"there is no column named {column}; give the annotation's `{column}`")
    if kind == REGRESSION:
        return AnnotatedSplits(
            splits, Schema((), annotation.question, bounds=_bounds(splits["train"]))
        )
    return AnnotatedSplits(splits, Schema(_label_names(splits["train"], kind), annotation.question))


def _choose_splits(
    annotation: tasksource.Preprocessing,
    raw: Mapping[str, datasets.Dataset],
    names: Sequence[str | None],
    wanted: Sequence[str],
    test: str | None,
) -> datasets.DatasetDict:
    """Gives the splits our names. `names` are the annotation's for train, validation and test."""
    if test and test not in raw:
        raise unknown("test split", test, raw)
    held = {"test": raw[test]} if test else {}
    raw = {name: rows for name, rows in raw.items() if name != test}
    if not raw or (test and test == names[0]):
        raise InputError(f"the split {test} is for training, so it cannot be the test split")
    train, validation, *rest = (raw.get(name or "") for name in names)
    if train is None:  # the library too trains on validation, or else on the only split
        train, validation = validation or next(iter(raw.values())), None
    if not validation and rest and not annotation.complete_splits:
        validation = rest[0]  # these sets group their rows, so a random cut would leak
    if not validation and "validation" in wanted:
        size = min(_CUT_ROWS, max(1, len(train) // 10))
        train, validation = train.train_test_split(size, seed=0).values()
    given = {"train": train, "validation": validation}
    # The library would cap the test split too.
    cap = capped_rows(annotation, MAX_ROWS)
    capped = sample_dataset({split: given[split] for split in wanted}, cap, MAX_ROWS)
    return datasets.DatasetDict(capped | held)


def _bounds(rows: datasets.Dataset) -> tuple[float, float]:
    values = np.array(rows["labels"][:], float)
    if np.isnan(values).all():
        raise InputError("every label is hidden")
    return float(np.nanmin(values)), float(np.nanmax(values))


def _label_names(rows: datasets.Dataset, kind: str) -> list[str]:
    feature = rows.features["labels"]
    if kind in ("TokenClassification", MULTI_LABEL):
        feature = getattr(feature, "feature", None)
        if getattr(feature, "dtype", "").endswith("string"):
            return sorted({tag for tags in rows["labels"] for tag in tags or ()})
    names = [str(name).strip() for name in getattr(feature, "names", ())]
    if kind != "MultipleChoice":
        if not names:
            raise InputError(
                "the labels are numbers or lists; `label_values` gives whole numbers their names, "
                'and the recasts "number" and "list" are for regression and several labels a row'
            )
        return names
    # The library numbers labels such as A to D by sorting them, so a gap would shift the rest.
    names = ["" if name == "-1" else name for name in names]
    run = "".join(names).lower()
    in_order = any(order.startswith(run) for order in (digits, digits[1:], ascii_lowercase))
    if all(len(name) <= 2 for name in names) and not in_order:
        raise InputError(f"the labels {quote(names)} do not count the choices without a gap")
    return names
