"""A fitted classifier as one safetensors file: JSON and arrays, with no pickle and no weights."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from fidicl_jax.atomic import replacing
from fidicl_jax.errors import InputError
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.paths import reaching
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.readout import ReadoutScorer, ReadoutState
from fidicl_jax.predict.settings import Settings
from fidicl_jax.predict.task import Item, Task

FORMAT = "fidicl-classifier"
FORMAT_VERSION = 1


class Saved(NamedTuple):
    model: str
    fingerprint: str
    task: Task
    prompt: Prompt
    settings: Settings
    readout: ReadoutState | None
    class_values: list[Any]  # the classes as Python gave them, which may be numbers

    def restore(self, checkpoint: Checkpoint) -> Predictor:
        if checkpoint.fingerprint != self.fingerprint:
            raise InputError(
                f"{checkpoint.name} is not the model that this classifier was fitted with "
                f"({self.model}, as it was then); name that one, or fit again"
            )
        return Predictor(checkpoint, self.task, self.prompt, self.settings, self.readout)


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


def to_bytes(predictor: Predictor, class_values: list[Any] | None) -> bytes:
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
        "shots": [{"fields": s.fields, "label": s.label, "choices": s.choices} for s in task.shots],
    }
    # As a tensor, since safetensors limits the size of its own metadata.
    arrays = {"json": np.frombuffer(json.dumps(description, default=str).encode(), np.uint8)}
    if isinstance(predictor.scorer, ReadoutScorer):
        state = predictor.scorer.state._asdict()
        arrays |= {name: np.ascontiguousarray(array) for name, array in state.items()}
    return save(arrays)


def from_bytes(data: bytes, path: str) -> Saved:
    try:
        arrays = load(data)
        saved = json.loads(arrays.pop("json").tobytes())
        if saved["format"] != FORMAT:
            raise KeyError("format")
        if saved["format_version"] <= FORMAT_VERSION:
            shots = [Item(f"{path}, shot {n}", **shot) for n, shot in enumerate(saved["shots"], 1)]
            return Saved(
                saved["model"],
                saved["fingerprint"],
                Task(shots, tuple(saved["classes"])),
                Prompt(**saved["prompt"]),
                Settings(**saved["settings"]),
                ReadoutState(**arrays) if arrays else None,
                saved["class_values"],
            )
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} is damaged, or is not a saved classifier") from None
    raise InputError(f"{path} has format {saved['format_version']}, which needs a newer fidicl-jax")
