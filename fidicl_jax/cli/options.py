"""Flags that several commands share."""

import argparse
import csv

from fidicl_jax.fusion.methods import METHODS
from fidicl_jax.predict.settings import DEFAULT_MODEL

FUSIONS = f"auto (default), readout, {', '.join(METHODS)}, finetune, t-few"


def names(text: str) -> tuple[str, ...]:
    """Separated by commas. A name with a comma goes in double quotes, as in a CSV."""
    return tuple(next(csv.reader([text.replace("\n", " ")], skipinitialspace=True)) or [""])


def numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def shares(text: str) -> str | dict[str, float]:
    if "=" not in text:
        return text
    pairs = [pair.rpartition("=") for pair in names(text)]
    return {name: float(share) for name, _, share in pairs}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def add_model(group: argparse._ActionsContainer) -> None:
    group.add_argument("--model", help=f"a Hub name, folder or URL (default: {DEFAULT_MODEL})")
    group.add_argument("--dtype", help="auto (default), float32, bfloat16 or int8")


def add_scoring(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    add("--layout", help="paper or t5")
    add("--ensemble-rule", metavar="RULE", help="mean-log-prob or sum-prob")
    add("--length-normalize", action=argparse.BooleanOptionalAction, help="score by token means")
