"""The settings of the two fine-tuning baselines. The defaults are the paper's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from fidicl_jax.errors import InputError, check_range, quote, unknown
from fidicl_jax.fusion.methods import FINETUNE, T_FEW
from fidicl_jax.training.config import SCHEDULES, Optimizer


@dataclass(frozen=True, kw_only=True)
class FineTune:
    """Every weight learns, by cross-entropy on the shots."""

    steps: int = 300
    batch: int = 8
    learning_rate: float = 3e-4
    schedule: str = "constant"
    warmup: float = 0.0
    clip_norm: float | None = None
    dropout_rate: float = 0.1
    length_normalize: bool = True
    seed: int = 42
    # Fixed for a kind of fine-tuning:
    max_input: ClassVar[int] = 255
    max_target: ClassVar[int] = 256
    smoothing: ClassVar[float] = 0.0
    summed: ClassVar[bool] = False  # over the tokens, in place of means

    def __post_init__(self) -> None:
        check_range(self, 1, 2**31 - 1, "steps")
        check_range(self, 1, 256, "batch")
        check_range(self, 0, 2**31 - 1, "seed")
        check_range(self, 0, math.inf, "learning_rate")
        check_range(self, 1e-12, math.inf, "clip_norm")
        check_range(self, 0, 1, "warmup")
        check_range(self, 0, 0.99, "dropout_rate")
        if self.schedule not in SCHEDULES:
            raise unknown("schedule", self.schedule, SCHEDULES)

    @property
    def optimizer(self) -> Optimizer:
        return Optimizer(
            name="adafactor",
            learning_rate=self.learning_rate,
            schedule=self.schedule,
            warmup=self.warmup,
            weight_decay=0,
            clip_norm=self.clip_norm,
        )


@dataclass(frozen=True, kw_only=True)
class TFew(FineTune):
    """Only IA3's vectors learn, by three losses, on all of a task's templates at once."""

    steps: int = 1000
    learning_rate: float = 3e-3
    schedule: str = "linear"
    warmup: float = 0.06
    clip_norm: float | None = 1.0


BASELINES: dict[str, type[FineTune]] = {FINETUNE: FineTune, T_FEW: TFew}


def tuning_for(name: str, changes: Mapping[str, Any] | None) -> FineTune:
    kinds = {field.name: field.type for field in fields(BASELINES[name])}
    for key, value in (changes or {}).items():
        if key not in kinds:
            raise unknown(f"setting of {name}", str(key), kinds)
        kind: Any = kinds[key]
        if not isinstance(value, kind | int if issubclass(float, kind) else kind):
            raise InputError(f"{name} cannot take {quote(value)} for {key}")
    return BASELINES[name](**changes or {})
