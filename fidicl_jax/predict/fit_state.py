"""What a `FewShotClassifier` holds once fitted, and how that follows changes to its arguments."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from fidicl_jax.model.record import Record
from fidicl_jax.predict.inputs import Inputs, read_items
from fidicl_jax.predict.models import ModelLoader
from fidicl_jax.predict.prediction import Prediction
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.settings import Settings


class FitState(NamedTuple):
    """It is one value, so that a thread sees all of an old fit or all of a new one."""

    predictor: Predictor
    values: list[Any]  # the task's classes, as Python gave them
    order: Int[np.ndarray, " classes"]  # where each of `classes_` is among them
    params: dict[str, Any]  # copies of the classifier's arguments that `predictor` follows

    @property
    def adjustable(self) -> set[str]:
        """The arguments that can change without a new fit."""
        names = {"threshold", "priors", "dtype", "ensemble_rule"}
        return names if self.predictor.learner.learns_from_scores else names | {"length_normalize"}

    @property
    def spellings(self) -> dict[str, str]:
        """Each class as text, with any spaces that Python gave around it."""
        pairs = zip(self.predictor.task.classes, self.values, strict=True)
        return {name: value if isinstance(value, str) else name for name, value in pairs}

    def differing(self, params: Mapping[str, Any]) -> set[str]:
        """Returns the names of the arguments that have changed since the fit."""
        return {name for name, value in params.items() if value != self.params[name]}

    def predictions(self, X: Inputs, explain: int = 0) -> Iterator[Prediction | None]:
        """Yields a prediction for each input, or None for an empty one."""
        return self.predictor.predict(read_items(X, self.predictor.prompt, "query"), explain)

    def adjusted(
        self, changes: Mapping[str, Any], asked: Settings, loader: ModelLoader
    ) -> Predictor:
        """Returns the predictor under `changes` to adjustable arguments, which `asked` includes."""
        old = self.predictor
        # Arguments that wait for a new fit are not checked yet.
        fixed = {name: getattr(old.settings, name) for name in ("fusion", "layout", "tuning")}
        replace(asked, **fixed).check()
        predictor = old.with_decision_rule(asked.threshold, asked.priors)
        if changes.keys() <= {"threshold", "priors"}:
            return predictor
        models = predictor.models
        if "dtype" in changes:
            models = loader.restore(models.pins, changes["dtype"])
        own = models.t5.record if models.t5 else Record()
        scoring = {
            name: getattr(own if changes[name] is None else asked, name)
            for name in changes.keys() & {"ensemble_rule", "length_normalize"}
        }
        settings = replace(predictor.settings, **scoring)
        return Predictor(models, old.task, old.prompt, settings, predictor.fitted.state())
