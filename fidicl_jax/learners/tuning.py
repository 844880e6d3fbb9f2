"""The settings of the two fine-tuning baselines. The defaults are the paper's."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar

from fidicl_jax.errors import unknown
from fidicl_jax.fusion.methods import FINETUNE, T_FEW
from fidicl_jax.io.checked import (
    Checked,
    Count,
    DropoutRate,
    NonNegative,
    Positive,
    Seed,
    Share,
    within,
)
from fidicl_jax.training.config import SCHEDULES, Optimizer


@dataclass(frozen=True, kw_only=True)
class FineTune(Checked):
    """Every weight learns, by cross-entropy on the shots."""

    steps: Count = 300
    batch: Annotated[int, within(1, 256)] = 8
    learning_rate: NonNegative = 3e-4
    schedule: str = "constant"
    warmup: Share = 0.0
    clip_norm: Positive | None = None
    dropout_rate: DropoutRate = 0.1
    length_normalize: bool = True
    seed: Seed = 42
    # Fixed for a kind of fine-tuning:
    name: ClassVar[str] = FINETUNE
    max_input: ClassVar[int] = 255
    max_target: ClassVar[int] = 256
    smoothing: ClassVar[float] = 0.0
    summed: ClassVar[bool] = False  # over the tokens, in place of means

    def __post_init__(self) -> None:
        super().__post_init__()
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

    steps: Count = 1000
    learning_rate: NonNegative = 3e-3
    schedule: str = "linear"
    warmup: Share = 0.06
    clip_norm: Positive | None = 1.0
    name: ClassVar[str] = T_FEW


BASELINES: dict[str, type[FineTune]] = {FINETUNE: FineTune, T_FEW: TFew}


def tuning_for(name: str, changes: Mapping[str, Any] | None) -> FineTune:
    """Returns the settings of the baseline `name`, with `changes` to the paper's."""
    names = [field.name for field in fields(BASELINES[name])]
    for key in changes or {}:
        if key not in names:
            raise unknown(f"setting of {name}", str(key), names)
    return BASELINES[name](**changes or {})
