"""The work folder of a live run: its lock, checkpoints, logs and summary."""

import shutil
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import jax

from fidicl_jax.errors import InputError, warn
from fidicl_jax.io import hosts, lock, progress
from fidicl_jax.io.identity import check_same_run
from fidicl_jax.io.paths import is_remote, reaching
from fidicl_jax.training import summary
from fidicl_jax.training.checkpoints import Checkpoints
from fidicl_jax.training.job import RECIPE, TrainingJob
from fidicl_jax.training.logs import METRICS, VALIDATION, Logs, read_lines
from fidicl_jax.training.step import State
from fidicl_jax.training.summary import CHECKPOINTS, EXPORT
from fidicl_jax.training.trainer import Trainer


class WorkFolder:
    """Every process makes the same calls, and the first alone writes the records.

    Attributes:
        start: the latest saved step, or 0 for a new run.
        inputs: hashes of the code and starting models, which the next checkpoint records.
        scores: the validation accuracy of each step that has one.
    """

    def __init__(self, path: Path, job: TrainingJob, stack: ExitStack) -> None:
        """Locks the folder until `stack` closes, and refuses one that holds another run."""
        self.path, self._job, self._stack = path, job, stack
        self.inputs, self.scores = job.code_inputs(), dict[int, float]()
        job.check_hosts_agree(self.inputs)
        self._lock, self._mark = lock.FolderLock(path), progress.launcher_mark()
        hosts.from_first(lambda: stack.enter_context(self._lock.held()))
        self.checkpoints = Checkpoints(path / CHECKPOINTS, job.config.training.keep, self._best)
        stack.callback(self._finish_saving)
        self.start = hosts.from_first(self._find_start)
        self.inputs |= job.model_inputs(pretrained=bool(self.start))
        self._saved_inputs = self.inputs
        if self.start:
            self._check_same(self.checkpoints.record(self.start))

    def open_logs(self) -> None:
        """Starts the records. Until this call, a refused run has changed no file."""
        lines = hosts.from_first(lambda: read_lines(self.path / VALIDATION, self.start))
        self.scores |= {line["step"]: line["accuracy"] for line in lines}
        self._logs = Logs(self.path, self.start, self._stack) if hosts.is_first() else None
        self.write_summary(exported=None)

    def add_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        """Logs a step if that is due, and raises the failure of any save in the background."""
        if self._logs and self._job.config.logs_at(step):
            self._logs.add(METRICS, metrics)
        self.checkpoints.check()

    def profiling(self) -> AbstractContextManager[object]:
        """Returns a context in which the first process traces its work, for TensorBoard."""
        return self._logs.profiling() if self._logs else nullcontext()

    def save(self, step: int, state: State, trainer: Trainer, *, wait: bool) -> None:
        """Saves a checkpoint, in the background unless `wait`."""
        self._lock.check()
        # The log goes first: a resume cuts off lines past its checkpoint, but cannot make any up.
        if self._logs:
            self._logs.flush()
        self._saved_inputs = self.inputs
        record = {
            "inputs": self.inputs,
            "meaning": self._job.resume_identity,
            "settings": self._job.config.settings(),
            "model": asdict(trainer.skeleton.config),
            "system": trainer.recipe.system(trainer),
        }
        self.checkpoints.save(step, state, record)
        if wait or self._mark:
            self.checkpoints.wait()
        if self._mark:  # a launcher retries only a run that has got somewhere
            self._mark.touch()
            self._mark = None

    def add_validation(self, step: int, tasks: dict[str, float]) -> None:
        """Records each task's accuracy at `step`, and their mean."""
        self.scores[step] = fmean(tasks.values())
        if self._logs:
            line = {"step": step, "accuracy": self.scores[step], "tasks": tasks}
            self._logs.add(VALIDATION, line)

    def step_to_export(self) -> int:
        """Returns the best validated step, or else the last."""
        last = self._job.config.training.steps
        if (step := self._best() or last) in self.checkpoints.steps:
            return step
        warn(f"the best checkpoint, of step {step:,}, has been deleted; exporting the last")
        return last

    def write_summary(self, exported: dict[str, Any] | None) -> None:
        """Writes training.json. `exported` describes the export of a finished run."""
        if hosts.is_first():
            job = self._job
            summary.write(
                self.path,
                settings=job.config.settings() | job.recipe.settings(),
                absent=job.sampler.absent,
                exported=exported,
                layout=job.origin.layout,
                inputs=self._saved_inputs,
                # By which an evaluation knows the rows that chose the export.
                validation_queries=getattr(job.validator, "query_hashes", {}),
            )

    def _best(self) -> int | None:
        """Returns the step with the highest validation score, the earliest on a tie."""
        return max(sorted(self.scores), key=self.scores.__getitem__, default=None)

    def _find_start(self) -> int:
        with reaching(self.path):
            if not self.checkpoints.steps and (self.path / EXPORT).exists():
                raise InputError(
                    f"{self.path} has an export but no checkpoint, and a new run would replace "
                    "it; name another work folder"
                )
        if not is_remote(self.path):
            for unfinished in self.path.glob(f".{EXPORT}-*"):
                shutil.rmtree(unfinished)
        return max(self.checkpoints.steps, default=0)

    def _check_same(self, saved: dict[str, Any]) -> None:
        self._saved_inputs = saved.get("inputs", {})
        self.inputs = self._saved_inputs | self.inputs
        plain = {RECIPE: "meta-training"}
        remedy = "restore the settings, or name another work folder"
        before, now = plain | saved["meaning"], plain | self._job.resume_identity
        check_same_run(self.path, before, now, complete=True, remedy=remedy)
        check_same_run(self.path, self._saved_inputs, self.inputs, remedy=remedy)
        if saved["step"] > self._job.config.training.steps:
            raise InputError(f"{self.path} is at step {saved['step']:,}, past Training.steps")

    def _finish_saving(self) -> None:
        """After a failure, a save that is under way is still good. Its own failure is not news."""
        with suppress(InputError):
            if jax.process_count() == 1:  # others may be gone, and a save would wait for them
                self.checkpoints.wait()
