"""The Python interface, in scikit-learn's conventions."""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int, Shaped
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from fidicl_jax.data.tables import as_text
from fidicl_jax.errors import InputError, quote, warn
from fidicl_jax.io.paths import as_path
from fidicl_jax.model import runtime
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.model.loading import DEFAULT_MODEL, open_model
from fidicl_jax.predict import storage
from fidicl_jax.predict.inputs import Inputs, plain_number, read_items, read_label_sets, read_labels
from fidicl_jax.predict.labels import WITHHELD, label_key
from fidicl_jax.predict.prediction import Prediction
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.settings import Settings
from fidicl_jax.predict.task import Item, Task, labelled

_SOURCE = "the training set"

# Or two threads that add shots would each start from the same fit, and one's would be lost.
_LEARNING = threading.RLock()


class _Fitted(NamedTuple):
    """One value, so that a thread sees all of an old fit or all of a new one."""

    predictor: Predictor
    values: list[Any]  # the task's classes, as Python gave them
    order: Int[np.ndarray, " classes"]  # of `classes_` among them
    params: dict[str, Any]  # the arguments that `predictor` follows, as `_frozen` gives them

    @property
    def adjustable(self) -> set[str]:
        """The arguments that need no new fit. Only a fusion method learns nothing from scores."""
        names = {"threshold", "priors", "dtype", "ensemble_rule"}
        return (
            names | {"length_normalize"} if not self.predictor.learner.learns_from_scores else names
        )

    @property
    def spellings(self) -> dict[str, str]:
        """Each class as text, with any spaces that Python gave around it."""
        pairs = zip(self.predictor.task.classes, self.values, strict=True)
        return {name: value if isinstance(value, str) else name for name, value in pairs}

    def differing(self, params: Mapping[str, Any]) -> set[str]:
        return {name for name, value in params.items() if value != self.params[name]}

    def predictions(self, X: Inputs, explain: int = 0) -> Iterator[Prediction | None]:
        return self.predictor.predict(read_items(X, self.predictor.prompt, "query"), explain)


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """Classifies text from a few labelled examples. Threads may share a fitted one.

    An input is a string, or a mapping (or a data frame's row) of the columns that `template` reads.
    The arguments are those of `fidicl predict`; a default of None takes the checkpoint's setting.
    On a fitted classifier, a change to one that needs no new fit acts at once. A change to any
    other gives a warning until the next `fit`.

    Attributes:
        classes_: the labels, in the order of `predict_proba`'s columns. They are sorted, unless
            `multi_label` is set and `choices` or a data frame gives their order.
        fusion_: the method in use, which is `"readout"` where `auto` chose that.
        self_check_: the readout's leave-one-out results, or None.
    """

    _fitted: _Fitted
    _loaded: tuple[tuple[str | Path, str], Checkpoint]  # after its `model` and `dtype`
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

    @classmethod
    def from_pretrained(cls, model: str | Path = DEFAULT_MODEL, **options: Any) -> Self:
        """Like the constructor, but loads the model (a Hub name, folder or URL) at once."""
        classifier = cls(model, **options)
        classifier._checkpoint(classifier.model, classifier.dtype)
        return classifier

    def fit(self, X: Inputs, y: Iterable[Any]) -> Self:
        """Learns from the rows that have a label, in place of any earlier shots."""
        runtime.check_not_forked()
        with _LEARNING:
            return self._fit(X, y, self.choices)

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

    def warmup(self) -> Self:
        """Compiles ahead, so that no later call to predict compiles. Call it after fitting."""
        self._current().predictor.warmup()
        return self

    def predict_proba(self, X: Inputs) -> Float[np.ndarray, "texts classes"]:
        """An empty text gets NaN. Other rows sum to one, unless a row may have several labels."""
        fitted = self._current()
        nothing = np.full(len(fitted.values), np.nan)
        rows = [nothing if one is None else one.probabilities for one in fitted.predictions(X)]
        return np.reshape(rows, (-1, len(nothing)))[:, fitted.order]

    def predict(self, X: Inputs) -> Shaped[np.ndarray, "texts *classes"]:
        """The likeliest class, or None for an empty text and below the threshold.

        With `multi_label`, a table of zeros and ones, with a column for each of `classes_`.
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

    def explain(self, X: Inputs, shots: int = 3) -> list[list[dict[str, Any]]]:
        """For each text, the weightiest shots: `shot` (from 1), `text`, `label` and `weight`."""
        if not (isinstance(shots, int) and shots > 0):
            raise InputError(f"shots must be a whole number of 1 or more, not {quote(shots)}")
        fitted = self._current()
        spelt = fitted.spellings
        return [
            [shot | {"label": spelt.get(shot["label"], shot["label"])} for shot in explanation]
            for explanation in (p.explanation if p else () for p in fitted.predictions(X, shots))
        ]

    def score(self, X: Inputs, y: Iterable[Any], sample_weight: Any = None) -> float:
        """Accuracy over the rows that have a text and a label. Abstaining counts as wrong.

        The label -1 is no label, unless it is a class.
        """
        fitted = self._current()
        task, predictions = fitted.predictor.task, list(fitted.predictions(X))
        gold, _ = _labels(y, len(predictions), fitted.values, multi_label=task.multi_label)
        right, weights = np.zeros((2, len(gold)))
        for index, (ours, row) in enumerate(zip(predictions, gold, strict=True)):
            names = [as_text(one) for one in row or ()]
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
        if hasattr(self, "_loaded"):
            copy._loaded = self._loaded
        return copy

    def __getstate__(self) -> dict[str, Any]:
        """For joblib: the saved form stands in for what lives on a device."""
        if hasattr(self, "_unopened"):
            return self._unopened
        state, fitted = self.get_params(), getattr(self, "_fitted", None)
        if hasattr(self, "_loaded") and self._loaded[0][0] == self.model:
            state["folder"] = self._loaded[1].name
        elif os.path.isdir(str(self.model)):  # noqa: PTH112
            state["folder"] = _absolute(self.model)
        if fitted:
            state["saved"] = storage.to_bytes(fitted.predictor, fitted.values)
            state["fitted_with"] = {n: fitted.params[n] for n in fitted.differing(self._params())}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        params = dict(state)
        stored, folder = params.pop("saved", None), params.pop("folder", "")
        earlier = params.pop("fitted_with", {})
        # A pickle may be older than some of the arguments.
        super().__setstate__(FewShotClassifier().get_params() | params)
        saved = storage.from_bytes(stored, "the classifier") if stored else None
        given, folder = self.model, folder or (saved.model if saved and not earlier else "")
        # A relative path means another folder here, unless the model has moved with the program.
        if Path(folder).is_absolute() and Path(folder).is_dir() and folder != _absolute(given):
            self.model = folder
        if saved is None:
            return
        if runtime.is_forked():
            # A pool's worker dies if it cannot unpickle its task, and the pool then waits for ever.
            # So the error is left to the first use.
            self._unopened, self.classes_ = state, np.array(saved.class_values)
            return
        followed = {"threshold": saved.settings.threshold, "priors": saved.settings.priors}
        dtype = earlier.get("dtype", self.dtype)
        if "model" in earlier:
            predictor = saved.restore(open_model(saved.model, dtype))
        else:
            try:
                predictor = saved.restore(self._checkpoint(self.model, dtype))
            except InputError:
                # The first folder may hold other weights by now, and a copy the right ones.
                if self.model == given or not os.path.isdir(given):  # noqa: PTH112
                    raise
                self.model = given
                predictor = saved.restore(self._checkpoint(given, dtype))
        self._adopt(predictor, saved.class_values, self._params() | earlier | followed)

    def save(self, path: str | Path) -> None:
        """Writes one file, which holds the shots and names the model."""
        fitted = self._current()
        storage.save_classifier(as_path(path), fitted.predictor, fitted.values)

    @classmethod
    def load(
        cls, path: str | Path, *, model: str | Path | None = None, dtype: str = "auto"
    ) -> Self:
        """`model` says where the same weights are, if they have moved."""
        saved = storage.read_classifier(as_path(path))
        prompt = saved.prompt
        classifier = cls(
            model or saved.model,
            choices=saved.class_values if saved.task.unshown or saved.task.multi_label else None,
            template=prompt.template,
            dtype=dtype,
            descriptions=prompt.descriptions or None,
            multi_label=saved.task.multi_label,
            max_tokens=prompt.max_tokens,
            keep_tail=prompt.keep_tail,
            **vars(saved.settings),
        )
        predictor = saved.restore(classifier._checkpoint(classifier.model, dtype))
        return classifier._adopt(predictor, saved.class_values, classifier._params())

    def _fit(self, X: Inputs, y: Iterable[Any], classes: Iterable[Any] | None) -> Self:
        prompt = replace(
            Prompt.of(self.template),
            wording=self._descriptions(),
            max_tokens=plain_number(self.max_tokens),
            keep_tail=bool(self.keep_tail),
        )
        settings, several = self._settings(), self.multi_label
        choices, params = [] if classes is None else read_labels(classes, "choices"), self._params()
        shots, values, columns = self._shots(X, y, prompt, choices)
        names = [as_text(choice) for choice in choices or columns]
        task = Task.build(
            [*shots.values()], names, source=_SOURCE, multi_label=several, rows=[*shots]
        )
        predictor = Predictor.fit(self._checkpoint(self.model, self.dtype), task, prompt, settings)
        return self._adopt(predictor, task.values(choices + columns + values), params)

    def _descriptions(self) -> dict[str, str]:
        given = {} if self.descriptions is None else self.descriptions
        if not hasattr(given, "items"):
            raise InputError(f"descriptions map each label to its text, unlike {quote(given)}")
        return {as_text(name): as_text(words) for name, words in given.items()}

    def _settings(self, *, check: bool = True) -> Settings:
        priors = self.priors
        if priors is not None and hasattr(priors, "items"):
            priors = {as_text(name): plain_number(share) for name, share in priors.items()}
        settings = Settings(
            fusion=self.fusion,
            layout=self.layout,
            ensemble_rule=self.ensemble_rule,
            length_normalize=self.length_normalize,
            tuning=self.tuning and {name: plain_number(one) for name, one in self.tuning.items()},
            priors=priors,
            threshold=plain_number(self.threshold),
        )
        if check:
            settings.check()
        return settings

    def _shots(
        self, X: Inputs, y: Iterable[Any], prompt: Prompt, classes: list[Any]
    ) -> tuple[dict[int, Item], list[Any], list[Any]]:
        """The shots, their labels as given with the commonest first, and any table's columns."""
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

    def _current(self) -> _Fitted:
        """The fit, brought up to date with the arguments."""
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
        changed, old = fitted.differing(params) & fitted.adjustable, fitted.predictor
        # Arguments that wait for a new fit are not checked yet.
        asked = replace(self._settings(check=False), fusion=old.settings.fusion)
        asked = replace(asked, layout=old.settings.layout, tuning=old.settings.tuning)
        asked.check()
        predictor = old.with_decision_rule(asked.threshold, asked.priors)
        if changed - {"threshold", "priors"}:
            checkpoint = old.checkpoint
            if "dtype" in changed:
                checkpoint = open_model(checkpoint.name, self.dtype)
                storage.check_same_model(checkpoint, old.checkpoint.fingerprint, checkpoint.name)
                if params["model"] == fitted.params["model"]:
                    self._loaded = (self.model, self.dtype), checkpoint
            scoring = {
                name: getattr(checkpoint.record if params[name] is None else asked, name)
                for name in changed & {"ensemble_rule", "length_normalize"}
            }
            settings = replace(predictor.settings, **scoring)
            predictor = Predictor(
                checkpoint, old.task, old.prompt, settings, predictor.fitted.state()
            )
        self._adopt(predictor, fitted.values, fitted.params | {n: params[n] for n in changed})

    def _checkpoint(self, model: str | Path, dtype: str) -> Checkpoint:
        if not hasattr(self, "_loaded") or self._loaded[0] != (model, dtype):
            self._loaded = (model, dtype), open_model(str(model), dtype)
        return self._loaded[1]

    def _adopt(self, predictor: Predictor, class_values: list[Any], params: dict[str, Any]) -> Self:
        values = np.array(class_values)
        # A table of labels must come out with its columns as they went in.
        order = np.arange(len(values)) if predictor.task.multi_label else np.argsort(values)
        if hasattr(self, "_fitted") and self._fitted.predictor.is_warm and not predictor.is_warm:
            predictor.warmup()
        self._fitted = _Fitted(predictor, class_values, order, params)
        self.classes_, self.fusion_ = values[order], predictor.settings.fusion
        self.self_check_ = predictor.self_check_with([*self._fitted.spellings.values()])
        return self


_PARAMETERS = tuple(FewShotClassifier().get_params())


def _labels(
    y: Iterable[Any], texts: int, classes: Sequence[Any], *, multi_label: bool
) -> tuple[list[list[Any] | None], list[Any]]:
    """Each row's labels, or None if it is unlabelled, and the classes if `y` is a table of them."""
    if multi_label:
        rows, columns = read_label_sets(y, classes)
    else:
        rows, columns = [[one] if as_text(one).strip() else None for one in read_labels(y)], []
    if texts != len(rows):
        raise InputError(f"there are {texts} texts but {len(rows)} labels")
    # To Python and scikit-learn, True and 1 are one label, though their texts differ.
    first = {one: one for one in reversed(classes)}
    return [row and [first.setdefault(one, one) for one in row] for row in rows], columns


def _frozen(value: Any) -> Any:
    """A copy of an argument that `==` can compare, and that a change in place does not reach."""
    if hasattr(value, "items"):
        return dict(value.items())
    if isinstance(value, Path):
        return str(value)
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else value


def _absolute(folder: str | Path) -> str:
    return os.path.abspath(os.path.expanduser(folder))  # noqa: PTH100, PTH111
