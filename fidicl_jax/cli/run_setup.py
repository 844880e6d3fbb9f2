"""The gin names of runs and hardware, for the commands that read their files."""

import argparse
from typing import get_type_hints

from fidicl_jax.cli import gin_files
from fidicl_jax.cli.hardware import Hardware
from fidicl_jax.evaluation.protocol import Protocol
from fidicl_jax.model.config import T5Config
from fidicl_jax.training.config import RunConfig

_PARTS = {name: gin_files.configurable(cls) for name, cls in get_type_hints(RunConfig).items()}
gin_files.configurable(T5Config)
gin_files.configurable(Hardware)


def make_run(args: argparse.Namespace) -> RunConfig:
    """From the gin files that have been parsed, and the flags of `Training`."""
    parts = {
        name: gin_files.make(cls, args if name == "training" else None)
        for name, cls in _PARTS.items()
    }
    return RunConfig(**parts)


def make_hardware(args: argparse.Namespace) -> Hardware:
    return gin_files.make(Hardware, args)


def task_names(run: RunConfig) -> list[str]:
    """All that the run reads from its store."""
    suites = Protocol(tasks=run.validation.tasks).task_names if run.validation.tasks else []
    return [*run.episodes.mixtures, *suites]
