"""Checks the arguments of the calls on files, and guards their outputs, before a model loads."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import PositiveInt, TypeAdapter

from fidicl_jax.data.tables import check_output
from fidicl_jax.data.tables.file import STDIN
from fidicl_jax.errors import InputError
from fidicl_jax.io.atomic import check_writable
from fidicl_jax.io.checked import check
from fidicl_jax.io.outputs import check_distinct, claimed
from fidicl_jax.predict import bundle, storage
from fidicl_jax.predict import fast as students
from fidicl_jax.predict.inputs import plain_number

# The arguments that a saved classifier has settled, and those for only one kind of prediction.
_FITTING = (
    *("support", "choices", "template", "fusion", "layout", "ensemble_rule"),
    *("length_normalize", "multi_label", "max_tokens", "keep_tail", "windows"),
)
_READING = ("columns", "format", "sheet", "separator", "quoting", "encoding")
_GENERATING = ("beams", "max_new_tokens")
_CLASSIFYING = (
    *("choices", "choices_column", "classifier", "save_classifier", "descriptions", "top"),
    *("threshold", "priors", "multi_label", "explain", "length_normalize", "encoder"),
    *("embedding_column", "unlabelled", "fast", "agreement", "estimate", "none_label"),
)
# `Settings`, `Search`, `Hardware` and `Prompt` check the other arguments.
_TYPES: dict[str, TypeAdapter[Any]] = {
    **dict.fromkeys(
        ["queries", "support", "add", "descriptions", "template", "pool", "labelled"],
        TypeAdapter(str | Path),
    ),
    **dict.fromkeys(
        ["dtype", "separator", "encoding", "format", "embedding_column"], TypeAdapter(str)
    ),
    **dict.fromkeys(["unlabelled", "encoder"], TypeAdapter(str | Path)),
    "remove": TypeAdapter(str | Path | Sequence[int]),
    "shard": TypeAdapter(tuple[int, int]),
    "tuning": TypeAdapter(Mapping[str, Any]),
    "on_row": TypeAdapter(Callable[..., Any]),
    **dict.fromkeys(["length_normalize", "fast", "estimate"], TypeAdapter(bool)),
    **dict.fromkeys(["limit", "top", "explain"], TypeAdapter(PositiveInt)),
    **dict.fromkeys(["columns", "query_columns"], TypeAdapter(Sequence[str])),
    **dict.fromkeys(
        ["multi_label", "keep_tail", "generate", "quoting", "include_model"], TypeAdapter(bool)
    ),
}


def check_arguments_of(arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> set[str]:
    """Makes the checks that all calls on files share, and returns the names that were given."""
    given = {name for name, value in arguments.items() if value is not defaults.get(name)}
    for name, adapter in _TYPES.items():
        if name in given:
            check(adapter, plain_number(arguments[name]), name)
    for name in arguments.get("reading", ()):
        if name not in _READING:
            raise TypeError(f"unexpected keyword argument {name!r}")
    if "save_classifier" not in given:
        _refuse(given, ["include_model"], "needs --save-classifier")
    if "classifier" in given:
        _refuse(given, _FITTING, "cannot change a saved classifier")
    return given


def _refuse(given: set[str], names: Iterable[str], why: str) -> None:
    for name in names:
        if name in given:
            raise InputError(f"--{name.replace('_', '-')} {why}")


def check_arguments(arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Refuses arguments of `predict_file` that have the wrong type, or do not go together."""
    given = check_arguments_of(arguments, defaults)
    refuse = partial(_refuse, given)
    if "generate" in given:
        refuse(_CLASSIFYING, "does not go with --generate")
    else:
        refuse(_GENERATING, "needs --generate")
    if "queries" not in given and ("output" in given or "save_classifier" not in given):
        raise InputError("give the rows to classify with --queries")
    if "queries" not in given:
        refuse(["shard", "estimate", *["fast"] * bool(arguments["fast"])], "needs --queries")
    if arguments["fast"]:
        refuse(["explain"], "does not go with --fast, whose student cannot explain itself")
    if arguments["estimate"]:
        refuse(["save_classifier"], "does not go with --estimate, which writes nothing")
    if "agreement" in given:
        students.check_agreement(plain_number(arguments["agreement"]))
        refuse(["agreement"] * (not (arguments["fast"] or arguments["estimate"])), "needs --fast")
    if "shard" in given and not 1 <= arguments["shard"][0] <= arguments["shard"][1]:
        raise InputError("there is no shard {}/{}: shards count from 1".format(*arguments["shard"]))
    if "classifier" not in given:
        refuse(["add"], "adds to a saved classifier; name one with --classifier")
        refuse(["remove"], "removes from a saved classifier; name one with --classifier")
    elif "add" not in given:
        refuse(["descriptions"], "cannot change a saved classifier")


def guard_files(
    output: Path | None,
    save_to: Path | None,
    classifier: Path | None,
    inputs: Sequence[str | Path | None],
    *,
    extending: bool,
    include_model: bool = False,
) -> AbstractContextManager[None]:
    """Checks that the outputs can be written, and returns the lock on them."""
    if inputs.count(STDIN) > 1:
        raise InputError("only one file can be standard input")
    if save_to and include_model:
        bundle.make_folder(save_to)
    save_to, classifier = (path and storage.classifier_file(path) for path in (save_to, classifier))
    check_distinct([output, save_to], inputs)
    # An extended classifier holds all of the old one, and so may take its place.
    check_distinct([output] if extending else [output, save_to], [classifier])
    if output:
        check_output(output)
    if save_to:
        check_writable(save_to)
    return claimed(output, save_to)
