"""A fusion method's own parameters, in a file beside the T5's, which transformers ignores."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from fidicl_jax.io.versioned import check_version
from fidicl_jax.model.files import CheckpointFiles, reading

METHOD_FILE = "fidicl_method.safetensors"
FORMAT_VERSION = 1


def read_params(files: CheckpointFiles) -> dict[str, np.ndarray]:
    if (path := files.find(METHOD_FILE)) is None:
        return {}
    with reading(path), safe_open(path, "np") as file:
        check_version(int(file.metadata()["format_version"]), FORMAT_VERSION, path)
        return {name: file.get_tensor(name) for name in sorted(file.keys())}


def write_params(params: Mapping[str, np.ndarray], folder: Path) -> None:
    if params:
        arrays = {name: np.array(value, order="C") for name, value in params.items()}
        save_file(arrays, folder / METHOD_FILE, {"format_version": str(FORMAT_VERSION)})
