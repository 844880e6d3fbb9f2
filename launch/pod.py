"""A Cloud TPU queued resource and its workers: every gcloud command that touches them."""

import json
import shlex
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from fidicl_jax.launch import job
from fidicl_jax.launch.launches import Launch
from fidicl_jax.launch.shell import Shell, ToolError

ARCHIVE = "fidicl-tree.tar.gz"
ACTIVE = "ACTIVE"
ENDED = (None, "FAILED", "SUSPENDING", "SUSPENDED", "DELETING")
_JOB = "python3 ~/fidicl/tree/launch/job.py {} ~/fidicl/job"
_MARK = "fidicl-status="
_SLOW = 1800  # seconds, for what takes minutes


@dataclass(frozen=True, kw_only=True)
class Request:
    """What was asked for. It is the launch's record."""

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
    def __init__(self, launch: Launch, request: Request, tools: Shell) -> None:
        self.launch, self.request, self._tools = launch, request, tools

    @classmethod
    def of(cls, launch: Launch) -> "Pod":
        return cls(launch, Request(**launch.read()), Shell())

    def state(self) -> str | None:
        """None if there is no such pod. `describe` would not tell that from a failure to ask."""
        listed = json.loads(self._gcloud("queued-resources", "list", "--format=json") or "[]")
        for resource in listed:
            if resource["name"].rpartition("/")[2] == self.request.pod:
                return resource.get("state", {}).get("state", "CREATING")
        return None

    def create(self) -> None:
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
        archive, target = self.launch.folder / ARCHIVE, f"{self.request.pod}:~/"
        # With --worker=all, scp refuses unless gcloud's key is in an SSH agent.
        copy = partial(self._gcloud, "tpu-vm", "scp", str(archive), target, seconds=_SLOW)
        self._on_each(lambda worker: copy(f"--worker={worker}"))
        self._ssh(
            "rm -rf ~/fidicl/tree ~/fidicl/job && mkdir -p ~/fidicl/tree && "
            f"tar -xzf ~/{ARCHIVE} -C ~/fidicl/tree && "
            f"bash ~/fidicl/tree/launch/install.sh ~/fidicl/env {shlex.quote(self.request.extras)}",
            seconds=_SLOW,
        )

    def start(self) -> None:
        # Together, since each process waits only a few minutes for the others.
        self._on_each(self._start)

    def stop(self) -> None:
        """Returns when all the workers have saved and exited."""
        self._ssh(f"test ! -e ~/fidicl/job || {_JOB.format('stop')}", seconds=_SLOW)

    def poll(self) -> list[str | None]:
        """Each worker's status, or None for no answer. Its log's end is kept here too."""
        # The status is read first, so that the log of a job that has ended is whole.
        ask = f"s=$({_JOB.format('status')}); tail -n 1000 ~/fidicl/job/log; echo {_MARK}$s"
        statuses: list[str | None] = []
        with TemporaryDirectory(prefix="fidicl-") as answers:
            with suppress(ToolError):  # some may have answered
                self._ssh(ask, f"--output-directory={answers}")
            for worker in range(self.request.hosts):
                answer = Path(answers, f"{worker}.log")
                text = answer.read_text(errors="replace") if answer.exists() else ""
                log, answered, status = text.rpartition(_MARK)
                if answered and log:
                    self.log(worker).write_text(log)
                statuses.append((status.split() or [job.LOST])[0] if answered else None)
        return statuses

    def log(self, worker: int) -> Path:
        return self.launch.folder / f"worker-{worker}.log"

    def _on_each(self, action: Callable[[int], object]) -> None:
        with ThreadPoolExecutor(1 if self._tools.dry else 16) as pool:
            list(pool.map(action, range(self.request.hosts)))

    def _start(self, worker: int) -> None:
        request = self.request
        # JAX finds the numbers itself, but a study needs them before it starts JAX.
        join = (
            "FIDICL_COORDINATOR=${FIDICL_COORDINATOR:-auto} "
            f"FIDICL_PROCESSES={request.hosts} FIDICL_PROCESS_ID={worker} "
        )
        self._ssh(
            f"cd ~/fidicl/tree/{shlex.quote(request.directory)} && "
            f"{join if request.hosts > 1 else ''}{_JOB.format('start')} "
            f"~/fidicl/env/bin/fidicl {shlex.join(request.command)}",
            worker=worker,
        )

    def _ssh(
        self, script: str, *flags: str, worker: int | str = "all", seconds: float = 300
    ) -> None:
        words = ("ssh", self.request.pod, f"--worker={worker}", *flags, f"--command={script}")
        self._gcloud("tpu-vm", *words, seconds=seconds)

    def _gcloud(self, *words: str, seconds: float = 300) -> str:
        where = (f"--project={self.request.project}", f"--zone={self.request.zone}")
        return self._tools.run(["gcloud", "compute", "tpus", *words, *where, "--quiet"], seconds)
