"""What a training run has left in its work folder: its export, its logs and its checkpoints."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fidicl_jax.config.experiment import File
from fidicl_jax.crosstask.experts.recipe import ExpertTraining
from fidicl_jax.crosstask.heads.recipe import HeadTraining
from fidicl_jax.errors import InputError
from fidicl_jax.io.paths import as_path, reaching
from fidicl_jax.model import runtime
from fidicl_jax.model.checkpoint import export_checkpoint
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.files import locate
from fidicl_jax.model.record import Record
from fidicl_jax.model.tokenizer import Tokenizer
from fidicl_jax.training import summary
from fidicl_jax.training.checkpoints import Checkpoints, quiet_orbax
from fidicl_jax.training.job import LAYOUT, RECIPE, TOKENIZER
from fidicl_jax.training.logs import METRICS, VALIDATION, read_lines
from fidicl_jax.training.params import as_checkpoint
from fidicl_jax.training.recipe import Recipe
from fidicl_jax.training.summary import CHECKPOINTS, EXPORT, EXPORTS

_SYSTEMS: dict[str, type[Recipe]] = {cls.name: cls for cls in (ExpertTraining, HeadTraining)}


@dataclass(frozen=True)
class TrainingRun:
    """A work folder, as `train` and `load_run` return it. Each attribute reads the folder anew."""

    workdir: Path

    @property
    def export(self) -> Path:
        """The folder of the finished run's best step, which `evaluate` and transformers load."""
        summary.exported(self.workdir)
        return self.workdir / EXPORT

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each logged step, with `step`, `loss`, `learning_rate` and the speed."""
        return read_lines(self.workdir / METRICS, math.inf)

    @property
    def validation(self) -> list[dict[str, Any]]:
        """A dict for each validated step, with `step`, the mean `accuracy`, and its `tasks`."""
        return read_lines(self.workdir / VALIDATION, math.inf)

    @property
    def steps(self) -> list[int]:
        """The steps whose checkpoints are kept."""
        with reaching(self.workdir), runtime.compile_cache(), quiet_orbax():
            folder = self.workdir / CHECKPOINTS
            return Checkpoints(folder).steps if folder.exists() else []

    def at(self, step: int, output: File | None = None) -> Path:
        """Exports a kept checkpoint. The run may be unfinished, or still training.

        Args:
            step: one of `steps`.
            output: a new or empty folder, or an earlier export. The default is `exports/<step>`
                in the work folder.

        Returns:
            The exported folder, which `evaluate`, `FewShotClassifier` and transformers load.

        Raises:
            InputError: the step is not kept, or the folder cannot be written.
        """
        if step not in (kept := self.steps):
            steps = ", ".join(map(str, kept)) or "none"
            raise InputError(
                f"{self.workdir} has no checkpoint of step {step!r}; the kept steps are {steps}, "
                "and a higher Training.keep keeps more"
            )
        step = int(step)
        target = as_path(str(output)) if output else self.workdir / EXPORTS / str(step)
        if target.resolve() == (self.workdir / EXPORT).resolve():
            raise InputError(f"{target} is for the run's best step; name another folder")
        with runtime.compile_cache(), quiet_orbax():
            checkpoints = Checkpoints(self.workdir / CHECKPOINTS)
            saved = checkpoints.record(step)
            identity, shape = saved["meaning"], T5Config(**saved["model"])
            tokenizer, system = self._tokenizer(saved), self._system(saved)
            recipe = _SYSTEMS.get(identity.get(RECIPE), Recipe)
            params, system = recipe.to_export(shape, checkpoints.params_on_host(step), system, step)
            # Only a method that ignores its shots trains with none.
            fusion = identity["Episodes.fusion"] if identity["Episodes.shots"] else None
            record = Record(fusion=fusion, layout=identity[LAYOUT], system=system)
            export_checkpoint(as_checkpoint(str(target), shape, params, tokenizer, record), target)
        return target

    def _tokenizer(self, saved: dict[str, Any]) -> Tokenizer:
        """Finds the run's tokenizer, of which a checkpoint holds only the fingerprint."""
        start = saved["settings"]["Model.pretrained"] or saved["settings"]["Model.tokenizer"]
        finished = [self.workdir / EXPORT] if summary.read(self.workdir).get("exported") else []
        for name in (*finished, start):
            with suppress(InputError):
                tokenizer = Tokenizer.from_files(locate(name, cached=True))
                if tokenizer.fingerprint == saved["meaning"][TOKENIZER]:
                    return tokenizer
        raise InputError(f"the export needs the tokenizer of {start}, which is gone or has changed")

    def _system(self, saved: dict[str, Any]) -> dict[str, Any] | None:
        """Returns the description of any experts or heads, which older checkpoints lack."""
        exported = summary.read(self.workdir).get("exported") or {}
        system = saved.get("system") or exported.get("system")
        if not system and (name := saved["meaning"].get(RECIPE)) in _SYSTEMS:
            raise InputError(f"this checkpoint does not describe its {name}; finish the run first")
        return system


def load_run(workdir: File) -> TrainingRun:
    """Opens the work folder of a training run, finished or not.

    Raises:
        InputError: the folder is not a work folder.
    """
    if not summary.read(path := summary.work_folder(str(workdir))):
        raise InputError(f"{path} is not a work folder: it has no {summary.SUMMARY}")
    return TrainingRun(path)
