"""Where a run's tasks come from: the registries, the user's own tasks, and the token store."""

import importlib
import importlib.util
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

from fidicl_jax.data import provenance, transfer
from fidicl_jax.data.store import Sources, Store
from fidicl_jax.errors import InputError, warn
from fidicl_jax.fusion.methods import METHODS, OTHER_NAMES
from fidicl_jax.io import module_inputs, modules
from fidicl_jax.io.checked import Checked, Count
from fidicl_jax.io.identity import key_of
from fidicl_jax.io.paths import cache_dir
from fidicl_jax.model.tokenizer import Tokenizer

_EXTRA = ("datasets", "seqio", "tasksource", "tensorflow")


@dataclass(frozen=True, kw_only=True)
class Task(Checked):
    """A user's task. The fields are the arguments of `fidicl_jax.tasks.add_task`."""

    name: str
    template: str | None = None
    choices: str | Sequence[str] | None = None
    annotation: Any = None
    recast: str = "instruction"
    train: str | None = None
    validation: str | None = None
    dataset: str | None = None
    config: str | None = None


@dataclass(frozen=True, kw_only=True)
class Data(Checked):
    data_dir: str | None = None
    store: str | None = None
    modules: Sequence[str] = ()
    own_tasks: Sequence[Task] = ()
    max_rows: Count | None = None
    workers: Count | None = None
    revisions: Mapping[str, str] = field(default_factory=dict)  # of Hub data sets, by name

    def registries(self) -> ModuleType:
        """`fidicl_jax.tasks`, with the user's tasks added."""
        if not has_extra():
            raise InputError(
                "this needs the tasks extra; in the project's folder: pip install '.[tasks]'"
            )
        self._name_mirror()
        logging.getLogger("tensorflow").setLevel(logging.ERROR)
        with _silenced():
            tasks = importlib.import_module("fidicl_jax.tasks")
        for task in self.own_tasks:
            tasks.add_task(**asdict(task))
        self.load_modules()
        return tasks

    def find_methods(self, names: Iterable[Any]) -> None:
        """Loads the modules if they must supply one of these methods. Tasks alone can wait."""
        if any(name not in (None, *METHODS, *OTHER_NAMES) for name in names):
            self.load_modules()

    def load_modules(self) -> None:
        self._name_mirror()
        with module_inputs.watching(self.modules):
            modules.load(self.modules)

    def _name_mirror(self) -> None:
        if self.data_dir:
            os.environ["FIDICL_DATA_DIR"] = str(Path(self.data_dir).absolute())

    def can_build(self) -> bool:
        """Several processes never build. Without the extra, a store that is named can be read."""
        return jax.process_count() == 1 and (has_extra() or not self.store)

    def open_store(
        self, tokenizer: Tokenizer, names: Sequence[str], *, build: bool, skip_absent: bool
    ) -> Store:
        """Copies a remote store. A local one is brought up to date, if `build`."""
        remote = "://" in (self.store or "")
        if self.revisions and (remote or not build):
            warn(
                f"this run uses its store as it is, so the revision named for "
                f"{', '.join(self.revisions)} is neither applied nor checked; "
                "build the store with it first: fidicl tasks build --revision"
            )
        if self.store and remote:
            store = Store(cache_dir() / "copies" / key_of(self.store), tokenizer)
            transfer.fetch(self.store, store, names)
            return store
        store = self._local_store(tokenizer)
        if not build:
            return store
        # A program that has imported the registries may have changed them.
        if "fidicl_jax.tasks" not in sys.modules:
            mark = self._mark()
            if all(provenance.is_current(store, n, mark, skip_absent=skip_absent) for n in names):
                return store
        return self.build_store(tokenizer, names, skip_absent=skip_absent)

    def build_store(
        self,
        tokenizer: Tokenizer,
        names: Sequence[str],
        *,
        skip_absent: bool,
        refresh: bool = False,
    ) -> Store:
        """Checks every task against its source, and builds what has changed."""
        store, mark, tasks = self._local_store(tokenizer), self._mark(), self.registries()
        files = module_inputs.files() if self.modules else {}
        tasks.build.build(
            store,
            names,
            max_rows=self.max_rows,
            skip_absent=skip_absent,
            workers=self.workers or 1,
            revisions=self.revisions,
            refresh=refresh,
            common=Sources() if files is None else Sources(mark, files=files),
        )
        return store

    @property
    def _mirror(self) -> str | None:
        return self.data_dir or os.environ.get("FIDICL_DATA_DIR") or None

    def _local_store(self, tokenizer: Tokenizer) -> Store:
        # A store has one version of a task, so each source of data has its own by default.
        name = key_of(os.path.realpath(self._mirror))[:12] if self._mirror else "hub"
        return Store(Path(self.store or cache_dir() / "stores" / name), tokenizer)

    def _mark(self) -> str:
        # The user's files and modules are found from the working folder.
        own = (self.own_tasks or self.modules) and [
            str(Path.cwd()),
            os.environ.get("PYTHONPATH"),
            *map(repr, self.own_tasks),
            *self.modules,
        ]
        revisions = sorted(self.revisions.items())
        return provenance.common_mark(self._mirror, self.max_rows, revisions, own or None)


@contextmanager
def _silenced() -> Iterator[None]:
    """TensorFlow's native code writes to standard error as it loads, whatever its log level."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere, warnings.catch_warnings(action="ignore"):  # noqa: PTH123
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def has_extra() -> bool:
    return all(importlib.util.find_spec(name) for name in _EXTRA)
