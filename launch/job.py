"""A process that outlives its terminal: job.py start|status|stop FOLDER [COMMAND...]

The folder has its `log`, and its `exit` status once it ends. It is alive for as long as `pid` is
locked, so a number that another process has since taken is never signalled.

A pod's workers run this file with their system's Python, so it needs only Python 3.8's library.
"""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

RUNNING, LOST = "running", "lost"
SAVE_SECONDS = 300  # for a run to write its checkpoint, once it is asked to stop


def start(folder: Path, command: list[str]) -> None:
    """Starts `command` under a supervisor, which holds the lock and records the exit status."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "pid").open("a") as lock, (folder / "log").open("a") as log:
        if status(folder) == RUNNING:
            sys.exit(f"a job is already running in {folder}")
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "exit").unlink(missing_ok=True)
        lock.truncate(0)
        supervisor = subprocess.Popen(
            [sys.executable, "-IS", __file__, "keep", str(folder), str(lock.fileno()), *command],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
        lock.write(str(supervisor.pid))


def status(folder: Path) -> str:
    """Returns RUNNING, the exit status, or LOST if the job left none, as after a reboot."""
    try:
        with (folder / "pid").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return (folder / "exit").read_text().strip() or LOST
    except BlockingIOError:
        return RUNNING
    except FileNotFoundError:
        return LOST


def stop(folder: Path) -> None:
    """Asks the job to stop, gives it time to save, and then kills it."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        if status(folder) == RUNNING:
            with suppress(ProcessLookupError):
                os.killpg(int((folder / "pid").read_text()), number)
        deadline = time.monotonic() + SAVE_SECONDS
        while status(folder) == RUNNING and time.monotonic() < deadline:
            time.sleep(0.05)


def _supervise(folder: Path, lock: int, command: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # the command gets it too, and decides
    # The command shares the lock, so that it still counts as running if only this process dies.
    code = subprocess.call(command, pass_fds=[lock], env={**os.environ, "PYTHONUNBUFFERED": "1"})
    (folder / "exit").write_text(f"{128 - code if code < 0 else code}\n")


if __name__ == "__main__":
    action, where, *rest = sys.argv[1:]
    if action == "start":
        start(Path(where), rest)
    elif action == "keep":
        _supervise(Path(where), int(rest[0]), rest[1:])
    elif action == "stop":
        stop(Path(where))
    else:
        print(status(Path(where)))
