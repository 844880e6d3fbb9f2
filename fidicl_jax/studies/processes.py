"""A study's commands as child processes, each with its share of the host's GPUs."""

import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from fidicl_jax.cli import terminal
from fidicl_jax.errors import InputError

PROGRAM = [sys.executable, "-m", "fidicl_jax.studies.child"]
_PROBE = """
import sys
from fidicl_jax.cli import hardware
try:
    for platform in sys.argv[1:] or [None]:
        hardware.Hardware(platform=platform).check_platform()
except ValueError as error:
    sys.exit(str(error))
print(hardware.describe())
"""


@cache
def devices(*platforms: str) -> str:
    """Names this host's devices, and insists on `platforms`. In a child, which gives them back."""
    done = subprocess.run(
        [sys.executable, "-c", _PROBE, *platforms],
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        capture_output=True,
        errors="replace",
    )
    if done.returncode:
        raise InputError((done.stderr.strip() or "JAX cannot start").splitlines()[-1])
    return done.stdout.strip()


def visible_gpus() -> list[str]:
    """Found without JAX, which would take their memory."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    if named is None and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        found = subprocess.run(query, capture_output=True, text=True, check=False)
        named = "" if found.returncode else found.stdout
    return (named or "").replace(",", " ").split()


class _Child(NamedTuple):
    process: subprocess.Popen[str]
    echo: threading.Thread
    gpus: list[str]


class Processes:
    """With no GPUs to share out, it runs one command at a time."""

    def __init__(self, gpus: Sequence[str]) -> None:
        self._gpus = list(gpus)
        self.running: dict[str, _Child] = {}

    def start(self, name: str, arguments: Sequence[str], devices: int) -> bool:
        """False if there is no room yet."""
        taken = {gpu for child in self.running.values() for gpu in child.gpus}
        gpus = [gpu for gpu in self._gpus if gpu not in taken][:devices]
        if self.running and len(gpus) < devices:
            return False
        process = subprocess.Popen(
            [*PROGRAM, *arguments],
            env=os.environ | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,  # the study prints its own tables at the end
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )

        def echo() -> None:
            for line in process.stderr or ():
                terminal.say(f"[{name}] {line.rstrip()}")

        self.running[name] = _Child(process, threading.Thread(target=echo, daemon=True), gpus)
        self.running[name].echo.start()
        return True

    def wait(self) -> tuple[str, int]:
        """The next to end, and its exit status."""
        while True:
            for name, child in self.running.items():
                if child.process.poll() is not None:
                    child.echo.join(5)
                    with child.process:  # closes its pipes
                        del self.running[name]
                    return name, child.process.returncode
            time.sleep(0.05)

    def stop(self) -> None:
        """Lets each training save."""
        for child in self.running.values():
            child.process.terminate()
        while self.running:
            self.wait()
