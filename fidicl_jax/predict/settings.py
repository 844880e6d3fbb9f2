"""What the user asked for, and what `auto` makes of it for a checkpoint."""

import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from fidicl_jax.errors import InputError, quote, unknown, warn
from fidicl_jax.fusion.methods import AUTO, READOUT, ZERO_SHOT
from fidicl_jax.io.paths import is_remote
from fidicl_jax.learners import registry
from fidicl_jax.learners.base import Learner
from fidicl_jax.learners.tuning import BASELINES, tuning_for
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.model.record import CAUSAL_LAYOUTS, ENSEMBLE_RULES, LAYOUTS
from fidicl_jax.predict.models import Models
from fidicl_jax.predict.task import FewShotTask

log = logging.getLogger(__name__)

UNIFORM = "uniform"
# One for all classes, or one for each. A class with None is never given.
Threshold = float | Mapping[str, float | None] | None
_UNSHARED = "the readout needs shots that share their choices"


def _within(value: Any, most: float) -> bool:
    return isinstance(value, int | float) and 0 <= value <= most


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to learn and decide. None stands for the checkpoint's own setting."""

    fusion: str = "auto"
    layout: str | None = None
    ensemble_rule: str | None = None
    length_normalize: bool | None = None
    tuning: Mapping[str, Any] | None = None  # a baseline's settings, where not the paper's
    priors: Mapping[str, float] | str | None = None
    threshold: Threshold = None
    # It is not in the `repr`, which a run that generates answers is resumed by.
    windows: int | None = field(default=None, repr=False)

    def check(self) -> None:
        """Raises an `InputError` for a bad setting. It needs no model."""
        registry.check_name(str(self.fusion))
        for kind, name, known in (
            ("layout", self.layout, LAYOUTS + CAUSAL_LAYOUTS),
            ("ensemble rule", self.ensemble_rule, ENSEMBLE_RULES),
        ):
            if name is not None and name not in known:
                raise unknown(kind, str(name), known)
        if self.windows is not None and not (
            self.fusion == "fid" and type(self.windows) is int and self.windows > 0
        ):
            raise InputError("windows is a whole number of 1 or more, and needs the fusion fid")
        if self.fusion in BASELINES:
            tuning_for(self.fusion, self.tuning)
        elif self.tuning:
            raise InputError(f"only {' and '.join(BASELINES)} take fine-tuning settings")
        several = isinstance(self.threshold, Mapping) and self.threshold
        for value in several.values() if several else [self.threshold]:
            if value is not None and not _within(value, 1):
                raise InputError(f"the threshold must be from 0 to 1, not {quote(value)}")
        if isinstance(self.priors, Mapping):
            for name, share in self.priors.items():
                if not (_within(share, sys.float_info.max) and share):
                    raise InputError(f"the prior of {quote(name)} must be a number above 0")
        elif self.priors is not None and str(self.priors) != UNIFORM:
            raise InputError(f"priors are {UNIFORM}, or each class's name with its share")

    def thresholds(
        self, task: FewShotTask, choices: Sequence[str]
    ) -> float | Float[np.ndarray, " choices"] | None:
        """Returns the threshold of all these choices, or of each."""
        if not isinstance(self.threshold, Mapping):
            return self.threshold
        given = {task.find(c): v for c, v in task.by_class(self.threshold, "thresholds").items()}
        found = (given.get(task.find(choice), 0.5 * task.multi_label) for choice in choices)
        return np.array([np.inf if value is None else value for value in found])

    @property
    def named_classes(self) -> list[str]:
        """The classes that the priors and thresholds name."""
        tables = (one for one in (self.priors, self.threshold) if isinstance(one, Mapping))
        return [name for table in tables for name in table]

    def log_priors(self, task: FewShotTask) -> Float[np.ndarray, " classes"] | None:
        """Returns the log of each class's given share, or None if no priors were given."""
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

    def resolve(self, models: Models, task: FewShotTask) -> "Settings":
        """Fills in every setting, and says which method it is and why."""
        if (checkpoint := models.t5) is None:
            log.info("Using the readout: it is the method for vectors.")
            return replace(self, fusion=READOUT)
        fusion, why = self._choose_learner(checkpoint, task, has_encoder=bool(models.encoder))
        log.info("Using %s: %s.", "the readout" if fusion == READOUT else fusion, why)
        if task.weights is not None and fusion != READOUT:
            raise InputError(f"only the readout takes sample weights, not {fusion}")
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

    def make_learner(self, models: Models, task: FewShotTask) -> Learner:
        """Makes the learner that these settings name. They must have been resolved."""
        sources = models.sources(task.vector_width)
        if (checkpoint := models.t5) is None:
            return registry.make_readout(None, sources)
        normalize = bool(self.length_normalize)
        record = replace(
            checkpoint.record,
            layout=str(self.layout),
            ensemble_rule=str(self.ensemble_rule),
            length_normalize=normalize,
            windows=self.windows,
        )
        if self.fusion == READOUT:
            return registry.make_readout(replace(checkpoint, record=record), sources)
        tuning = None
        if self.fusion in BASELINES:
            tuning = tuning_for(self.fusion, {**(self.tuning or {}), "length_normalize": normalize})
        return registry.make_learner(self.fusion, replace(checkpoint, record=record), tuning=tuning)

    def _choose_learner(
        self, checkpoint: Checkpoint, task: FewShotTask, *, has_encoder: bool
    ) -> tuple[str, str]:
        """Returns the name of a learner that suits the task, and the reason for it."""
        name, reason = self.fusion, "it was asked for"
        if task.unlabelled and not task.shots:
            raise InputError("unlabelled rows refine a fit to shots; give some with --support")
        needs_readout = task.multi_label or self.priors is not None
        if (needs_readout or name not in (AUTO, ZERO_SHOT.name)) and not task.shots:
            what = "the readout" if needs_readout else name
            raise InputError(f"{what} needs shots; give some, or use zero-shot")
        if task.multi_label and name not in (AUTO, READOUT):
            raise InputError(f"{name} gives one label a row; for several, use the readout")
        if name == AUTO and needs_readout:
            name, reason = READOUT, "no other method takes priors, or several labels a row"
        if task.unlabelled and name not in (AUTO, READOUT):
            raise InputError(f"only the readout learns from unlabelled rows, not {name}")
        has_vectors = has_encoder or task.vector_width
        if name == AUTO and (task.unlabelled or (has_vectors and checkpoint.record.fusion)):
            name, reason = READOUT, "no other method takes vectors or unlabelled rows"
        if name == READOUT and not task.shots_share_classes:
            raise InputError(_UNSHARED)
        if name != AUTO:
            registry.warn_if_untrained(name, checkpoint, self.layout)
            return name, reason
        name, reason = registry.resolve_auto(checkpoint, has_shots=bool(task.shots))
        if name != READOUT:
            return name, reason
        if not task.shots_share_classes:
            name, reason = ZERO_SHOT.name, f"{reason}, and {_UNSHARED}"
        # A name on the Hub says what a model is, but a folder may have been renamed.
        if Path(checkpoint.name).is_absolute() or is_remote(checkpoint.name):
            reason += f". {registry.layout_note(checkpoint, self.layout)}"
        return name, reason
