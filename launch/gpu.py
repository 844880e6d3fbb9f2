"""One GPU host: picks free devices, and runs the command on them, detached."""

import os
from collections.abc import Sequence

from fidicl_jax.errors import InputError
from fidicl_jax.io.program import PLATFORM
from fidicl_jax.launch import job, launches, shell
from fidicl_jax.launch.launches import Launch, Need

_IDLE_MIB = 1024  # a desktop takes less, and any training more
_QUERY = ("nvidia-smi", "--query-gpu=index,uuid,memory.used", "--format=csv,noheader,nounits")


def run(
    launch: Launch,
    tools: shell.Shell,
    command: Sequence[str],
    needs: Sequence[Need],
    *,
    gpus: int | None,
) -> None:
    """Starts `fidicl COMMAND` on `gpus` free GPUs, or on as many as it needs or are free."""
    launches.check_needs(needs, "gpu", 1, gpus, f"--gpus {gpus}" if gpus else "a GPU host")
    if launch.running():
        raise launch.in_use()
    if needs and not needs[0].run:  # a study's runs share out all that it gets
        gpus = gpus or needs[0].devices
    free = [str(index) for index in range(gpus or 1)] if tools.dry else _free_gpus()
    if len(free) < (gpus or 1):
        raise InputError(
            f"{len(free)} GPU(s) are free, and this needs {gpus or 1}; see nvidia-smi, "
            "CUDA_VISIBLE_DEVICES and: fidicl launch gpu status"
        )
    devices = free[:gpus]
    if not tools.dry:
        launches.check_needs(needs, "gpu", 1, len(devices), "this host")
        launch.write({"command": command, "devices": devices})
    # CUDA numbers devices as nvidia-smi does only in this order.
    chosen = ("CUDA_DEVICE_ORDER=PCI_BUS_ID", f"CUDA_VISIBLE_DEVICES={','.join(devices)}")
    launch.detach(tools, ["env", *chosen, f"{PLATFORM}=gpu", *launches.FIDICL, *command])


def status(launch: Launch) -> str:
    return f"{launch.status()}, on GPU {','.join(launch.read()['devices'])}"


def log(launch: Launch) -> str:
    return launch.text("log")


def stop(launch: Launch) -> None:
    job.stop(launch.folder)


def _free_gpus() -> list[str]:
    # A launch takes a while to fill its devices' memory, and a study empties it between runs.
    running = filter(Launch.running, launches.every("gpu"))
    taken = {index for launch in running for index in launch.read()["devices"]}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    rows = (line.split(", ") for line in shell.run(_QUERY).splitlines())
    return [
        index
        for index, uuid, used in rows
        if index not in taken
        and (visible is None or {index, uuid} & set(visible.replace(" ", "").split(",")))
        and not (used.isdecimal() and int(used) > _IDLE_MIB)  # some devices do not say
    ]
