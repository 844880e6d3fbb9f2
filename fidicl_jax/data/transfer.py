"""Copies a token store to and from a folder or a bucket."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fidicl_jax.atomic import replacing
from fidicl_jax.data.store import Store
from fidicl_jax.errors import InputError
from fidicl_jax.paths import as_path, copy_file, is_remote, make_folder, matching, reaching


def publish(store: Store, names: Sequence[str], target: str) -> None:
    """Copies what `names` need. Manifests go last, so a reader never sees one without its files."""
    tasks = {task.name: task for name in names for task in store.select(name).tasks}
    paths = []
    for task in tasks.values():
        for split, receipt in task.splits.items():
            store.open(task, split)  # verifies it
            paths += [store.tokens(receipt.key), store.path("tokens", receipt.key)]
    paths += [store.path("tasks", name) for name in tasks]
    paths += [
        store.path("manifests", name)
        for name in store.names()
        if all(task.name in tasks for task in store.select(name).tasks)
    ]
    with _remote(target, store) as folder:
        for path in paths:
            make_folder(folder / path.parent.name)
            copy_file(path, folder / path.parent.name / path.name)


def fetch(source: str, store: Store, names: Sequence[str]) -> None:
    """Copies what `names` need and `store` lacks, and verifies it."""
    with _remote(source, store) as folder:

        def get(kind: str, name: str) -> None:
            (store.folder / kind).mkdir(parents=True, exist_ok=True)
            with replacing(store.folder / kind / name) as temporary:
                copy_file(folder / kind / name, temporary)

        if not (folder / "manifests").exists():
            raise InputError(f"the store {source} has nothing built with this model's tokenizer")
        for kind in ("tasks", "manifests"):
            for path in matching(folder / kind, "*.json"):
                get(kind, path.name)
        for task in (task for name in names for task in store.select(name).tasks):
            for split, receipt in task.splits.items():
                if not store.is_whole(receipt):
                    get("tokens", store.tokens(receipt.key).name)
                store.open(task, split)


@contextmanager
def _remote(url: str, store: Store) -> Iterator[Path]:
    root = as_path(url)
    try:
        with reaching(root):
            yield (root if is_remote(root) else root.expanduser()) / store.folder.name
    except OSError as error:
        raise InputError(f"cannot use the store {url}: {error}") from None
