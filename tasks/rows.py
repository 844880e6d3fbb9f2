"""Where raw rows come from: a local mirror or a user's file. `hub.py` has the Hub."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

from fidicl_jax.data.mirror import mirror
from fidicl_jax.data.store import file_hash
from fidicl_jax.data.tables import open_table
from fidicl_jax.errors import InputError

RawRow = dict[str, Any]


class RawRows(Protocol):
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[RawRow]: ...


class Absent(InputError):
    """A data set that is not to be had here. `remedy` says how to get it."""

    def __init__(self, dataset: str, remedy: str) -> None:
        super().__init__(dataset, remedy)
        self.dataset, self.remedy = dataset, remedy

    def __str__(self) -> str:
        return f"{self.dataset} is absent: {self.remedy}"


def in_mirror(dataset: str, relative: str) -> Path:
    """Returns a path in the mirror, or raises `Absent` for `dataset` if it is not there."""
    path = Path(mirror() or "", relative)
    if not path.exists():
        folder = relative.partition("/")[0]
        raise Absent(dataset, f"add it under {mirror()}/{folder}, or use the Hub (no --data-dir)")
    return path


def files_version(paths: Iterable[Path]) -> str:
    """Returns the hashes of the files' contents."""
    return " ".join(_hash(path, path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in paths)


@lru_cache(maxsize=1024)  # a data set's templates all ask
def _hash(path: Path, *_: int) -> str:
    return file_hash(path)


class FileRows:
    """Streams a table. Each of `columns` is also there under that spelling."""

    def __init__(self, path: Path, columns: Sequence[str] = ()) -> None:
        self._table = open_table(path, {name: [name] for name in columns})

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[RawRow]:
        found = self._table.found.items()
        for _, values in self._table:
            yield values | {name: values[column] for name, column in found}
