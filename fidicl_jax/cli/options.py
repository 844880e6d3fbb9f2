"""Flags that several commands share."""

import argparse

from fidicl_jax.predict.settings import DEFAULT_MODEL


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def add_model(group: argparse._ActionsContainer) -> None:
    group.add_argument("--model", help=f"a Hub name or a folder (default: {DEFAULT_MODEL})")
    group.add_argument("--dtype", default="auto", help="auto (default), float32 or bfloat16")
