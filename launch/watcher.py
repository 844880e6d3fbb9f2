"""Sees a pod's run to its end, from the launching machine: python -m ...watcher NAME

It handles no signal, so that a machine that shuts down leaves the run going.
"""

import sys
import time
from contextlib import suppress

from fidicl_jax.launch import job
from fidicl_jax.launch.launches import Launch
from fidicl_jax.launch.pod import ACTIVE, ENDED, Pod
from fidicl_jax.launch.shell import ToolError

_SILENT_POLLS = 40  # after which a pod that claims to be active is replaced


class _Interrupted(Exception):
    """The attempt ended in a way that another may mend."""


def watch(pod: Pod) -> int:
    status, retries = 1, pod.request.retries
    for attempt in range(retries + 1):
        try:
            status = _attempt(pod)
            _note(f"The command ended with status {status}.")
            break
        except Exception as why:  # whatever it is, the pod must not be left behind
            then = f"Retry {attempt + 1} of {retries}" if attempt < retries else "No retry is left"
            _note(f"{why}. {then}.")
            time.sleep(pod.request.poll)
    if pod.request.keep:
        _note(f"Keeping {pod.request.pod}.")
    else:
        _delete(pod)
    return status


def _attempt(pod: Pod) -> int:
    if _state(pod) in ENDED:
        _delete(pod)
        pod.create()
    _note(f"Waiting for {pod.request.pod}.")
    while _alive(pod) != ACTIVE:
        time.sleep(pod.request.poll)
    pod.stop()  # an earlier attempt or launch may still run there
    _note("Installing.")
    pod.install()
    pod.start()
    _note(f"Started on {pod.request.hosts} worker(s).")
    statuses = _wait(pod)
    if not (failures := set(statuses) - {"0", job.RUNNING}):
        return 0
    with suppress(ToolError):
        pod.stop()
    pod.poll()
    _alive(pod)
    # A worker that is killed makes the others fail, and one that fails makes the others abort.
    errors = [int(status) for status in failures if status.isdecimal() and int(status) < 128]
    if failures & {job.LOST, "137", "143"} or not errors:
        raise _Interrupted(f"The workers were interrupted ({', '.join(statuses)})")
    _note(f"The workers' statuses: {', '.join(statuses)}.")
    return min(errors)


def _wait(pod: Pod) -> list[str]:
    """The workers' statuses, once all have finished or one has failed."""
    silent = 0
    while silent < _SILENT_POLLS:
        time.sleep(pod.request.poll)
        _alive(pod)
        statuses = [status for status in pod.poll() if status]
        silent = silent + 1 if len(statuses) < pod.request.hosts else 0
        if not silent and set(statuses) not in ({job.RUNNING}, {job.RUNNING, "0"}):
            return statuses
    _delete(pod)
    raise _Interrupted("A worker stopped answering")


def _alive(pod: Pod) -> str | None:
    if (state := _state(pod)) in ENDED:
        raise _Interrupted(f"{pod.request.pod} is {(state or 'gone').lower()}")
    return state


def _state(pod: Pod) -> str | None:
    """Waits for an answer, since being offline says nothing about the pod."""
    while True:
        try:
            return pod.state()
        except ToolError as error:
            _note(f"{error}. Asking again.")
            time.sleep(pod.request.poll)


def _delete(pod: Pod) -> None:
    while True:  # a pod that is left behind costs money
        try:
            pod.delete()
            return _note(f"Deleted {pod.request.pod}.")
        except ToolError as error:
            _note(f"{error}. Trying again.")
            time.sleep(pod.request.poll)


def _note(text: str) -> None:
    print(time.strftime("%Y-%m-%d %H:%M:%S"), text)


if __name__ == "__main__":
    sys.exit(watch(Pod.of(Launch("tpu", sys.argv[1]))))
