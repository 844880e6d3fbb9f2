"""All that a training run is made of, and what a resumed run must keep of it."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import jax
from jax.sharding import Mesh

from fidicl_jax.data.episodes import Sampler
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.methods import identity_of
from fidicl_jax.io import hosts
from fidicl_jax.io.identity import changed_settings, method_input
from fidicl_jax.io.paths import as_path, is_remote
from fidicl_jax.model.checkpoint import Checkpoint, load_checkpoint
from fidicl_jax.training.config import RunConfig
from fidicl_jax.training.origin import Origin
from fidicl_jax.training.recipe import Recipe

# Stored keys, which a refusal shows to the user.
LAYOUT, TOKENIZER, RECIPE = "the layout", "the tokenizer", "the recipe"
FINGERPRINT, PRETRAINED = "the fingerprint of ", "Model.pretrained"


class Validator(Protocol):
    """Scores a run's checkpoints, so that the best can be exported."""

    @property
    def fingerprint(self) -> str:
        """A hash of the validation data."""

    def __call__(self, checkpoint: Checkpoint, between: Callable[[], None]) -> dict[str, float]:
        """Returns each task's accuracy. It calls `between` often, on every process alike."""


@dataclass(frozen=True)
class TrainingJob:
    """A run's settings, starting model, data, recipe and devices."""

    config: RunConfig
    origin: Origin
    sampler: Sampler
    validator: Validator | None
    recipe: Recipe
    mesh: Mesh
    attention: str | None = None

    @cached_property
    def resume_identity(self) -> dict[str, Any]:
        """The settings and hashes of data that decide the result. Studies store a hash of it."""
        settings = self.config.resume_identity() | self.recipe.settings()
        return json.loads(json.dumps(settings)) | {
            **({RECIPE: self.recipe.name} if self.recipe.name else {}),
            LAYOUT: self.origin.layout,
            TOKENIZER: self.origin.tokenizer.fingerprint,
            "the hash of the training data": self.sampler.fingerprint,
            "the hash of the validation data": self.validator and self.validator.fingerprint,
        }

    def code_inputs(self) -> dict[str, Any]:
        """Returns the hash of a user's method, and the validator's own settings."""
        method = self.config.episodes.method
        code = {method_input(method.name): found} if (found := identity_of(method)) else {}
        return code | getattr(self.validator, "inputs", {})

    def model_inputs(self, *, pretrained: bool) -> dict[str, str]:
        """Returns the fingerprints of the recipe's starting models, and if asked the pretrained's.

        Only local folders count: a resumed run needs none, so it fetches and demands none.
        """
        models = {PRETRAINED: self.config.model.pretrained} if pretrained else {}
        found = {}
        for setting, name in (models | self.recipe.models()).items():
            if name and not is_remote(name) and as_path(name).expanduser().is_dir():
                with suppress(InputError):
                    found[FINGERPRINT + setting] = load_checkpoint(name, mesh=self.mesh).fingerprint
        return found

    def check_hosts_agree(self, inputs: dict[str, Any]) -> None:
        """Raises unless all processes have the same job, as each uploads a slice of one batch."""
        own = json.loads(json.dumps(self.config.settings() | self.resume_identity | inputs))
        del own["Training.workdir"]  # which each host may mount elsewhere
        changes = changed_settings(hosts.from_first(lambda: own), own)
        if jax.process_count() > 1 and hosts.largest(len(changes)):
            detail = f"; on the first, {'; '.join(changes)} here" if changes else ""
            raise InputError(f"the processes have different settings or data{detail}")
