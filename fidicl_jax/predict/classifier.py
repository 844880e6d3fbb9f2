"""The Python interface, in scikit-learn's conventions."""

import threading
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
from fidicl_jax.predict.corrections import revised
from fidicl_jax.predict.evaluation import Evaluation, evaluate
from fidicl_jax.predict.fit_state import FitState
from fidicl_jax.predict.inputs import (
    TRAINING_SET,
    Inputs,
    plain_number,
    read_by_class,
    read_items,
    read_labelled,
    read_labels,
    read_shot_keys,
    read_shots,
)
from fidicl_jax.predict.models import NONE, ModelLoader, Models
from fidicl_jax.predict.pool import Pool, check_count, models_for
from fidicl_jax.predict.predictor import Predictor
from fidicl_jax.predict.prompt import Prompt
from fidicl_jax.predict.settings import Settings
from fidicl_jax.predict.summary import AccuracyCounter
from fidicl_jax.predict.task import FewShotTask, Item
from fidicl_jax.predict.text_vectors import TextVectors
from fidicl_jax.predict.thresholds import check_precision

# Or two threads that add shots would each start from the same fit, and one's would be lost.
_LEARNING = threading.RLock()


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """Classifies text from a few labelled examples. Threads may share a fitted one.

    An input is a string, or a mapping (or a data frame's row) of the columns that `template` reads.
    On a fitted classifier, a change to one that needs no new fit acts at once. A change to any
    other gives a warning until the next `fit`.

    Args:
        model: the Hub name, folder or URL of a T5 or a decoder-only model. A sentence encoder here
            is used alone, and `"none"` leaves just `embedding_column`.
        fusion: how to learn from the shots. `"auto"` is the method that the model was trained for,
            or else `"readout"`. It may also be `"zero-shot"`, a fusion method such as `"fid"`,
            `"finetune"`, `"t-few"`, or a name from `add_method` or `add_learner`.
        layout: how tokens are arranged, `"t5"` or `"paper"`; for a decoder-only model, `"space"`
            or `"newline"`. None takes the checkpoint's.
        template: Jinja text, or a file of it, in place of the default instruction.
        dtype: the number type in which the model runs.
        choices: the classes, where they are not just the shots' labels.
        ensemble_rule: `"mean-log-prob"` or `"sum-prob"`. None takes the checkpoint's.
        length_normalize: whether a choice's score is divided by its number of tokens. None takes
            the checkpoint's setting, or a fine-tuning baseline's own.
        descriptions: for any label, the words that the model reads in its place.
        priors: each class's share of the queries, or `"uniform"`. Only the readout takes them.
        threshold: the least probability at which a label is given, or a mapping of one for each
            class, in which None means never. With a threshold, the readout also gives no label to
            a text that is unlike every shot.
        multi_label: whether a row may have any number of labels. Only the readout can do that.
        max_tokens: the most tokens of each text to read.
        keep_tail: whether a text that is cut keeps its end as well as its start.
        tuning: settings of `"finetune"` or `"t-few"`, such as `{"steps": 100}`.
        encoder: a sentence encoder whose vectors join the T5's features, or `"none"`. With the
            default model, `"auto"` chooses one by the shots' language; with another, it adds none.
        embedding_column: the column, or key, of your own vectors. An input may then also be just
            a vector, as in a 2-D array.
        abstain_label: what a text with no label gets in place of None, such as `"human"`, so that
            scikit-learn's metrics can read it. It is a number if the labels are numbers.
        windows: for `"fid"` on a decoder-only model, how many groups of shots are cached apart. The
            default is as few as fit the model's length.

    Attributes:
        classes_: the labels, in the order of `predict_proba`'s columns. They are sorted, unless
            `multi_label` is set and `choices` or a data frame gives their order.
        fusion_: the method in use, which is `"readout"` where `auto` chose that.
        encoder_: the name of the sentence encoder in use, or None.
        self_check_: the readout's leave-one-out results, or None.
        shots_: for each shot, a dict of `shot` (its number, from 1), `text`, `label` and `weight`.
        calibration_: the `Calibration` that `calibrate` made, while its promise holds, or None.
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
        threshold: float | Mapping[Any, float | None] | None = None,
        multi_label: bool = False,
        max_tokens: int | None = None,
        keep_tail: bool = False,
        tuning: Mapping[str, Any] | None = None,
        encoder: str | Path = "auto",
        embedding_column: str | None = None,
        abstain_label: Any = None,
        windows: int | None = None,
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
        self.abstain_label = abstain_label
        self.windows = windows

    @classmethod
    @runtime.compile_cache()
    def from_pretrained(cls, model: str | Path = DEFAULT_MODEL, **options: Any) -> Self:
        """Like the constructor, but loads the model (a Hub name, folder or URL) at once."""
        classifier = cls(model, **options)
        classifier._models().load(classifier.model, classifier.dtype)
        return classifier

    @runtime.compile_cache()
    def fit(
        self,
        X: Inputs,
        y: Iterable[Any],
        sample_weight: Any = None,
        *,
        unlabelled: Inputs | None = None,
    ) -> Self:
        """Learns from the rows that have a label, in place of any earlier shots.

        Args:
            X: the texts, or rows of the columns that `template` reads.
            y: a label for each row. With `multi_label`, a list of labels for each, or a table of
                zeros and ones.
            sample_weight: how much each row counts against the others, for the readout. A row
                with a weight of 0 is left out.
            unlabelled: more inputs of the same kind, such as the queries. The readout refines its
                fit on a sample of them, unless that predicts the left-out shots worse.

        Returns:
            The classifier itself.

        Raises:
            InputError: an argument, a row or the model cannot be used. The message says why.
        """
        runtime.check_not_forked()
        with _LEARNING:
            return self._fit(X, y, self.choices, sample_weight, unlabelled)

    @runtime.compile_cache()
    def partial_fit(
        self, X: Inputs, y: Iterable[Any], classes: Iterable[Any] | None = None
    ) -> Self:
        """Adds shots, and any new classes. The text of an old shot replaces that shot's label.

        The readout encodes only the new shots.
        """
        runtime.check_not_forked()
        with _LEARNING:
            if not hasattr(self, "_fitted"):
                return self._fit(X, y, self.choices if classes is None else classes)
            old, named = self._fitted, [] if classes is None else read_labels(classes, "classes")
            shots, values, columns = read_shots(
                X, y, None, old.predictor.prompt, named or old.values, multi_label=self.multi_label
            )
            if not shots:
                raise InputError(f"{TRAINING_SET} has no rows")
            return self._revise(shots, [], named + columns, values)

    @runtime.compile_cache()
    def remove(self, shots: Iterable[int | str | Mapping[str, Any]]) -> Self:
        """Drops shots, each given by its number, by its text or row, or as `shots_` lists it."""
        with _LEARNING:
            predictor = self._current().predictor
            prompt = predictor.prompt.for_naming_shots(predictor.task)
            return self._revise({}, read_shot_keys(shots, prompt), [], [])

    @property
    def shots_(self) -> list[dict[str, Any]]:
        fitted = self._fitted
        task = fitted.predictor.task
        return task.listed_shots(dict(zip(task.classes, fitted.values, strict=True)))

    @runtime.compile_cache()
    def suggest(self, pool: Inputs, n: int = 16, skip: Iterable[int] | None = None) -> list[int]:
        """Returns the positions of the `n` rows that are most worth labelling next, best first.

        Before any fit, the rows cover the pool. After one, they also favour doubtful rows, and
        avoid the shots and near copies. The pool's vectors are cached on disk.

        Args:
            pool: unlabelled inputs. Of a large pool, a sample is considered.
            n: how many to choose, up to 1,000.
            skip: the positions of more rows to avoid, such as those that fit no class.
        """
        check_count(n := plain_number(n))
        predictor = self._current().predictor if hasattr(self, "_fitted") else None
        prompt = predictor.prompt if predictor else self._prompt()
        task = predictor.task if predictor else FewShotTask([], ())
        rows = Pool.of(read_items(pool, prompt, "row"), task, n, {*(() if skip is None else skip)})
        return rows.choose(self._models_for([*rows.rows.values()]), prompt)

    @runtime.compile_cache()
    def transform(self, X: Inputs) -> Float[np.ndarray, "texts features"]:
        """Returns the models' vector for each text, or NaN for an empty one.

        It joins the T5's features and the encoder's, in blocks of unit length, and does not depend
        on the shots. Before any fit, the models are chosen by these texts.
        """
        predictor = self._current().predictor if hasattr(self, "_fitted") else None
        prompt = predictor.prompt if predictor else self._prompt()
        items = list(read_items(X, prompt, "row"))
        task = predictor.task if predictor else FewShotTask(items, ())
        return TextVectors(self._models_for(items), prompt, task)(items)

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
        """Returns each text's likeliest class, or `abstain_label` if it is empty or in doubt.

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
        return np.where(empty, np.array(fitted.abstain_label), labels) if empty.any() else labels

    @runtime.compile_cache()
    def decide(self, X: Inputs) -> list[dict[str, Any]]:
        """Returns, for each text, a dict of `label`, `confidence`, `runner_up` and `reason`.

        `confidence` is the likeliest class's probability, and `runner_up` the second likeliest
        class. `reason` is None if the text got a label. Otherwise it is `"doubt"` (below the
        threshold), `"far"` (unlike every shot) or `"empty"`, and `label` is `abstain_label`.

        With `multi_label`, `label` is a list, `confidence` is the least of its probabilities, and
        `runner_up` is the likeliest class after those.
        """
        fitted = self._current()
        return [fitted.decision(prediction) for prediction in fitted.predictions(X)]

    @runtime.compile_cache()
    def explain(
        self, X: Inputs, shots: int = 3, *, runner_up: bool = False
    ) -> list[list[dict[str, Any]]]:
        """Returns, for each text, up to `shots` shots of its likeliest class, weightiest first.

        Each is a dict of `shot` (its number, from 1), `text`, `label` and `weight`. With
        `runner_up`, they are the shots of the second likeliest class.

        Raises:
            InputError: the classifier does not use the readout, which alone can explain.
        """
        if not (isinstance(shots, int) and shots > 0):
            raise InputError(f"shots must be a whole number of 1 or more, not {quote(shots)}")
        fitted = self._current()
        spelt, part = fitted.spellings, "runner_up_explanation" if runner_up else "explanation"
        return [
            [shot | {"label": spelt.get(shot["label"], shot["label"])} for shot in explanation]
            for explanation in (getattr(p, part, ()) for p in fitted.predictions(X, shots))
        ]

    @runtime.compile_cache()
    def score(self, X: Inputs, y: Iterable[Any], sample_weight: Any = None) -> float:
        """Returns the accuracy on the rows that have a text and a label, shots included.

        Abstaining is wrong, unless the row's label is `abstain_label`. The label -1 is no label,
        unless it is a class or that.
        """
        fitted = self._current()
        predictor, task = fitted.predictor, fitted.predictor.task
        rows, _ = read_labelled(
            X, y, predictor.prompt, fitted.values, "query", multi_label=task.multi_label
        )
        none = "" if task.multi_label else as_text(fitted.abstain_label)
        counter = AccuracyCounter(task, saw_shots=False, none_label=none)
        right, weights = np.zeros((2, len(rows)))
        predictions = predictor.predict(item for item, _ in rows)
        for index, (ours, (item, labels)) in enumerate(zip(predictions, rows, strict=True)):
            if ours and counter.add(item, ours.labels, labelled=labels is not None):
                weights[index] = 1
                right[index] = {*counter.spelt(ours.labels)} == {*counter.spelt(item.all_labels)}
        if not weights.any():
            raise InputError("no row has both a text and a label, so there is no accuracy")
        weights *= 1 if sample_weight is None else np.asarray(sample_weight)
        return float(np.average(right, weights=weights))

    @runtime.compile_cache()
    def evaluate(self, X: Inputs, y: Iterable[Any], *, none_label: Any = None) -> Evaluation:
        """Scores the classifier on held-out rows. Any that are shots are left out.

        Args:
            X: the inputs.
            y: their labels, as for `fit`.
            none_label: the label of rows that ought to be rejected. The default is `abstain_label`.
        """
        return evaluate(self._current().held_out(X, y, none_label))

    @runtime.compile_cache()
    def calibrate(
        self,
        X: Inputs,
        y: Iterable[Any],
        precision: float = 0.95,
        *,
        per_class: bool = False,
        none_label: Any = None,
    ) -> Self:
        """Sets `threshold` as low as it can, such that `precision` holds with 90% confidence.

        Args:
            X: held-out inputs, drawn at random from those that the classifier will meet.
            y: their labels, as for `fit`.
            precision: the share of the given labels that must be right.
            per_class: whether that must hold for each class, by a threshold of its own. With
                `multi_label`, it always must.
            none_label: as for `evaluate`.

        Raises:
            InputError: the rows are too few. The message says how many are needed.
        """
        check_precision(precision := plain_number(precision))
        with _LEARNING:
            old = self._current()
            old = old._replace(predictor=old.predictor.dropping_student())
            predictor = old.held_out(X, y, none_label).calibrated(precision, per_class=per_class)
            self.threshold = _frozen(predictor.settings.threshold)
            return self._adopt(
                predictor, old.values, old.params | {"threshold": _frozen(self.threshold)}
            )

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
        followed["abstain_label"] = saved.abstain_label
        self._adopt(predictor, saved.class_values, self._params() | pickled.fitted_with | followed)

    @runtime.compile_cache()
    def save(self, path: str | Path, *, include_model: bool = False) -> None:
        """Writes one file, which holds the shots and names the models.

        With `include_model`, it writes a folder that holds their weights too, and loads offline.
        """
        fitted = self._current()
        storage.save_classifier(
            as_path(path),
            fitted.predictor,
            fitted.values,
            fitted.abstain_label,
            include_model=include_model,
        )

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
            abstain_label=saved.abstain_label,
            **vars(saved.settings),
        )
        classifier._loader = loader
        return classifier._adopt(saved.restore(models), saved.class_values, classifier._params())

    def _fit(
        self,
        X: Inputs,
        y: Iterable[Any],
        classes: Iterable[Any] | None,
        weights: Any = None,
        unlabelled: Inputs | None = None,
    ) -> Self:
        prompt, settings, several = self._prompt(), self._settings(), self.multi_label
        choices, params = [] if classes is None else read_labels(classes, "choices"), self._params()
        shots, values, columns = read_shots(X, y, weights, prompt, choices, multi_label=several)
        names = [as_text(choice) for choice in choices or columns]
        task = FewShotTask.build(
            [*shots.values()], names, source=TRAINING_SET, multi_label=several, rows=[*shots]
        )
        if unlabelled is not None:
            task = task.with_unlabelled(read_items(unlabelled, prompt, "unlabelled row"))
        encoder = NONE if self.encoder is None else self.encoder
        models = self._models().for_task(task, self.model, encoder, self.dtype, settings.fusion)
        predictor = Predictor.fit(models, task, prompt, settings)
        if hasattr(self, "_fitted"):
            self._fitted.predictor.warn_of_lost_promise("the classifier was fitted anew")
        return self._adopt(predictor, task.values(choices + columns + values), params)

    def _revise(
        self,
        added: dict[int, Item],
        removed: list[int | Item],
        classes: list[Any],
        values: list[Any],
    ) -> Self:
        """Changes the shots. `classes` are new ones, and `values` the labels as they were given."""
        old, params, settings = self._fitted, self._params(), self._settings()
        descriptions, choices = self._descriptions(), map(as_text, params["choices"] or ())
        named = [*old.predictor.named_classes, *settings.named_classes, *descriptions, *choices]
        new = [*map(as_text, classes)]
        task = revised(old.predictor.task, added, removed, TRAINING_SET, named, new)
        # The settings and descriptions may name the new classes, so they come last.
        predictor = old.predictor.refitted(task, descriptions, settings.priors, settings.threshold)
        used = {name: params[name] for name in ("threshold", "priors")}
        if set(params["descriptions"] or ()) >= set(old.params["descriptions"] or ()):
            used["descriptions"] = params["descriptions"]  # only `fit` takes one away
        self._adopt(predictor, task.values(old.values + classes + values), old.params | used)
        self._current()
        return self

    def _prompt(self) -> Prompt:
        return replace(
            Prompt.of(self.template),
            wording=self._descriptions(),
            max_tokens=plain_number(self.max_tokens),
            keep_tail=bool(self.keep_tail),
            embedding_column=self.embedding_column,
        )

    def _models_for(self, items: list[Item]) -> Models:
        """Returns the fit's models or, before any fit, those that would suit these rows."""
        runtime.check_not_forked()
        if hasattr(self, "_fitted"):
            return self._fitted.predictor.models
        return models_for(items, self._models(), self.model, self.encoder or NONE, self.dtype)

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
            priors=read_by_class(self.priors),
            threshold=read_by_class(self.threshold),
            windows=plain_number(self.windows),
        )
        if check:
            settings.check()
        return settings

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
        fitted = FitState.of(predictor, class_values, params, plain_number(params["abstain_label"]))
        if hasattr(self, "_fitted") and self._fitted.predictor.is_warm and not predictor.is_warm:
            predictor.warmup()
        self._fitted, self.calibration_ = fitted, predictor.calibration
        self.classes_, self.fusion_ = (
            np.array(class_values)[fitted.order],
            predictor.settings.fusion,
        )
        self.encoder_ = predictor.models.encoder and predictor.models.encoder.name
        self.self_check_ = predictor.self_check([*self._fitted.spellings.values()])
        return self


_PARAMETERS = tuple(FewShotClassifier().get_params())


def _frozen(value: Any) -> Any:
    """Copies an argument, so that `==` can compare it and a change in place does not reach it."""
    if hasattr(value, "items"):
        return dict(value.items())
    if isinstance(value, Path):
        return str(value)
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else value
