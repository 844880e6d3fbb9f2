"""Starts a study's workers as child processes, each with its share of the host's GPUs."""

import logging
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fidicl_jax.config.experiment import Experiment
from fidicl_jax.errors import InputError
from fidicl_jax.io import program

log = logging.getLogger(__name__)

# Unbuffered, or what a module printed would come after the error that ends the worker.
PROGRAM = [sys.executable, "-u", "-m", "fidicl_jax.studies.worker"]
Hosts = tuple[str | None, int | None, int | None]  # the arguments of `hosts.join`


class Worker:
    """A running worker.py. Its messages are logged, after its name in brackets."""

    def __init__(
        self, name: str, config: Experiment, request: Mapping[str, Any], env: Mapping[str, str]
    ) -> None:
        sources = {"files": config.files, "bindings": config.bindings}
        try:
            message = pickle.dumps({**sources, "overrides": config.overrides, **request})
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise InputError(f"a setting cannot be sent to a run's process: {error}") from None
        self.last_line = ""
        self.process = subprocess.Popen(
            PROGRAM,
            env={**os.environ, **program.huge_pages(), **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._reader = threading.Thread(target=self._read, args=[name], daemon=True)
        self._reader.start()
        assert self.process.stdin
        with suppress(BrokenPipeError):  # it has died, and its exit status will say so
            self.process.stdin.write(message)
            self.process.stdin.flush()

    def _read(self, name: str) -> None:
        for line in self.process.stdout or ():
            self.last_line = line.decode(errors="replace").rstrip()
            if name:
                log.info("[%s] %s", name, self.last_line)

    def finish(self) -> int:
        """Waits for the process, and returns its exit status as a shell would report it."""
        status = self.process.wait()
        self._reader.join(5)
        with suppress(BrokenPipeError), self.process:  # closes its pipes
            pass
        return status if status >= 0 else 128 - status


class WorkerPool:
    """Runs as many workers as the GPUs have room for. With no GPUs, it runs one at a time."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._gpus = [] if hosts[0] else _visible_gpus()  # on several hosts, a run takes them all
        self._assigned: dict[str, list[str]] = {}
        self.running: dict[str, Worker] = {}

    def start_if_room(self, name: str, command: str, config: Experiment, devices: int) -> None:
        taken = {gpu for other in self.running for gpu in self._assigned[other]}
        gpus = self._assigned[name] = [gpu for gpu in self._gpus if gpu not in taken][:devices]
        if len(gpus) == devices or not self.running:
            env = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
            request = {"command": command, "hosts": self._hosts}
            self.running[name] = Worker(name, config, request, env)

    def wait(self) -> tuple[str, Worker]:
        """Returns the next worker to end, with its name."""
        while True:
            for name, worker in self.running.items():
                if worker.process.poll() is not None:
                    return name, self.running.pop(name)
            time.sleep(0.05)

    def stop(self) -> None:
        """Ends the workers, and gives each training time to save."""
        for worker in self.running.values():
            worker.process.terminate()
        while self.running:
            self.wait()[1].finish()


def check_in_worker(study: Experiment, only: str | None) -> str:
    """Checks that a new process can do the study's runs, and returns its devices in words.

    This process never starts JAX's backend, which would take the devices from its workers.
    """
    seqio = "fidicl_jax.tasks" in sys.modules and sys.modules["seqio"]
    tasks = [*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()] if seqio else []
    request = {"command": "check", "hosts": (None, None, None), "only": only, "tasks": tasks}
    worker = Worker("", study, request, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    if worker.finish():
        raise InputError(worker.last_line.removeprefix("error: ") or "JAX cannot start")
    return worker.last_line


def _visible_gpus() -> list[str]:
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    if named is None and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        found = subprocess.run(query, capture_output=True, text=True, check=False)
        named = "" if found.returncode else found.stdout
    return (named or "").replace(",", " ").split()
