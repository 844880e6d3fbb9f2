"""Runs what a study has left to do. The commands themselves do all the resuming."""

import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile
from typing import Any

from filelock import FileLock

from fidicl_jax.cli import terminal
from fidicl_jax.evaluation.study_folder import (
    BLOCKED,
    FAILED,
    FINISHED,
    PENDING,
    StudyFolder,
    StudyRun,
)
from fidicl_jax.io.identity import key_of
from fidicl_jax.io.paths import make_folder, reaching
from fidicl_jax.studies import inputs
from fidicl_jax.studies.expansion import MODEL_NAMES, TRAIN, Job
from fidicl_jax.studies.processes import Processes
from fidicl_jax.training import summary

# These do not change what a finished command gave.
_FREE = (
    *("Batching.", "Training.dtype", "Training.profile"),
    *("Training.log_every", "Training.save_every", "Training.keep"),
)
_OF_EVALUATION = ("Evaluation.", "Protocol.", "FineTune.", "TFew.")
_MODELS = (*MODEL_NAMES.values(), "Model.tokenizer", "Experts.routes_from")
_STOPPED = (128 + signal.SIGTERM, 128 + signal.SIGINT)


def _deciding(job: Job, command: str, *, alone: bool) -> dict[str, Any]:
    """The settings, code and files that a command's output depends on."""
    free = (*_FREE, *(_OF_EVALUATION if command == TRAIN else ()))
    found = {key: value for key, value in job.identity.items() if not key.startswith(free)}
    if (data := job.data[command]).modules:
        found[inputs.CODE] = inputs.code_mark(data)
    if alone:  # hosts' copies differ in their times, and all must skip the same commands
        found[inputs.FILES] = inputs.files_mark(data, filter(None, map(found.get, _MODELS)))
    return found


@dataclass
class Schedule:
    jobs: dict[str, Job]
    baseline: str | None
    folder: StudyFolder
    flags: Sequence[str]  # for every command
    processes: Processes
    writes: bool  # whether this process keeps the study's records
    alone: bool  # or beside other hosts, each with a schedule like this
    only: str | None = None  # the one run to do, while other schedules may be doing the rest

    def __call__(self) -> None:
        self._all = [job.record for job in self.jobs.values()]
        if self.only:
            wanted = {self.only}
            for name, job in reversed(self.jobs.items()):
                wanted.update(job.needs if name in wanted else ())
            self.jobs = {name: job for name, job in self.jobs.items() if name in wanted}
        self._recall()
        try:
            while self._advance():
                name, status = self.processes.wait()
                job, command = self.jobs[name], self._left[name][0]
                if not status:
                    job.record.done[self._left[name].pop(0)] = self._deciding[name, command]
                elif status not in _STOPPED:
                    self._fail(job, FAILED, f"{command} ended with status {status}")
                self._write(table=True)
                # Hosts may not all see one failure alike, and would go on to different runs.
                if status in _STOPPED or (status and not self.alone):
                    sys.exit(status if status > 0 else 128 - status)
        finally:
            self.processes.stop()
        self._write(table=True)

    def _recall(self) -> None:
        """A command stays done if its output is there, and all that decides it is as it was."""
        before = {run.name: run for run in self.folder.read()[0]} if self.folder.exists() else {}
        self._left: dict[str, list[str]] = {}  # each run's commands
        self._sound: set[str] = set()  # the runs whose starting model is known, and unchanged
        self._deciding = {
            (name, command): _deciding(job, command, alone=self.alone)
            for name, job in self.jobs.items()
            for command in job.files
        }
        for name, job in self.jobs.items():
            with reaching(self.folder.path):
                if (old := before.pop(name, None)) and self.folder.workdir(name).exists():
                    job.record.done, job.record.source = old.done, old.source
                self._left[name] = list(dropwhile(partial(self._is_done, job), job.files))
        self._others = list(before.values())  # left out this time, but still in the folder
        if skipped := [
            name for name, job in self.jobs.items() if job.files and not self._left[name]
        ]:
            terminal.say(f"Already finished: {', '.join(skipped)}.")

    def _is_done(self, job: Job, command: str) -> bool:
        name, old = job.record.name, job.record.done.get(command)
        now = self._deciding[name, command]
        if old is None:
            return False
        # Version 0.1.0 and studies on several hosts have no mark of the files.
        either = {inputs.FILES: old.get(inputs.FILES, now.get(inputs.FILES))}
        if either | old != either | now:
            return False
        job.record.done[command] = old | now
        export = self.folder.workdir(name) / summary.EXPORT
        return export.exists() if command == TRAIN else self.folder.results(name).exists()

    def _has_model(self, name: str) -> bool:
        return name in self._sound and TRAIN not in self._left[name]

    def _advance(self) -> bool:
        """Starts all that is ready and has room. False once nothing is running."""
        for name, job in self.jobs.items():
            record = job.record
            if record.status != PENDING or name in self.processes.running:
                continue
            if lost := [need for need in job.needs if self._is_lost(need)]:
                self._fail(job, BLOCKED, f"it needs {lost[0]}")
            elif all(map(self._has_model, job.needs)) and self._settle_source(job):
                if (left := self._left[name]) and self.only not in (None, name):
                    record.status = BLOCKED  # as seen from here, and never written
                elif left:
                    self.processes.start(name, self._arguments(job, left[0]), job.devices)
                else:
                    record.status = FINISHED
        self._write()
        return bool(self.processes.running)

    def _settle_source(self, job: Job) -> bool:
        """False if the run was begun from another model than the one that it would get now."""
        record = job.record
        if record.name in self._sound:
            return True
        if record.candidates:
            record.selected = max(record.candidates, key=self._validation)
            terminal.say(f"{record.name} is {record.selected}, the best in validation.")
        source = None
        if other := record.selected or record.start:
            parent = self.jobs[other].record
            workdir = self.folder.workdir(other)
            trained = TRAIN in parent.done and summary.exported(workdir)
            read = trained and summary.read(workdir).get("inputs")
            source = key_of(other, parent.source, trained, *[read] * bool(read))
        if job.files and record.source not in (None, source):
            folder = self.folder.workdir(record.name)
            self._fail(job, FAILED, f"the model that it began from has changed; delete {folder}")
            return False
        record.source = source
        self._sound.add(record.name)
        return True

    def _fail(self, job: Job, status: str, why: str) -> None:
        job.record.status = status
        terminal.say(f"{job.record.name} {status}: {why}.", "red")

    def _is_lost(self, name: str) -> bool:
        """A failed evaluation takes nothing from the runs that need only the model."""
        return self.jobs[name].record.status in (FAILED, BLOCKED) and not self._has_model(name)

    def _validation(self, name: str) -> float:
        return summary.exported(self.folder.workdir(name))["validation"]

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
        if not self.writes:
            return
        if not self.only:
            return self._save([*self._all, *self._others], table=table)
        make_folder(self.folder.path)
        with FileLock(self.folder.path / ".records.lock"):
            written = self.folder.read()[0] if self.folder.exists() else []
            runs = {one.name: StudyRun(name=one.name, settings=one.settings) for one in self._all}
            runs |= {one.name: one for one in [*written, self.jobs[self.only].record]}
            self._save(list(runs.values()), table=table)

    def _save(self, runs: Sequence[StudyRun], *, table: bool) -> None:
        self.folder.write(runs, self.baseline)
        if table:
            self.folder.write_table([run.name for run in runs])
