"""Sees a pod's run to its end, from the launching machine: python -m ...watcher NAME

It acts only on what Cloud TPU or a worker has said, and never on silence.
It handles no signal, so that a machine that shuts down leaves the run going.
"""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from fidicl_jax.launch import job
from fidicl_jax.launch.launches import Launch
from fidicl_jax.launch.pod import ACTIVE, ENDED, Pod, WorkerError, WorkerStatus
from fidicl_jax.launch.shell import ToolError

TROUBLE = "news"  # the file that holds the present trouble, for `status`
_SILENT = "no answer"
_MAX_STALLED = 3  # attempts in a row that save nothing on a pod that stays up
_PATIENCE = 5  # polls for which a silent worker is awaited, once another has reported a failure
T = TypeVar("T")


@dataclass
class _Interrupted(Exception):
    """An attempt ended for a reason other than an error in the command."""

    reason: str
    stalled: bool = False  # it saved no work, though its pod stayed up
    broken: bool = False  # its pod is up, but has lost a worker
    final: bool = False  # Cloud TPU would refuse another request too


def watch(pod: Pod) -> int:
    """Runs the command with retries, deletes the pod unless it is kept, and returns the status.

    An error that is not foreseen here leaves the pod alone, since its run may be healthy.
    """
    status, retries, stalled, broken = 1, pod.request.retries, 0, False
    for attempt in range(retries + 1):
        try:
            if attempt:
                _replace_if_useless(pod, broken)
            status = _attempt(pod)
            _log(f"The command ended with status {status}.")
            break
        except _Interrupted as why:
            stalled, broken = stalled + 1 if why.stalled else 0, why.broken
            _set_trouble(pod, why.reason)
            if why.final or stalled == _MAX_STALLED:
                again = f", as {stalled} attempts in a row made no progress" if stalled else ""
                _log(f"Not retried{again}.")
                break
            then = f"Retry {attempt + 1} of {retries}" if attempt < retries else "No retry is left"
            _log(f"{then}.")
            time.sleep(pod.request.poll)
    if pod.request.keep:
        _log(f"Keeping {pod.request.pod}.")
    else:
        _delete(pod)
    return status


def _replace_if_useless(pod: Pod, broken: bool) -> None:
    if (broken and not pod.request.keep) or _until_answered(pod, pod.state) in ENDED:
        _delete(pod)
        try:
            pod.create()
        except ToolError as error:
            raise _Interrupted(str(error)) from None


def _attempt(pod: Pod) -> int:
    """Returns the command's exit status, or raises `_Interrupted` if a retry may help."""
    _log(f"Waiting for {pod.request.pod}.")
    while _live_state(pod) != ACTIVE:
        time.sleep(pod.request.poll)
    _set_up(pod)
    try:
        pod.start()
        _log(f"Started on {pod.request.hosts} worker(s).")
    except ToolError as error:  # they may have started all the same
        _log(f"{error}. Asking the workers.")
    answers = _wait(pod)
    statuses = [answer.status or _SILENT for answer in answers]
    if not (failures := set(statuses) - {"0", job.RUNNING}):
        return 0
    with suppress(ToolError):
        pod.stop()
    pod.poll()
    _live_state(pod)
    # A worker that is killed makes the others fail, and one that fails makes the others abort.
    errors = [int(status) for status in failures if status.isdecimal() and int(status) < 128]
    if failures & {job.LOST, _SILENT, "137", "143"} or not errors:
        # A worker that rebooted or never started says nothing about the command.
        stalled = job.LOST not in failures and not any(answer.progressed for answer in answers)
        why = f"The workers were interrupted ({', '.join(statuses)})"
        raise _Interrupted(why, stalled=stalled, broken=_SILENT in failures)
    _log(f"The workers' statuses: {', '.join(statuses)}.")
    return min(errors)


def _set_up(pod: Pod) -> None:
    _log("Installing.")
    while True:
        try:
            pod.stop()  # an earlier attempt or launch may still run there
            pod.install()
            return _set_trouble(pod, "")
        except ToolError as error:
            _live_state(pod)
            if isinstance(error, WorkerError):
                raise _Interrupted(str(error), stalled=True) from None
            _set_trouble(pod, _unreachable(pod, "the workers", str(error)))
            time.sleep(pod.request.poll)


def _wait(pod: Pod) -> list[WorkerStatus]:
    """Returns the workers' answers, once all have finished or one has failed."""
    failing = 0
    while True:
        time.sleep(pod.request.poll)
        _live_state(pod)
        answers = pod.poll()
        if silent := [worker for worker, answer in enumerate(answers) if not answer.status]:
            failed = any(answer.status not in (None, job.RUNNING, "0") for answer in answers)
            if (failing := failing + 1 if failed else 0) == _PATIENCE:
                return answers
            who = f"worker {', '.join(map(str, silent))}"
            _set_trouble(pod, _unreachable(pod, who, answers[silent[0]].trouble))
            continue
        _set_trouble(pod, "")
        if {answer.status for answer in answers} not in ({job.RUNNING}, {job.RUNNING, "0"}):
            return answers


def _unreachable(pod: Pod, who: str, why: str) -> str:
    return (
        f"Cannot see {who} ({why}). The pod is left as it is, and is billed; to end it, run: "
        f"fidicl launch tpu delete {pod.launch.name}"
    )


def _live_state(pod: Pod) -> str | None:
    """Returns the pod's state, or raises `_Interrupted` if the pod has ended."""
    if (state := _until_answered(pod, pod.state)) == "FAILED":
        why, final = _until_answered(pod, pod.failure)
        raise _Interrupted(f"{pod.request.pod} failed: {why}", final=final)
    if state in ENDED:
        raise _Interrupted(f"{pod.request.pod} is {(state or 'gone').lower()}")
    return state


def _until_answered(pod: Pod, ask: Callable[[], T]) -> T:
    """Waits for an answer, since being offline says nothing about the pod."""
    offline = False
    while True:
        try:
            answer = ask()
        except ToolError as error:
            offline = True
            _set_trouble(pod, f"Cannot see the pod ({error}). Asking again")
            time.sleep(pod.request.poll)
            continue
        if offline:
            _set_trouble(pod, "")
        return answer


def _delete(pod: Pod) -> None:
    while True:  # a pod that is left behind costs money
        try:
            pod.delete()
            return _log(f"Deleted {pod.request.pod}.")
        except ToolError as error:
            _log(f"{error}. Trying again.")
            time.sleep(pod.request.poll)


def _set_trouble(pod: Pod, trouble: str) -> None:
    """Records the present trouble, or "" for none, and logs it only when it changes."""
    with suppress(OSError):
        if trouble != pod.launch.text(TROUBLE):
            (pod.launch.folder / TROUBLE).write_text(trouble.encode(errors="replace").decode())
            _log(f"{trouble or 'The pod answers'}.")


def _log(text: str) -> None:
    with suppress(OSError):
        print(time.strftime("%Y-%m-%d %H:%M:%S"), text.encode(errors="replace").decode())


if __name__ == "__main__":
    sys.exit(watch(Pod.of(Launch("tpu", sys.argv[1]))))
