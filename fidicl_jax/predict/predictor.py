"""A fitted task: the one path from users' rows to predictions, for the command and the class."""

import copy
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fidicl_jax.data.examples import Example
from fidicl_jax.errors import InputError, quote, warn
from fidicl_jax.fusion.methods import AUTO, READOUT
from fidicl_jax.learners.base import Fitted, State, SupportSet
from fidicl_jax.learners.readout.features import EncoderSource, OwnVectors, VectorSource
from fidicl_jax.learners.student import PREFIX, Cascade, Probabilities, Rule, Student, fit_student
from fidicl_jax.model.sentence_encoder import SentenceEncoder
from fidicl_jax.predict.duplicates import score_once
from fidicl_jax.predict.examples import ExampleMaker
from fidicl_jax.predict.models import Models
from fidicl_jax.predict.prediction import Prediction
from fidicl_jax.predict.prompt import Prompt, Tally
from fidicl_jax.predict.repeats import warn_of_repeats
from fidicl_jax.predict.self_check import SelfCheck, self_check
from fidicl_jax.predict.settings import Settings
from fidicl_jax.predict.task import FewShotTask, Item, clean_choices

log = logging.getLogger(__name__)

_EXPLAINED_CHARACTERS = 200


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
    ) -> None:
        """Learns from the shots, unless `state` holds the result of that already."""
        self.models, self.task, self.prompt, self.settings = models, task, prompt, resolved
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

    def extended(
        self,
        task: FewShotTask,
        descriptions: Mapping[str, str],
        priors: Mapping[str, float] | str | None,
    ) -> "Predictor":
        """Fits to `task`, which is its own with more rows, and reuses what the learner can."""
        if self.student:
            return self._dropping_student().extended(task, descriptions, priors)
        settings = replace(self.settings, priors=self.settings.priors if priors is None else priors)
        if not self.task.shots:
            settings = replace(settings, fusion=AUTO).resolve(self.models, task)
        if task.unlabelled and settings.fusion != READOUT:
            raise InputError(f"only the readout learns from unlabelled rows, not {settings.fusion}")
        described = self.prompt.with_descriptions(task, descriptions)
        prompt = _suited(described, settings, task, self.models)
        new = ExampleMaker(prompt, self.models, self.learner)

        def old_and_new(shot: Item) -> tuple[Example, Example]:
            before = self._maker.example(shot, self.task.classes, Tally())
            after = new.example(shot, task.classes, Tally())
            assert before and after
            return before, after

        is_same = [i.key for i in task.unlabelled] == [i.key for i in self.task.unlabelled]
        pairs = map(old_and_new, self.task.shots)
        state = self.fitted.state_to_extend(pairs, same_unlabelled=is_same)
        if any(prompt.wording.get(c) != self.prompt.wording.get(c) for c in self.task.classes):
            state = {}  # an encoder has read the old words, which no shot's tokens show
        return Predictor(self.models, task, prompt, settings, state)._report_new_fit()

    def with_decision_rule(
        self, threshold: float | None, priors: Mapping[str, float] | str | None
    ) -> "Predictor":
        """Returns a copy with another threshold and priors. It shares what is compiled."""
        settings = replace(self.settings, threshold=threshold, priors=priors)
        if settings == self.settings:
            return self
        other = copy.copy(self._dropping_student() if self.student else self)
        fitted = other.fitted.with_priors(settings.log_priors(self.task))
        if fitted is None:
            return Predictor(other.models, self.task, self.prompt, settings)
        other.settings, other.fitted = settings, fitted
        return other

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
        other = self._copy(encoder, self.fitted)
        vectors = other._student_source().vectors(other._examples(items))
        other.fitted = other._cascade(fit_student(vectors, taught, self._rule, agreement))
        return other

    def without_student(self) -> "Predictor":
        fitted = self.fitted
        return self._copy(None, fitted.teacher) if isinstance(fitted, Cascade) else self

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

    def report(self) -> None:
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
        self, items: Iterable[Item], explain: int = 0, tally: Tally | None = None
    ) -> Iterator[Prediction | None]:
        """Yields a prediction for each item, in order, or None where it has no text.

        Each is explained by the `explain` shots that counted most. Rows that were empty or cut are
        counted in `tally`, or without one are warned of.
        """
        if explain:
            self.check_explains()
        counts, threshold = Tally() if tally is None else tally, self.settings.threshold
        score = partial(self.fitted.score, explain=bool(explain), find_outliers=bool(threshold))
        queries = (self._query(item, counts) for item in items)
        for scored, query in score_once(score, ((query.example, query) for query in queries)):
            if scored is None:
                yield None
                continue
            weights = scored.shot_weights
            yield Prediction(
                query.choices,
                scored.scores[query.columns],
                self.task.multi_label,
                threshold,
                explanation=[] if weights is None else self._top_shots(weights, explain),
                fits_no_class=scored.is_outlier,
                by_student=scored.by_student,
            )
        if tally is None:
            counts.report("queries", self._maker.text_limit)

    def warmup(self) -> None:
        """Compiles every program that a query with the task's classes can need."""
        self.fitted.warmup(self._maker.longest(self.task.classes))
        self.is_warm = True

    @property
    def _rule(self) -> Rule:
        return Rule(self.task.multi_label, self.settings.threshold)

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

    def _dropping_student(self) -> "Predictor":
        warn("the student imitated the classifier as it was, so it is dropped; use --fast again")
        return self.without_student()

    def _examples(self, items: Iterable[Item]) -> list[Example]:
        return [example for item in items if (example := self._query(item, Tally()).example)]

    def _report_new_fit(self) -> "Predictor":
        if self.learner.has_fixed_classes and (unshown := self.task.unshown):
            warn(f"{quote(min(unshown))} has no shot, so the readout knows it by name alone")
        self.report()
        return self

    def _top_shots(self, weights: np.ndarray, count: int) -> list[dict[str, Any]]:
        shots = self.task.shots
        return [
            {
                "shot": self.task.numbers[index],
                "text": shots[index].text[:_EXPLAINED_CHARACTERS],
                "label": shots[index].label or ", ".join(shots[index].labels),
                "weight": round(float(weights[index]), 4),
            }
            for index in np.argsort(-weights, kind="stable")[:count].tolist()
        ]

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
