"""A mixture's settings. The defaults are those of the first stage."""

from dataclasses import dataclass
from typing import Annotated

from fidicl_jax.errors import InputError, unknown
from fidicl_jax.io.checked import Checked, NonNegative, Positive, within

ROUTERS = PER_LAYER, _ = "per-layer", "shared"
LEARNT = STRAIGHT_THROUGH, GUMBEL, SOFTMAX = "straight-through", "gumbel", "softmax"
BASELINES = EQUAL, RANDOM_EXAMPLE, RANDOM_TASK = "equal", "random-example", "random-task"
VECTORS = RANDOM, TEXT, FISHER = "random", "text", "fisher"
_Size = Annotated[int, within(1, 65_536)]


@dataclass(frozen=True, kw_only=True)
class Experts(Checked):
    count: Annotated[int, within(2, 64)] = 3
    noise: NonNegative = 1e-8  # added to each copy of a layer
    selection: str = STRAIGHT_THROUGH
    temperature: Positive = 2.0
    least_temperature: Positive = 0.1
    cooling: NonNegative = 3e-4
    router: str = PER_LAYER
    hidden: _Size = 64
    router_rate: NonNegative = 1e-3
    vectors: str = RANDOM
    width: _Size = 768
    vector_rate: NonNegative = 1e-2
    vector_examples: _Size = 64  # that a text or Fisher vector is a mean over
    fisher_steps: _Size = 2500
    routes_from: str | None = None  # an export, whose router and vectors this run starts with

    def __post_init__(self) -> None:
        super().__post_init__()
        for kind, name, known in (
            ("selection", self.selection, (*LEARNT, *BASELINES)),
            ("router", self.router, ROUTERS),
            ("kind of task vector", self.vectors, VECTORS),
        ):
            if name not in known:
                raise unknown(kind, name, known)
        if self.routes_from and not self.is_learnt:
            raise InputError(f"Experts.routes_from gives a router, which {self.selection} lacks")

    @property
    def is_learnt(self) -> bool:
        return self.selection in LEARNT
