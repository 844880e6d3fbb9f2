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
from fidicl_jax.io.versioned import check_version
from fidicl_jax.learners.base import State
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.settings import Settings
from fidicl_jax.predict.task import FewShotTask, Item

FORMAT = "fidicl-classifier"
FORMAT_VERSION = 2


class Saved(NamedTuple):
    """The contents of a classifier's file. Reading it needs no model."""

    model: str
    fingerprint: str
    task: FewShotTask
    prompt: Prompt
    settings: Settings
    state: State  # the learner's own arrays
    class_values: list[Any]  # the classes as Python gave them, which may be numbers

    def restore(self, checkpoint: Checkpoint) -> Predictor:
        """Rebuilds the predictor. `checkpoint` must have the weights that it was fitted with."""
        check_same_model(checkpoint, self.fingerprint, self.model)
        return Predictor(checkpoint, self.task, self.prompt, self.settings, self.state)


def check_same_model(checkpoint: Checkpoint, fingerprint: str, name: str) -> None:
    """Raises an `InputError` unless `checkpoint` has the fingerprint of the model `name`."""
    if checkpoint.fingerprint != fingerprint:
        raise InputError(
            f"{checkpoint.name} is not the model that this classifier was fitted with "
            f"({name}, as it was then); name that one, or fit again"
        )


def classifier_file(path: Path) -> Path:
    """Returns the classifier's file, given either that or its folder."""
    with reaching(path):
        return path / "classifier.safetensors" if path.is_dir() else path


def save_classifier(
    path: Path, predictor: Predictor, class_values: list[Any] | None = None
) -> None:
    """Writes the file atomically. `class_values` are the classes as Python gave them."""
    try:
        with replacing(classifier_file(path)) as temporary:
            temporary.write_bytes(to_bytes(predictor, class_values))
    except OSError as error:
        raise InputError(f"cannot save the classifier to {path}: {error.strerror}") from None


def read_classifier(path: Path) -> Saved:
    """Reads a classifier's file, or raises an `InputError` that says what is wrong with it."""
    file = classifier_file(path)
    with reaching(path):
        # In a bucket `is_file` alone would pass off a refusal as an absence.
        if not (file.exists() and file.is_file()):
            raise InputError(f"no saved classifier at {path}")
        data = file.read_bytes()
    return from_bytes(data, str(path))


def describe(predictor: Predictor, class_values: list[Any] | None = None) -> bytes:
    """Returns, as JSON, all that the classifier was made from."""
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
    """Returns the contents of the classifier's file."""
    # As a tensor, since safetensors limits the size of its own metadata.
    arrays = {"json": np.frombuffer(describe(predictor, class_values), np.uint8)}
    for name, array in predictor.fitted.state().items():
        arrays[name] = np.ascontiguousarray(array)
    return save(arrays)


def from_bytes(data: bytes, path: str) -> Saved:
    """Parses a file of any released format. `path` names it in messages."""
    try:
        arrays = load(data)
        saved = json.loads(arrays.pop("json").tobytes())
        if saved["format"] != FORMAT:
            raise KeyError("format")
        check_version(saved["format_version"], FORMAT_VERSION, path)
        if saved["format_version"] == 1:
            arrays = {f"linear/{name}": array for name, array in arrays.items()}
        shots = [Item(f"{path}, shot {n}", **shot) for n, shot in enumerate(saved["shots"], 1)]
        several = saved.get("multi_label", False)
        return Saved(
            saved["model"],
            saved["fingerprint"],
            FewShotTask(shots, tuple(saved["classes"]), several, tuple(saved.get("rows", ()))),
            Prompt(**saved["prompt"]),
            Settings(**saved["settings"]),
            arrays,
            saved["class_values"],
        )
    except InputError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} is damaged, or is not a saved classifier") from None
