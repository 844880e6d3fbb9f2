"""The Python interface, in scikit-learn's conventions."""

import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Shaped
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from fidicl_jax.data.tables import as_text
from fidicl_jax.errors import InputError, quote, warn
from fidicl_jax.io.paths import as_path
from fidicl_jax.model import runtime
from fidicl_jax.model.loading import DEFAULT_MODEL
from fidicl_jax.predict import pickling, storage
from fidicl_jax.predict.fit_state import FitState
from fidicl_jax.predict.inputs import (
    Inputs,
    plain_number,
    read_items,
    read_label_sets,
    read_labels,
    read_priors,
)
from fidicl_jax.predict.labels import WITHHELD, label_key
from fidicl_jax.predict.models import NONE, ModelLoader
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.settings import Settings
from fidicl_jax.predict.task import FewShotTask, Item, labelled

_SOURCE = "the training set"

# Or two threads that add shots would each start from the same fit, and one's would be lost.
_LEARNING = threading.RLock()


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """Classifies text from a few labelled examples. Threads may share a fitted one.

    An input is a string, or a mapping (or a data frame's row) of the columns that `template` reads.
    On a fitted classifier, a change to one that needs no new fit acts at once. A change to any
    other gives a warning until the next `fit`.

    Args:
        model: a T5's name on the Hugging Face Hub, or its folder or URL. A sentence encoder here
            is used alone, and `"none"` leaves just `embedding_column`.
        fusion: how to learn from the shots. `"auto"` is the method that the model was trained for,
            or else `"readout"`. It may also be `"zero-shot"`, a fusion method such as `"fid"`,
            `"finetune"`, `"t-few"`, or a name from `add_method` or `add_learner`.
        layout: how tokens are arranged, `"t5"` or `"paper"`. None takes the checkpoint's.
        template: Jinja text, or a file of it, in place of the default instruction.
        dtype: the number type in which the model runs.
        choices: the classes, where they are not just the shots' labels.
        ensemble_rule: `"mean-log-prob"` or `"sum-prob"`. None takes the checkpoint's.
        length_normalize: whether a choice's score is divided by its number of tokens. None takes
            the checkpoint's setting, or a fine-tuning baseline's own.
        descriptions: for any label, the words that the model reads in its place.
        priors: each class's share of the queries, or `"uniform"`. Only the readout takes them.
        threshold: the least probability at which a label is given. With one, the readout also
            gives no label to a text that is unlike every shot.
        multi_label: whether a row may have any number of labels. Only the readout can do that.
        max_tokens: the most tokens of each text to read.
        keep_tail: whether a text that is cut keeps its end as well as its start.
        tuning: settings of `"finetune"` or `"t-few"`, such as `{"steps": 100}`.
        encoder: a sentence encoder whose vectors join the T5's features, or `"none"`. With the
            default model, `"auto"` chooses one by the shots' language; with another, it adds none.
        embedding_column: the column, or key, of your own vectors. An input may then also be just
            a vector, as in a 2-D array.

    Attributes:
        classes_: the labels, in the order of `predict_proba`'s columns. They are sorted, unless
            `multi_label` is set and `choices` or a data frame gives their order.
        fusion_: the method in use, which is `"readout"` where `auto` chose that.
        encoder_: the name of the sentence encoder in use, or None.
        self_check_: the readout's leave-one-out results, or None.
    """

    _fitted: FitState
    _loader: ModelLoader
    _unopened: dict[str, Any]  # the pickled state, in a process that cannot use it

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
        descriptions: Mapping[Any, str] | None = None,
        priors: Mapping[Any, float] | str | None = None,
        threshold: float | None = None,
        multi_label: bool = False,
        max_tokens: int | None = None,
        keep_tail: bool = False,
        tuning: Mapping[str, Any] | None = None,
        encoder: str | Path = "auto",
        embedding_column: str | None = None,
    ) -> None:
        self.model = model
        self.fusion = fusion
        self.layout = layout
        self.template = template
        self.dtype = dtype
        self.choices = choices
        self.ensemble_rule = ensemble_rule
        self.length_normalize = length_normalize
        self.descriptions = descriptions
        self.priors = priors
        self.threshold = threshold
        self.multi_label = multi_label
        self.max_tokens = max_tokens
        self.keep_tail = keep_tail
        self.tuning = tuning
        self.encoder = encoder
        self.embedding_column = embedding_column

    @classmethod
    @runtime.compile_cache()
    def from_pretrained(cls, model: str | Path = DEFAULT_MODEL, **options: Any) -> Self:
        """Like the constructor, but loads the model (a Hub name, folder or URL) at once."""
        classifier = cls(model, **options)
        classifier._models().load(classifier.model, classifier.dtype)
        return classifier

    @runtime.compile_cache()
    def fit(self, X: Inputs, y: Iterable[Any], unlabelled: Inputs | None = None) -> Self:
        """Learns from the rows that have a label, in place of any earlier shots.

        Args:
            X: the texts, or rows of the columns that `template` reads.
            y: a label for each row. With `multi_label`, a list of labels for each, or a table of
                zeros and ones.
            unlabelled: more inputs of the same kind, such as the queries. The readout refines its
                fit on a sample of them, unless that predicts the left-out shots worse.

        Returns:
            The classifier itself.

        Raises:
            InputError: an argument, a row or the model cannot be used. The message says why.
        """
        runtime.check_not_forked()
        with _LEARNING:
            return self._fit(X, y, self.choices, unlabelled)

    @runtime.compile_cache()
    def partial_fit(
        self, X: Inputs, y: Iterable[Any], classes: Iterable[Any] | None = None
    ) -> Self:
        """Adds shots, and any new classes. The readout encodes only the new shots."""
        runtime.check_not_forked()
        with _LEARNING:
            if not hasattr(self, "_fitted"):
                return self._fit(X, y, self.choices if classes is None else classes)
            old, params, settings = self._fitted, self._params(), self._settings()
            named = [] if classes is None else read_labels(classes, "classes")
            shots, values, columns = self._shots(X, y, old.predictor.prompt, named or old.values)
            named += columns
            names = [*map(as_text, named)]
            task = old.predictor.task.extended([*shots.values()], _SOURCE, names, [*shots])
            # The priors and descriptions may name the new classes.
            predictor = old.predictor.with_decision_rule(settings.threshold, None)
            predictor = predictor.extended(task, self._descriptions(), settings.priors)
            used = {name: params[name] for name in ("threshold", "priors")}
            if set(params["descriptions"] or ()) >= set(old.params["descriptions"] or ()):
                used["descriptions"] = params["descriptions"]  # only `fit` takes one away
            self._adopt(predictor, task.values(old.values + named + values), old.params | used)
            self._current()
            return self

    @runtime.compile_cache()
    def warmup(self) -> Self:
        """Compiles ahead, so that no later call to predict compiles. Call it after fitting."""
        self._current().predictor.warmup()
        return self

    @runtime.compile_cache()
    def predict_proba(self, X: Inputs) -> Float[np.ndarray, "texts classes"]:
        """Returns each text's probabilities, with a column for each of `classes_`.

        An empty text gets NaN. Other rows sum to one, unless a row may have several labels.
        """
        fitted = self._current()
        nothing = np.full(len(fitted.values), np.nan)
        rows = [nothing if p is None else p.probabilities for p in fitted.predictions(X)]
        return np.reshape(rows, (-1, len(nothing)))[:, fitted.order]

    @runtime.compile_cache()
    def predict(self, X: Inputs) -> Shaped[np.ndarray, "texts *classes"]:
        """Returns each text's likeliest class, or None for an empty text and below the threshold.

        With `multi_label`, it returns zeros and ones, with a column for each of `classes_`.
        """
        fitted = self._current()
        task, picked = fitted.predictor.task, [p.labels if p else [] for p in fitted.predictions(X)]
        if task.multi_label:
            table = [[task.classes[index] in row for index in fitted.order] for row in picked]
            return np.array(table, int).reshape(-1, len(task.classes))
        index = {name: place for place, name in enumerate(task.classes)}
        labels = np.array(fitted.values)[[index[row[0]] if row else 0 for row in picked]]
        empty = np.array([not row for row in picked], bool)
        return np.where(empty, np.array(None), labels) if empty.any() else labels

    @runtime.compile_cache()
    def explain(self, X: Inputs, shots: int = 3) -> list[list[dict[str, Any]]]:
        """Returns, for each text, the `shots` shots that counted most in its prediction.

        Each is a dict of `shot` (its number, from 1), `text`, `label` and `weight`.

        Raises:
            InputError: the classifier does not use the readout, which alone can explain.
        """
        if not (isinstance(shots, int) and shots > 0):
            raise InputError(f"shots must be a whole number of 1 or more, not {quote(shots)}")
        fitted = self._current()
        spelt = fitted.spellings
        return [
            [shot | {"label": spelt.get(shot["label"], shot["label"])} for shot in explanation]
            for explanation in (p.explanation if p else () for p in fitted.predictions(X, shots))
        ]

    @runtime.compile_cache()
    def score(self, X: Inputs, y: Iterable[Any], sample_weight: Any = None) -> float:
        """Returns the accuracy on the rows that have a text and a label.

        Abstaining counts as wrong. The label -1 is no label, unless it is a class.
        """
        fitted = self._current()
        task, predictions = fitted.predictor.task, list(fitted.predictions(X))
        gold, _ = _labels(y, len(predictions), fitted.values, multi_label=task.multi_label)
        right, weights = np.zeros((2, len(gold)))
        for index, (ours, row) in enumerate(zip(predictions, gold, strict=True)):
            names = [as_text(label) for label in row or ()]
            unknown = {label_key(name) for name in names if task.find(name) is None}
            if ours is not None and row is not None and unknown != {WITHHELD}:
                weights[index] = 1
                right[index] = {*map(task.find, ours.labels)} == {*map(task.find, names)}
        if not weights.any():
            raise InputError("no row has both a text and a label, so there is no accuracy")
        weights *= 1 if sample_weight is None else np.asarray(sample_weight)
        return float(np.average(right, weights=weights))

    def __sklearn_clone__(self) -> Self:
        """Shares the loaded model, which nothing changes, so that each fold need not load it."""
        copy = super().__sklearn_clone__()
        if hasattr(self, "_loader"):
            copy._loader = self._loader.copy()
        return copy

    def __getstate__(self) -> dict[str, Any]:
        """For joblib: the saved form stands in for what lives on a device."""
        if hasattr(self, "_unopened"):
            return self._unopened
        fitted = getattr(self, "_fitted", None)
        folder = self._loader.loaded_name(self.model) if hasattr(self, "_loader") else None
        changed = fitted.differing(self._params()) if fitted else set()
        return pickling.to_state(self.get_params(), folder, fitted, changed)

    @runtime.compile_cache()
    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle may be older than some of the arguments.
        pickled = pickling.PickledState(FewShotClassifier().get_params() | state)
        super().__setstate__(pickled.params)
        if (saved := pickled.saved) is None:
            return
        if runtime.is_forked():
            # A pool's worker dies if it cannot unpickle its task, and the pool then waits for ever.
            # So the error is left to the first use.
            self._unopened, self.classes_ = state, np.array(saved.class_values)
            return
        self.model, predictor = pickled.restore(self._models())
        followed = {"threshold": saved.settings.threshold, "priors": saved.settings.priors}
        self._adopt(predictor, saved.class_values, self._params() | pickled.fitted_with | followed)

    @runtime.compile_cache()
    def save(self, path: str | Path) -> None:
        """Writes one file, which holds the shots and names the model."""
        fitted = self._current()
        storage.save_classifier(as_path(path), fitted.predictor, fitted.values)

    @classmethod
    @runtime.compile_cache()
    def load(
        cls,
        path: str | Path,
        *,
        model: str | Path | None = None,
        dtype: str = "auto",
        encoder: str | Path = "auto",
    ) -> Self:
        """Returns the fitted classifier that `save` or `fidicl predict` wrote.

        Args:
            path: its file, or the folder that holds `classifier.safetensors`.
            model: where the same weights are, if they have moved.
            dtype: the number type in which the model runs.
            encoder: where the same sentence encoder is, if it has moved.

        Raises:
            InputError: the file is missing or damaged, or the model has other weights.
        """
        saved = storage.read_classifier(as_path(path))
        prompt, loader = saved.prompt, ModelLoader()
        models = loader.restore(saved.pins, dtype, model, encoder)
        classifier = cls(
            (model or saved.pins.name) if models.t5 else models.pins.name,
            encoder=models.encoder.name if models.encoder else NONE,
            embedding_column=prompt.embedding_column,
            choices=saved.class_values if saved.task.unshown or saved.task.multi_label else None,
            template=prompt.template,
            dtype=dtype,
            descriptions=prompt.descriptions or None,
            multi_label=saved.task.multi_label,
            max_tokens=prompt.max_tokens,
            keep_tail=prompt.keep_tail,
            **vars(saved.settings),
        )
        classifier._loader = loader
        return classifier._adopt(saved.restore(models), saved.class_values, classifier._params())

    def _fit(
        self,
        X: Inputs,
        y: Iterable[Any],
        classes: Iterable[Any] | None,
        unlabelled: Inputs | None = None,
    ) -> Self:
        prompt = replace(
            Prompt.of(self.template),
            wording=self._descriptions(),
            max_tokens=plain_number(self.max_tokens),
            keep_tail=bool(self.keep_tail),
            embedding_column=self.embedding_column,
        )
        settings, several = self._settings(), self.multi_label
        choices, params = [] if classes is None else read_labels(classes, "choices"), self._params()
        shots, values, columns = self._shots(X, y, prompt, choices)
        names = [as_text(choice) for choice in choices or columns]
        task = FewShotTask.build(
            [*shots.values()], names, source=_SOURCE, multi_label=several, rows=[*shots]
        )
        if unlabelled is not None:
            task = task.with_unlabelled(read_items(unlabelled, prompt, "unlabelled row"))
        encoder = NONE if self.encoder is None else self.encoder
        models = self._models().for_task(task, self.model, encoder, self.dtype, settings.fusion)
        predictor = Predictor.fit(models, task, prompt, settings)
        return self._adopt(predictor, task.values(choices + columns + values), params)

    def _descriptions(self) -> dict[str, str]:
        given = {} if self.descriptions is None else self.descriptions
        if not hasattr(given, "items"):
            raise InputError(f"descriptions map each label to its text, unlike {quote(given)}")
        return {as_text(name): as_text(words) for name, words in given.items()}

    def _settings(self, *, check: bool = True) -> Settings:
        settings = Settings(
            fusion=self.fusion,
            layout=self.layout,
            ensemble_rule=self.ensemble_rule,
            length_normalize=self.length_normalize,
            tuning=self.tuning and {name: plain_number(v) for name, v in self.tuning.items()},
            priors=read_priors(self.priors),
            threshold=plain_number(self.threshold),
        )
        if check:
            settings.check()
        return settings

    def _shots(
        self, X: Inputs, y: Iterable[Any], prompt: Prompt, classes: list[Any]
    ) -> tuple[dict[int, Item], list[Any], list[Any]]:
        """Returns the shots, their labels as given (commonest first), and any table's columns."""
        items = list(read_items(X, prompt, "shot"))
        rows, columns = _labels(y, len(items), classes, multi_label=self.multi_label)

        def shot(item: Item, row: list[Any] | None) -> Item | None:
            if row is None:
                return None
            names = tuple(map(as_text, row))
            return (
                item._replace(labels=names) if self.multi_label else item._replace(label=names[0])
            )

        values = [value for row in rows for value in row or ()]
        counts = Counter(values)
        values.sort(key=lambda value: -counts[value])
        return labelled(map(shot, items, rows), _SOURCE), values, columns

    def _params(self) -> dict[str, Any]:
        return {name: _frozen(getattr(self, name)) for name in _PARAMETERS}

    def _current(self) -> FitState:
        """Returns the fit, brought up to date with the arguments."""
        runtime.check_not_forked()
        check_is_fitted(self)
        fitted = self._fitted
        if (changed := fitted.differing(self._params())) & fitted.adjustable:
            with _LEARNING:
                self._adjust()
                fitted = self._fitted
        if stale := sorted(changed - fitted.adjustable):
            warn(
                f"{', '.join(stale)} changed after fitting, and the earlier value is still in use; "
                "call fit again"
            )
        return fitted

    def _adjust(self) -> None:
        fitted, params = self._fitted, self._params()
        changes = {name: params[name] for name in fitted.differing(params) & fitted.adjustable}
        predictor = fitted.adjusted(changes, self._settings(check=False), self._models())
        self._adopt(predictor, fitted.values, fitted.params | changes)

    def _models(self) -> ModelLoader:
        if not hasattr(self, "_loader"):
            self._loader = ModelLoader()
        return self._loader

    def _adopt(self, predictor: Predictor, class_values: list[Any], params: dict[str, Any]) -> Self:
        """Makes `predictor` the current fit, and sets the public attributes from it."""
        values = np.array(class_values)
        # A table of labels must come out with its columns as they went in.
        order = np.arange(len(values)) if predictor.task.multi_label else np.argsort(values)
        if hasattr(self, "_fitted") and self._fitted.predictor.is_warm and not predictor.is_warm:
            predictor.warmup()
        self._fitted = FitState(predictor, class_values, order, params)
        self.classes_, self.fusion_ = values[order], predictor.settings.fusion
        self.encoder_ = predictor.models.encoder and predictor.models.encoder.name
        self.self_check_ = predictor.self_check([*self._fitted.spellings.values()])
        return self


_PARAMETERS = tuple(FewShotClassifier().get_params())


def _labels(
    y: Iterable[Any], texts: int, classes: Sequence[Any], *, multi_label: bool
) -> tuple[list[list[Any] | None], list[Any]]:
    """Returns each row's labels (None if it has none), and the classes if `y` is a table."""
    if multi_label:
        rows, columns = read_label_sets(y, classes)
    else:
        rows, columns = [[v] if as_text(v).strip() else None for v in read_labels(y)], []
    if texts != len(rows):
        raise InputError(f"there are {texts} texts but {len(rows)} labels")
    # To Python and scikit-learn, True and 1 are one label, though their texts differ.
    first = {value: value for value in reversed(classes)}
    return [row and [first.setdefault(v, v) for v in row] for row in rows], columns


def _frozen(value: Any) -> Any:
    """Copies an argument, so that `==` can compare it and a change in place does not reach it."""
    if hasattr(value, "items"):
        return dict(value.items())
    if isinstance(value, Path):
        return str(value)
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else value
