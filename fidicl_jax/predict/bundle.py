"""Copies a classifier's models into its folder, so that it loads with no network.

They lie in `models/FINGERPRINT/NAME`. A model keeps its name, since some are recognised by it.
"""

import shutil
import tempfile
from pathlib import Path

from fidicl_jax.errors import InputError
from fidicl_jax.io.paths import is_remote
from fidicl_jax.predict.models import Models, Pin, Pins

_MODELS = "models"


def make_folder(folder: Path) -> None:
    if is_remote(folder) or folder.is_file() or folder.suffix == ".safetensors":
        raise InputError(f"{folder}: a classifier that includes its model is a local folder")
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot be written ({error.strerror})") from None


def copy_models(models: Models, folder: Path) -> None:
    """Copies the files that the models were loaded from. Each model appears whole or not at all."""
    for model in (models.t5, models.encoder, models.student):
        if model is None:
            continue
        target = folder / _MODELS / model.fingerprint
        if target.exists():
            continue
        if not model.files:
            raise InputError(f"{model.name} has no files to include; export it and load that")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".fidicl-", dir=target.parent) as scratch:
            for name, source in model.files.items():
                copy = Path(scratch, "new", Path(model.name).name, name)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, copy)
            Path(scratch, "new").rename(target)


def included(pins: Pins, folder: Path) -> Pins:
    """Returns the pins, each naming the folder's own copy of its model if there is one."""

    def own(pin: Pin) -> Pin:
        copies = (path for path in (folder / _MODELS / pin.fingerprint).glob("*") if path.is_dir())
        return next((pin._replace(name=str(path.resolve())) for path in copies), pin)

    return pins if is_remote(folder) else Pins(*(pin and own(pin) for pin in pins))
