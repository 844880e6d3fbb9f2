"""Imports a model from Hugging Face's format, and exports a T5 again."""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike
from safetensors import SafetensorError
from safetensors.numpy import save_file

from fidicl_jax.errors import InputError, quote
from fidicl_jax.io import hosts
from fidicl_jax.io.identity import text_of
from fidicl_jax.io.paths import as_path, copy_file, is_remote, make_folder, remove, stamps
from fidicl_jax.model import runtime, sharding, weights
from fidicl_jax.model.causal import CausalLM
from fidicl_jax.model.causal_config import read_causal_config
from fidicl_jax.model.causal_tokenizer import tokenizer_of
from fidicl_jax.model.config import CausalConfig
from fidicl_jax.model.files import CONFIG, is_causal, locate
from fidicl_jax.model.hf_config import read_config, write_config
from fidicl_jax.model.method_file import METHOD_FILE, read_params, write_params
from fidicl_jax.model.record import RECORD, Record
from fidicl_jax.model.t5 import T5
from fidicl_jax.model.tensors import SAFETENSORS, list_tensors
from fidicl_jax.model.tokenizer import SPIECE, TOKENIZER_CONFIG, TOKENIZER_JSON, Tokenizer

_EXPORTED = {CONFIG, METHOD_FILE, RECORD, SAFETENSORS, SPIECE, TOKENIZER_CONFIG, TOKENIZER_JSON}


@dataclass(frozen=True)
class Checkpoint:
    """A loaded model with all that goes with it.

    Attributes:
        name: its Hub name, URL or absolute folder.
        model: the T5 or decoder-only model, a Flax NNX module.
        tokenizer: has `encode(text)`, which adds no end token, and `decode(ids)`.
        record: the fusion method, layout and scoring rules that it was trained for.
        fingerprint: a hash of the weights, config and tokenizer as they were loaded.
        method_params: the parameters of its fusion method, experts or heads.
        attention: the encoder's attention kernel, if one was asked for. It is never saved.
        files: the local path of each file that it was loaded from.
    """

    name: str
    model: T5
    tokenizer: Tokenizer
    record: Record
    fingerprint: str
    method_params: Mapping[str, np.ndarray] = field(default_factory=dict)
    attention: str | None = None
    files: Mapping[str, Path] = field(default_factory=dict, repr=False)

    @property
    def is_causal(self) -> bool:
        """Whether the model is decoder-only."""
        return isinstance(self.model, CausalLM)


def load_checkpoint(
    name: str | Path,
    *,
    dtype: DTypeLike = jnp.float32,
    mesh: Mesh | None = None,
    cached: bool = False,
) -> Checkpoint:
    """Loads a T5 or mT5 in Hugging Face's format, or a GPT-2 or Llama for inference.

    Args:
        name: a Hub name, a folder or a URL.
        dtype: float32 or bfloat16, for the matrices.
        mesh: the devices to shard it over. Without one, each device gets a copy, unless that
            would fill over half of its memory.
        cached: do not ask the Hub whether it has a later commit than the cache.

    Raises:
        InputError: the model cannot be found, is of another kind, or is damaged.
    """
    if jnp.dtype(dtype) not in (jnp.float32, jnp.bfloat16):
        why = "T5 overflows in float16; " if jnp.dtype(dtype) == jnp.float16 else ""
        raise InputError(f"{why}use float32 or bfloat16, not {jnp.dtype(dtype)}")
    # The small files come first, so that a wrong model is refused before its weights download.
    files = locate(name, cached=cached)
    config, tying_certain = (
        (read_causal_config(files), True) if is_causal(files) else read_config(files)
    )
    tokenizer, record = tokenizer_of(files), Record.from_files(files)
    if tokenizer.size > config.vocab_size:
        raise InputError(
            f"{files.name}: the tokenizer needs {tokenizer.size} embedding rows, "
            f"but the model has {config.vocab_size}"
        )
    if isinstance(config, CausalConfig):
        model: Any = nnx.eval_shape(lambda: CausalLM(config))
        tensors = {
            re.sub(r"^(transformer|model)\.", "", k): t for k, t in list_tensors(files).items()
        }
        slots = list(model.slots())
        weights.check_tensors(files.name, slots, tensors, allow_surplus=True)
    else:
        model, tensors = weights.match(files.name, config, tying_certain, list_tensors(files))
        slots = list(weights.slots(model))
    mesh = mesh or runtime.mesh_for(model, dtype)
    sharding.check_divides(model.config, mesh)
    sample = weights.fill(slots, tensors, dtype, mesh)
    digest = hashlib.sha256(f"{text_of(model.config)}{tokenizer.fingerprint}".encode() + sample)
    own = read_params(files) if record.fusion or record.system else {}
    for value in own.values():
        digest.update(value.tobytes())
    fingerprint = digest.hexdigest()[:16]
    return Checkpoint(files.name, model, tokenizer, record, fingerprint, own, files=files.found)


def load_tokenizer(name: str | Path) -> Tokenizer:
    """Loads a checkpoint's tokenizer, without fetching its weights."""
    return tokenizer_of(locate(name))


def load_width(name: str | Path) -> int:
    """Returns the width of a T5's states, without fetching its weights."""
    return read_config(locate(name, cached=True))[0].d_model


def export_checkpoint(checkpoint: Checkpoint, folder: str | Path) -> None:
    """Writes a checkpoint in float32, as a folder that transformers and `load_checkpoint` load.

    Args:
        checkpoint: what to write. With several hosts, each of them must make this call.
        folder: a path or a URL, which may be new, empty or an earlier export.

    Raises:
        InputError: the folder holds other files, or cannot be written.
    """
    if checkpoint.is_causal:
        raise InputError(
            f"{checkpoint.name} is a decoder-only model, and only a T5 can be exported"
        )
    tensors = weights.unstack(checkpoint.model)  # every process takes part in gathering them
    hosts.from_first(lambda: _write(checkpoint, tensors, as_path(folder)))


def _write(checkpoint: Checkpoint, tensors: dict[str, np.ndarray], folder: Path) -> None:
    remote = is_remote(folder)
    try:
        if remote:
            present = set(stamps(folder))
        else:
            present = {path.name for path in folder.iterdir()} if folder.exists() else set()
        if others := present - _EXPORTED if RECORD in present else present:
            raise InputError(f"exporting to {folder} would delete {quote(min(others))}")
        size = sum(tensor.nbytes for tensor in tensors.values())
        with _uploading(folder, size) if remote else _replacing(folder.resolve()) as new:
            save_file(tensors, new / SAFETENSORS, {"format": "pt"})
            write_config(checkpoint.model.config, new)
            checkpoint.tokenizer.save(new)
            checkpoint.record.save(new)
            write_params(checkpoint.method_params, new)
            # safetensors makes its files readable by the owner alone.
            for file in new.glob("*.safetensors"):
                shutil.copymode(new / CONFIG, file)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot export to {folder}: {error}") from error


@contextmanager
def _uploading(folder: Path, size: int) -> Iterator[Path]:
    """An empty local folder, whose files are uploaded if the block completes.

    A bucket cannot swap folders. Nothing loads without the config, so it is absent until the
    end. The record goes first, since it lets the next export write over an interrupted one.
    """
    with tempfile.TemporaryDirectory(prefix="fidicl-", dir=_room_for(size)) as scratch:
        yield Path(scratch)
        make_folder(folder)
        remove(folder / CONFIG)
        remove(folder / METHOD_FILE)
        written = {path.name for path in Path(scratch).iterdir()}
        for name in (RECORD, *sorted(written - {RECORD, CONFIG}), CONFIG):
            copy_file(Path(scratch, name), folder / name)


def _room_for(size: int) -> str:
    """Returns a scratch folder for `size` bytes. XXL fits a TPU VM's memory but not its disk."""
    places = tempfile.gettempdir(), "/dev/shm"
    for place in places:
        if Path(place).is_dir() and shutil.disk_usage(place).free > 1.05 * size:
            return place
    raise OSError(f"neither {' nor '.join(places)} has {size / 1e9:,.1f} GB free; set TMPDIR")


@contextmanager
def _replacing(folder: Path) -> Iterator[Path]:
    """An empty folder, which takes the place of `folder` only if the block completes."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        yield new
        try:
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
