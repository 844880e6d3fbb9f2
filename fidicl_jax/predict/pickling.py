"""A `FewShotClassifier` as a pickle, which joblib needs: plain values and a saved classifier."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fidicl_jax.errors import InputError
from fidicl_jax.predict import storage
from fidicl_jax.predict.fit_state import FitState
from fidicl_jax.predict.models import ModelLoader
from fidicl_jax.predict.predictor import Predictor


def to_state(
    params: Mapping[str, Any], loaded_from: str | None, fit: FitState | None, changed: set[str]
) -> dict[str, Any]:
    """Returns the state to pickle.

    Args:
        params: the classifier's arguments.
        loaded_from: where the model that they name was loaded from, if it has been.
        fit: the fit, if there is one.
        changed: the arguments that have changed since the fit.
    """
    state = dict(params)
    if loaded_from:
        state["folder"] = loaded_from
    elif os.path.isdir(str(params["model"])):  # noqa: PTH112
        state["folder"] = _absolute(params["model"])
    if fit:
        state["saved"] = storage.to_bytes(fit.predictor, fit.values, fit.abstain_label)
        state["fitted_with"] = {name: fit.params[name] for name in changed}
    return state


class PickledState:
    """Reads what `to_state` returned, perhaps in another process or working folder."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.params = dict(state)
        stored, folder = self.params.pop("saved", None), self.params.pop("folder", "")
        self.fitted_with: dict[str, Any] = self.params.pop("fitted_with", {})
        self.saved = storage.from_bytes(stored, "the classifier") if stored else None
        self._given = self.params["model"]
        folder = folder or (self.saved.pins.name if self.saved and not self.fitted_with else "")
        # A relative path means another folder here, unless the model has moved with the program.
        if Path(folder).is_absolute() and Path(folder).is_dir():
            self.params["model"] = self._given if folder == _absolute(self._given) else folder

    def restore(self, loader: ModelLoader) -> tuple[str | Path, Predictor]:
        """Returns the `model` argument to use, and the predictor."""
        saved, model = self.saved, self.params["model"]
        assert saved
        dtype = self.fitted_with.get("dtype", self.params["dtype"])
        # An argument may name a T5 that the fit left out, as it could not read the shots.
        if "model" in self.fitted_with or not saved.pins.t5:
            return model, saved.restore(loader.restore(saved.pins, dtype))
        try:
            return model, saved.restore(loader.restore(saved.pins, dtype, model))
        except InputError:
            # The first folder may hold other weights by now, and a copy the right ones.
            if model == self._given or not os.path.isdir(self._given):  # noqa: PTH112
                raise
            return self._given, saved.restore(loader.restore(saved.pins, dtype, self._given))


def _absolute(folder: str | Path) -> str:
    return os.path.abspath(os.path.expanduser(folder))  # noqa: PTH100, PTH111
