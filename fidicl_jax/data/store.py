"""The token store: tasks as immutable token files, readable with no seqio.

    <store>/<tokenizer>/tokens/<key>.arrow   one split; the key hashes its source and template
                        tokens/<key>.json    its receipt, written after it
                        tasks/<task>.json    the task's current receipts
                        manifests/<name>.json   a mixture's (or one task's) rates, written last
                        sources/<name>.json     what it was built from; see `provenance.py`

Every file appears whole by a rename, and two builds write the same bytes, so there are no locks.
"""

import hashlib
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote as quote_url
from urllib.parse import unquote

from fidicl_jax.data.examples import Example
from fidicl_jax.data.token_file import TokenFile, write_examples
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.io.atomic import replacing
from fidicl_jax.io.identity import key_of
from fidicl_jax.io.paths import cache_dir
from fidicl_jax.io.versioned import read_versioned, write_versioned
from fidicl_jax.model.tokenizer import Tokenizer

FORMAT_VERSION = 1
ANY_SEED = "any"
_CLOCK_TICK = 2  # seconds: on some file systems, two writes this close leave the same times
# Rows of the `support` split, by shot count and then by seed (or ANY_SEED, for a single set).
SupportSets = dict[str, dict[str, list[int]]]


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_stamp(path: Path) -> str | None:
    """Returns text that changes with any write, even one that restores the modification time."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


@dataclass(frozen=True)
class Receipt:
    """The name, hash and row counts of one token file."""

    key: str
    sha256: str
    rows: int
    skipped: int
    source_rows: int  # before the cap


@dataclass(frozen=True)
class StoredTask:
    """A task as it was last built, with the receipt of each split."""

    name: str
    dataset: str
    template: str
    splits: dict[str, Receipt]
    support_sets: SupportSets | None = None
    symbols: bool = False
    metrics: Sequence[str] = ()  # by the names that `metrics.find` takes

    @property
    def few_shot_split(self) -> str:
        """The split to draw samples from. A held-out task has only its published shots."""
        return "support" if "support" in self.splits and "train" not in self.splits else "train"


@dataclass(frozen=True)
class Manifest:
    """A mixture's tasks with their rates, and the data sets that it was built without."""

    rates: dict[str, float]  # by task
    absent: dict[str, str] = field(default_factory=dict)  # data set -> how to get it


@dataclass(frozen=True)
class Provenance:
    """What a task or a mixture was built from. `provenance.py` checks it."""

    mark: str | None = None  # of the code, the mirror and the settings; None if it cannot be told
    content: str | None = None  # of the records that the build left
    files: dict[str, str | None] = field(default_factory=dict)  # the user's, with their stamps
    commits: dict[str, str] = field(default_factory=dict)  # by data set and revision
    inherited: bool = False  # from version 0.1.0, which recorded no commit


R = TypeVar("R", Receipt, StoredTask, Manifest, Provenance)
_FOLDERS = {Receipt: "tokens", StoredTask: "tasks", Manifest: "manifests", Provenance: "sources"}


class Selection(NamedTuple):
    """A mixture's tasks and rates, and how to get each data set that it lacks."""

    tasks: list[StoredTask]
    rates: list[float]
    absent: dict[str, str]

    def summary(self) -> str:
        """Returns the counts of tasks, stored rows and skipped rows, in words."""
        receipts = [receipt for task in self.tasks for receipt in task.splits.values()]
        rows, skipped = sum(r.rows for r in receipts), sum(r.skipped for r in receipts)
        return f"{len(self.tasks):,} tasks, {rows:,} rows, {skipped:,} skipped"


class Store:
    """The part of a store that one tokenizer made."""

    def __init__(self, root: Path, tokenizer: Tokenizer) -> None:
        self.root, self.tokenizer = root, tokenizer
        self.folder = root / tokenizer.fingerprint
        self._verified: set[Receipt] = set()
        # A build reads back its own records, though another may replace them on disk meanwhile.
        self._written: dict[Path, Any] = {}

    def select(self, name: str) -> Selection:
        """Returns a mixture or a task that was built here, or raises an `InputError`."""
        if not self.path("manifests", name).exists():
            if built := self.names():
                raise InputError(f"in the store {self.root}: {unknown('task', name, built)}")
            raise InputError(f"the store {self.root} has nothing built with this model's tokenizer")
        manifest = self._read(Manifest, name)
        tasks = [self._read(StoredTask, task) for task in manifest.rates]
        return Selection(tasks, list(manifest.rates.values()), manifest.absent)

    def names(self) -> list[str]:
        return sorted(unquote(path.stem) for path in self.folder.glob("manifests/*.json"))

    def open(self, task: StoredTask, split: str) -> TokenFile:
        """Maps a split's token file, once it has matched its hash."""
        if split not in task.splits:
            raise InputError(f"{task.name} has no {split} split")
        receipt = task.splits[split]
        if not self.is_whole(receipt):
            raise InputError(
                f"the store is damaged: {self.tokens(receipt.key)} ({task.name}, {split}) is "
                "missing or does not match its hash; build or copy it again"
            )
        return TokenFile(self.tokens(receipt.key))

    def is_whole(self, receipt: Receipt, *, rehash: bool = False) -> bool:
        """Whether a token file matches its hash. A match is cached until the file is written."""
        if receipt in self._verified:
            return True
        path = self.tokens(receipt.key)
        if (stamp := file_stamp(path)) is None:
            return False
        note = cache_dir() / "verified" / key_of(receipt.sha256, str(path.absolute()), stamp)
        if rehash or not note.exists():
            settled = time.time() - path.stat().st_ctime > _CLOCK_TICK
            whole = file_hash(path) == receipt.sha256
            with suppress(OSError):  # the cache may be read-only
                if whole and settled:
                    note.parent.mkdir(parents=True, exist_ok=True)
                    note.touch()
                else:
                    note.unlink()
            if not whole:
                return False
        self._verified.add(receipt)
        return True

    def tokens(self, key: str) -> Path:
        return self.path("tokens", key).with_suffix(".arrow")

    def receipt(self, key: str) -> Receipt | None:
        return self._find(Receipt, key)

    def task(self, name: str) -> StoredTask | None:
        return self._find(StoredTask, name)

    def provenance(self, name: str) -> Provenance | None:
        return self._find(Provenance, name)

    def has_more_than(self, name: str, tasks: Iterable[str]) -> bool:
        """Whether the stored mixture `name` has a task that is not among `tasks`."""
        manifest = self._find(Manifest, name)
        return bool(manifest and manifest.rates.keys() - set(tasks))

    def write_tokens(self, key: str, examples: Iterable[Example]) -> str:
        """Writes a token file and returns its hash. If `examples` raises, nothing is left."""
        self.tokens(key).parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.tokens(key)) as temporary:
            write_examples(temporary, examples, self.tokenizer.size)
            return file_hash(temporary)

    def write(self, name: str, record: R, *, to_disk: bool = True) -> None:
        """Saves a record. Without `to_disk`, only this object will see it."""
        path, fields = self.path(_FOLDERS[type(record)], name), asdict(record)
        if not fields.get("metrics"):
            fields.pop("metrics", None)  # which leaves the record as an older release reads it
        if not isinstance(record, Receipt):
            self._written[path] = record
        if to_disk:
            write_versioned(path, FORMAT_VERSION, {"checksum": key_of(fields), **fields})

    def path(self, kind: str, name: str) -> Path:
        return self.folder / kind / f"{quote_url(name, safe='')}.json"

    def _find(self, cls: type[R], name: str) -> R | None:
        try:
            return self._read(cls, name)
        except InputError:
            return None

    def _read(self, cls: type[R], name: str) -> R:
        path, remedy = self.path(_FOLDERS[cls], name), "build or copy the store again"
        if path in self._written:
            return self._written[path]
        fields = read_versioned(path, FORMAT_VERSION, remedy)
        if fields.pop("checksum", None) != key_of(fields):
            raise InputError(f"{path} is damaged; {remedy}")
        if cls is StoredTask:
            fields["splits"] = {name: Receipt(**split) for name, split in fields["splits"].items()}
            fields["metrics"] = tuple(fields.get("metrics", ()))
        return cls(**fields)
