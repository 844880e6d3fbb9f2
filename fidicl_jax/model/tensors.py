"""Lists the tensors in a checkpoint's weight files, to be read one at a time."""

from functools import partial
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, bfloat16)
import numpy as np
from safetensors import safe_open

from fidicl_jax.errors import InputError, quote
from fidicl_jax.model.files import CheckpointFiles, read_json, reading
from fidicl_jax.model.torch_file import StoredTensor, read_torch_file

SAFETENSORS, PICKLED, _INDEX = "model.safetensors", "pytorch_model.bin", ".index.json"


def list_tensors(files: CheckpointFiles) -> dict[str, StoredTensor]:
    found = files.find(SAFETENSORS, SAFETENSORS + _INDEX, PICKLED, PICKLED + _INDEX)
    if found is None:
        raise files.lacks_model(f"weights file ({SAFETENSORS} or {PICKLED})")
    read = _read_safetensors if found.name.startswith(SAFETENSORS) else read_torch_file
    tensors: dict[str, StoredTensor] = {}
    for path in _shards(files, found) if found.name.endswith(_INDEX) else [found]:
        with reading(path):
            shard = read(path)
        if twice := shard.keys() & tensors.keys():
            raise InputError(f"{files.name} holds tensor {quote(min(twice), 100)} in two shards")
        tensors |= shard
    return tensors


def _shards(files: CheckpointFiles, index: Path) -> list[Path]:
    paths = []
    with reading(index):
        for name in sorted(set(read_json(index)["weight_map"].values())):
            # By name only: in the Hub's cache every file is a link to somewhere else.
            if Path(name).name != name:
                raise InputError(f"{index} names a shard outside its folder: {quote(name)}")
            if (path := files.find(name)) is None:
                raise files.lacks(f"shard {quote(name)}")
            paths.append(path)
    return paths


def _read_safetensors(path: Path) -> dict[str, StoredTensor]:
    tensors = {}
    with safe_open(path, "numpy") as file:
        for name in file.keys():  # noqa: SIM118  (not iterable)
            # BERT's positions and GPT-2's causal masks are constants, and need not be floats.
            if name.endswith((".position_ids", ".attn.bias", ".attn.masked_bias")):
                continue
            header = file.get_slice(name)
            if header.get_dtype() not in ("F32", "BF16", "F16"):
                raise InputError(
                    f"{path} holds {quote(name, 100)} as {header.get_dtype()}; "
                    "only float32, bfloat16 and float16 tensors are read"
                )
            tensors[name] = StoredTensor(tuple(header.get_shape()), partial(_read_one, path, name))
    return tensors


def _read_one(path: Path, name: str) -> np.ndarray:
    # A file kept open would keep every page read so far in memory: a second copy of the model.
    with reading(path), safe_open(path, "numpy") as file:
        return file.get_tensor(name)
