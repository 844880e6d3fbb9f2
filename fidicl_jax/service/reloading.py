"""Keeps the newest good version of a saved classifier loaded and warm."""

import logging
import math
import time
from pathlib import Path

from fidicl_jax.errors import InputError, quote
from fidicl_jax.fusion.methods import AUTO
from fidicl_jax.predict import storage
from fidicl_jax.predict.fit_state import FitState
from fidicl_jax.predict.models import Model, ModelLoader, Pins
from fidicl_jax.service.metrics import Metrics

log = logging.getLogger(__name__)

_RETRY_SECONDS = 30


class Reloader:
    """`current` is None until the first load ends, and is then swapped in one step."""

    def __init__(
        self,
        path: Path,
        model: Model | None,
        encoder: str | Path | None,
        dtype: str | None,
        metrics: Metrics,
    ) -> None:
        """Reads the file, so that a bad one is refused before anything listens."""
        self.current: FitState | None = None
        self._path, self._metrics = path, metrics
        self._options = dtype or AUTO, model, encoder or AUTO
        self._loader, self._pins = ModelLoader(), Pins(None)
        self._retry_at = math.inf
        self._read()

    def load(self) -> None:
        """Loads the file as it is now, and warms it up before it takes over."""
        saved = self._read()
        # A name may stand for other weights by now.
        loader = self._loader.copy() if saved.pins == self._pins else ModelLoader()
        predictor = saved.restore(loader.restore(saved.pins, *self._options))
        predictor.warmup()
        self.current = FitState.of(predictor, saved.class_values, {}, saved.abstain_label)
        self._loader, self._pins = loader, saved.pins
        self._metrics.loads.labels("loaded").inc()

    def reload_if_changed(self) -> None:
        """A failed load is tried again now and then, since its model may be still arriving."""
        is_new = self._stamp() != self._last_stamp
        if not is_new and time.monotonic() < self._retry_at:
            return
        try:
            self.load()
        except Exception as error:  # a damaged file can make a learner raise anything
            self._metrics.loads.labels("failed").inc()
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            if is_new:
                why = error if isinstance(error, InputError) else quote(error, 200)
                log.warning("Still serving the earlier classifier: %s", why)
        else:
            self._retry_at = math.inf
            log.info("Reloaded %s.", self._path)

    def _read(self) -> storage.Saved:
        self._last_stamp = self._stamp()  # first, so that a write during the read is seen later
        saved = storage.read_classifier(self._path)
        if not saved.task.classes:
            raise InputError(f"{self._path} has no classes, since its rows bring their own choices")
        return saved

    def _stamp(self) -> object:
        try:
            found = storage.classifier_file(self._path).stat()
        except (InputError, OSError):
            return None
        return found.st_ino, found.st_size, found.st_mtime
