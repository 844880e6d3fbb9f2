"""What the user asked for, and what `auto` makes of it for a checkpoint."""

import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from fidicl_jax.errors import InputError, quote, unknown, warn
from fidicl_jax.fusion.methods import AUTO, METHODS, OTHER_NAMES, READOUT, ZERO_SHOT
from fidicl_jax.io.paths import is_remote
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.model.record import ENSEMBLE_RULES, LAYOUTS
from fidicl_jax.predict.task import Task
from fidicl_jax.training.tuning import BASELINES, tuning_for

log = logging.getLogger(__name__)

UNIFORM = "uniform"


def own_method(checkpoint: Checkpoint) -> str:
    """The one that it was trained for, which must be registered."""
    name = checkpoint.record.fusion
    if name not in METHODS:
        raise InputError(
            f"{checkpoint.name} was trained for the method {quote(name)}, which is not built in; "
            "import the module that adds it, as with --module"
        )
    return name


def layout_note(checkpoint: Checkpoint, asked: str | None) -> str:
    """Ends a message that a checkpoint knows no fusion, as the paper's do once they are renamed."""
    layout = asked or checkpoint.record.layout
    advice = "" if layout == "paper" else " and give --layout paper"
    return (
        f"It is read in the {layout} layout; if it is one of the paper's checkpoints, "
        f"name its method with --fusion{advice}"
    )


def _within(value: Any, most: float) -> bool:
    return isinstance(value, int | float) and 0 <= value <= most


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None stands for the checkpoint's own setting."""

    fusion: str = "auto"
    layout: str | None = None
    ensemble_rule: str | None = None
    length_normalize: bool | None = None
    tuning: Mapping[str, Any] | None = None  # a baseline's settings, where not the paper's
    priors: Mapping[str, float] | str | None = None
    threshold: float | None = None

    def check(self) -> None:
        for kind, name, known in (
            ("fusion method", str(self.fusion), [*OTHER_NAMES, *METHODS]),
            ("layout", self.layout, LAYOUTS),
            ("ensemble rule", self.ensemble_rule, ENSEMBLE_RULES),
        ):
            if name is not None and name not in known:
                raise unknown(kind, str(name), known)
        if self.fusion in BASELINES:
            tuning_for(self.fusion, self.tuning)
        elif self.tuning:
            raise InputError(f"only {' and '.join(BASELINES)} take fine-tuning settings")
        if self.threshold is not None and not _within(self.threshold, 1):
            raise InputError(f"the threshold must be from 0 to 1, not {quote(self.threshold)}")
        if isinstance(self.priors, Mapping):
            for name, share in self.priors.items():
                if not (_within(share, sys.float_info.max) and share):
                    raise InputError(f"the prior of {quote(name)} must be a number above 0")
        elif self.priors is not None and str(self.priors) != UNIFORM:
            raise InputError(f"priors are {UNIFORM}, or each class's name with its share")

    def log_priors(self, task: Task) -> Float[np.ndarray, " classes"] | None:
        if self.priors is None:
            return None
        if task.multi_label or self.fusion not in (AUTO, READOUT):
            raise InputError("priors need the readout, with one label a row")
        if not isinstance(self.priors, Mapping):
            return np.zeros(len(task.classes))
        given = task.by_class(self.priors, "priors")
        if lacking := [name for name in task.classes if name not in given]:
            raise InputError(f"the priors give no share for {quote(lacking[0])}")
        return np.log([given[name] for name in task.classes])

    def resolve(self, checkpoint: Checkpoint, task: Task) -> "Settings":
        """Fills in every setting, and says which method it is and why."""
        fusion, why = self._method(checkpoint, task)
        log.info("Using %s: %s.", "the readout" if fusion == READOUT else fusion, why)
        record = checkpoint.record
        if self.layout and record.fusion and self.layout != record.layout:
            warn(f"{checkpoint.name} was trained in the {record.layout} layout, not {self.layout}")
        normalize = self.length_normalize
        if normalize is None and fusion in BASELINES:
            normalize = tuning_for(fusion, self.tuning).length_normalize
        return replace(
            self,
            fusion=fusion,
            layout=self.layout or record.layout,
            ensemble_rule=self.ensemble_rule or record.ensemble_rule,
            length_normalize=record.length_normalize if normalize is None else normalize,
        )

    def _method(self, checkpoint: Checkpoint, task: Task) -> tuple[str, str]:
        name, own = checkpoint.name, checkpoint.record.fusion
        note = layout_note(checkpoint, self.layout)
        # Only the readout can do what these ask for.
        needed = task.multi_label or self.priors is not None
        if (needed or self.fusion not in (AUTO, ZERO_SHOT.name)) and not task.shots:
            what = "the readout" if needed else self.fusion
            raise InputError(f"{what} needs shots; give some, or use zero-shot")
        if task.multi_label and self.fusion not in (AUTO, READOUT):
            raise InputError(f"{self.fusion} gives one label a row; for several, use the readout")
        if self.fusion in BASELINES:
            return self.fusion, "it was asked for"
        if self.fusion == READOUT or (needed and self.fusion == AUTO):
            if not task.shots_share_classes:
                raise InputError("the readout needs shots that share their choices")
            alone = "no other method takes priors, or several labels a row"
            return READOUT, "it was asked for" if self.fusion == READOUT else alone
        if self.fusion != AUTO:
            if own is not None and own != self.fusion:
                warn(f"{name} was trained for {own}, not {self.fusion}")
            elif own is None and self.fusion != ZERO_SHOT.name:
                warn(
                    f"{name} was not trained for {self.fusion}, as far as its files say, so "
                    f"that may score below zero-shot or auto. {note}"
                )
            return self.fusion, "it was asked for"
        if not task.shots:
            return ZERO_SHOT.name, "there are no shots"
        if own is not None:
            return own_method(checkpoint), f"{name} was trained for it"
        harmed = f"{name} was not trained for fusion, which would harm it"
        # A name on the Hub says what a model is, but a folder may have been renamed.
        doubt = f". {note}" if Path(name).is_absolute() or is_remote(name) else ""
        if task.shots_share_classes:
            return READOUT, harmed + doubt
        unshared = "the readout needs shots that share their choices"
        return ZERO_SHOT.name, f"{harmed}, and {unshared}{doubt}"
