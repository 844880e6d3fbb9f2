"""The child process that runs one of a study's commands. It reads a pickled request as input.

It reads the gin files itself, since they may import modules that register tasks or methods.
"""

import logging
import os
import pickle
import sys
import threading
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from fidicl_jax.api.evaluate import evaluate
from fidicl_jax.api.tasks import list_tasks
from fidicl_jax.config.experiment import Experiment, load_for
from fidicl_jax.errors import InputError
from fidicl_jax.io import hosts, program
from fidicl_jax.model import hardware
from fidicl_jax.studies.expansion import EVALUATE, TRAIN, expand


def _work(request: dict[str, Any]) -> None:
    command = request["command"]
    config = load_for(command, request["files"], request["bindings"]).override(request["overrides"])
    hosts.join(*request["hosts"])
    if command == TRAIN:
        from fidicl_jax.api.train import train  # Orbax takes seconds to import

        train(config, progress=True)
    elif command == EVALUATE:
        evaluate(config=config, progress=True)
    else:
        _check(config, request["only"], request["tasks"])


def _check(study: Experiment, only: str | None, parents_tasks: Sequence[str]) -> None:
    """Repeats the parent's checks in this new process, then checks and prints its devices."""
    try:
        runs = [run for name, run in expand(study).items() if only in (None, name)]
        for run in runs:
            for command, config in run.configs.items():
                for task in set(parents_tasks).intersection(run.tasks(command)):
                    list_tasks(config, task)
    except InputError as error:
        raise InputError(
            "a study's runs have processes of their own, which lack the tasks and methods that "
            f"this one registered; register them in a file, and name it in Data.modules ({error})"
        ) from None
    for run in runs:
        for config in run.configs.values():
            config.hardware.check_platform()
    print(hardware.describe())


def _exit_with_parent() -> None:
    """An orphan would keep its work folder locked."""
    os.read(0, 1)  # nothing more is sent, so this returns when the study's end of the pipe closes
    os._exit(137)  # as after SIGKILL, which Windows lacks


if __name__ == "__main__":
    log = logging.getLogger("fidicl_jax")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    warnings.showwarning = lambda message, *_: log.warning("warning: %s", message)
    work = partial(_work, pickle.load(sys.stdin.buffer))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    sys.exit(program.run(work, lambda message, _: log.error(message)))
