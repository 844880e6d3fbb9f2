"""What makes two stored things the same: checkpoints, token files, runs and results.

These values are in users' folders, so none may change; `tests/test_identity.py` pins them. They
depend on no format's version, and on no class's `repr` or present list of fields.
"""

import dataclasses
import hashlib
import json
import sys
from collections.abc import Mapping
from typing import Any

from fidicl_jax.errors import InputError, warn

# The fields that always count, in the order in which they are hashed. Never add to these lists.
# Any other field counts only when it is not at its default, so a new field orphans nothing as
# long as its default keeps the behaviour from before it.
_ALWAYS = {
    "T5Config": "vocab_size d_model d_ff num_heads head_size encoder_layers decoder_layers "
    "activation gated tied_head rescale_output position_buckets max_distance norm_epsilon "
    "dropout_rate",
    "PromptTemplate": "jinja answer_choices strict",
    "Schema": "labels question offered",
    "Data": "data_dir modules own_tasks max_rows",
    "Task": "name template choices annotation recast train validation dataset config",
    "Model": "pretrained shape tokenizer dropout_rate frozen",
    "Episodes": "fusion layout mixtures rates exclude symbol_tuning classes count shots queries "
    "loss_group max_input max_target",
    "Optimizer": "name learning_rate schedule warmup weight_decay clip_norm",
    "Validation": "every tasks shots limit",
    "Training": "workdir steps seed dtype skip_absent log_every save_every keep profile",
    "Evaluation": "model dtype fusion layout ensemble_rule length_normalize output build",
    "Protocol": "tasks templates shots seeds perturbations limit keep_overlap skip_absent",
    **dict.fromkeys(
        ["FineTune", "TFew"],
        "steps batch learning_rate schedule warmup clip_norm dropout_rate length_normalize seed",
    ),
    "CrossFit": "method seeds inner_rate inner_steps label_smoothing",
    "Partition": "name train dev test pool shares seed metrics",
    "Downstream": "rates batches steps warmup check_every beams max_new_tokens limit",
    "Experts": "count noise selection temperature least_temperature cooling router hidden "
    "router_rate vectors width vector_rate vector_examples fisher_steps routes_from",
    "Heads": "length task_dropout rate",
}
_METHOD = "the hash of the method "
_MOST_CHANGES = 8  # in one message


def key_of(*parts: Any) -> str:
    """Returns a hash of JSON values."""
    return hashlib.sha256(json.dumps([1, *parts]).encode()).hexdigest()[:32]


def data_hash(task: Any, split: str = "validation") -> str:
    """Returns a hash of a `StoredTask`'s token files and of its sets of shots.

    The test split counts only where it is the `split` that is read, so adding one orphans nothing.
    """
    receipts = [one for name, one in task.splits.items() if name != "test" or name == split]
    return key_of([receipt.sha256 for receipt in receipts], task.support_sets)


def fields_of(part: Any) -> dict[str, Any]:
    """Returns the fields that identify a dataclass or a named tuple, and those nested in it."""
    if dataclasses.is_dataclass(part):
        defaults = {
            f.name: f.default_factory() if callable(f.default_factory) else f.default
            for f in dataclasses.fields(part)
        }
    else:
        defaults = dict.fromkeys(part._fields, dataclasses.MISSING) | part._field_defaults
    always = _ALWAYS.get(type(part).__name__, "").split()
    others = [name for name in sorted(defaults) if not _equal(getattr(part, name), defaults[name])]
    return {name: _plain(getattr(part, name)) for name in (*always, *others)}


def settings_of(*parts: Any) -> dict[str, Any]:
    """Returns the identifying fields of `parts` by gin name, as JSON would give them back."""
    named = {
        f"{type(part).__name__}.{name}": value
        for part in parts
        for name, value in fields_of(part).items()
    }
    return json.loads(json.dumps(named, default=lambda value: type(value).__name__))


def text_of(part: Any) -> str:
    """Returns the identifying fields of `part` as text to hash."""
    fields = ", ".join(f"{name}={value!r}" for name, value in fields_of(part).items())
    return f"{type(part).__name__}({fields})"


def check_same_run(
    folder: object,
    before: Mapping[str, Any],
    now: Mapping[str, Any],
    *,
    complete: bool = False,
    part: str = "",
    remedy: str = "use a new folder",
) -> None:
    """Refuses to add work to `folder` if the work that it holds came from other values.

    Args:
        before: the values that the folder records, by the names that a message gives them.
        now: the values of the run that would continue it.
        complete: whether a name that only one side has is a difference, as for settings. If not,
            it is an input that the other side did not use, or that an older release left out.
        part: the name of the method or task that the values describe, if it is not the whole run.
        remedy: what the message tells the user to do.
    """
    names = before.keys() | now.keys() if complete else before.keys() & now.keys()
    compared = ({name: side[name] for name in side if name in names} for side in (before, now))
    if changes := changed_settings(*compared):
        detail = "; ".join(changes[:_MOST_CHANGES]) + ("; ..." if changes[_MOST_CHANGES:] else "")
        subject = f"{part} has changed: " if part else ""
        raise InputError(f"{folder} holds another run ({subject}{detail}); {remedy}")
    # Work from version 0.1.0, or from another Python, has no hash to check a method against.
    for name in now:
        if name.startswith(_METHOD) and name not in before:
            warn(f"{folder} does not record {name}; if you have edited it, use a new folder")


def changed_settings(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Describes each difference. A setting that one side leaves out was at its default there."""

    def shown(side: Mapping[str, Any], name: str) -> str:
        return repr(side[name]) if name in side else "not set"

    return [
        f"{name} was {shown(before, name)}, and is {shown(now, name)}"
        for name in {**now, **before}
        if name not in before or name not in now or before[name] != now[name]
    ]


def method_input(name: str) -> str:
    """Returns a record's key for the hash of a user's method. Each Python has its own bytecode."""
    return f"{_METHOD}{name} in Python {sys.version_info.major}.{sys.version_info.minor}"


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return fields_of(value) if dataclasses.is_dataclass(value) else value


def _equal(value: Any, default: Any) -> bool:
    """Compares a value with its default. Gin gives a list where a default is a tuple."""
    return value == default or (isinstance(value, list) and tuple(value) == default)
