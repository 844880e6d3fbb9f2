"""Runs the tools that the launchers drive, or only prints their commands."""

import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from fidicl_jax.errors import InputError

_SLURM = "run this on a login node of the cluster"
_REMEDIES = {
    "gcloud": "install the Google Cloud CLI",
    "git": "install git, which lists the files to ship",
    "nvidia-smi": "run this on the GPU host, with NVIDIA's driver installed",
    **dict.fromkeys(("sbatch", "srun", "squeue", "scancel", "scontrol"), _SLURM),
}


class ToolError(InputError):
    """A tool ran, and failed."""


@dataclass(frozen=True)
class Shell:
    """Runs commands or, in a dry run, prints them and gives no output."""

    dry: bool = False

    def require(self, *tools: str) -> None:
        """Raises an `InputError`, with the remedy, if a tool is not installed."""
        for tool in tools:
            if not self.dry and not shutil.which(tool):
                remedy = _REMEDIES.get(tool, "install it")
                raise InputError(f"{tool} is not on the PATH; {remedy}")

    def run(self, command: Sequence[str], seconds: float = 300) -> str:
        """Returns the command's standard output. No shell reads its words."""
        if self.dry:
            print(shlex.join(command))
            return ""
        self.require(command[0])
        name = " ".join(takewhile(lambda word: not word.startswith("-"), command))
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="surrogateescape",
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            raise ToolError(f"{name} gave no answer in {seconds:g} seconds") from None
        if done.returncode:
            message = " ".join((done.stderr or done.stdout).split())[-1000:]
            raise ToolError(f"{name} failed with status {done.returncode}: {message}")
        return done.stdout


# For the commands that have no dry run.
require, run = Shell().require, Shell().run
