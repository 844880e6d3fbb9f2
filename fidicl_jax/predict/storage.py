"""A fitted classifier as one safetensors file: JSON and arrays, with no pickle."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from fidicl_jax.errors import InputError
from fidicl_jax.io.atomic import replacing
from fidicl_jax.io.paths import reaching
from fidicl_jax.model import sharding
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.predict.predictor import Learnt, Predictor
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.readout.fit import Evidence, Fit
from fidicl_jax.predict.readout.linear import Linear
from fidicl_jax.predict.settings import Settings
from fidicl_jax.predict.task import Item, Task

FORMAT = "fidicl-classifier"
FORMAT_VERSION = 2
# Each part of `Learnt`, whose arrays are named `part/array`.
_PARTS: dict[str, Any] = {"evidence": Evidence, "fit": Fit, "linear": Linear, "tuned": dict}


class Saved(NamedTuple):
    model: str
    fingerprint: str
    task: Task
    prompt: Prompt
    settings: Settings
    learnt: Learnt
    class_values: list[Any]  # the classes as Python gave them, which may be numbers

    def restore(self, checkpoint: Checkpoint) -> Predictor:
        check_same_model(checkpoint, self.fingerprint, self.model)
        return Predictor(checkpoint, self.task, self.prompt, self.settings, self.learnt)


def check_same_model(checkpoint: Checkpoint, fingerprint: str, name: str) -> None:
    if checkpoint.fingerprint != fingerprint:
        raise InputError(
            f"{checkpoint.name} is not the model that this classifier was fitted with "
            f"({name}, as it was then); name that one, or fit again"
        )


def classifier_file(path: Path) -> Path:
    with reaching(path):
        return path / "classifier.safetensors" if path.is_dir() else path


def save_classifier(
    path: Path, predictor: Predictor, class_values: list[Any] | None = None
) -> None:
    try:
        with replacing(classifier_file(path)) as temporary:
            temporary.write_bytes(to_bytes(predictor, class_values))
    except OSError as error:
        raise InputError(f"cannot save the classifier to {path}: {error.strerror}") from None


def read_classifier(path: Path) -> Saved:
    file = classifier_file(path)
    with reaching(path):
        # In a bucket `is_file` alone would pass off a refusal as an absence.
        if not (file.exists() and file.is_file()):
            raise InputError(f"no saved classifier at {path}")
        data = file.read_bytes()
    return from_bytes(data, str(path))


def describe(predictor: Predictor, class_values: list[Any] | None = None) -> bytes:
    """As JSON, all that the classifier was made from."""
    task = predictor.task
    description = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "model": predictor.checkpoint.name,
        "fingerprint": predictor.checkpoint.fingerprint,
        "settings": asdict(predictor.settings),
        "prompt": asdict(predictor.prompt),
        "classes": task.classes,
        "class_values": class_values or task.classes,
        "multi_label": task.multi_label,
        "shots": [dict(zip(Item._fields[1:], shot[1:], strict=True)) for shot in task.shots],
    }
    if task.rows:
        description["rows"] = task.rows
    return json.dumps(description, default=str).encode()


def to_bytes(predictor: Predictor, class_values: list[Any] | None) -> bytes:
    # As a tensor, since safetensors limits the size of its own metadata.
    arrays = {"json": np.frombuffer(describe(predictor, class_values), np.uint8)}
    learnt = predictor.learnt
    parts = {
        "evidence": learnt.evidence and learnt.evidence._asdict(),
        "fit": learnt.fit and vars(learnt.fit),
        "linear": learnt.linear and learnt.linear._asdict(),
        "tuned": {name: sharding.download(one) for name, one in (learnt.tuned or {}).items()},
    }
    for part, own in parts.items():
        arrays |= {f"{part}/{name}": np.ascontiguousarray(one) for name, one in (own or {}).items()}
    return save(arrays)


def from_bytes(data: bytes, path: str) -> Saved:
    try:
        arrays = load(data)
        saved = json.loads(arrays.pop("json").tobytes())
        if saved["format"] != FORMAT:
            raise KeyError("format")
        if saved["format_version"] == 1 and arrays:
            arrays = {f"linear/{name}": arrays[name] for name in Linear._fields}
        if saved["format_version"] <= FORMAT_VERSION:
            shots = [Item(f"{path}, shot {n}", **shot) for n, shot in enumerate(saved["shots"], 1)]
            parts: dict[str, dict[str, np.ndarray]] = {}
            for name, array in arrays.items():
                part, _, within = name.partition("/")
                parts.setdefault(part, {})[within] = array
            several = saved.get("multi_label", False)
            return Saved(
                saved["model"],
                saved["fingerprint"],
                Task(shots, tuple(saved["classes"]), several, tuple(saved.get("rows", ()))),
                Prompt(**saved["prompt"]),
                Settings(**saved["settings"]),
                Learnt(**{part: _PARTS[part](**own) for part, own in parts.items()}),
                saved["class_values"],
            )
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} is damaged, or is not a saved classifier") from None
    raise InputError(f"{path} has format {saved['format_version']}, which needs a newer fidicl-jax")
