"""Slurm: submits `slurm.sh`, which requeues itself on preemption and at the time limit."""

import time
from collections.abc import Sequence
from pathlib import Path

from fidicl_jax.errors import InputError
from fidicl_jax.launch import job, launches, shell
from fidicl_jax.launch.launches import Launch

_OURS = ("--nodes", "-N", "--ntasks", "--job-name", "-J", "--output", "-o")


def run(
    launch: Launch,
    tools: shell.Shell,
    command: Sequence[str],
    *,
    nodes: int,
    gpus: int | None,
    retries: int,
    sbatch: Sequence[str],
) -> None:
    tools.require("sbatch", "srun", "squeue", "scancel", "scontrol")
    launches.check_joins(command, nodes)
    if taken := [flag for flag in sbatch if flag.startswith(_OURS)]:
        raise InputError(f"the launcher sets {taken[0]} itself; see its --nodes and --gpus")
    name, folder = launch.new_resource(), launch.folder
    if not tools.dry:
        if launch.exists() and _queued(launch):
            raise launch.in_use()
        launch.write({"command": command, "job": name})
        for stale in ("exit", "stop"):
            (folder / stale).unlink(missing_ok=True)
    tools.run(
        [
            "sbatch",
            f"--signal=TERM@{job.SAVE_SECONDS}",
            *sbatch,  # of two values the later holds, so the user may set the signal
            f"--job-name={name}",
            f"--nodes={nodes}",
            "--ntasks-per-node=1",
            *([f"--gres=gpu:{gpus}"] if gpus else []),
            "--requeue",
            "--open-mode=append",
            f"--output={str(folder / 'log').replace('%', '%%')}",
            str(Path(__file__).with_name("slurm.sh")),
            *(str(folder), str(retries), *launches.FIDICL, *command),
        ]
    )


def status(launch: Launch) -> str:
    if queued := _queued(launch):
        return f"{queued[1].lower()}, as job {queued[0]}"
    if (launch.folder / "exit").exists():
        return launches.describe((launch.folder / "exit").read_text().strip())
    return "stopped" if (launch.folder / "stop").exists() else launches.describe(job.LOST)


def stop(launch: Launch) -> None:
    if not (queued := _queued(launch)):
        return
    (launch.folder / "stop").touch()
    if queued[1] == "RUNNING":  # a plain scancel would leave no time to save
        shell.run(["scancel", "--signal=TERM", queued[0]])
        deadline, pause = time.monotonic() + job.SAVE_SECONDS, 0.1
        while _queued(launch) == queued and time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, 10))
    if queued := _queued(launch):
        shell.run(["scancel", queued[0]])


def _queued(launch: Launch) -> list[str]:
    """The job's number and state, if it has not ended. By name, since numbers are reused."""
    name = launch.read()["job"]
    return shell.run(["squeue", "--noheader", "--me", f"--name={name}", "--format=%i %T"]).split()
