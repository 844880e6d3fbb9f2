"""A training run's settings, which gin fills. docs/reference/configuration.md explains them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any

from fidicl_jax.errors import InputError, unknown
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.methods import Method, get_method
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
from fidicl_jax.io.identity import settings_of
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.record import LAYOUTS

OPTIMIZERS = ("adamw", "adafactor")
SCHEDULES = ("linear", "constant")


@dataclass(frozen=True, kw_only=True)
class Model(Checked):
    """The model that training starts from: a pretrained one, or random weights of a shape."""

    pretrained: str | None = None
    shape: T5Config | None = None  # of random weights, and of a plan that downloads nothing
    tokenizer: str = "google-t5/t5-small"  # of random weights
    dropout_rate: DropoutRate = 0.1
    encoder_attention_dropout: bool = True  # which the fused kernels lack
    frozen: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shape and self.shape.dropout_rate != T5Config.dropout_rate:
            raise InputError("set Model.dropout_rate, not T5Config.dropout_rate")


@dataclass(frozen=True, kw_only=True)
class Episodes(Checked):
    """What one update holds. The defaults are the paper's for FiD."""

    fusion: str = "fid"
    layout: str | None = None
    mixtures: Mapping[str, float] = field(default_factory=lambda: {"p3_train": 1})
    rates: str | Mapping[str, float] = "mixture"
    exclude: Sequence[str] = ()
    symbol_tuning: Share = 0.0  # a share of the episodes
    classes: Annotated[int, within(2, 1024)] = 4  # the most in such an episode
    count: Annotated[int, within(1, 4096)] = 8
    shots: Annotated[int, within(0, 1024)] = 16
    queries: Annotated[int, within(1, 4096)] = 16
    loss_group: Annotated[int, within(1, 4096)] | None = None
    max_input: Annotated[int, within(1, 1024)] | None = None
    max_target: Annotated[int, within(1, 1024)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.symbol_tuning and self.shots < 2:
            raise InputError("Episodes.symbol_tuning needs two or more shots")
        if not self.mixtures:
            raise InputError("Episodes.mixtures is empty")
        if self.layout is not None and self.layout not in LAYOUTS:
            raise unknown("layout", self.layout, LAYOUTS)

    @cached_property
    def method(self) -> Method:
        """It is looked up once, so a run keeps its method if the name is registered again."""
        return get_method(self.fusion)

    def limited(self, layout: Layout) -> Layout:
        """Returns `layout` with the paper's limits on length for training, or with these."""
        limits = dict.fromkeys(["shot_input", "query_input", "zero_shot_input"], self.max_input)
        limits |= dict.fromkeys(["shot_target", "answer", "zero_shot_answer"], self.max_target)
        given: dict[str, Any] = {name: limit for name, limit in limits.items() if limit}
        return replace(layout.for_training(), **given)


@dataclass(frozen=True, kw_only=True)
class Optimizer(Checked):
    """The optimiser and its schedule. The defaults are the paper's for FiD."""

    name: str = "adamw"
    learning_rate: NonNegative = 1e-4
    schedule: str = "linear"
    warmup: Share = 0.06  # a share of the steps
    weight_decay: NonNegative = 0.01
    clip_norm: Positive | None = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name not in OPTIMIZERS:
            raise unknown("optimizer", self.name, OPTIMIZERS)
        if self.schedule not in SCHEDULES:
            raise unknown("schedule", self.schedule, SCHEDULES)


@dataclass(frozen=True, kw_only=True)
class Batching(Checked):
    """How an update is cut into micro-batches. None of this changes its result."""

    tokens_per_device: Count | None = None
    shapes: Annotated[int, within(1, 64)] | None = None  # the most that are compiled
    row_sizes: Annotated[int, within(1, 32)] = (
        32  # without `shapes`, at most row_sizes * node_sizes
    )
    node_sizes: Annotated[int, within(1, 32)] = 4
    remat: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Validation(Checked):
    """The tasks that choose which checkpoint is exported."""

    every: Count | None = None  # and at the last step
    tasks: Sequence[str] = ("bigbench_valid",)
    shots: Count = 16
    limit: Count | None = None


@dataclass(frozen=True, kw_only=True)
class Training(Checked):
    """A run's length and seed, and how often it logs and saves."""

    workdir: str | None = None
    steps: Count = 50_000
    seed: Seed = 42
    dtype: str = "auto"
    skip_absent: bool = False
    log_every: Count = 10
    save_every: Count = 500
    keep: Count = 2
    profile: Sequence[int] = ()  # the first and last step to trace

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.profile and not (len(self.profile) == 2 and 0 < self.profile[0] <= self.profile[1]):
            raise InputError("Training.profile is a first and a last step, such as [10, 12]")


def named(part: Any) -> dict[str, Any]:
    """Returns a dataclass's fields by their gin names."""
    return {f"{type(part).__name__}.{name}": value for name, value in asdict(part).items()}


@dataclass(frozen=True)
class RunConfig:
    """The sections of an `Experiment` that describe a training run."""

    model: Model
    episodes: Episodes = field(default_factory=Episodes)
    optimizer: Optimizer = field(default_factory=Optimizer)
    batching: Batching = field(default_factory=Batching)
    validation: Validation = field(default_factory=Validation)
    training: Training = field(default_factory=Training)

    def __post_init__(self) -> None:
        if self.model.pretrained is None and self.model.shape is None:
            raise InputError("name a run with --gin_file, or a model with Model.pretrained")
        method, shots = self.episodes.method, self.episodes.shots
        needed = 0 if method.shots == "ignored" else 1 if method.pass_per_shot else None
        if needed is None and not shots:
            raise InputError(f"{method.name} trains with Episodes.shots of 1 or more, not 0")
        if needed not in (None, shots):
            raise InputError(f"{method.name} trains with Episodes.shots={needed}, not {shots}")

    def settings(self) -> dict[str, Any]:
        """Returns every setting by its gin name."""
        return {key: value for part in vars(self).values() for key, value in named(part).items()}

    def resume_identity(self) -> dict[str, Any]:
        """Returns the settings that a resumed run must keep. Hardware and logging may change."""
        kept = ["Model.", "Episodes.", "Optimizer.", "Validation.", "Training.seed"]
        if self.optimizer.schedule != "constant" or self.optimizer.warmup:
            kept.append("Training.steps")
        free = ["Validation.every"]
        if self.model.pretrained:
            free += ["Model.shape", "Model.tokenizer"]
        return {
            name: value
            for name, value in settings_of(*vars(self).values()).items()
            if name.startswith(tuple(kept)) and name not in free
        }

    def logs_at(self, step: int) -> bool:
        """Whether metrics.jsonl gets a line for `step`."""
        return step % self.training.log_every == 0 or step in (1, self.training.steps)

    def saves_at(self, step: int) -> bool:
        """Whether a checkpoint is due after `step`."""
        regular = step % self.training.save_every == 0 or step == self.training.steps
        return regular or self.validates_at(step)

    def validates_at(self, step: int) -> bool:
        """Whether validation is due after `step`."""
        every = self.validation.every or self.training.steps
        return bool(self.validation.tasks) and (step % every == 0 or step == self.training.steps)
