"""The devices that a run asks for, and the mesh that it makes of them."""

import logging
import os
import platform
from dataclasses import dataclass

import jax
from jax.sharding import Mesh

from fidicl_jax.errors import InputError, unknown
from fidicl_jax.io.checked import Checked, Count
from fidicl_jax.io.program import PLATFORM
from fidicl_jax.model import kernels, runtime, sharding
from fidicl_jax.model.config import T5Config

log = logging.getLogger(__name__)

_REMEDIES = {
    "cpu": "set JAX_PLATFORMS=cpu",
    "gpu": "see nvidia-smi: the cuda extra needs driver 580 or newer, and cuda12 serves older ones",
    "tpu": "install the tpu extra, and end any other process that holds the TPU",
}


@dataclass(frozen=True, kw_only=True)
class Hardware(Checked):
    """The devices that a run asks for. None lets the machine and the model's size decide."""

    devices: Count | None = None  # of all the processes together
    fsdp: Count | None = None
    tensor: Count | None = None
    attention: str | None = None  # the encoder's
    platform: str | None = None  # to insist on; by default, the one that a launcher names

    def __post_init__(self) -> None:
        super().__post_init__()
        kernels.check_name(self.attention or kernels.PLAIN)
        if self.wanted not in (None, *_REMEDIES):
            raise unknown("platform", str(self.wanted), _REMEDIES)

    @property
    def wanted(self) -> str | None:
        return self.platform or os.environ.get(PLATFORM) or None

    def check_platform(self) -> None:
        """Raises if JAX fell back to the CPU, as it does when an accelerator cannot start."""
        try:
            found = jax.default_backend()
        except RuntimeError as error:
            raise InputError(f"JAX cannot start: {error}") from None
        if self.wanted and self.wanted != found:
            raise InputError(
                f"this run asks for a {self.wanted.upper()}, but JAX finds a {found.upper()}; "
                f"{_REMEDIES[self.wanted]}"
            )

    def announce(self) -> None:
        """Checks the devices, and logs what they are."""
        self.check()
        log.info("Running on %s.", describe())

    def check(self) -> None:
        self.check_platform()
        if self.devices is not None and self.devices != jax.device_count():
            raise InputError(
                f"Hardware.devices is {self.devices}, but JAX finds {jax.device_count()} "
                f"{jax.default_backend()} device(s) in {jax.process_count()} process(es); check "
                "the cuda or tpu extra and --coordinator, or use another hardware file"
            )

    def for_inference(self) -> Mesh | None:
        """Returns the mesh that was asked for, or None to let the model's size decide."""
        self.check()
        if self.fsdp is None and self.tensor is None:
            return None
        return sharding.make_mesh(None, self.fsdp or 1, self.tensor or 1)

    def for_training(self, model: T5Config) -> Mesh:
        self.check()
        mesh = sharding.make_mesh(None, *self.grid(model, jax.device_count())[1:])
        sharding.check_divides(model, mesh)
        return mesh

    def grid(self, model: T5Config, devices: int) -> tuple[int, int, int]:
        """Returns the training mesh's sizes: data, FSDP and tensor. FSDP is the default."""
        _, _, tensor = sharding.grid(devices, tensor=self.tensor or 1)
        fsdp = self.fsdp or sharding.widest_fsdp(model, devices // tensor)
        return sharding.grid(devices, fsdp, tensor)


def describe() -> str:
    """Returns the number and kind of the devices, in words."""
    kind = f"{jax.device_count()} x {jax.local_devices()[0].device_kind}"
    if jax.default_backend() == "cpu":
        kind += f" ({platform.machine()}, {runtime.cores()} cores)"
    return kind + (f" in {jax.process_count()} processes" if jax.process_count() > 1 else "")
