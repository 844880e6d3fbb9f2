"""Accelerators by name, for planning and launching. Figures are the makers' own, for one chip."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from fidicl_jax.errors import unknown

_GIB = 1 << 30


class Chip(NamedTuple):
    platform: str
    memory: float  # bytes that JAX may use; on a GPU it takes three quarters by default
    flops: float  # dense bfloat16, a second
    memory_rate: float  # bytes a second
    link_rate: float  # bytes a second that it can send to other chips, over all its links
    counts: tuple[int, ...]
    runtime: str = ""  # Cloud TPU's image
    per_chip: int = 1  # v4 and v5p slices are named by their cores
    dimensions: int = 2


_PODS, _PLANES = tuple(2**n for n in range(2, 12)), (1, 4, 8, 16, 32, 64, 128, 256)
_HOSTS = (1, 2, 4, 8, 16, 32, 64)
CHIPS = {
    "v4": Chip("tpu", 30.75 * _GIB, 275e12, 1200e9, 300e9, _PODS, "tpu-ubuntu2204-base", 2, 3),
    "v5p": Chip("tpu", 95 * _GIB, 459e12, 2765e9, 600e9, _PODS, "v2-alpha-tpuv5", 2, 3),
    "v5litepod": Chip("tpu", 15.75 * _GIB, 197e12, 819e9, 200e9, _PLANES, "v2-alpha-tpuv5-lite"),
    "v6e": Chip("tpu", 31.25 * _GIB, 918e12, 1600e9, 400e9, _PLANES, "v2-alpha-tpuv6e"),
    "a100-40gb": Chip("gpu", 0.75 * 40 * _GIB, 312e12, 1555e9, 300e9, _HOSTS),
    "a100": Chip("gpu", 0.75 * 80 * _GIB, 312e12, 2039e9, 300e9, _HOSTS),
    "h100": Chip("gpu", 0.75 * 80 * _GIB, 989e12, 3350e9, 450e9, _HOSTS),
    "h200": Chip("gpu", 0.75 * 140 * _GIB, 989e12, 4800e9, 450e9, _HOSTS),
}


@dataclass(frozen=True)
class Accelerator:
    name: str
    chip: Chip
    devices: int

    @property
    def platform(self) -> str:
        return self.chip.platform

    @property
    def runtime(self) -> str:
        return self.chip.runtime

    @property
    def hosts(self) -> int:
        if self.chip.dimensions == 2 and self.devices <= 8:
            return 1
        return self.devices // (4 if self.platform == "tpu" else 8)

    @property
    def topology(self) -> str:
        """The usual shape of this TPU slice, such as `v5e:4x8`."""
        doublings, count = self.devices.bit_length() - 1, self.chip.dimensions
        sides = [2 ** ((doublings + n) // count) for n in range(count)]
        family = re.sub(r"-\d+$", "", self.name).replace("v5litepod", "v5e")
        return f"{family}:{'x'.join(map(str, [2, 2, 1] if sides == [1, 2, 2] else sides))}"


ACCELERATORS = {
    name: Accelerator(name, chip, count)
    for family, chip in CHIPS.items()
    for count in chip.counts
    for name in [f"{family}-{count * chip.per_chip}"]
}


def find(name: str) -> Accelerator:
    name = re.sub("^v5e-", "v5litepod-", name)  # the same chip, as Cloud TPU spells it
    if name not in ACCELERATORS:
        raise unknown("accelerator", name, ACCELERATORS)
    return ACCELERATORS[name]
