"""Flags that several commands share."""

import argparse
import csv
import os
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from fidicl_jax.fusion.methods import METHODS
from fidicl_jax.io import modules
from fidicl_jax.model.loading import DEFAULT_MODEL

if TYPE_CHECKING:
    from fidicl_jax.config.experiment import Experiment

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


def add_models(group: argparse._ActionsContainer) -> None:
    """Adds the flags for a classifier's models, and for the modules that its method may need."""
    add_model(group)
    add = group.add_argument
    add("--encoder", metavar="NAME", help="a sentence encoder to add, or none (default: auto)")
    add("--module", action="append", default=[], help="adds a method: a module or .py file")


def add_reading(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("reading")
    add = group.add_argument
    add("--text-column", metavar="NAME", help="default: text or input")
    add("--label-column", metavar="NAME", help="default: label or target")
    add("--embedding-column", metavar="NAME", help="your own vector for each row")
    add("--columns", type=names, metavar="A,B", help="names, for files with no header")
    add("--format", metavar="NAME", help="such as jsonl, for standard input or a misnamed file")
    add("--sheet", metavar="NAME", help="the workbook's sheet")
    add("--separator", metavar="CHAR", help="default: found from the header")
    add("--no-quoting", dest="quoting", action="store_false", help="read quote marks as text")
    add("--encoding", metavar="NAME", help="for text that is not Unicode or Windows-1252")
    return group


def arguments(args: argparse.Namespace, *own: str) -> dict[str, Any]:
    """Loads the user's modules, and returns the flags for the library: all but the `own` ones."""
    modules.load(args.module)
    others = ("run", "fidicl_command", "gin_bindings", "module", *own)
    return {name: value for name, value in vars(args).items() if name not in others}


def add_scoring(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    add("--layout", help="paper or t5; for a decoder-only model, space or newline")
    add("--windows", type=positive, metavar="N", help="groups of shots, for fid on such a model")
    add("--ensemble-rule", metavar="RULE", help="mean-log-prob or sum-prob")
    add("--length-normalize", action=argparse.BooleanOptionalAction, help="score by token means")


def add_devices(parser: argparse.ArgumentParser, *, hosts: bool = True) -> None:
    add = parser.add_argument_group("devices").add_argument
    add("--fsdp", type=positive, metavar="N", help="devices that share out the weights")
    add("--tensor", type=positive, metavar="N", help="devices that split each product")
    add("--attention", metavar="NAME", help="plain (default), cudnn on a GPU, pallas on a TPU")
    if not hosts:
        return
    add("--devices", type=positive, metavar="N", help="stop unless there are so many")
    for flag, kind, name, text in (
        ("coordinator", str, "HOST:PORT", "the first process, or auto on Cloud TPU and Slurm"),
        ("processes", positive, "N", "how many there are"),
        ("process-id", int, "I", "this one's number, from 0"),
    ):
        variable = f"FIDICL_{flag.upper().replace('-', '_')}"
        default = os.environ.get(variable) or None
        add(f"--{flag}", type=kind, metavar=name, default=default, help=f"{text} (${variable})")


class _Revisions(argparse.Action):
    def __call__(self, _: Any, flags: argparse.Namespace, value: Any, *__: Any) -> None:
        name, _, revision = value.partition("=")
        if not (name and revision):
            raise argparse.ArgumentError(self, "write it as in bigscience/P3=COMMIT")
        flags.revisions = (flags.revisions or {}) | {name: revision}


def add_data(parser: argparse.ArgumentParser, *, store: bool = True) -> None:
    add = parser.add_argument_group("data").add_argument
    add("--data-dir", metavar="DIR", help="a local mirror (default: $FIDICL_DATA_DIR, or the Hub)")
    add(
        "--module",
        dest="modules",
        action="append",
        help="adds tasks or methods: a module or .py file",
    )
    if store:
        add("--store", metavar="DIR", help="the token store, or its URL (default: in the cache)")
        add("--skip-absent", action="store_true", default=None, help="go on without absent data")
        add("--max-rows", type=positive, metavar="N", help="cap each train split")
        add(
            "--revision",
            dest="revisions",
            action=_Revisions,
            metavar="DATASET=REVISION",
            help="a Hub data set's commit, tag or branch (default: as at the store's first build)",
        )
        add("--workers", type=positive, metavar="N", help="processes that build")
    add_gin(parser)


def add_gin(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("gin (flags win over it; also --gin.NAME=VALUE)")
    group.add_argument("--gin_file", action="append", default=[], metavar="FILE", help="repeatable")


def config(args: argparse.Namespace, *sections: str) -> "Experiment":
    """Reads the gin files. A flag overrides the setting of its name in `sections`."""
    from fidicl_jax.config.experiment import load_for  # `predict` seldom needs its imports

    loaded = load_for(args.fidicl_command, args.gin_file, args.gin_bindings)
    flags = {
        f"{type(section).__name__}.{field.name}": getattr(args, field.name, None)
        for section in (getattr(loaded, name) for name in sections)
        for field in fields(section)
    }
    return loaded.override({name: value for name, value in flags.items() if value is not None})
