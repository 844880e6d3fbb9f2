"""A fitted task: the one path from users' rows to predictions, for the command and the class."""

import copy
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from fidicl_jax.data.examples import Example
from fidicl_jax.errors import InputError, quote, warn
from fidicl_jax.fusion.methods import AUTO, READOUT, ZERO_SHOT
from fidicl_jax.learners.base import Fitted, State, SupportSet
from fidicl_jax.learners.readout.features import EncoderSource, OwnVectors, VectorSource
from fidicl_jax.learners.student import PREFIX, Cascade, Probabilities, Rule, Student, fit_student
from fidicl_jax.model.sentence_encoder import SentenceEncoder
from fidicl_jax.predict.duplicates import score_once
from fidicl_jax.predict.examples import ExampleMaker
from fidicl_jax.predict.explanations import explained
from fidicl_jax.predict.models import Models
from fidicl_jax.predict.prediction import Prediction
from fidicl_jax.predict.prompt import Prompt, Tally
from fidicl_jax.predict.repeats import warn_of_repeats
from fidicl_jax.predict.self_check import SelfCheck, self_check
from fidicl_jax.predict.settings import Settings, Threshold
from fidicl_jax.predict.task import FewShotTask, Item, clean_choices
from fidicl_jax.predict.thresholds import Calibration

log = logging.getLogger(__name__)


class _Query(NamedTuple):
    example: Example | None
    choices: tuple[str, ...]
    columns: list[int] | slice  # where `choices` are among the example's


class Predictor:
    """Tokenises rows by a prompt, has a fitted learner score them, and makes `Prediction`s."""

    def __init__(
        self,
        models: Models,
        task: FewShotTask,
        prompt: Prompt,
        resolved: Settings,
        state: State | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        """Learns from the shots, unless `state` holds the result of that already."""
        self.models, self.task, self.prompt, self.settings = models, task, prompt, resolved
        self.calibration = calibration  # the promise of its threshold, if that was calibrated
        resolved.thresholds(task, ())  # refuses one for an unknown class
        self.learner, state = resolved.make_learner(models, task), state or {}
        self._maker = ExampleMaker(prompt, models, self.learner)
        if models.t5 and not models.encoder:
            worded = (prompt.wording.get(name, name) for name in task.classes)
            if lost := [name for name in worded if models.t5.tokenizer.unknown_share(name) > 0.5]:
                warn(f"the label {quote(lost[0])} is unknown to the tokenizer, and so to the model")
        supports, log_priors = SupportSet(self._tokenize_shots), resolved.log_priors(task)
        if self.learner.has_fixed_classes:
            supports = SupportSet(
                self._tokenize_shots,
                self._maker.answers(task.classes),
                task.label_table,
                task.multi_label,
                log_priors,
                self._maker.name_sentences(task.classes),
                lambda: self._examples(task.unlabelled),
                task.weights,
            )
        own = {name: array for name, array in state.items() if not name.startswith(PREFIX)}
        self.fitted = self.learner.fit(supports, own)
        if len(own) < len(state):
            self.fitted = self._cascade(Student.from_state(state))
        self.is_warm = False

    @classmethod
    def fit(
        cls, models: Models, task: FewShotTask, prompt: Prompt, settings: Settings
    ) -> "Predictor":
        """Resolves the settings, suits the prompt to the learner, fits it, and logs a report."""
        resolved = settings.resolve(models, task)
        # The descriptions are keyed anew, by the classes' own spelling.
        described = replace(prompt, wording={}).with_descriptions(task, prompt.wording)
        suited = _suited(described, resolved, task, models)
        return cls(models, task, suited, resolved)._report_new_fit()

    def refitted(
        self,
        task: FewShotTask,
        descriptions: Mapping[str, str],
        priors: Mapping[str, float] | str | None,
        threshold: Threshold,
    ) -> "Predictor":
        """Fits to `task`, which is a revision of its own, and reuses what the learner can."""
        if self.student:
            return self.dropping_student().refitted(task, descriptions, priors, threshold)
        settings = replace(self.settings, priors=priors, threshold=threshold)
        if not self.task.shots:
            settings = replace(settings, fusion=AUTO).resolve(self.models, task)
        if task.unlabelled and settings.fusion != READOUT:
            raise InputError(f"only the readout learns from unlabelled rows, not {settings.fusion}")
        described = self.prompt.with_descriptions(task, descriptions)
        prompt = _suited(described, settings, task, self.models)
        new, kept = ExampleMaker(prompt, self.models, self.learner), task.kept_of(self.task)

        def old_and_new(place: int) -> tuple[Example, Example]:
            before = self._maker.example(self.task.shots[place], self.task.classes, Tally())
            after = new.example(self.task.shots[place], task.classes, Tally())
            assert before and after
            return before, after

        state = self.fitted.state_to_keep(kept, map(old_and_new, kept.shots))
        if any(prompt.wording.get(c) != self.prompt.wording.get(c) for c in self.task.classes):
            state = {}  # an encoder has read the old words, which no shot's tokens show
        found = Predictor(self.models, task, prompt, settings, state)._report_new_fit()
        if found.settings == self.settings and prompt == self.prompt and task.is_like(self.task):
            found.calibration = self.calibration
        else:
            self.warn_of_lost_promise("the shots have changed")
        return found

    def with_decision_rule(
        self, threshold: Threshold, priors: Mapping[str, float] | str | None
    ) -> "Predictor":
        """Returns a copy with another threshold and priors. It shares what is compiled."""
        settings = replace(self.settings, threshold=threshold, priors=priors)
        if settings == self.settings:
            return self
        settings.thresholds(self.task, ())
        other = copy.copy(self.dropping_student())
        fitted = other.fitted.with_priors(settings.log_priors(self.task))
        self.warn_of_lost_promise("the threshold or the priors have changed")
        if fitted is None:
            return Predictor(other.models, self.task, self.prompt, settings)
        other.settings, other.fitted, other.calibration = settings, fitted, None
        return other

    def with_calibration(self, threshold: Threshold, calibration: Calibration) -> "Predictor":
        """Returns a copy with a threshold that was calibrated for it."""
        other = copy.copy(self)
        other.settings, other.calibration = replace(self.settings, threshold=threshold), calibration
        return other

    @property
    def named_classes(self) -> list[str]:
        """The classes that its settings name, which so must outlive their shots."""
        return [*self.settings.named_classes, *self.prompt.descriptions]

    @property
    def saw_shots(self) -> bool:
        return self.settings.fusion != ZERO_SHOT.name

    @property
    def rejects_outliers(self) -> bool:
        return bool(self.settings.threshold)

    @property
    def student(self) -> Student | None:
        return self.fitted.student if isinstance(self.fitted, Cascade) else None

    def with_student(
        self,
        encoder: SentenceEncoder | None,
        items: Sequence[Item],
        taught: Probabilities,
        agreement: float,
    ) -> "Predictor":
        """Returns a copy with a student, which reads `encoder`'s vectors or else the user's.

        Args:
            items: the rows to learn from, none of which is empty.
            taught: this predictor's probabilities for them.
            agreement: the share of rows on which the copy is to agree with this predictor.
        """
        self.warn_of_lost_promise("a student answers some rows")
        other = self._copy(encoder, self.fitted)
        other.calibration = None
        vectors = other._student_source().vectors(other._examples(items))
        other.fitted = other._cascade(fit_student(vectors, taught, self._rule, agreement))
        return other

    def without_student(self) -> "Predictor":
        fitted = self.fitted
        return self._copy(None, fitted.teacher) if isinstance(fitted, Cascade) else self

    def dropping_student(self) -> "Predictor":
        """Like `without_student`, with a warning, for a classifier that is about to change."""
        if self.student:
            warn(
                "the student imitated the classifier as it was, so it is dropped; use --fast again"
            )
        return self.without_student()

    def student_alone(self) -> "Predictor":
        """Returns a copy whose student sends no row back, for timing it."""
        assert isinstance(self.fitted, Cascade)
        sure = self.fitted.student._replace(least_margin=np.zeros(1))
        return self._copy(self.models.student, replace(self.fitted, student=sure))

    def self_check(self, names: Sequence[str]) -> SelfCheck | None:
        """Returns the leave-one-out results, if the learner has them, under these class names."""
        task, held_out = self.task, self.fitted.leave_one_out()
        if held_out is None:
            return None
        return self_check(
            held_out, task.label_table, names, multi_label=task.multi_label, numbers=task.numbers
        )

    def _report(self) -> None:
        """Logs what the fit decided, and the self-check if the learner has one."""
        for note in self.fitted.notes():
            log.info("%s", note)
        if (held_out := self.fitted.leave_one_out()) is None:
            return
        if check := self.self_check(self.task.classes):
            shots = zip(self.task.numbers, self.task.shots, strict=True)
            for line in check.lines({number: shot.where for number, shot in shots}):
                log.info("%s", line)
            if check.near_chance:
                warn(
                    "the self-check cannot tell this classifier from guessing; "
                    "add shots, or see that their labels follow from their text"
                )
        else:
            log.info("No self-check: it needs a class with two or more different shots.")
        if not held_out.uses_names:
            log.info("The labels' names do not help here, so the readout goes by the shots alone.")

    def check(self, items: Iterable[Item]) -> None:
        """Raises now what `predict` would raise on reaching a bad row."""
        for item in items:
            self._query(item, Tally())

    def check_explains(self) -> None:
        """Raises an `InputError` if `predict` could not explain its predictions."""
        self.fitted.check_explains(self.settings.fusion)

    def predict(
        self,
        items: Iterable[Item],
        explain: int = 0,
        tally: Tally | None = None,
        *,
        find_outliers: bool = False,
    ) -> Iterator[Prediction | None]:
        """Yields a prediction for each item, in order, or None where it has no text.

        Each is explained by the `explain` shots that counted most. Rows that were empty or cut are
        counted in `tally`, or without one are warned of. With `find_outliers`, text that fits no
        class is rejected even if there is no threshold.
        """
        if explain:
            self.check_explains()
        counts, find_outliers = (
            Tally() if tally is None else tally,
            find_outliers or self.rejects_outliers,
        )
        score = partial(self.fitted.score, explain=bool(explain), find_outliers=find_outliers)
        thresholds = lru_cache(16)(partial(self.settings.thresholds, self.task))
        queries = (self._query(item, counts) for item in items)
        for scored, query in score_once(score, ((query.example, query) for query in queries)):
            if scored is None:
                yield None
                continue
            found = Prediction(
                query.choices,
                scored.scores[query.columns],
                self.task.multi_label,
                thresholds(query.choices),
                fits_no_class=scored.is_outlier,
                by_student=scored.by_student,
            )
            weights = scored.shot_weights
            yield found if weights is None else explained(found, self.task, weights, explain)
        if tally is None:
            counts.report("queries", self._maker.text_limit)

    def warmup(self) -> None:
        """Compiles every program that a query with the task's classes can need."""
        self.fitted.warmup(self._maker.longest(self.task.classes))
        self.is_warm = True

    @property
    def _rule(self) -> Rule:
        return Rule(self.task.multi_label, self.settings.thresholds(self.task, self.task.classes))

    def _copy(self, encoder: SentenceEncoder | None, fitted: Fitted) -> "Predictor":
        """Returns a copy with another fit, whose student reads `encoder`."""
        other = copy.copy(self)
        other.models, other.fitted = self.models._replace(student=encoder), fitted
        other._maker = ExampleMaker(self.prompt, other.models, self.learner)
        return other

    def _student_source(self) -> VectorSource:
        encoder = self.models.student
        return EncoderSource(encoder) if encoder else OwnVectors(self.task.vector_width)

    def _cascade(self, found: Student) -> Fitted:
        classes = self._maker.answers(self.task.classes)
        shots = partial(self._examples, self.task.shots)
        return Cascade(self.fitted, found, self._student_source(), classes, self._rule, shots)

    def warn_of_lost_promise(self, why: str) -> None:
        if self.calibration:
            warn(f"{why}, so the calibrated precision is no longer promised; calibrate again")

    def _examples(self, items: Iterable[Item]) -> list[Example]:
        return [example for item in items if (example := self._query(item, Tally()).example)]

    def _report_new_fit(self) -> "Predictor":
        if self.learner.has_fixed_classes and (unshown := self.task.unshown):
            warn(f"{quote(min(unshown))} has no shot, so the readout knows it by name alone")
        self._report()
        return self

    def _tokenize_shots(self) -> list[Example]:
        tally, examples = Tally(), []
        for shot in self.task.shots:
            example = self._query(shot, tally).example
            if example is None:
                raise InputError(f"{shot.where}: the shot has an empty text")
            examples.append(example)
        tally.report("shots", self._maker.text_limit)
        warn_of_repeats(self.task.shots, examples, t5.tokenizer if (t5 := self.models.t5) else None)
        return examples

    def _query(self, item: Item, tally: Tally) -> _Query:
        classes = self.task.classes
        self.task.check_vector(item)
        if not item.choices and len(classes) < 2:
            raise InputError(f"{item.where}: the row has no choices, and the shots share none")
        choices = clean_choices(item.choices, item.where) if item.choices else classes
        if item.choices and self.learner.has_fixed_classes:
            columns = [place for place in map(self.task.find, choices) if place is not None]
            if len(set(columns)) == len(choices):
                # The learner knows only the prompt that its shots had, with all the classes.
                example = self._maker.example(item, classes, tally)
                if example and len(columns) < len(classes):
                    example = replace(example, is_restricted=True)
                return _Query(example, choices, columns)
            if self.task.multi_label:
                raise InputError(f"{item.where}: with several labels a row, choices are classes")
            if not self.models.t5:
                raise InputError(f"{item.where}: only a T5 can score choices that are not classes")
            tally["unlearned"] += 1
        return _Query(self._maker.example(item, choices, tally), choices, slice(None))


def _suited(prompt: Prompt, resolved: Settings, task: FewShotTask, models: Models) -> Prompt:
    """Returns the prompt with the learner's own instruction, and names that its T5 can read."""
    prompt = prompt.for_learner(resolved.fusion, task.classes)
    if resolved.fusion == READOUT and models.t5:
        return prompt.with_stand_ins(task.classes, models.t5.tokenizer)
    return prompt
