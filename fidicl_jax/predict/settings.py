"""What the user asked for, and what `auto` makes of it for a checkpoint."""

import logging
from dataclasses import dataclass, replace

from jax.sharding import Mesh

from fidicl_jax.errors import InputError, unknown, warn
from fidicl_jax.fusion.methods import METHODS, ZERO_SHOT
from fidicl_jax.model import runtime
from fidicl_jax.model.checkpoint import Checkpoint, load_checkpoint
from fidicl_jax.model.record import ENSEMBLE_RULES, LAYOUTS
from fidicl_jax.predict.task import Task

log = logging.getLogger(__name__)

DEFAULT_MODEL = "google/flan-t5-base"
READOUT = "readout"


def open_model(name: str, dtype: str = "auto", mesh: Mesh | None = None) -> Checkpoint:
    runtime.keep_compiled_programs()
    return load_checkpoint(name, dtype=runtime.resolve_dtype(dtype), mesh=mesh)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None stands for the checkpoint's own setting."""

    fusion: str = "auto"
    layout: str | None = None
    ensemble_rule: str | None = None
    length_normalize: bool | None = None

    def check(self) -> None:
        for kind, name, known in (
            ("fusion method", str(self.fusion), ["auto", READOUT, *METHODS]),
            ("layout", self.layout, LAYOUTS),
            ("ensemble rule", self.ensemble_rule, ENSEMBLE_RULES),
        ):
            if name is not None and name not in known:
                raise unknown(kind, str(name), known)

    def resolve(self, checkpoint: Checkpoint, task: Task) -> "Settings":
        """Fills in every setting, and says which method it is and why."""
        fusion, why = self._method(checkpoint, task)
        log.info("Using %s: %s.", "the readout" if fusion == READOUT else fusion, why)
        record = checkpoint.record
        if self.layout and record.fusion and self.layout != record.layout:
            warn(f"{checkpoint.name} was trained in the {record.layout} layout, not {self.layout}")
        normalize = self.length_normalize
        return replace(
            self,
            fusion=fusion,
            layout=self.layout or record.layout,
            ensemble_rule=self.ensemble_rule or record.ensemble_rule,
            length_normalize=record.length_normalize if normalize is None else normalize,
        )

    def _method(self, checkpoint: Checkpoint, task: Task) -> tuple[str, str]:
        name, own = checkpoint.name, checkpoint.record.fusion
        if self.fusion not in ("auto", ZERO_SHOT.name) and not task.shots:
            raise InputError(f"{self.fusion} needs shots; give some, or use zero-shot")
        if self.fusion == READOUT:
            if not task.shots_share_classes:
                raise InputError("the readout needs shots that share their choices")
            return READOUT, "it was asked for"
        if self.fusion != "auto":
            if own is not None and own != self.fusion:
                warn(f"{name} was trained for {own}, not {self.fusion}")
            elif own is None and self.fusion != ZERO_SHOT.name:
                warn(
                    f"{name} was not trained for {self.fusion}, which may score below zero-shot; "
                    "auto suits it better"
                )
            return self.fusion, "it was asked for"
        if not task.shots:
            return ZERO_SHOT.name, "there are no shots"
        if own is not None:
            return own, f"{name} was trained for it"
        harmed = f"{name} was not trained for fusion, which would harm it"
        if task.shots_share_classes:
            return READOUT, harmed
        return ZERO_SHOT.name, f"{harmed}, and the readout needs shots that share their choices"
