"""A run's records: `metrics.jsonl`, `validation.jsonl`, TensorBoard events and profiler traces."""

import json
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto import event_pb2, summary_pb2

from fidicl_jax.errors import InputError
from fidicl_jax.io.atomic import naming_full_disk, replacing
from fidicl_jax.io.paths import copy_file, is_remote, make_folder, reaching

METRICS, VALIDATION, TENSORBOARD = "metrics.jsonl", "validation.jsonl", "tensorboard"
# TensorBoard's groups for a log's own numbers and for its tasks'. Training may draw hundreds of
# tasks, whose charts would bury the others.
_GROUPS = {METRICS: ("train", "task_loss"), VALIDATION: ("validation", "validation")}
_WRITING_SHARE = 0.005  # of the time, at most


def read_lines(path: Path, last_step: float) -> list[dict[str, Any]]:
    """Returns a log's lines up to `last_step`. Later ones are of lost work, which is redone."""
    with reaching(path):
        text = path.read_text() if path.exists() else ""
    try:
        return [line for line in map(json.loads, text.splitlines()) if line["step"] <= last_step]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged; delete it to resume without it") from None


class Logs:
    """Files are replaced whole, since a bucket cannot append and a kill must leave no half line."""

    def __init__(self, workdir: Path, start: int, stack: ExitStack) -> None:
        self._workdir = workdir
        self._lines = {
            name: [json.dumps(line) + "\n" for line in read_lines(workdir / name, start)]
            for name in (METRICS, VALIDATION)
        }
        self._changed, self._due = set(self._lines), 0.0
        self._board = workdir / TENSORBOARD
        self._uploaded: dict[Path, int] = {}
        if is_remote(workdir):
            self._board = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fidicl-")))
        make_folder(self._board)
        with naming_full_disk(self._board):
            self._events = EventsWriter(str(self._board / "events"), f".{time.time_ns()}")
        stack.callback(self._close)
        # This tells TensorBoard to forget an earlier attempt's events from here on.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._event(start + 1, session_log=restart)
        self.flush()

    def add(self, name: str, line: Mapping[str, Any]) -> None:
        self._lines[name].append(json.dumps(line) + "\n")
        self._changed.add(name)
        group, task_group = _GROUPS[name]
        numbers = {f"{task_group}/{task}": x for task, x in line.get("tasks", {}).items()}
        numbers |= {f"{group}/{key}": x for key, x in line.items() if key not in ("step", "tasks")}
        values = [summary_pb2.Summary.Value(tag=tag, simple_value=x) for tag, x in numbers.items()]
        self._event(line["step"], summary=summary_pb2.Summary(value=values))
        if name == VALIDATION or time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        began = time.monotonic()
        with naming_full_disk(self._board):
            self._events.flush()
        while self._changed:
            name = self._changed.pop()
            with replacing(self._workdir / name) as temporary:
                temporary.write_text("".join(self._lines[name]))
        for path in self._board.rglob("*") if is_remote(self._workdir) else ():
            if path.is_file() and self._uploaded.get(path) != path.stat().st_size:
                copy_file(
                    path, self._workdir / TENSORBOARD / path.relative_to(self._board).as_posix()
                )
                self._uploaded[path] = path.stat().st_size
        self._due = began + (time.monotonic() - began) / _WRITING_SHARE

    @contextmanager
    def profiling(self) -> Iterator[None]:
        with jax.profiler.trace(self._board):
            yield

    def _close(self) -> None:
        with suppress(InputError, OSError):  # only after another failure is there more to write
            self.flush()
            self._events.close()

    def _event(self, step: int, **content: Any) -> None:
        with naming_full_disk(self._board):
            self._events.write_event(event_pb2.Event(wall_time=time.time(), step=step, **content))
