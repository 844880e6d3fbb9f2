"""The gin bindings that tell a study's runs apart."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

_PLACES = ("Training.workdir", "Evaluation.output")  # they differ, but only as the names do
_FEW = 2  # names that differ; with more, a label keeps only what is unusual


def differing(runs: Sequence[Mapping[str, Any]]) -> tuple[list[list[str]], list[str]]:
    """Returns the bindings that set each run apart, and those left out because most share them."""
    flat = [flattened(settings) for settings in runs]
    counts: dict[str, Counter[str]] = {}
    for settings in flat:
        for name, value in settings.items():
            counts.setdefault(name, Counter())[value] += 1
    # A name that a run lacks is no difference: a run that only evaluates has no optimiser.
    counts = {name: values for name, values in counts.items() if len(values) > 1}
    usual = [
        f"{name}={value}"
        for name, values in counts.items()
        for value, count in values.items()
        if len(counts) > _FEW and 2 * count > values.total()
    ]
    by_run = ([f"{name}={run[name]}" for name in counts if name in run] for run in flat)
    return [[binding for binding in own if binding not in usual] for own in by_run], usual


def flattened(settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns a run's settings as text, with the model's shape spelled out and no paths."""
    flat = {name: value for name, value in settings.items() if name not in _PLACES}
    if "Training.steps" in flat:
        flat.pop("Evaluation.model", None)  # its own export
    shape = flat.pop("Model.shape", None)
    if isinstance(shape, dict) and not flat.get("Model.pretrained"):  # which would imply it
        flat |= {f"Model.shape.{name}": value for name, value in shape.items()}
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in flat.items()
    }
