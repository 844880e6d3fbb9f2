"""Runs what a study has left to do. The commands themselves do all the resuming."""

import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from fidicl_jax.cli import terminal
from fidicl_jax.cli.studies.expansion import MODEL_NAMES, TRAIN, Job
from fidicl_jax.cli.studies.processes import Processes
from fidicl_jax.evaluation.study_folder import BLOCKED, FAILED, FINISHED, PENDING, StudyFolder
from fidicl_jax.paths import reaching
from fidicl_jax.training import summary

# These do not change what a finished command gave.
_FREE = (
    "Batching.",
    "Training.log_every",
    "Training.save_every",
    "Training.keep",
    "Training.profile",
)
_OF_EVALUATION = ("Evaluation.", "Protocol.")
_STOPPED = (128 + signal.SIGTERM, 128 + signal.SIGINT)


@dataclass
class Schedule:
    jobs: dict[str, Job]
    baseline: str | None
    folder: StudyFolder
    flags: Sequence[str]  # for every command
    processes: Processes
    writes: bool  # whether this process keeps the study's records

    def __call__(self) -> None:
        self._recall()
        try:
            while self._advance():
                name, status = self.processes.wait()
                job = self.jobs[name]
                if status in _STOPPED:  # another host was preempted, and this one may be next
                    sys.exit(status)
                elif status:
                    job.record.status = FAILED
                    terminal.say(f"{name} failed: {self._next(job)} ended with {status}.", "red")
                else:
                    job.record.done.append(self._next(job))
                self._write(table=True)
        finally:
            self.processes.stop()
        self._write(table=True)

    def _recall(self) -> None:
        """A command stays done if its output is there, and all that it depends on is as it was."""
        before = {run.name: run for run in self.folder.read()[0]} if self.folder.exists() else {}
        for name, job in self.jobs.items():
            old, new = before.pop(name, None), job.record
            if old is None or not all(map(self._has_model, job.needs)):
                continue
            changed = [
                key
                for key, value in new.settings.items()
                if old.settings.get(key, value) != value and not key.startswith(_FREE)
            ]
            for command in job.files:
                kept = not any(
                    command != TRAIN or not c.startswith(_OF_EVALUATION) for c in changed
                )
                if not (kept and command in old.done and self._has_output(name, command)):
                    break
                new.done.append(command)
        self._others = list(before.values())  # left out this time, but still in the folder
        if skipped := [
            name for name, job in self.jobs.items() if job.files and not self._next(job)
        ]:
            terminal.say(f"Already finished: {', '.join(skipped)}.")

    def _has_model(self, name: str) -> bool:
        job = self.jobs[name]
        return (
            TRAIN in job.record.done if TRAIN in job.files else all(map(self._has_model, job.needs))
        )

    def _has_output(self, name: str, command: str) -> bool:
        export = self.folder.workdir(name) / summary.EXPORT
        with reaching(export):
            return export.exists() if command == TRAIN else self.folder.results(name).exists()

    def _advance(self) -> bool:
        """Starts all that is ready and has room. False once nothing is running."""
        for name, job in self.jobs.items():
            record = job.record
            if record.status != PENDING or name in self.processes.running:
                continue
            if lost := [need for need in job.needs if self._is_lost(need)]:
                record.status = BLOCKED
                terminal.say(f"{name} cannot run without {lost[0]}.", "red")
            elif all(map(self._has_model, job.needs)):
                if record.candidates and not record.selected:
                    record.selected = max(record.candidates, key=self._validation)
                    terminal.say(f"{name} is {record.selected}, the best in validation.")
                if command := self._next(job):
                    self.processes.start(name, self._arguments(job, command), job.devices)
                else:
                    record.status = FINISHED
        self._write()
        return bool(self.processes.running)

    def _is_lost(self, name: str) -> bool:
        """A failed evaluation takes nothing from the runs that need only the model."""
        return self.jobs[name].record.status in (FAILED, BLOCKED) and not self._has_model(name)

    def _next(self, job: Job) -> str:
        return next((command for command in job.files if command not in job.record.done), "")

    def _validation(self, name: str) -> float:
        return summary.exported_score(self.folder.workdir(name))

    def _model(self, job: Job, *, trained: bool) -> str | None:
        if trained and TRAIN in job.files:
            return str(self.folder.workdir(job.record.name) / summary.EXPORT)
        if other := job.record.selected or job.record.start:
            return self._model(self.jobs[other], trained=True)
        return job.model

    def _arguments(self, job: Job, command: str) -> list[str]:
        name, bindings = job.record.name, list(job.bindings)
        if model := self._model(job, trained=command != TRAIN):
            bindings.append(f"{MODEL_NAMES[command]}={model!r}")
        target = self.folder.workdir(name) if command == TRAIN else self.folder.results(name).path
        return [
            command,
            f"--{'workdir' if command == TRAIN else 'output'}={target}",
            *(f"--gin_file={file}" for file in job.files[command]),
            *(f"--gin.{binding}" for binding in bindings),
            *self.flags,
        ]

    def _write(self, *, table: bool = False) -> None:
        runs = [*(job.record for job in self.jobs.values()), *self._others]
        if self.writes:
            self.folder.write(runs, self.baseline)
            if table:
                self.folder.write_table([run.name for run in runs])
