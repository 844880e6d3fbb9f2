"""Slurm: submits `slurm.sh`, which requeues itself on preemption and at the time limit."""

import math
import os
import re
import time
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from fidicl_jax.errors import InputError, quote, warn
from fidicl_jax.io.program import PLATFORM
from fidicl_jax.launch import job, launches, shell
from fidicl_jax.launch.launches import Launch, Need

RETRIES = 20
_RESERVED = ("--nodes", "-N", "--ntasks", "--job-name", "-J", "--output", "-o", "--array", "-a")
_TRIAL_MINUTES = 10
_CPUS, _GIGABYTES = 4, 32  # for each GPU; a site's default is often one CPU for the whole job
_TIME = re.compile(r"(?:(\d+)-)?(\d+(?::\d+){0,2})")


def run(
    launch: Launch,
    tools: shell.Shell,
    command: Sequence[str],
    needs: Sequence[Need],
    *,
    nodes: int,
    gpus: int | None,
    retries: int | None,
    sbatch: Sequence[str],
    array: bool = False,
) -> None:
    """Submits `fidicl COMMAND` as one job or, with `array`, as a job for each run of a study."""
    tools.require("sbatch", "srun", "squeue", "scancel", "scontrol")
    launches.check_spans(command, nodes)
    if taken := [flag for flag in sbatch if flag.startswith(_RESERVED)]:
        raise InputError(f"the launcher sets {taken[0]} itself; see --nodes, --gpus and --array")
    flags = f"--nodes {nodes} " + (f"--gpus {gpus}" if gpus else "with no --gpus")
    asks_gpus = gpus or _has_flag(sbatch, "--gres=gpu", "--gpus", "-G")
    platform = "gpu" if asks_gpus or _has_flag(sbatch, "--gres", "--exclusive") else "cpu"
    launches.check_needs(needs, platform, nodes, gpus and nodes * gpus, flags)
    runs = _array_runs(needs) if array else {}
    minutes = _minutes(sbatch)
    if retries is None:
        retries = RETRIES if minutes > _TRIAL_MINUTES else 0
        if not retries:
            warn(f"a job of {minutes} minute(s) is a trial, and is requeued only with --retries")
    name, folder = launch.new_resource(), launch.folder
    if not tools.dry:
        if launch.exists() and _queued(launch):
            raise launch.in_use()
        launch.write({"command": command, "job": name} | ({"runs": list(runs)} if runs else {}))
        for stale in (*folder.glob("exit*"), folder / "stop"):
            stale.unlink(missing_ok=True)
        (folder / "runs").write_text("".join(f"{run}\n" for run in runs))
    # The notice may come a minute early, so a short job gets less of it, or none.
    notice = int(min(job.SAVE_SECONDS, 60 * minutes / 5))
    held = any(runs.values())
    submitted = tools.run(
        [
            "sbatch",
            *([f"--signal=TERM@{notice}"] if minutes > 2 else []),
            *_resources(gpus, sbatch),
            *sbatch,  # of two values the later holds, so the user may set the signal
            f"--job-name={name}",
            f"--nodes={nodes}",
            "--ntasks-per-node=1",
            *([f"--gres=gpu:{gpus}"] if gpus else []),
            *([f"--array=0-{len(runs) - 1}"] if runs else []),
            *(["--hold", "--parsable"] if held else []),
            "--requeue",
            "--open-mode=append",
            f"--output={str(folder / 'log').replace('%', '%%')}{'-%a' if runs else ''}",
            str(Path(__file__).with_name("slurm.sh")),
            *(str(folder), str(retries)),
            *(["env", f"{PLATFORM}=gpu"] if asks_gpus else []),
            *(*launches.FIDICL, *command),
        ]
    )
    if held:
        _set_dependencies(
            tools, "JOB" if tools.dry else submitted.split()[-1].partition(";")[0], runs
        )


def status(launch: Launch) -> str:
    queued = _queued(launch)
    if not (runs := launch.read().get("runs")):
        live = [f"{state.lower()}, as job {number}" for number, state in queued.items()]
        return live[0] if live else _ending(launch, "exit")
    states = {number.rpartition("_")[2]: state.lower() for number, state in queued.items()}
    endings = [states.get(str(i)) or _ending(launch, f"exit-{i}") for i in range(len(runs))]
    counts = ", ".join(f"{count} {state}" for state, count in Counter(endings).items())
    return "\n  ".join([counts, *map("{}: {}".format, runs, endings)])


def log(launch: Launch) -> str:
    if not (runs := launch.read().get("runs")):
        return launch.text("log")
    logs = {run: launch.text(f"log-{index}") for index, run in enumerate(runs)}
    return "".join(f"Run {run}:\n{text}\n" for run, text in logs.items() if text)


def stop(launch: Launch) -> None:
    """Cancels the waiting jobs, and lets the running ones save before they are cancelled."""
    if not (queued := _queued(launch)):
        return
    (launch.folder / "stop").touch()
    if waiting := [number for number, state in queued.items() if state != "RUNNING"]:
        shell.run(["scancel", *waiting])
    # A plain scancel would leave no time to save.
    if running := {number for number, state in queued.items() if state == "RUNNING"}:
        shell.run(["scancel", "--signal=TERM", *sorted(running)])
        deadline, pause = time.monotonic() + job.SAVE_SECONDS, 0.1
        while "RUNNING" in _queued(launch).values() and time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, 10))
    if left := [number for number, state in _queued(launch).items() if state != "COMPLETING"]:
        shell.run(["scancel", *left])


def _array_runs(needs: Sequence[Need]) -> dict[str, Sequence[str]]:
    """Returns the study's runs, each with the runs that it waits for."""
    if not needs or not needs[0].run:
        raise InputError("--array is for a study, and gives each of its runs a job")
    if re.match(r"(?!file:)\w+://", needs[0].workdir):
        raise InputError("--array needs a --workdir on a shared file system, not in a bucket")
    if any(need.reads_store and not need.store for need in needs):
        raise InputError(f"{launches.NO_STORE} --store DIR, and add --store DIR to the command")
    return {need.run: need.after for need in needs}


def _set_dependencies(tools: shell.Shell, number: str, runs: dict[str, Sequence[str]]) -> None:
    """sbatch gives all the elements the same dependencies, so these are set afterwards."""
    ids = {run: f"{number}_{index}" for index, run in enumerate(runs)}
    try:
        # An update gives an element a record of its own. Until then they share one, and Slurm
        # may take a dependency between two of them for a circle.
        for run in runs:
            tools.run(["scontrol", "update", f"JobId={ids[run]}", f"Comment={run}"])
        for run, after in runs.items():
            if after:  # after any ending: the study knows whether the model is there
                needed = ":".join(["afterany", *(ids[other] for other in after)])
                tools.run(["scontrol", "update", f"JobId={ids[run]}", f"Dependency={needed}"])
        tools.run(["scontrol", "release", number])
    except shell.ToolError as error:
        raise InputError(f"{error}. The array is held; remove it with: scancel {number}") from None


def _has_flag(sbatch: Sequence[str], *starts: str) -> bool:
    return any(flag.startswith(starts) for flag in sbatch)


def _resources(gpus: int | None, sbatch: Sequence[str]) -> list[str]:
    """Returns CPU and memory flags, unless the user gave them. --exclusive sets only the CPUs."""
    flags = []
    if gpus and not _has_flag(sbatch, "--cpus-per", "-c", "--exclusive"):
        flags.append(f"--cpus-per-task={_CPUS * gpus}")
    preset = any(name.startswith("SBATCH_MEM_PER") for name in os.environ)
    if gpus and not preset and not any(re.match(r"--mem(=|$|-per)", flag) for flag in sbatch):
        flags.append(f"--mem={_GIGABYTES * gpus}G")
    return flags


def _minutes(sbatch: Sequence[str]) -> float:
    """Returns the time limit, as sbatch rounds it, or infinity if none is given."""
    text = os.environ.get("SBATCH_TIMELIMIT") or "0"
    for flag, following in pairwise([*sbatch, ""]):
        if given := re.fullmatch(r"(?:--time(?:=|$)|-t)(.*)", flag):
            text = given[1].strip() or following
    if text.upper() in ("-1", "INFINITE", "UNLIMITED"):
        return math.inf
    if not (found := _TIME.fullmatch(text)):
        raise InputError(f"{quote(text)} is not a time limit; write one such as 30 or 4:00:00")
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(found[1] or 0) + sum(map(math.prod, zip(parts, units, strict=False)))
    return math.ceil(seconds / 60) or math.inf


def _ending(launch: Launch, name: str) -> str:
    if code := launch.text(name).strip():
        return launches.describe(code)
    return "stopped" if (launch.folder / "stop").exists() else launches.describe(job.LOST)


def _queued(launch: Launch) -> dict[str, str]:
    """Returns each unended job's state by its number. It asks by name, as numbers are reused."""
    record = launch.read()
    array = ["--array"] if "runs" in record else []
    flags = ["--noheader", "--me", *array, f"--name={record['job']}"]
    words = shell.run(["squeue", *flags, "--format=%i %T"]).split()
    return dict(zip(words[::2], words[1::2], strict=True))
