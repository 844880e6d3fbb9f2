"""What all launchers share: a folder for each named launch, with its record, log and status."""

import os
import re
import secrets
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from fidicl_jax.errors import InputError, quote, unknown
from fidicl_jax.io.versioned import read_versioned, write_versioned
from fidicl_jax.launch import job
from fidicl_jax.launch.shell import Shell

FORMAT_VERSION = 1
FIDICL = (sys.executable, "-m", "fidicl_jax")
MULTI_HOST = ("train", "evaluate", "study")  # the commands that span hosts, and read a store
NO_STORE = "several hosts cannot build a store; with the same --gin_file, run fidicl tasks build"
_NAME = re.compile(r"[a-z][a-z0-9-]{0,39}")  # what Cloud TPU takes, with room for a suffix
_RECORD = "launch.json"
_ENDINGS = {
    job.RUNNING: "running",
    job.LOST: "ended without an exit status",
    "0": "finished",
    "143": "stopped",
}


@dataclass(frozen=True, kw_only=True)
class Need:
    """What a command's settings ask of the machines. A study has one for each of its commands."""

    platform: str | None = None
    devices: int | None = None
    divisor: int = 1  # fsdp x tensor, which must divide the number of devices
    reads_store: bool = False
    store: str | None = None
    imports_tasks: bool = False  # through the user's modules
    run: str = ""  # in a study, the run's name
    workdir: str = ""  # the study's folder
    after: Sequence[str] = ()  # the runs that it needs


@dataclass(frozen=True)
class Launch:
    """A named launch of one kind (tpu, gpu or slurm), and its folder on this machine."""

    kind: str
    name: str

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise InputError(
                f"{quote(self.name)} cannot name a launch; use up to 40 small letters, digits and "
                "hyphens, with a letter first"
            )

    @property
    def folder(self) -> Path:
        return _root() / self.kind / self.name

    def exists(self) -> bool:
        return (self.folder / _RECORD).exists()

    def read(self) -> dict[str, Any]:
        """Returns the launch's record, or raises an `InputError` that suggests other names."""
        if self.exists():
            return read_versioned(self.folder / _RECORD, FORMAT_VERSION)
        if names := [launch.name for launch in every(self.kind)]:
            raise unknown(f"{self.kind} launch", self.name, names)
        raise InputError(f"no {self.kind} launch was started from this account on this machine")

    def write(self, record: Mapping[str, Any]) -> None:
        write_versioned(self.folder / _RECORD, FORMAT_VERSION, record, indent=2)

    def new_resource(self) -> str:
        """Returns a unique name for a pod or a job, so that no one else's is ever deleted."""
        return f"{self.name}-{secrets.token_hex(5)}"

    def running(self) -> bool:
        return job.status(self.folder) == job.RUNNING

    def in_use(self) -> InputError:
        """Returns the error for starting a launch that has not ended."""
        return InputError(
            f"{self.name} is still running; choose another name, or first run: "
            f"fidicl launch {self.kind} stop {self.name}"
        )

    def detach(self, shell: Shell, command: Sequence[str]) -> None:
        """Starts `command` on this machine, in a process that outlives the terminal."""
        shell.run([sys.executable, "-IS", job.__file__, "start", str(self.folder), *command])

    def status(self) -> str:
        return describe(job.status(self.folder))

    def text(self, name: str) -> str:
        """Returns the content of a file in the folder, such as "log", or "" if it is absent."""
        path = self.folder / name
        return path.read_text(errors="replace") if path.exists() else ""


def every(kind: str) -> list[Launch]:
    """Returns all the launches of a kind that were started from this account and machine."""
    return [Launch(kind, path.parent.name) for path in sorted(_root().glob(f"{kind}/*/{_RECORD}"))]


def check_token_hidden(command: Sequence[str]) -> None:
    if (token := os.environ.get("HF_TOKEN")) and any(token in word for word in command):
        raise InputError("the command holds HF_TOKEN's value, which others could read; remove it")


def check_spans(command: Sequence[str], hosts: int) -> None:
    if hosts > 1 and command[0] not in MULTI_HOST:
        raise InputError(f"{command[0]} runs on one host, and this asks for {hosts}")


def check_needs(
    needs: Sequence[Need], platform: str, hosts: int, devices: int | None, flags: str
) -> None:
    """Refuses what cannot run on the machines that `flags` ask for. None is an unknown count."""
    for need in needs:
        whose = f"run {need.run}: " if need.run else ""
        if need.platform not in (None, "cpu", platform):
            raise InputError(
                f"{whose}Hardware.platform is {need.platform}, but {flags} gives no "
                f"{need.platform.upper()}; change it, or use another hardware file"
            )
        if hosts > 1 and need.reads_store and not need.store and platform != "tpu":
            raise InputError(f"{NO_STORE} --store DIR, and add --store DIR to the command")
        if devices is None or need.platform == "cpu":
            continue
        given = devices
        if need.run and hosts == 1 and platform == "gpu":  # a study shares out one host's GPUs
            given = min(devices, need.devices or need.divisor)
        if need.devices not in (None, given):
            raise InputError(
                f"{whose}Hardware.devices is {need.devices}, but {flags} gives {devices}; change "
                "it, or use another hardware file"
            )
        if given % need.divisor:
            raise InputError(
                f"{whose}fsdp x tensor is {need.divisor}, which does not divide the {devices} "
                f"device(s) of {flags}"
            )


def describe(status: str) -> str:
    """Puts a result of `job.status` into words."""
    return _ENDINGS.get(status, f"failed with status {status}")


def _root() -> Path:
    # Not the cache, which users feel free to delete: a record may be all that names a pod.
    return platformdirs.user_state_path("fidicl") / "launch"
