"""Where a run's tasks come from: the registries, the user's own tasks, and the token store."""

import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import jax

from fidicl_jax.data import metrics, provenance, transfer
from fidicl_jax.data.mirror import mirror, using_mirror
from fidicl_jax.data.store import Store
from fidicl_jax.data.templates import check_one_template
from fidicl_jax.errors import InputError, warn
from fidicl_jax.fusion.methods import METHODS, OTHER_NAMES, REPLACEABLE, identity_of
from fidicl_jax.io import modules
from fidicl_jax.io.checked import Checked, Count
from fidicl_jax.io.identity import key_of
from fidicl_jax.io.paths import cache_dir
from fidicl_jax.model.tokenizer import Tokenizer

# A store of its own, since a further split would change the hash of the tasks' data.
_POOLS = "pools"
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
    templates: Mapping[str, str | Mapping[str, Any]] | None = None
    test: str | None = None
    metrics: Sequence[str | Callable[..., Any]] = ()

    def __post_init__(self) -> None:
        check_one_template(self.name, self.template)
        super().__post_init__()
        metrics.register(self.name, self.metrics)


@dataclass(frozen=True, kw_only=True)
class Data(Checked):
    """Where the tasks' rows come from, and where their tokens are kept.

    Attributes:
        data_dir: a local mirror of the data sets. The default is $FIDICL_DATA_DIR, or the Hub.
        store: the token store's folder or URL. The default is in the cache folder.
        modules: .py files or importable names, which add tasks, methods or learners.
        own_tasks: the user's tasks, which no other config sees.
        max_rows: the most rows to keep of each train split.
        workers: how many processes may build the store.
        revisions: a commit, tag or branch for each Hub data set that is named.
        pools: whether held-out tasks' train splits are built too, in the store's folder `pools`.
            An evaluation sets it by `Protocol.pool`.
    """

    data_dir: str | None = None
    store: str | None = None
    modules: Sequence[str] = ()
    own_tasks: Sequence[Task] = ()
    max_rows: Count | None = None
    workers: Count | None = None
    revisions: Mapping[str, str] = field(default_factory=dict)
    pools: bool = False

    @contextmanager
    def registries(self) -> Iterator[None]:
        """Within the block, `fidicl_jax.tasks` has this config's mirror, tasks and modules.

        seqio's registries are global, so another thread's block waits until this one ends.
        """
        if not has_extra():
            raise InputError(
                "this needs the tasks extra; in the project's folder: pip install '.[tasks]'"
            )
        with modules.lock, using_mirror(self.mirror), ExitStack() as stack:
            mirror()  # refuses a missing folder now, and not half-way through the import
            logger = logging.getLogger("tensorflow")
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
            from fidicl_jax.tasks import catalog, own

            modules.unload(unless=self.modules)
            catalog.register_mirror()
            stack.enter_context(own.configured(map(asdict, self.own_tasks)))
            self.load_modules()
            yield

    def find_methods(self, names: Sequence[str | None]) -> None:
        """Loads the modules if one of these methods is not built in. Tasks alone can wait."""
        built_in = [name for name in names if name in METHODS and not identity_of(METHODS[name])]
        if set(names) - ({None, *built_in, *OTHER_NAMES} - REPLACEABLE):
            self.load_modules()

    def find_metrics(self, store: Store, names: Sequence[str]) -> None:
        """Refuses unknown metrics of these tasks. A user's own may need the modules to be run."""
        for task in (task for name in names for task in store.select(name).tasks):
            for name in task.metrics:
                try:
                    metrics.find(task.dataset, name)
                except InputError:
                    self.load_modules()
                    metrics.find(task.dataset, name)

    def load_modules(self) -> list[bytes]:
        """Runs the modules, unless they are loaded and unedited, and returns their source code."""
        if not self.modules:
            return []
        with modules.lock, using_mirror(self.mirror):
            registry = sys.modules.get("fidicl_jax.tasks.registry")
            with registry.replacing_names() if registry else nullcontext():
                return modules.load(self.modules)

    def can_build(self) -> bool:
        """Whether this run may build. Several hosts never do, and one needs the tasks extra."""
        return jax.process_count() == 1 and (has_extra() or not self.store)

    def open_store(
        self, tokenizer: Tokenizer, names: Sequence[str], *, build: bool, skip_absent: bool
    ) -> Store:
        """Returns a store with the tasks and mixtures `names`.

        A remote store is copied to the cache. A local one is brought up to date if `build`, and
        TensorFlow is not imported if nothing has changed since its last build.
        """
        remote = "://" in (self.store or "")
        if self.revisions and (remote or not build):
            warn(
                f"this run uses its store as it is, so the revision named for "
                f"{', '.join(self.revisions)} is neither applied nor checked; "
                "build the store with it first: fidicl tasks build --revision"
            )
        if self.store and remote:
            url = self.within(self.store)
            store = Store(cache_dir() / "copies" / key_of(url), tokenizer)
            transfer.fetch(url, store, names)
            return store
        store = self._local_store(tokenizer)
        if not build:
            return store
        # A module may build on `own_tasks`, so it cannot run before the registries have them.
        if not (self.modules and self.own_tasks):
            mark = self._mark()
            # Any code that has imported seqio, a module included, may have changed the tasks.
            if "seqio" not in sys.modules and all(
                provenance.is_current(store, name, mark, skip_absent=skip_absent) for name in names
            ):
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
        store = self._local_store(tokenizer)
        with self.registries():
            from fidicl_jax.tasks.build import build

            build(
                store,
                names,
                max_rows=self.max_rows,
                skip_absent=skip_absent,
                workers=self.workers or 1,
                revisions=self.revisions,
                refresh=refresh,
                mark=self._mark(),
                every_split=self.pools,
            )
        return store

    @property
    def mirror(self) -> str | None:
        """`data_dir`, or else $FIDICL_DATA_DIR. With neither, rows come from the Hub."""
        return self.data_dir or os.environ.get("FIDICL_DATA_DIR") or None

    def within(self, store: str) -> str:
        """Returns the folder or URL that these settings use of a store."""
        return f"{store.rstrip('/')}/{_POOLS}" if self.pools else store

    def _local_store(self, tokenizer: Tokenizer) -> Store:
        # A store has one version of a task, so each source of data has its own by default.
        name = key_of(os.path.realpath(self.mirror))[:12] if self.mirror else "hub"
        return Store(Path(self.within(str(self.store or cache_dir() / "stores" / name))), tokenizer)

    def _mark(self) -> str:
        """Returns a hash of the settings, code and mirror behind the tasks. It runs the modules."""
        # The user's files are found from the working folder.
        own = (self.own_tasks or self.modules) and [
            str(Path.cwd()),
            *map(repr, self.own_tasks),
            *map(repr, self.load_modules()),
        ]
        revisions = sorted(self.revisions.items())
        return provenance.common_mark(self.mirror, self.max_rows, revisions, own or None)


def has_extra() -> bool:
    """Whether the packages of the tasks extra are installed."""
    return all(importlib.util.find_spec(name) for name in _EXTRA)
