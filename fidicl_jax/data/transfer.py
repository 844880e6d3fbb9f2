"""Copies a token store to and from a folder or a bucket."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fidicl_jax.data.provenance import pin_path
from fidicl_jax.data.store import Store, file_stamp
from fidicl_jax.errors import InputError
from fidicl_jax.io.atomic import check_writable, replacing
from fidicl_jax.io.identity import key_of
from fidicl_jax.io.paths import (
    as_path,
    copy_file,
    is_remote,
    make_folder,
    matching,
    reaching,
    stamps,
)


def check_target(target: str) -> None:
    """Fails before a long build, if its store could not be published."""
    if is_remote(root := as_path(target)):
        make_folder(root)
        check_writable(root / "published")


def publish(store: Store, names: Sequence[str], target: str) -> None:
    """Copies what `names` need. Manifests go last, so a reader never sees one without its files."""
    tasks = {task.name: task for name in names for task in store.select(name).tasks}
    paths = []
    for task in tasks.values():
        for split, receipt in task.splits.items():
            store.open(task, split)  # verifies it
            paths += [store.tokens(receipt.key), store.path("tokens", receipt.key)]
    paths += [store.path("tasks", name) for name in tasks]
    whole = [n for n in store.names() if all(t.name in tasks for t in store.select(n).tasks)]
    sources = {name: found for name in whole if (found := store.provenance(name))}
    paths += [store.path("sources", name) for name in sources]
    paths += [store.path("manifests", name) for name in whole]
    pins = {pin_path(store.root, pin) for found in sources.values() for pin in found.commits}
    with _remote(target, store) as folder:
        for path in [*filter(Path.exists, sorted(pins)), *paths]:
            copy = folder.parent.joinpath(*path.relative_to(store.root).parts)
            make_folder(copy.parent)
            copy_file(path, copy)


def fetch(source: str, store: Store, names: Sequence[str]) -> None:
    """Copies what `names` need and `store` lacks, and verifies it."""
    with _remote(source, store) as folder:

        def get(kind: str, name: str) -> None:
            (store.folder / kind).mkdir(parents=True, exist_ok=True)
            with replacing(store.folder / kind / name) as temporary:
                copy_file(folder / kind / name, temporary)

        def note(kind: str, name: str) -> Path:
            """Returns a path that exists if this version of a record was copied, unchanged."""
            (notes := store.folder / "copied").mkdir(parents=True, exist_ok=True)
            return notes / key_of(
                kind, name, listed.get(name), file_stamp(store.folder / kind / name)
            )

        if not (folder / "manifests").exists():
            raise InputError(f"the store {source} has nothing built with this model's tokenizer")
        for kind in ("tasks", "manifests"):
            # P3 has hundreds of records, so one listing tells which to fetch again.
            listed = stamps(folder / kind) if is_remote(folder) else {}
            for name in listed or [path.name for path in matching(folder / kind, "*.json")]:
                if name.endswith(".json") and not (listed.get(name) and note(kind, name).exists()):
                    get(kind, name)
                    if listed.get(name):
                        note(kind, name).touch()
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
