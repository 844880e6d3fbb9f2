"""Where arrays live: one table from logical axes to a mesh of data, FSDP and tensor axes."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from fidicl_jax.errors import InputError
from fidicl_jax.model.config import T5Config

T = TypeVar("T")

AXES = DATA, FSDP, TENSOR = "data", "fsdp", "tensor"
# Axes that are not named here are whole on every device.
RULES: dict[str | None, str | tuple[str, ...]] = {
    "batch": (DATA, FSDP),  # rows, queries, and the decoder's nodes in training
    "embed": FSDP,
    "heads": TENSOR,
    "mlp": TENSOR,
    "vocab": TENSOR,
}


def grid(devices: int, fsdp: int = 1, tensor: int = 1) -> tuple[int, int, int]:
    """Returns the sizes of AXES. The data axis takes the devices that are left."""
    if min(fsdp, tensor) < 1 or devices % (fsdp * tensor):
        raise InputError(
            f"fsdp={fsdp} and tensor={tensor} do not fit {devices} device(s); "
            "their product must divide that count"
        )
    return devices // (fsdp * tensor), fsdp, tensor


def make_mesh(devices: Sequence[jax.Device] | None = None, fsdp: int = 1, tensor: int = 1) -> Mesh:
    devices = jax.devices() if devices is None else devices
    shape = grid(len(devices), fsdp, tensor)
    return Mesh(mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True), AXES)


def widest_fsdp(config: T5Config, devices: int) -> int:
    return math.gcd(config.d_model, devices)


def check_divides(config: T5Config, mesh: Mesh) -> None:
    for axis, sizes in (
        (FSDP, {"d_model": config.d_model}),
        (TENSOR, {name: getattr(config, name) for name in ("num_heads", "d_ff", "vocab_size")}),
    ):
        if uneven := [name for name, size in sizes.items() if size % mesh.shape[axis]]:
            common = math.gcd(mesh.size, *sizes.values())
            fitting = ", ".join(str(n) for n in range(1, common + 1) if common % n == 0)
            raise InputError(
                f"{axis}={mesh.shape[axis]} does not divide the model's {uneven[0]} of "
                f"{sizes[uneven[0]]}; on these devices {axis} can be {fitting}"
            )


def platform(mesh: Mesh | AbstractMesh) -> str:
    return mesh.devices.flat[0].platform if isinstance(mesh, Mesh) else jax.default_backend()


def batch_shards(mesh: Mesh | AbstractMesh) -> int:
    """Returns the number of parts that a batch axis is split into."""
    return mesh.shape.get(DATA, 1) * mesh.shape.get(FSDP, 1)


def along(mesh: Mesh, *axes: str | None) -> NamedSharding:
    """Returns the sharding of an array whose leading axes have these logical names."""
    return NamedSharding(mesh, PartitionSpec(*map(RULES.get, axes)))


def of_model(model: T, mesh: Mesh) -> T:
    """Returns the model with each parameter's sharding in place of its value."""
    return _map_params(lambda _, axes: along(mesh, *axes), model)


def constrain(x: Array, *axes: str | None) -> Array:
    """Pins a traced value to the mesh that it came from."""
    mesh: Any = jax.typeof(x).sharding.mesh
    return x if mesh.size <= 1 else jax.lax.with_sharding_constraint(x, along(mesh, *axes))


def gathered(module: T) -> T:
    """Joins the weights' FSDP shards. Left to itself, XLA may move activations instead."""

    def gather(value: Array, axes: Sequence[str]) -> Array:
        # One layer of a stack keeps the stack's names.
        return constrain(value, *(None if a == "embed" else a for a in axes[-value.ndim :]))

    return _map_params(gather, module)


def upload(value: np.ndarray, where: NamedSharding) -> Array:
    """Sends this host's slices of `value`, which all hosts have. `device_put` compares them."""
    return jax.make_array_from_callback(value.shape, where, value.__getitem__)


def download(value: Array) -> np.ndarray:
    """Returns the whole array. If it spans hosts, all of them must call this."""
    if isinstance(value, np.ndarray) or value.is_fully_addressable:
        return np.asarray(value)
    return multihost_utils.process_allgather(value, tiled=True)


def _map_params(change: Any, module: T) -> T:
    return jax.tree.map(
        lambda param: jax.tree.map(lambda value: change(value, param.axes), param),
        module,
        is_leaf=lambda node: isinstance(node, nnx.Param),
    )
