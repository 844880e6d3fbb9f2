"""A checkpoint's files, from a folder, a bucket or the Hugging Face Hub."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from filelock import FileLock
from huggingface_hub import errors as hub_errors

from fidicl_jax.errors import InputError, quote
from fidicl_jax.io.atomic import replacing
from fidicl_jax.io.paths import as_path, cache_dir, copy_file, is_remote, stamps
from fidicl_jax.model.config import CAUSAL_TYPES

CONFIG = "config.json"
_WEIGHTS = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class CheckpointFiles:
    """Finds a checkpoint's files by name, and downloads each when it is first asked for."""

    name: str
    folder: Path
    on_hub: bool = False
    found: dict[str, Path] = field(default_factory=dict, compare=False)  # all that `find` gave

    def find(self, *choices: str) -> Path | None:
        """Returns the first of these files that the checkpoint has. No other is downloaded."""
        for file in choices:
            if path := self._fetch(file):
                self.found[file] = path
                return path
        return None

    def _fetch(self, file: str) -> Path | None:
        path = self.folder / file
        if self.on_hub and not path.is_file():
            self._download(file)
        return path if path.is_file() else None

    def lacks(self, what: str) -> InputError:
        why = ", or it is not cached and the Hub cannot be reached" if self.on_hub else ""
        return InputError(f"{self.name} has no {what}{why}")

    def lacks_model(self, what: str) -> InputError:
        """Returns `lacks`, with advice if the folder has weights under a trainer's own name."""
        local = not (self.on_hub or is_remote(self.folder))
        for path in sorted(self.folder.glob("model*"), reverse=True) if local else ():
            if path.suffix in _WEIGHTS and path.name != "model.safetensors":
                return InputError(f"{self.lacks(what)}; to use {path.name}, {_renaming(path)}")
        return self.lacks(what)

    def _download(self, file: str) -> None:
        # A snapshot's folder is named after its commit, so all files come from the same one.
        revision = self.folder.name
        # The cache also remembers which files a commit lacks.
        if hub.try_to_load_from_cache(self.name, file, revision=revision) is not None:
            return
        try:
            hub.hf_hub_download(self.name, file, revision=revision)
        except hub_errors.EntryNotFoundError:
            return
        except Exception as error:  # The HTTP client's errors share no base with the disk's.
            what = f"{file} of {self.name} to {self.folder}"
            raise InputError(f"cannot download {what}: {_brief(error)}") from error


@dataclass(frozen=True)
class _BucketFiles(CheckpointFiles):
    """Files as one listing showed them, so that two exports never mix."""

    listed: dict[str, str] = field(default_factory=dict)

    def _fetch(self, file: str) -> Path | None:
        if file not in self.listed:
            return None
        source, stamp = self.folder / file, self.listed[file]
        if not stamp:
            raise InputError(f"cannot tell when {source} was written; copy the model to a folder")
        path = cache_dir() / "models" / hashlib.sha256(f"{source} {stamp}".encode()).hexdigest()
        path /= file
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(".lock")):  # a host's processes share one download
            if not path.is_file():
                with replacing(path) as temporary:
                    copy_file(source, temporary)
                    if stamps(self.folder).get(file) != stamp:
                        raise InputError(f"{source} changed while it was read; try again")
        return path


def locate(name: str | Path, *, cached: bool = False) -> CheckpointFiles:
    """Finds a model at a URL, or in a folder if there is one of that name, or else on the Hub.

    With `cached`, the Hub is not asked whether it has a later commit than the cache.
    """
    if is_remote(name):
        folder = as_path(name)
        if CONFIG not in (listed := stamps(folder)):
            raise InputError(f"there is no model at {folder}: it has no {CONFIG}")
        return _BucketFiles(str(folder), folder, listed=listed)
    # Not `resolve`: a link's own name may be the one that the checkpoint is recognised by.
    path = Path(os.path.abspath(os.path.expanduser(as_path(name))))  # noqa: PTH100, PTH111
    if name == "":
        raise InputError("the model's name is empty")
    if path.is_dir():
        return CheckpointFiles(str(path), path)
    if path.exists():
        if path.suffix in _WEIGHTS and not path.name.startswith(("model.safet", "pytorch_model")):
            raise InputError(f"{name} is a file; {_renaming(path)}, and name the model's folder")
        raise InputError(f"{name} is a file; name the model's folder")
    inside_a_folder = "/" in str(name) and path.parent.is_dir()
    if isinstance(name, Path) or inside_a_folder or not _HUB_NAME.fullmatch(name):
        raise InputError(f"there is no model folder {quote(str(name), 200)}")
    if cached and isinstance(config := hub.try_to_load_from_cache(name, CONFIG), str):
        return CheckpointFiles(name, Path(config).parent, on_hub=True)
    try:
        return CheckpointFiles(name, Path(hub.hf_hub_download(name, CONFIG)).parent, on_hub=True)
    except hub_errors.LocalEntryNotFoundError:
        why = "it is not cached, and the Hugging Face Hub cannot be reached or refuses it"
    except hub_errors.GatedRepoError:
        why = "it is gated on the Hugging Face Hub; ask for access and set HF_TOKEN"
    except (hub_errors.RepositoryNotFoundError, hub_errors.EntryNotFoundError):
        why = "the Hugging Face Hub has no such model (a private one needs HF_TOKEN)"
    except Exception as error:
        why = f"the download failed: {_brief(error)}"
    raise InputError(f"model {quote(name, 200)} is not a folder; {why}")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blames the file for any failure, since a damaged one can make a parser raise anything."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{path} is damaged or unreadable: {_brief(error)}") from error


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("not a JSON object")
        return content


def is_causal(files: CheckpointFiles) -> bool:
    """Whether they are those of a decoder-only model of a supported family."""
    path = files.find(CONFIG)
    return path is not None and read_json(path).get("model_type") in CAUSAL_TYPES


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _renaming(weights: Path) -> str:
    name = "model.safetensors" if weights.suffix == ".safetensors" else "pytorch_model.bin"
    return f"rename it {name}, put it beside its starting model's {CONFIG} and spiece.model"


def _brief(error: Exception) -> str:
    text = f"no {error}" if isinstance(error, KeyError) else str(error).strip()
    return text.partition("\n")[0][:120] or type(error).__name__
