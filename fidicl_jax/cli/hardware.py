"""The flags that choose devices, and join the processes of several hosts."""

import argparse

from fidicl_jax.io import hosts as _hosts
from fidicl_jax.model.hardware import Hardware, describe  # noqa: F401


def join(args: argparse.Namespace) -> None:
    _hosts.join(args.coordinator, args.processes, args.process_id)
