"""A mixture's settings. The defaults are those of the first stage."""

import math
from dataclasses import dataclass

from fidicl_jax.errors import InputError, check_range, unknown

ROUTERS = PER_LAYER, _ = "per-layer", "shared"
LEARNT = STRAIGHT_THROUGH, GUMBEL, SOFTMAX = "straight-through", "gumbel", "softmax"
BASELINES = EQUAL, RANDOM_EXAMPLE, RANDOM_TASK = "equal", "random-example", "random-task"
VECTORS = RANDOM, TEXT, FISHER = "random", "text", "fisher"


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int = 3
    noise: float = 1e-8  # added to each copy of a layer
    selection: str = STRAIGHT_THROUGH
    temperature: float = 2.0
    least_temperature: float = 0.1
    cooling: float = 3e-4
    router: str = PER_LAYER
    hidden: int = 64
    router_rate: float = 1e-3
    vectors: str = RANDOM
    width: int = 768
    vector_rate: float = 1e-2
    vector_examples: int = 64  # that a text or Fisher vector is a mean over
    fisher_steps: int = 2500
    routes_from: str | None = None  # an export, whose router and vectors this run starts with

    def __post_init__(self) -> None:
        for kind, name, known in (
            ("selection", self.selection, (*LEARNT, *BASELINES)),
            ("router", self.router, ROUTERS),
            ("kind of task vector", self.vectors, VECTORS),
        ):
            if name not in known:
                raise unknown(kind, name, known)
        check_range(self, 2, 64, "count")
        check_range(self, 1, 65_536, "hidden", "width", "vector_examples", "fisher_steps")
        check_range(self, 1e-6, math.inf, "temperature", "least_temperature")
        check_range(self, 0, math.inf, "noise", "cooling", "router_rate", "vector_rate")
        if self.routes_from and not self.is_learnt:
            raise InputError(f"Experts.routes_from gives a router, which {self.selection} lacks")

    @property
    def is_learnt(self) -> bool:
        return self.selection in LEARNT
