"""Reads `pytorch_model.bin` without torch, and without running code from it.

The file is a pickle of views into storages, whose bytes lie elsewhere in the file: as members of
an uncompressed zip archive or, before torch 1.6, one after another behind the pickle.
"""

import math
import operator
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from fidicl_jax.errors import InputError, quote

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_TYPES = {"FloatStorage": np.float32, "BFloat16Storage": ml_dtypes.bfloat16, "HalfStorage": np.half}
# Where each storage's bytes start in the file, and how many there are.
Extents = dict[str, tuple[int, int]]


class StoredTensor(NamedTuple):
    """A tensor on disk. Its memory is given back when the array that `read` returns is dropped."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype


class _View(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """Builds descriptions of tensors, and nothing else."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self.path = path
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on whatever it is given, so it gets nothing that is shared
        # and mutable.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _View(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch", _ if name in _TYPES:
                return name
        found = quote(f"{module}.{name}")
        raise InputError(
            f"{self.path} holds {found}; only float32, bfloat16 and float16 tensors are read"
        )

    def persistent_load(self, saved: Any) -> _Storage:
        _, kind, key, _device, _count, *part_of_another = saved
        if any(part_of_another):
            raise ValueError("a storage is a view of another")
        return self.storages.setdefault(key, _Storage(key, np.dtype(_TYPES[kind])))


def read_torch_file(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        views, extents = (_read_zip if is_zip else _read_legacy)(file, path)
    if any(start + length > path.stat().st_size for start, length in extents.values()):
        raise ValueError("it is cut short")
    if not isinstance(views, dict) or not all(
        isinstance(name, str) and isinstance(view, _View) for name, view in views.items()
    ):
        raise InputError(f"{path} is not a plain table of named tensors")
    return {name: _stored(path, view, *extents[view.storage.key]) for name, view in views.items()}


def _read_zip(file: IO[bytes], path: Path) -> tuple[Any, Extents]:
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
            raise ValueError("it is compressed, which torch.save never does")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("it is big-endian")
        with archive.open(members["data.pkl"]) as pickled:
            unpickler = _Unpickler(pickled, path)
            views = unpickler.load()
    extents = {}
    for key in unpickler.storages:
        member = members[f"data/{key}"]
        # The data follows a local header, whose padding the archive's directory does not record.
        file.seek(member.header_offset)
        name_and_padding = struct.unpack("<26xHH", file.read(30))
        extents[key] = (file.tell() + sum(name_and_padding), member.file_size)
    return views, extents


def _read_legacy(file: IO[bytes], path: Path) -> tuple[Any, Extents]:
    magic, _protocol, system = (_Unpickler(file, path).load() for _ in range(3))
    if magic != _LEGACY_MAGIC or not system["little_endian"]:
        raise ValueError("it is not a little-endian PyTorch file")
    unpickler = _Unpickler(file, path)
    views, extents = unpickler.load(), {}
    for key in _Unpickler(file, path).load():
        (count,) = struct.unpack("<Q", file.read(8))
        extents[key] = (file.tell(), count * unpickler.storages[key].dtype.itemsize)
        file.seek(sum(extents[key]))
    return views, extents


def _stored(path: Path, view: _View, start: int, length: int) -> StoredTensor:
    dtype, offset = view.storage.dtype, operator.index(view.offset)
    shape, strides = (tuple(map(operator.index, sizes)) for sizes in (view.shape, view.strides))
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    # Counting the elements too stops a zero stride from making a small file fill the memory.
    needed = max(last + 1, math.prod(shape)) * dtype.itemsize
    if min((offset, *shape, *strides)) < 0 or needed > length:
        raise ValueError("a tensor reaches outside its storage")

    def read() -> np.ndarray:
        storage = np.memmap(path, mode="r", offset=start, shape=length)
        in_bytes = [stride * dtype.itemsize for stride in strides]
        return np.ndarray(shape, dtype, storage, offset * dtype.itemsize, in_bytes)

    return StoredTensor(shape, read)
