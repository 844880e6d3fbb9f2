"""The Python interface, in scikit-learn's conventions."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Shaped
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from fidicl_jax.data.tables import as_text
from fidicl_jax.errors import InputError
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.paths import as_path
from fidicl_jax.predict import storage
from fidicl_jax.predict.inputs import Inputs, read_items, read_labels
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.settings import DEFAULT_MODEL, Settings, open_model
from fidicl_jax.predict.task import Task, label_key


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """Classifies text from a few labelled examples, with no gradient step.

    An input is a string, or a mapping (or a pandas row) of the columns that `template` reads.
    The arguments are those of `fidicl predict`; a default of None takes the checkpoint's setting.

    Attributes:
        classes_: the labels, sorted, in the order of `predict_proba`'s columns.
        fusion_: the method in use, which is `"readout"` where `auto` chose that.
    """

    def __init__(
        self,
        model: str | Path = DEFAULT_MODEL,
        *,
        fusion: str = "auto",
        layout: str | None = None,
        template: str | None = None,
        dtype: str = "auto",
        choices: Sequence[Any] | None = None,
        ensemble_rule: str | None = None,
        length_normalize: bool | None = None,
    ) -> None:
        self.model = model
        self.fusion = fusion
        self.layout = layout
        self.template = template
        self.dtype = dtype
        self.choices = choices
        self.ensemble_rule = ensemble_rule
        self.length_normalize = length_normalize

    @classmethod
    def from_pretrained(cls, model: str | Path = DEFAULT_MODEL, **options: Any) -> Self:
        """Like the constructor, but loads the model (a Hub name, folder or URL) at once."""
        classifier = cls(model, **options)
        classifier._checkpoint()
        return classifier

    def fit(self, X: Inputs, y: Iterable[Any]) -> Self:
        """Learns from the shots, in place of any earlier ones."""
        prompt = Prompt.of(self.template)
        settings = Settings(
            fusion=self.fusion,
            layout=self.layout,
            ensemble_rule=self.ensemble_rule,
            length_normalize=self.length_normalize,
        )
        settings.check()
        items, values = list(read_items(X, prompt, "shot")), read_labels(y)
        if len(items) != len(values):
            raise InputError(f"there are {len(items)} texts but {len(values)} labels")
        choices = [] if self.choices is None else read_labels(self.choices)
        shots = [item._replace(label=as_text(v)) for item, v in zip(items, values, strict=True)]
        task = Task.build(shots, [as_text(choice) for choice in choices], source="the training set")
        numbers = {label_key(as_text(v)): v for v in choices + values if isinstance(v, int | float)}
        return self._adopt(
            Predictor.fit(self._checkpoint(), task, prompt, settings),
            [numbers.get(label_key(name), name) for name in task.classes],
        )

    def predict_proba(self, X: Inputs) -> Float[np.ndarray, "texts classes"]:
        """Each row sums to one, except that an empty text gets NaN."""
        check_is_fitted(self)
        nothing = np.full(len(self.classes_), np.nan)
        predictions = self._predictor.predict(read_items(X, self._predictor.prompt, "query"))
        rows = [nothing if one is None else one.probabilities for one in predictions]
        return np.reshape(rows, (-1, len(nothing)))[:, self._order]

    def predict(self, X: Inputs) -> Shaped[np.ndarray, " texts"]:
        """The arg max of `predict_proba`, or None for an empty text."""
        probabilities = self.predict_proba(X)
        labels, empty = self.classes_[probabilities.argmax(1)], np.isnan(probabilities[:, 0])
        return np.where(empty, np.array(None), labels) if empty.any() else labels

    def score(self, X: Inputs, y: Iterable[Any], sample_weight: Any = None) -> float:
        """Accuracy over the texts that are not empty, with labels compared as `fit` does."""
        predicted = self.predict(X).tolist()
        pairs = zip(predicted, read_labels(y), strict=True)
        right = [label_key(as_text(ours)) == label_key(as_text(gold)) for ours, gold in pairs]
        weights = np.array([one is not None for one in predicted], float)
        weights *= 1 if sample_weight is None else sample_weight
        return float(np.average(right, weights=weights))

    def __getstate__(self) -> dict[str, Any]:
        """For joblib: the saved form stands in for what lives on a device."""
        state = self.get_params()
        if hasattr(self, "_predictor"):
            state["saved"] = storage.to_bytes(self._predictor, self._class_values)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = state.pop("saved", None)
        super().__setstate__(state)
        if stored:
            saved = storage.from_bytes(stored, "the classifier")
            self._adopt(saved.restore(self._checkpoint()), saved.class_values)

    def save(self, path: str | Path) -> None:
        """Writes one file, which holds the shots and names the model."""
        check_is_fitted(self)
        storage.save_classifier(as_path(path), self._predictor, self._class_values)

    @classmethod
    def load(
        cls, path: str | Path, *, model: str | Path | None = None, dtype: str = "auto"
    ) -> Self:
        """`model` says where the same weights are, if they have moved."""
        saved = storage.read_classifier(as_path(path))
        settings = saved.settings
        classifier = cls(
            model or saved.model,
            fusion=settings.fusion,
            choices=saved.class_values if saved.task.unshown else None,
            layout=settings.layout,
            template=saved.prompt.template,
            dtype=dtype,
            ensemble_rule=settings.ensemble_rule,
            length_normalize=settings.length_normalize,
        )
        return classifier._adopt(saved.restore(classifier._checkpoint()), saved.class_values)

    def _checkpoint(self) -> Checkpoint:
        wanted = self.model, self.dtype
        if not hasattr(self, "_loaded") or self._loaded[0] != wanted:
            self._loaded: tuple[Any, Checkpoint] = wanted, open_model(str(self.model), self.dtype)
        return self._loaded[1]

    def _adopt(self, predictor: Predictor, class_values: list[Any]) -> Self:
        values = np.array(class_values)
        self._predictor, self._class_values = predictor, class_values
        self._order = np.argsort(values)
        self.classes_, self.fusion_ = values[self._order], predictor.settings.fusion
        return self
