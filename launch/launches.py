"""What all launchers share: a folder for each named launch, with its record, log and status."""

import re
import secrets
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from fidicl_jax.errors import InputError, quote, unknown
from fidicl_jax.launch import job
from fidicl_jax.launch.shell import Shell
from fidicl_jax.versioned import read_versioned, write_versioned

FORMAT_VERSION = 1
FIDICL = (sys.executable, "-m", "fidicl_jax")
JOINING = ("train", "evaluate", "study")  # the commands that read a store, and span hosts
_NAME = re.compile(r"[a-z][a-z0-9-]{0,39}")  # what Cloud TPU takes, with room for a suffix
_RECORD = "launch.json"
_ENDINGS = {
    job.RUNNING: "running",
    job.LOST: "ended without an exit status",
    "0": "finished",
    "143": "stopped",
}


@dataclass(frozen=True)
class Launch:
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
        if self.exists():
            return read_versioned(self.folder / _RECORD, FORMAT_VERSION)
        if names := [one.name for one in every(self.kind)]:
            raise unknown(f"{self.kind} launch", self.name, names)
        raise InputError(f"no {self.kind} launch was started from this account on this machine")

    def write(self, record: Mapping[str, Any]) -> None:
        write_versioned(self.folder / _RECORD, FORMAT_VERSION, record, indent=2)

    def new_resource(self) -> str:
        """A name for a pod or a job. Nobody else's has it, so nobody else's is ever deleted."""
        return f"{self.name}-{secrets.token_hex(5)}"

    def running(self) -> bool:
        return job.status(self.folder) == job.RUNNING

    def in_use(self) -> InputError:
        return InputError(
            f"{self.name} is still running; choose another name, or first run: "
            f"fidicl launch {self.kind} stop {self.name}"
        )

    def detach(self, shell: Shell, command: Sequence[str]) -> None:
        shell.run([sys.executable, "-IS", job.__file__, "start", str(self.folder), *command])

    def status(self) -> str:
        return describe(job.status(self.folder))

    def log(self) -> str:
        path = self.folder / "log"
        return path.read_text(errors="replace") if path.exists() else ""


def every(kind: str) -> list[Launch]:
    return [Launch(kind, path.parent.name) for path in sorted(_root().glob(f"{kind}/*/{_RECORD}"))]


def check_joins(command: Sequence[str], hosts: int) -> None:
    if hosts > 1 and command[0] not in JOINING:
        raise InputError(f"{command[0]} runs on one host, and this asks for {hosts}")


def describe(status: str) -> str:
    return _ENDINGS.get(status, f"failed with status {status}")


def _root() -> Path:
    # Not the cache, which users feel free to delete: a record may be all that names a pod.
    return platformdirs.user_state_path("fidicl") / "launch"
