"""A Cloud TPU queued resource and its workers: every gcloud command that touches them."""

import json
import re
import shlex
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from fidicl_jax.io.program import PLATFORM, PROGRESS
from fidicl_jax.launch import job
from fidicl_jax.launch.launches import Launch
from fidicl_jax.launch.shell import Shell, ToolError

ARCHIVE = "fidicl-tree.tar.gz"
ACTIVE = "ACTIVE"
ENDED = (None, "FAILED", "SUSPENDING", "SUSPENDED", "DELETING")
_JOB = "python3 ~/fidicl/tree/launch/job.py {} ~/fidicl/job"
_PROGRESS = "~/fidicl/job/progress"
_MARK = "fidicl-status="
_SLOW = 1800  # seconds, for what takes minutes
# Of google.rpc.Code, those that blame the request or the account, and so would come again.
_FINAL_CODES = (3, 5, 7, 9, 11, 12, 16)
T = TypeVar("T")


class WorkerError(ToolError):
    """A worker was reached, and says that its command failed. Other errors say nothing of it."""


class WorkerStatus(NamedTuple):
    """What a worker says of its job when it is polled."""

    status: str | None  # as from `job.status`, or None if the worker did not answer
    progressed: bool = False  # whether the command has saved some work
    trouble: str = ""  # why it did not answer


@dataclass(frozen=True, kw_only=True)
class PodRequest:
    """The pod and the command that the user asked for. It is stored as the launch's record."""

    project: str
    zone: str
    accelerator: str
    runtime: str
    hosts: int
    create_flags: Sequence[str]
    extras: str
    directory: str  # within the tree
    command: Sequence[str]
    retries: int
    keep: bool
    poll: float
    pod: str = ""  # the latest that was created


class Pod:
    """The latest pod of a launch. Each method raises `ToolError` if gcloud fails."""

    def __init__(self, launch: Launch, request: PodRequest, tools: Shell) -> None:
        self.launch, self.request, self._tools = launch, request, tools

    @classmethod
    def of(cls, launch: Launch) -> "Pod":
        return cls(launch, PodRequest(**launch.read()), Shell())

    def state(self) -> str | None:
        """Returns the queued resource's state, or None if there is no such pod."""
        state = self._state()
        return None if state is None else state.get("state", "CREATING")

    def failure(self) -> tuple[str, bool]:
        """Returns why the request failed, and whether another would fail in the same way."""
        error = (self._state() or {}).get("failedData", {}).get("error", {})
        why = " ".join(error.get("message", "").split()).rstrip(".")
        return why or "Cloud TPU gives no reason", error.get("code") in _FINAL_CODES

    def create(self) -> None:
        """Requests a pod under a new name."""
        request = self.request = replace(self.request, pod=self.launch.new_resource())
        if not self._tools.dry:  # first, so that no pod ever exists without a record
            self.launch.write(asdict(request))
        self._gcloud(
            *("queued-resources", "create", request.pod, f"--node-id={request.pod}"),
            f"--accelerator-type={request.accelerator}",
            f"--runtime-version={request.runtime}",
            *request.create_flags,
        )

    def delete(self) -> None:
        if self._tools.dry or self.state():
            self._gcloud("queued-resources", "delete", self.request.pod, "--force", seconds=_SLOW)

    def install(self) -> None:
        """Copies the working tree to each worker, and installs it there."""
        archive, target = self.launch.folder / ARCHIVE, f"{self.request.pod}:~/"
        # With --worker=all, scp refuses unless gcloud's key is in an SSH agent.
        copy = partial(self._gcloud, "tpu-vm", "scp", str(archive), target, seconds=_SLOW)
        self._on_each(lambda worker: copy(f"--worker={worker}"))
        arguments = shlex.join([self.request.extras, self.request.directory])
        self._run_on_all(
            "rm -rf ~/fidicl/tree ~/fidicl/job && mkdir -p ~/fidicl/tree && "
            f"tar -xzf ~/{ARCHIVE} -C ~/fidicl/tree && "
            f"bash ~/fidicl/tree/launch/install.sh ~/fidicl/env {arguments}"
        )

    def start(self) -> None:
        """Starts the command on all workers at once, as each waits only minutes for the rest."""
        self._on_each(self._start)

    def stop(self) -> None:
        """Returns when all the workers have saved and exited."""
        self._run_on_all(f"test ! -e ~/fidicl/job || {_JOB.format('stop')}")

    def poll(self) -> list[WorkerStatus]:
        """Returns each worker's status, and copies the end of its log to the launch's folder."""
        # One call a worker: in gcloud 443 to 578, --output-directory writes to None/0.log.
        return self._on_each(self._poll)

    def _state(self) -> dict[str, Any] | None:
        """A pod is gone only if `list` and `describe` agree, as its name is then forgotten."""
        for resource in self._query("list"):
            if resource["name"].rpartition("/")[2] == self.request.pod:
                return resource.get("state", {})
        if self._tools.dry or not self.request.pod:
            return None
        try:
            return self._query("describe", self.request.pod).get("state", {})
        except ToolError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise

    def _query(self, *words: str) -> Any:
        printed = self._gcloud("queued-resources", *words, "--format=json")
        try:
            return [] if self._tools.dry else json.loads(printed)
        except ValueError:
            raise ToolError(f"gcloud's answer to queued-resources {words[0]} is not JSON") from None

    def _on_each(self, action: Callable[[int], T]) -> list[T]:
        with ThreadPoolExecutor(1 if self._tools.dry else 16) as pool:
            return list(pool.map(action, range(self.request.hosts)))

    def _poll(self, worker: int) -> WorkerStatus:
        # The status is read first, so that the log of a job that has ended is whole.
        ask = (
            f"s={job.LOST}; test ! -e ~/fidicl/job || s=$({_JOB.format('status')}); "
            f"tail -n 1000 ~/fidicl/job/log; echo {_MARK}$s $(test -e {_PROGRESS} && echo kept)"
        )
        try:
            log, mark, output = self._ssh(ask, worker).rpartition(_MARK)
        except ToolError as error:
            return WorkerStatus(None, trouble=str(error))
        if not mark or not (found := re.match(rf"({job.RUNNING}|{job.LOST}|\d+)( kept)?", output)):
            return WorkerStatus(None, trouble="it gave no status")
        if log:
            with suppress(OSError):  # a full disk here is no reason to lose sight of the pod
                copy = self.launch.folder / f"worker-{worker}.log"
                copy.write_bytes(log.encode(errors="surrogateescape"))
        return WorkerStatus(found[1], bool(found[2]))

    def _start(self, worker: int) -> None:
        request = self.request
        # JAX finds the numbers itself, but a study needs them before it starts JAX.
        join = (
            "FIDICL_COORDINATOR=${FIDICL_COORDINATOR:-auto} "
            f"FIDICL_PROCESSES={request.hosts} FIDICL_PROCESS_ID={worker} "
        )
        self._ssh(
            f"cd ~/fidicl/tree/{shlex.quote(request.directory)} && "
            f"{join if request.hosts > 1 else ''}{PLATFORM}=tpu {PROGRESS}={_PROGRESS} "
            f"{_JOB.format('start')} ~/fidicl/env/bin/fidicl {shlex.join(request.command)}",
            worker,
        )

    def _run_on_all(self, script: str) -> None:
        """Runs `script` on all workers. They print their statuses, which gcloud's own hides."""
        output = self._ssh(f"({script}) 2>&1; echo {_MARK}$?", "all", _SLOW)
        statuses = re.findall(rf"{_MARK}(\d+)", output)
        if set(statuses) - {"0"}:
            words = re.sub(rf"{_MARK}\d+", "", output).split()
            raise WorkerError(f"A worker's set-up failed: {' '.join(words)[-1000:]}")
        if len(statuses) < self.request.hosts and not self._tools.dry:
            raise ToolError(f"{len(statuses)} of {self.request.hosts} workers answered")

    def _ssh(self, script: str, worker: int | str, seconds: float = 300) -> str:
        words = ("ssh", self.request.pod, f"--worker={worker}", f"--command={script}")
        return self._gcloud("tpu-vm", *words, seconds=seconds)

    def _gcloud(self, *words: str, seconds: float = 300) -> str:
        where = (f"--project={self.request.project}", f"--zone={self.request.zone}")
        return self._tools.run(["gcloud", "compute", "tpus", *words, *where, "--quiet"], seconds)
