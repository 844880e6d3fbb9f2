"""A fitted classifier as one safetensors file: JSON and arrays, with no pickle."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from safetensors import SafetensorError
from safetensors.numpy import load, save

from fidicl_jax.data.labels import check_abstain_label
from fidicl_jax.errors import InputError
from fidicl_jax.io.atomic import replacing
from fidicl_jax.io.paths import reaching
from fidicl_jax.io.versioned import check_version
from fidicl_jax.learners.base import State
from fidicl_jax.learners.registry import code_identity
from fidicl_jax.predict import bundle
from fidicl_jax.predict.models import Models, Pin, Pins
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.rows import RowReader
from fidicl_jax.predict.settings import Settings
from fidicl_jax.predict.task import FewShotTask, Item
from fidicl_jax.predict.thresholds import Calibration

FORMAT = "fidicl-classifier"
FORMAT_VERSION = 3
_OF_A_SHOT = ("fields", "label", "choices", "labels")
_NEWER_IN_PROMPT = ("embedding_column", "stand_ins")


class Saved(NamedTuple):
    """The contents of a classifier's file. Reading it needs no model."""

    pins: Pins
    task: FewShotTask
    prompt: Prompt
    settings: Settings
    state: State  # the learner's own arrays
    class_values: list[Any]  # the classes as Python gave them, which may be numbers
    calibration: Calibration | None = None
    abstain_label: Any = None

    def reader(
        self, text: str | None, label: str | None, embedding: str | None, choices: str | None = None
    ) -> RowReader:
        """Returns a reader of rows for it, which takes these columns in place of its own."""
        if embedding and not self.prompt.embedding_column:
            raise InputError("--embedding-column cannot change a saved classifier")
        prompt = replace(
            self.prompt.with_columns(text, label),
            embedding_column=embedding or self.prompt.embedding_column,
        )
        needs_text = bool(self.pins.t5 or self.pins.encoder)
        return RowReader(prompt, choices, self.task.multi_label, needs_text=needs_text)

    def restore(self, models: Models) -> Predictor:
        """Rebuilds the predictor, given what `ModelLoader.restore` made of `pins`."""
        return Predictor(
            models, self.task, self.prompt, self.settings, self.state, self.calibration
        )


def classifier_file(path: Path) -> Path:
    """Returns the classifier's file, given either that or its folder."""
    with reaching(path):
        return path / "classifier.safetensors" if path.is_dir() else path


def save_classifier(
    path: Path,
    predictor: Predictor,
    class_values: list[Any] | None = None,
    abstain_label: Any = None,
    *,
    include_model: bool = False,
) -> None:
    """Writes the file atomically. `class_values` are the classes as Python gave them."""
    check_abstain_label(abstain_label, class_values or predictor.task.classes)
    try:
        if include_model:
            bundle.make_folder(path)
            bundle.copy_models(predictor.models, path)
        with replacing(classifier_file(path)) as temporary:
            temporary.write_bytes(to_bytes(predictor, class_values, abstain_label))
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
    saved = from_bytes(data, str(path))
    return saved._replace(pins=bundle.included(saved.pins, file.parent))


def describe(
    predictor: Predictor, class_values: list[Any] | None = None, abstain_label: Any = None
) -> bytes:
    """Returns, as JSON, all that the classifier was made from but the user's vectors.

    One that needs nothing of format 3 is described in format 2, which earlier releases open.
    """
    task, pins, prompt = predictor.task, predictor.models.pins, asdict(predictor.prompt)
    encoders = {"encoder": pins.encoder, "student": pins.student}
    newer: dict[str, Any] = {name: pin._asdict() for name, pin in encoders.items() if pin}
    newer |= {"unlabelled": [item.fields for item in task.unlabelled]} if task.unlabelled else {}
    weights = [shot.weight for shot in task.shots]
    newer |= {"weights": weights} if set(weights) - {1} else {}
    newer |= {"calibration": asdict(predictor.calibration)} if predictor.calibration else {}
    newer |= {} if abstain_label is None else {"abstain_label": abstain_label}
    is_newer = newer or any(prompt[name] for name in _NEWER_IN_PROMPT)
    is_newer = is_newer or isinstance(predictor.settings.threshold, Mapping)
    is_newer = is_newer or bool(predictor.models.t5 and predictor.models.t5.is_causal)
    description = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION if is_newer else 2,
        "model": pins.name,
        "fingerprint": pins.t5 and pins.t5.fingerprint,
        "settings": {k: v for k, v in asdict(predictor.settings).items() if v or k != "windows"},
        "prompt": {k: v for k, v in prompt.items() if is_newer or k not in _NEWER_IN_PROMPT},
        "classes": task.classes,
        "class_values": class_values or task.classes,
        "multi_label": task.multi_label,
        "shots": [{name: getattr(shot, name) for name in _OF_A_SHOT} for shot in task.shots],
    }
    if task.rows:
        description["rows"] = task.rows
    return json.dumps(description | newer, default=str).encode()


def identity(predictor: Predictor, options: str = "") -> bytes:
    """Returns all that decides its predictions. A change to this text discards users' journals."""
    code, vectors = code_identity(predictor.settings.fusion), _vectors(predictor.task)
    options = options or predictor.models.dtype_name
    return describe(predictor) + (options + code).encode() + vectors.tobytes()


def to_bytes(
    predictor: Predictor, class_values: list[Any] | None, abstain_label: Any = None
) -> bytes:
    """Returns the contents of the classifier's file."""
    # As a tensor, since safetensors limits the size of its own metadata.
    arrays = {"json": np.frombuffer(describe(predictor, class_values, abstain_label), np.uint8)}
    if predictor.task.vector_width:
        arrays["vectors"] = _vectors(predictor.task)
    for name, array in predictor.fitted.state().items():
        arrays[name] = np.ascontiguousarray(array)
    return save(arrays)


def _vectors(task: FewShotTask) -> Float[np.ndarray, "rows width"]:
    """Returns the user's own vectors, of the shots and then of the unlabelled rows."""
    return np.array([i.vector for i in (*task.shots, *task.unlabelled) if i.vector is not None])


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
        count, several = len(saved["shots"]), saved.get("multi_label", False)
        classes, rows = tuple(saved["classes"]), tuple(saved.get("rows", ()))
        numbers, weights = rows or range(1, count + 1), saved.get("weights", [1.0] * count)
        items = [
            Item(f"{path}, shot {number}", **shot, weight=weight)
            for number, shot, weight in zip(numbers, saved["shots"], weights, strict=True)
        ]
        items += [Item(f"{path}, an unlabelled row", row) for row in saved.get("unlabelled", ())]
        if "vectors" in arrays:
            pairs = zip(items, arrays.pop("vectors"), strict=True)
            items = [item._replace(vector=vector) for item, vector in pairs]
        t5 = None if saved["fingerprint"] is None else Pin(saved["model"], saved["fingerprint"])
        return Saved(
            Pins(t5, *(Pin(**saved[n]) if n in saved else None for n in ("encoder", "student"))),
            FewShotTask(items[:count], classes, several, rows, items[count:]),
            Prompt(**saved["prompt"]),
            Settings(**saved["settings"]),
            arrays,
            saved["class_values"],
            Calibration(**saved["calibration"]) if "calibration" in saved else None,
            saved.get("abstain_label"),
        )
    except InputError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} is damaged, or is not a saved classifier") from None
