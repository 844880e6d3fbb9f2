"""Data sets on the Hugging Face Hub: their commits, their files, and why a request failed."""

import errno
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote as quote_url

import datasets
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, http_backoff

from fidicl_jax.data.provenance import read_pin, write_pin
from fidicl_jax.errors import InputError, quote
from fidicl_jax.io.atomic import replacing
from fidicl_jax.io.identity import key_of
from fidicl_jax.io.paths import cache_dir
from fidicl_jax.tasks.rows import Absent

# `datasets` keeps a download and its rows as Arrow, and the store then keeps their tokens.
_DISK_PER_DOWNLOAD = 4
_REFUSALS = (hub_errors.RepositoryNotFoundError, hub_errors.DisabledRepoError)
# By name, since the HTTP clients under the Hub's client and fsspec change between releases.
_NO_ANSWER = {"TransportError", "ClientConnectionError", "ClientPayloadError", "XetDownloadError"}
_NOT_FOUND = re.compile(r"Unable to find 'hf://datasets/([^@']+)@(\w+)/([^']+)'")
_URL_NOT_FOUND = re.compile(r"Unable to find '(https?://[^']+)'")
_GONE = (404, 410)
_CUT_SHORT = re.compile("Couldn't find cache for|Consistency check failed|CAS service error")


class Unreachable(InputError):
    """A request failed for a reason that may pass, so it says nothing about the data set."""


class Cost(NamedTuple):
    """The bytes that a build downloads, and that it writes to caches and to the store."""

    download: int = 0
    cache: int = 0
    store: int = 0


@dataclass
class Pins:
    """The commit at which each data set is read. It is asked for once, and kept under `root`."""

    root: Path | None = None
    revisions: Mapping[str, str] = field(default_factory=dict)  # the user's, by data set
    refresh: bool = False
    known: dict[str, str] = field(default_factory=dict)  # by `HubSet.pin`

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes this thread read Hub data sets at these commits, within the block."""
        token = _pins.set(self)
        try:
            yield
        finally:
            _pins.reset(token)


_pins = ContextVar("pins", default=Pins())  # noqa: B039  (outside a build, one for the process)


class HubSet(NamedTuple):
    """A Hub data set, which is read at the commit that the `Pins` in use give it."""

    repo: str
    config: str | None = None
    default_revision: str = "main"

    @property
    def revision(self) -> str:
        return _pins.get().revisions.get(self.repo, self.default_revision)

    @property
    def pin(self) -> str:
        return f"{self.repo}@{self.revision}"

    def commit(self) -> str:
        pins = _pins.get()
        if self.pin not in pins.known:
            commit = read_pin(pins.root, self.pin) if pins.root and not pins.refresh else None
            if commit is None:
                commit = _describe(self.repo, self.revision)
                if pins.root:
                    write_pin(pins.root, self.pin, commit)
                    logging.getLogger(__name__).info(f"{self.pin} is pinned at {commit}.")
            pins.known[self.pin] = commit
        return pins.known[self.pin]

    def version(self) -> str:
        return f"{self.repo}@{self.commit()} {self.config}"

    def files(self) -> dict[str, int]:
        """Returns the size of each file of the repository."""
        if not (path := _listing(self.repo, self.commit())).exists():
            _describe(self.repo, self.commit())
        return _read_listing(path)

    def cost(self) -> Cost:
        """Estimates `load`, which fetches every split. A config's files often have a folder."""
        files = self.files()
        own = [size for name, size in files.items() if name.startswith(f"{self.config}/")]
        size = sum(own or files.values())
        return Cost(size, (_DISK_PER_DOWNLOAD - 1) * size, size)

    def load(self, **options: Any) -> Any:
        """Loads it through `datasets`. A failure raises `Absent` or `Unreachable`."""
        commit = self.commit()
        # When a request fails, `datasets` serves whichever revision it has in its cache.
        folder = Path(datasets.config.HF_DATASETS_CACHE, "commits", commit)
        options = {"cache_dir": str(folder), **options, "revision": commit}
        self.files()  # against which `asking` checks a claim that a file is missing
        with asking(self.repo, folder):
            return datasets.load_dataset(self.repo, self.config, **options)

    def rows(self, split: str) -> datasets.Dataset:
        splits = _loaded(self, self.commit())
        if re.fullmatch(r"\w+", split) and split in splits:
            return splits[split]
        return self.load(split=split)  # a slice, such as train[:10%]


@lru_cache(maxsize=4)  # each split asks, and each call of `datasets` parses the card again
def _loaded(data: HubSet, _commit: str) -> datasets.DatasetDict:
    return data.load()


def folder_of(repo: str, commit: str) -> Path:
    """Returns the cache folder for what has been fetched of a commit."""
    return cache_dir() / "hub" / key_of(repo, commit)


def get(url: str, headers: Mapping[str, str] = {}, **options: Any) -> Any:
    """Sends a GET with the user's token, and the Hub client's retries and rate-limit waits."""
    response = http_backoff(
        "GET",
        url,
        headers=build_hf_headers() | dict(headers),
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        **options,
    )
    hf_raise_for_status(response)
    return response


def _describe(repo: str, revision: str) -> str:
    """Returns the commit, and caches its files' sizes. `HfApi.dataset_info` would not retry."""
    url = f"{constants.ENDPOINT}/api/datasets/{repo}/revision/{quote_url(revision, safe='')}"
    with asking(repo, cache_dir(), otherwise=Unreachable):
        try:
            facts = get(url, params={"blobs": True}).json()
        except hub_errors.RevisionNotFoundError:
            lack = f"the Hub has no revision {quote(revision)} of {repo}"
            if repo in _pins.get().revisions:
                raise InputError(lack) from None
            raise Absent(repo, f"{lack}; name another with --revision, or --refresh") from None
        commit = facts["sha"]
        sizes = {file["rfilename"]: file["size"] for file in facts["siblings"]}
    path = _listing(repo, commit)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(sizes))
    return commit


def _listing(repo: str, commit: str) -> Path:
    return folder_of(repo, commit) / "files.json"


@lru_cache(maxsize=4)
def _read_listing(path: Path) -> dict[str, int]:
    return json.loads(path.read_bytes())


@contextmanager
def asking(name: str, folder: str | Path, otherwise: type[InputError] = Absent) -> Iterator[None]:
    """Turns the block's errors into `Absent`, `Unreachable`, or a fault of writing to `folder`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the Hub, its client and each file format have their own
        raise_if_passing(error, name, folder)
        if any(isinstance(cause, _REFUSALS) for cause in _chain(error)):
            why = "the Hub has no such data set, or it is gated or private and needs HF_TOKEN"
        elif "scripts are no longer supported" in str(error):
            why = "the Hub has it as a script, which `datasets` cannot run"
        elif otherwise is Absent:
            why = f"the Hub did not give it ({_brief(error)})"
        else:
            raise otherwise(f"cannot read {name} from the Hub: {_brief(error)}") from error
        raise Absent(name, f"{why}; a mirror (--data-dir) can supply it") from None


def raise_if_passing(error: BaseException, name: str, folder: str | Path) -> None:
    """Raises a failed request or a fault of this machine behind `error`, however it is wrapped."""
    for cause in _chain(error):
        full = getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if full or re.search("Not enough disk space|No space left on device", str(cause)):
            code = getattr(cause, "errno", None) or errno.ENOSPC
            raise OSError(code, os.strerror(code), getattr(cause, "filename", None) or str(folder))
    for cause in reversed(_chain(error)):  # the first cause says most
        if why := _failure(cause):
            raise Unreachable(
                f"cannot fetch {name}: {why}. What is built is kept, so run it again later"
            ) from error
    for cause in reversed(_chain(error)):
        local = isinstance(cause, OSError) and cause.errno not in (None, errno.ENOENT)
        if local or isinstance(cause, MemoryError):
            raise cause


def _failure(error: BaseException) -> str | None:
    """Returns why a request failed, if `error` is a failure that may pass."""
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None) or getattr(error, "status", None)
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if isinstance(status, int):
        # The Hub says 401 for a missing data set too, and only its client can tell the two apart.
        refused = isinstance(error, hub_errors.HfHubHTTPError) and not isinstance(error, _REFUSALS)
        refused |= "ClientResponseError" in kinds  # from a plain URL
        if status in (408, 429) or status >= 500 or (refused and status not in _GONE):
            return f"the server answered {status} {getattr(response, 'reason_phrase', '')}".strip()
        return None
    # The Hub's file system says that a file does not exist if the request for it fails.
    if (found := _NOT_FOUND.search(str(error))) and (path := _listing(*found.group(1, 2))).exists():
        listed = found[3] in _read_listing(path)
        return f"the request for {found[3]} failed, though the Hub lists it" if listed else None
    if found := _URL_NOT_FOUND.search(str(error)):  # and so does fsspec's, for plain URLs
        return _ask_again(found[1])
    if isinstance(error, TimeoutError) or "TimeoutException" in kinds:
        return "the request timed out"
    lost = isinstance(error, ConnectionError | hub_errors.LocalEntryNotFoundError)
    return _brief(error) if lost or kinds & _NO_ANSWER or _CUT_SHORT.search(str(error)) else None


def _ask_again(url: str) -> str | None:
    """Returns why `url` failed, or None if it is gone. Its host gets no Hub token."""
    seconds = constants.HF_HUB_DOWNLOAD_TIMEOUT
    try:
        with get_session().stream("GET", url, follow_redirects=True, timeout=seconds) as response:
            status = response.status_code
    except Exception as error:  # whatever it is, the server has not said that the file is gone
        return f"{url} gave no answer ({_brief(error)})"
    if status < 400:
        return f"the request for {url} failed, though the file is there"
    return None if status in _GONE else f"{url} answered {status} {response.reason_phrase}".strip()


def _chain(error: BaseException) -> list[BaseException]:
    """Returns the error and all its causes, with those that `raise ... from None` hides."""
    found = [error]
    for cause in found:
        found += [
            link for link in (cause.__cause__, cause.__context__) if link and link not in found
        ]
    return found


def _brief(error: BaseException) -> str:
    if isinstance(error, datasets.exceptions.DatasetGenerationError):
        error = error.__cause__ or error
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
