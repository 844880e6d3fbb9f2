"""Decides which of a study's commands are left, and starts each when its model is ready.

The commands do all the resuming. A schedule only skips those that would find nothing to do.
"""

import logging
import signal
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import dropwhile

from filelock import FileLock

from fidicl_jax.errors import InputError, Stopped
from fidicl_jax.io import progress
from fidicl_jax.io.identity import key_of
from fidicl_jax.io.paths import make_folder, reaching
from fidicl_jax.results.study_folder import (
    BLOCKED,
    FAILED,
    FINISHED,
    PENDING,
    StudyFolder,
    StudyRun,
)
from fidicl_jax.studies import inputs
from fidicl_jax.studies.expansion import MODEL_NAMES, TRAIN, PlannedRun
from fidicl_jax.studies.processes import Hosts, WorkerPool
from fidicl_jax.training import summary

log = logging.getLogger(__name__)

_STOP_STATUSES = (128 + signal.SIGTERM, 128 + signal.SIGINT)


class Schedule:
    """One pass over a study. On several hosts each has its own, and the first keeps the records.

    With `only`, it does that one run, while other schedules may be doing the rest.
    """

    def __init__(
        self,
        runs: dict[str, PlannedRun],
        baseline: str | None,
        folder: StudyFolder,
        hosts: Hosts,
        only: str | None,
    ) -> None:
        self._baseline, self._folder, self._only = baseline, folder, only
        self._one_host, self._writes = hosts[0] is None, not hosts[2]
        self._pool = WorkerPool(hosts)
        self._records = [run.record for run in runs.values()]
        wanted = {only} if only else set(runs)
        for name in reversed(runs):
            wanted.update(runs[name].dependencies if name in wanted else ())
        self._runs = {name: run for name, run in runs.items() if name in wanted}
        self._inputs = {
            (name, command): inputs.of_command(run, command, with_files=self._one_host)
            for name, run in self._runs.items()
            for command in run.configs
        }
        self._remaining: dict[str, list[str]] = {}  # each run's commands
        self._source_checked: set[str] = set()  # the runs whose starting model is unchanged
        self.failures: list[str] = []  # why each run failed or was blocked

    def run(self, *, show_progress: bool) -> None:
        """Runs the remaining commands, and leaves each run's status in its record."""
        self._read_records()
        names = [self._only] if self._only else self._runs
        total = sum(len(self._remaining[name]) for name in names)
        ended = self._run_commands()
        try:
            for _ in progress.track(ended, total, "commands", str) if show_progress else ended:
                self._write_records(with_table=True)
        finally:
            self._pool.stop()
        self._write_records(with_table=True)

    def _run_commands(self) -> Iterator[str]:
        """Yields a line of progress each time that a command ends."""
        while self._start_ready_runs():
            name, worker = self._pool.wait()
            run, command, status = self._runs[name], self._remaining[name][0], worker.finish()
            if not status:
                run.record.done[self._remaining[name].pop(0)] = self._inputs[name, command]
            elif status not in _STOP_STATUSES:
                self._fail(run, FAILED, f"{command} ended with status {status}", worker.last_line)
            yield f"{name}: {command} ended"
            # Hosts may not all see one failure alike, and would go on to different runs.
            if status in _STOP_STATUSES or (status and not self._one_host):
                if status > 128:  # a launcher tells a killed command from a wrong one by this
                    raise Stopped(f"{name} was stopped. The same command resumes.", status - 128)
                raise InputError(self.failures[-1])

    def _read_records(self) -> None:
        folder = self._folder
        stored = {record.name: record for record in folder.read()[0]} if folder.exists() else {}
        for name, run in self._runs.items():
            with reaching(folder.path):
                if (old := stored.pop(name, None)) and folder.workdir(name).exists():
                    run.record.done, run.record.source = old.done, old.source
                self._remaining[name] = list(dropwhile(partial(self._is_done, run), run.configs))
        self._left_out = list(stored.values())  # not wanted this time, but still in the folder
        done = [
            name for name, run in self._runs.items() if run.configs and not self._remaining[name]
        ]
        if done:
            log.info("Already finished: %s.", ", ".join(done))

    def _is_done(self, run: PlannedRun, command: str) -> bool:
        """A command stays done if its output is there and its inputs have not changed."""
        name, old = run.record.name, run.record.done.get(command)
        if old is None or not inputs.same(old, self._inputs[name, command]):
            return False
        run.record.done[command] = old | self._inputs[name, command]
        export = self._folder.workdir(name) / summary.EXPORT
        return export.exists() if command == TRAIN else self._folder.results(name).exists()

    def _start_ready_runs(self) -> bool:
        """Starts every command that is ready and has room. Returns whether any is running."""
        for name, run in self._runs.items():
            if run.record.status != PENDING or name in self._pool.running:
                continue
            if lost := [other for other in run.dependencies if self._lost_model(other)]:
                self._fail(run, BLOCKED, f"it needs {lost[0]}")
            elif all(map(self._has_model, run.dependencies)) and self._check_source(run):
                if not self._remaining[name]:
                    run.record.status = FINISHED
                elif self._only in (None, name):
                    self._start(run, self._remaining[name][0])
                else:
                    run.record.status = BLOCKED  # another schedule's run, which is never written
        self._write_records()
        return bool(self._pool.running)

    def _has_model(self, name: str) -> bool:
        return name in self._source_checked and TRAIN not in self._remaining[name]

    def _lost_model(self, name: str) -> bool:
        """A run whose evaluation failed still has its model for the runs that need it."""
        return self._runs[name].record.status in (FAILED, BLOCKED) and not self._has_model(name)

    def _check_source(self, run: PlannedRun) -> bool:
        """Chooses the run's starting model. Fails the run if it was begun from another one."""
        record = run.record
        if record.name in self._source_checked:
            return True
        if record.candidates:
            record.selected = max(record.candidates, key=self._validation_score)
            log.info("%s is %s, the best in validation.", record.name, record.selected)
        source = None
        if parent_name := record.selected or record.start:
            parent, workdir = self._runs[parent_name].record, self._folder.workdir(parent_name)
            export = TRAIN in parent.done and summary.exported(workdir)
            hashes = export and summary.read(workdir).get("inputs")  # version 0.1.0 has none
            source = key_of(parent_name, parent.source, export, *([hashes] if hashes else []))
        if run.configs and record.source not in (None, source):
            workdir = self._folder.workdir(record.name)
            self._fail(run, FAILED, f"the model that it began from has changed; delete {workdir}")
            return False
        record.source = source
        self._source_checked.add(record.name)
        return True

    def _validation_score(self, name: str) -> float:
        return summary.exported(self._folder.workdir(name))["validation"]

    def _fail(self, run: PlannedRun, status: str, why: str, last_words: str = "") -> None:
        run.record.status = status
        log.info("%s %s: %s.", run.record.name, status, why)
        self.failures.append(f"{run.record.name} {status}: {last_words or why}")

    def _start(self, run: PlannedRun, command: str) -> None:
        name = run.record.name
        values = {"Evaluation.output": str(self._folder.results(name).path)}
        if command == TRAIN:
            values = {"Training.workdir": str(self._folder.workdir(name))}
        if model := self._model(run, trained=command != TRAIN):
            values[MODEL_NAMES[command]] = model
        self._pool.start_if_room(name, command, run.configs[command].override(values), run.devices)

    def _model(self, run: PlannedRun, *, trained: bool) -> str | None:
        """Returns the run's model, after or before its training. None leaves it to the files."""
        if trained and TRAIN in run.configs:
            return str(self._folder.workdir(run.record.name) / summary.EXPORT)
        if parent := run.record.selected or run.record.start:
            return self._model(self._runs[parent], trained=True)
        return run.model

    def _write_records(self, *, with_table: bool = False) -> None:
        if not self._writes:
            return
        folder, records = self._folder, [*self._records, *self._left_out]
        make_folder(folder.path)
        with FileLock(folder.path / ".records.lock") if self._only else nullcontext():
            if self._only:  # the other runs' records are their own schedules' to write
                blank = [StudyRun(name=run.name, settings=run.settings) for run in self._records]
                stored = folder.read()[0] if folder.exists() else []
                latest = {run.name: run for run in [*blank, *stored, self._runs[self._only].record]}
                records = list(latest.values())
            folder.write(records, self._baseline)
            if with_table:
                folder.write_table([record.name for record in records])
