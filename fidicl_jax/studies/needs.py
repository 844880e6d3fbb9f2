"""Works out what an experiment asks of its machines, so that a launcher can refuse it early."""

import sys
from dataclasses import replace
from pathlib import Path

from fidicl_jax.config.experiment import Experiment
from fidicl_jax.errors import InputError
from fidicl_jax.launch.launches import Need
from fidicl_jax.studies.expansion import expand


def command_need(config: Experiment) -> Need:
    """Returns what one training, evaluation or benchmark needs. It touches no device."""
    for module in config.data.modules:
        if module.endswith(".py") and not Path(module).is_file():
            raise InputError(f"{module}: no such file")
    return Need(
        platform=config.hardware.platform,
        devices=config.hardware.devices,
        divisor=(config.hardware.fsdp or 1) * (config.hardware.tensor or 1),
        reads_store=True,
        store=config.data.store,
        imports_tasks="fidicl_jax.tasks" in sys.modules,
    )


def training_need(config: Experiment) -> Need:
    """Checks a training's settings, and returns what it needs."""
    config.training_settings()
    return command_need(config)


def study_needs(study: Experiment, workdir: str) -> list[Need]:
    """Returns what each command of a study needs. A run that only selects has an empty need."""
    found = []
    for name, run in expand(study).items():
        for config in run.configs.values():
            config.data.load_modules()  # as the study will, which may need the tasks extra
        needs = [command_need(config) for config in run.configs.values()] or [Need()]
        found += [
            replace(need, run=name, after=run.dependencies, workdir=workdir) for need in needs
        ]
    return found
