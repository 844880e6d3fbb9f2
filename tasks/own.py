"""Users' own tasks: a file or a Hub data set, with a template or a tasksource annotation."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, TypeAlias

import datasets
import seqio

from fidicl_jax.data import metrics as known_metrics
from fidicl_jax.data.metrics import Function
from fidicl_jax.data.templates import check_one_template
from fidicl_jax.errors import InputError, quote, unknown
from fidicl_jax.io import modules
from fidicl_jax.tasks import catalog, registry
from fidicl_jax.tasks.annotated import own_source
from fidicl_jax.tasks.frames import as_file
from fidicl_jax.tasks.hub import HubSet
from fidicl_jax.tasks.promptsource import SEPARATOR, PromptTemplate
from fidicl_jax.tasks.rows import FileRows, RawRow, RawRows, files_version
from fidicl_jax.tasks.source import Text, TextSource

Provider: TypeAlias = seqio.Task | seqio.Mixture
_Entries = dict[str, Provider]  # what one task of a user's has in seqio's registries
_SplitName = (str, Path, datasets.NamedSplit)

_own: dict[str, _Entries] = {}
_configured: set[str] = set()  # the names of the tasks of the config that is in use


class TemplatedSource(TextSource):
    """A user's files or Hub data set, rendered by a template."""

    def __init__(
        self,
        name: str,
        template: str,
        prompt: PromptTemplate,
        files: Mapping[str, Path],
        hub: HubSet,
        splits: Mapping[str, str],
    ) -> None:
        super().__init__(name, template, splits=list(files or splits))
        self.prompt, self.files, self.hub, self.hub_splits = prompt, files, hub, splits
        self._columns = prompt.variables

    def own_files(self) -> Sequence[Path]:
        return list(self.files.values())

    def on_hub(self, split: str) -> Sequence[HubSet]:
        return [] if self.files else [self.hub]

    def version(self, split: str) -> str:
        if not self.files:
            return f"{self.hub.version()} {self.hub_splits[split]} {self.prompt}"
        if not self.files[split].is_file():
            raise InputError(f"{self.files[split]}: no such file")
        return f"{files_version([self.files[split]])} {self.prompt}"

    def rows(self, split: str) -> RawRows:
        if self.files:
            return FileRows(self.files[split], self._columns)
        return self.hub.rows(self.hub_splits[split])

    def render(self, row: RawRow, rng: Random) -> Sequence[Text]:
        if row.get("label", 0) is None or (
            row.get("label") == -1 and "-1" not in (self.prompt.answer_choices or "")
        ):
            return []
        text = self.prompt.render({k: "" if v is None else v for k, v in row.items()}, rng)
        if text is None or not text.choices or text.target in text.choices:
            return [text] if text else []
        for choice in text.choices:
            if choice.casefold() == text.target.casefold():
                return [text._replace(target=choice)]
        if text.target == "-1":  # a CSV's hidden label
            return []
        raise InputError(f"the target {quote(text.target)} is not among the choices")


def add_task(
    name: str,
    *,
    template: str | None = None,
    choices: str | Sequence[str] | None = None,
    annotation: Any = None,
    recast: str = "instruction",
    train: Any = None,
    validation: Any = None,
    dataset: Any = None,
    config: str | None = None,
    templates: Mapping[str, str | Mapping[str, Any]] | None = None,
    test: Any = None,
    metrics: Sequence[str | Function] = (),
) -> Provider:
    """Registers a task of your own, in place of any that you added under that name before.

    No data is read until the task is built or shown. A store builds it again if it has changed.

    Args:
        name: letters, digits and `_ . : #`.
        template: Jinja over a row's columns, as in `{{ text }} ||| {{ label }}`. Give this,
            `templates` or `annotation`.
        choices: the answers to rank, as a list or as Jinja that gives `a ||| b`. With none, the
            task is evaluated by generation.
        annotation: a tasksource annotation, or a dictionary of its arguments and its `type`.
        recast: how an annotation's rows become text.
        train: a file, a data frame or a `datasets.Dataset`, which is copied now. With `dataset`,
            it is the name of a split.
        validation: the same, for the rows to evaluate on.
        dataset: a data set on the Hugging Face Hub, or a `datasets.DatasetDict`.
        config: that data set's configuration.
        templates: several templates by name, whose scores are averaged. One with choices of its own
            is a dictionary of `template` and `choices`.
        test: like `train`, for the rows that `split="test"` evaluates on.
        metrics: names, such as "macro-f1", or functions of the targets and the answers. The first
            is the task's score. The default is accuracy or, with no choices, exact match and
            ROUGE-L.

    Returns:
        The seqio task or, with `templates`, the mixture of a task for each.

    Raises:
        InputError: the name is a built-in task's or a mixture's, or the arguments do not agree.
    """
    if not re.fullmatch(r"[\w.:#]+", name):
        raise InputError(
            f"a task's name has only letters, digits and _ . : #, unlike {quote(name)}"
        )
    check_one_template(name, template)
    if sum(one is not None for one in (template, templates, annotation)) != 1:
        raise InputError(f"the task {name} needs either a template or an annotation, or templates")
    metric_names = known_metrics.register(name, metrics)
    roles = {"train": train, "validation": validation, "test": test}
    given = {split: at for split, at in roles.items() if not (at is None or _is_blank(at))}
    if dataset is not None and not isinstance(dataset, str | datasets.DatasetDict):
        raise InputError(
            f"the dataset of {name} is a Hub name or a DatasetDict; give other rows as train, "
            "validation or test"
        )
    if dataset and not all(isinstance(at, _SplitName) for at in given.values()):
        raise InputError(f"with a dataset, train, validation and test of {name} name its splits")
    # A data set's usual splits serve, unless one of those two is named.
    usual = {} if given.keys() - {"test"} else {"train": "train", "validation": "validation"}
    named = {split: str(at) for split, at in given.items() if dataset}
    splits = {split: at for split, at in usual.items() if at not in named.values()} | named
    if isinstance(dataset, datasets.DatasetDict):
        given, dataset = _splits_of(dataset, roles if usual else (), given), None
    if not (given or dataset):
        raise InputError(f"the task {name} needs train or validation files, or a Hub dataset")
    if dataset and Path(dataset).is_dir():  # `datasets` would go on serving its first copy
        raise InputError(f"{dataset} is a folder; name its files with train and validation")
    files = {} if dataset else {s: as_file(at, f"{name}, {s},") for s, at in given.items()}
    if "test" in (places := files or splits) and places["test"] == places.get("train"):
        raise InputError(f"the test rows of {name} are its training rows; give it others")
    sources: dict[str, TextSource] = {}
    if annotation is not None:
        where: dict[str, Any] = {"files": files or None, "dataset": dataset, "config": config}
        where["test"] = given.get("test") if dataset else None
        sources[name] = own_source(name, annotation, recast=recast, **where)
    else:
        hub = HubSet(dataset or "", config)
        for key, prompt in _prompts(name, template, templates, choices).items():
            task = name if templates is None else name + ":" + re.sub(r"[^\w.]+", "_", key)
            if task in sources:
                raise InputError(f"two templates of {name} would both be the task {task}")
            sources[task] = TemplatedSource(name, key, prompt, files, hub, splits)
    for source in sources.values():
        source.metrics = metric_names or source.metrics
    return _register(name, sources)


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value


def _splits_of(
    dataset: datasets.DatasetDict, usual: Iterable[str], named: Mapping[str, Any]
) -> dict[str, datasets.Dataset]:
    """Returns the splits that are `named`, and any of the `usual` ones that have no other role."""
    names = {split: str(name) for split, name in named.items()}
    if lacking := set(names.values()) - set(map(str, dataset)):
        raise unknown("split", min(lacking), map(str, dataset))
    names = {s: s for s in usual if s in dataset and s not in names.values()} | names
    return {split: dataset[name] for split, name in names.items()}


def _prompts(task: str, template: Any, templates: Any, choices: Any) -> dict[str, PromptTemplate]:
    """Returns the task's templates, by the names that results give them."""
    templates = {"own": template} if templates is None else templates
    if not (isinstance(templates, Mapping) and templates):
        raise InputError(f"the templates of {task} must be a dictionary of names and templates")
    prompts = {}
    for key, one in templates.items():
        parts = {"choices": choices, **(one if isinstance(one, Mapping) else {"template": one})}
        text, listed = parts.pop("template", None), parts.pop("choices")
        subject = "the template " + ("" if key == "own" else f"{quote(key)} ") + f"of {task}"
        if parts or not (isinstance(key, str) and key and isinstance(text, str)):
            raise InputError(
                f"{subject} needs a name, and a text or a dictionary of template and choices"
            )
        if SEPARATOR not in text:
            raise InputError(f"{subject} needs {SEPARATOR} between its input and target")
        if listed is not None and not isinstance(listed, str):
            listed = "{% raw %}" + SEPARATOR.join(map(str, listed)) + "{% endraw %}"
        prompts[key] = PromptTemplate(text, listed, strict=True)
    return prompts


@contextmanager
def configured(tasks: Iterable[Mapping[str, Any]]) -> Iterator[None]:
    """Adds a config's tasks, given as the arguments of `add_task`, until the block ends."""
    with modules.lock, ExitStack() as undo:
        for arguments in tasks:
            earlier = _entries(name := arguments["name"])
            add_task(**arguments)
            undo.callback(_withdraw, name, _own[name], earlier)
            _configured.add(name)
            undo.callback(_configured.remove, name)
        yield


def files() -> list[Path]:
    """Returns the files that the users' registered tasks read."""
    sources = [seqio.TaskRegistry.get(name).source for name in seqio.TaskRegistry.names()]
    ours = [source for source in sources if isinstance(source, TextSource)]
    return [path for source in ours for path in source.own_files() or ()]


def _register(name: str, sources: Mapping[str, TextSource]) -> Provider:
    """Registers a seqio task for each source and, unless one is called `name`, their mixture."""
    with modules.lock:
        earlier = _entries(name)
        taken = {*catalog.mixture_names(), *(catalog.names() - {name})} - earlier.keys()
        if clash := {name, *sources} & {*registry.BUILT_IN, *_configured, *taken}:
            raise InputError(f"there is already a task or a mixture named {min(clash)}")
        _replace(name, earlier, {})
        entries: _Entries = {task: registry.add_task(task, one) for task, one in sources.items()}
        if name not in entries:
            entries[name] = registry.add_mixture(name, [*sources])
        _own[name] = entries
        modules.on_unload(partial(_withdraw, name, entries, earlier))
        return entries[name]


def _entries(name: str) -> _Entries:
    """Returns what a new task of this name would replace. That may be a plain seqio task."""
    if task := registry.find_task(name):
        return {name: task}
    entries = _own.get(name, {})
    return entries if entries and _is_registered(entries[name]) else {}


def _is_registered(provider: Provider) -> bool:
    table = _registry_of(provider)
    return provider.name in table.names() and table.get(provider.name) is provider


def _registry_of(provider: Provider) -> Any:
    return seqio.TaskRegistry if isinstance(provider, seqio.Task) else seqio.MixtureRegistry


def _replace(name: str, old: _Entries, new: _Entries) -> None:
    for provider in old.values():
        _registry_of(provider).remove(provider.name)
    for provider in new.values():
        _registry_of(provider).add_provider(provider.name, provider)
    _own[name] = new


def _withdraw(name: str, entries: _Entries, earlier: _Entries) -> None:
    """Puts back what `entries` replaced, unless they have been replaced in their turn."""
    if _is_registered(entries[name]):
        _replace(name, entries, earlier)
