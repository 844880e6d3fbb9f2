"""What a `FewShotClassifier` holds once fitted, and how that follows changes to its arguments."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from fidicl_jax.data.labels import check_abstain_label
from fidicl_jax.model.record import Record
from fidicl_jax.predict.held_out import HeldOut
from fidicl_jax.predict.inputs import Inputs, read_items, read_labelled
from fidicl_jax.predict.models import ModelLoader
from fidicl_jax.predict.prediction import Prediction, grounds
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.settings import Settings
from fidicl_jax.predict.summary import rejected_label


class FitState(NamedTuple):
    """It is one value, so that a thread sees all of an old fit or all of a new one."""

    predictor: Predictor
    values: list[Any]  # the task's classes, as Python gave them
    order: Int[np.ndarray, " classes"]  # where each of `classes_` is among them
    params: dict[str, Any]  # copies of the classifier's arguments that `predictor` follows
    abstain_label: Any = None

    @classmethod
    def of(
        cls, predictor: Predictor, values: list[Any], params: dict[str, Any], abstain_label: Any
    ) -> "FitState":
        check_abstain_label(abstain_label, values)
        # A table of labels must come out with its columns as they went in.
        order = np.arange(len(values)) if predictor.task.multi_label else np.argsort(values)
        return cls(predictor, values, order, params, abstain_label)

    @property
    def adjustable(self) -> set[str]:
        """The arguments that can change without a new fit."""
        names = {"threshold", "priors", "dtype", "ensemble_rule", "abstain_label"}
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

    def decision(self, prediction: Prediction | None) -> dict[str, Any]:
        """Returns a row's label and the grounds for it, with the classes as Python gave them."""
        task, found = self.predictor.task, grounds(prediction)
        labels = [
            self.values[task.classes.index(c)] for c in (prediction.labels if prediction else ())
        ]
        if found["runner_up"] is not None:
            found["runner_up"] = self.values[task.classes.index(found["runner_up"])]
        return {
            "label": labels if task.multi_label else next(iter(labels), self.abstain_label)
        } | found

    def held_out(self, X: Inputs, y: Iterable[Any], none_label: Any) -> HeldOut:
        """Predicts labelled rows. By default, those with `abstain_label` ought to be rejected."""
        predictor = self.predictor
        none_label = rejected_label(predictor.task, none_label, self.abstain_label)
        several = predictor.task.multi_label
        rows, _ = read_labelled(X, y, predictor.prompt, self.values, "query", multi_label=several)
        marked = ((item, labels is not None) for item, labels in rows)
        return HeldOut.of(predictor, marked, none_label, len(rows))

    def adjusted(
        self, changes: Mapping[str, Any], asked: Settings, loader: ModelLoader
    ) -> Predictor:
        """Returns the predictor under `changes` to adjustable arguments, which `asked` includes."""
        old = self.predictor
        # Arguments that wait for a new fit are not checked yet.
        fixed = {
            name: getattr(old.settings, name) for name in ("fusion", "layout", "tuning", "windows")
        }
        replace(asked, **fixed).check()
        predictor = old.with_decision_rule(asked.threshold, asked.priors)
        if changes.keys() <= {"threshold", "priors", "abstain_label"}:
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
        promise = predictor.calibration if settings == predictor.settings else None
        return Predictor(models, old.task, old.prompt, settings, predictor.fitted.state(), promise)
