"""Users' own tasks: a file or a Hub data set, with a template or a tasksource annotation."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import seqio

from fidicl_jax.errors import InputError, quote
from fidicl_jax.io import modules
from fidicl_jax.tasks import catalog, registry
from fidicl_jax.tasks.annotated import own_source
from fidicl_jax.tasks.hub import HubSet
from fidicl_jax.tasks.promptsource import SEPARATOR, PromptTemplate
from fidicl_jax.tasks.rows import FileRows, RawRow, RawRows, files_version
from fidicl_jax.tasks.source import Text, TextSource

_configured: set[str] = set()  # the names of the tasks of the config that is in use


class TemplatedSource(TextSource):
    """A user's files or Hub data set, rendered by a template."""

    def __init__(
        self,
        name: str,
        prompt: PromptTemplate,
        files: Mapping[str, Path],
        hub: HubSet,
        splits: Mapping[str, str],
    ) -> None:
        super().__init__(name, "own", splits=list(files or splits))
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
    train: str | Path | None = None,
    validation: str | Path | None = None,
    dataset: str | None = None,
    config: str | None = None,
) -> seqio.Task:
    """Registers a task of your own, in place of any that you added under that name before.

    No data is read until the task is built or shown. A store builds it again if it has changed.

    Args:
        name: letters, digits and `_ . : #`.
        template: Jinja over a row's columns, as in `{{ text }} ||| {{ label }}`. Give this or
            `annotation`.
        choices: the answers to rank, as a list or as Jinja that gives `a ||| b`.
        annotation: a tasksource annotation, or a dictionary of its arguments and its `type`.
        recast: how an annotation's rows become text.
        train: a file or, with a Hub `dataset` and a template, the name of a split.
        validation: the same, for the rows to evaluate on.
        dataset: a data set on the Hugging Face Hub.
        config: that data set's configuration.

    Returns:
        The seqio task.

    Raises:
        InputError: the name is a built-in task's or a mixture's, or the arguments do not agree.
    """
    if not re.fullmatch(r"[\w.:#]+", name):
        raise InputError(
            f"a task's name has only letters, digits and _ . : #, unlike {quote(name)}"
        )
    if (template is None) == (annotation is None):
        raise InputError(f"the task {name} needs either a template or an annotation")
    given = {split: at for split, at in {"train": train, "validation": validation}.items() if at}
    if not (given or dataset):
        raise InputError(f"the task {name} needs train or validation files, or a Hub dataset")
    if dataset and Path(dataset).is_dir():  # `datasets` would go on serving its first copy
        raise InputError(f"{dataset} is a folder; name its files with train and validation")
    files = {} if dataset else {split: Path(path).absolute() for split, path in given.items()}
    if template is None:
        where: dict[str, Any] = {"files": files or None, "dataset": dataset, "config": config}
        return _register(name, own_source(name, annotation, recast=recast, **where))
    if template.count(SEPARATOR) < 1:
        raise InputError(f"the template of {name} needs {SEPARATOR} between its input and target")
    if choices is not None and not isinstance(choices, str):
        choices = "{% raw %}" + SEPARATOR.join(map(str, choices)) + "{% endraw %}"
    splits = {split: str(given.get(split, split)) for split in given or ("train", "validation")}
    prompt = PromptTemplate(template, choices, strict=True)
    source = TemplatedSource(name, prompt, files, HubSet(dataset or "", config), splits)
    return _register(name, source)


@contextmanager
def configured(tasks: Iterable[Mapping[str, Any]]) -> Iterator[None]:
    """Adds a config's tasks, given as the arguments of `add_task`, until the block ends."""
    with modules.lock, ExitStack() as undo:
        for arguments in tasks:
            earlier = registry.find_task(name := arguments["name"])
            undo.callback(_withdraw, add_task(**arguments), earlier)
            _configured.add(name)
            undo.callback(_configured.remove, name)
        yield


def files() -> list[Path]:
    """Returns the files that the users' registered tasks read."""
    sources = [seqio.TaskRegistry.get(name).source for name in seqio.TaskRegistry.names()]
    ours = [source for source in sources if isinstance(source, TextSource)]
    return [path for source in ours for path in source.own_files() or ()]


def _register(name: str, source: TextSource) -> seqio.Task:
    with modules.lock:
        if name in (*registry.BUILT_IN, *catalog.mixture_names(), *_configured):
            raise InputError(f"there is already a task or a mixture named {name}")
        earlier = registry.find_task(name)
        seqio.TaskRegistry.remove(name)
        task = registry.add_task(name, source)
        modules.on_unload(partial(_withdraw, task, earlier))
        return task


def _withdraw(task: seqio.Task, earlier: seqio.Task | None) -> None:
    """Puts back the task that `task` replaced, unless it has been replaced in its turn."""
    if registry.find_task(name := task.name) is task:
        seqio.TaskRegistry.remove(name)
        if earlier:
            seqio.TaskRegistry.add_provider(name, earlier)
