"""A fitted task: the one path from users' rows to predictions, for the command and the class."""

import copy
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import tee
from typing import Any, NamedTuple

import numpy as np

from fidicl_jax.data.examples import Example
from fidicl_jax.errors import InputError, quote, warn
from fidicl_jax.fusion.methods import AUTO
from fidicl_jax.learners.base import State, SupportSet
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.predict.prediction import Prediction
from fidicl_jax.predict.prompt import Prompt, Prompter, Tally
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
        checkpoint: Checkpoint,
        task: FewShotTask,
        prompt: Prompt,
        resolved: Settings,
        state: State | None = None,
    ) -> None:
        """Learns from the shots, unless `state` holds the result of that already."""
        self.checkpoint, self.task, self.prompt, self.settings = checkpoint, task, prompt, resolved
        self.learner, tokenizer = resolved.make_learner(checkpoint), checkpoint.tokenizer
        self._prompter = Prompter(prompt, tokenizer, self.learner.layout, self.learner.method)
        worded = (prompt.wording.get(name, name) for name in task.classes)
        if lost := [name for name in worded if tokenizer.unknown_share(name) > 0.5]:
            warn(f"the label {quote(lost[0])} is unknown to the tokenizer, and so to the model")
        supports, log_priors = SupportSet(self._tokenize_shots), resolved.log_priors(task)
        if self.learner.has_fixed_classes:
            classes = self._prompter.answers(task.classes)
            supports = SupportSet(
                self._tokenize_shots, classes, task.label_table, task.multi_label, log_priors
            )
        self.fitted = self.learner.fit(supports, state or {})
        self.is_warm = False

    @classmethod
    def fit(
        cls, checkpoint: Checkpoint, task: FewShotTask, prompt: Prompt, settings: Settings
    ) -> "Predictor":
        """Resolves the settings, suits the prompt to the learner, fits it, and logs a report."""
        resolved = settings.resolve(checkpoint, task)
        # The descriptions are keyed anew, by the classes' own spelling.
        described = replace(prompt, wording={}).with_descriptions(task, prompt.wording)
        suited = described.for_learner(resolved.fusion, task.classes)
        return cls(checkpoint, task, suited, resolved)._report_new_fit()

    def extended(
        self,
        task: FewShotTask,
        descriptions: Mapping[str, str],
        priors: Mapping[str, float] | str | None,
    ) -> "Predictor":
        """Fits to `task`, which is its own with more shots, and reuses what the learner can."""
        settings = replace(self.settings, priors=self.settings.priors if priors is None else priors)
        if not self.task.shots:
            settings = replace(settings, fusion=AUTO).resolve(self.checkpoint, task)
        prompt = self.prompt.with_descriptions(task, descriptions).for_learner(
            settings.fusion, task.classes
        )
        old = self._prompter
        new = Prompter(prompt, old.tokenizer, old.layout, old.method)

        def old_and_new(shot: Item) -> tuple[Example, Example]:
            before = old.example(shot, self.task.classes, Tally())
            after = new.example(shot, task.classes, Tally())
            assert before and after
            return before, after

        state = self.fitted.state_to_extend(map(old_and_new, self.task.shots))
        return Predictor(self.checkpoint, task, prompt, settings, state)._report_new_fit()

    def with_decision_rule(
        self, threshold: float | None, priors: Mapping[str, float] | str | None
    ) -> "Predictor":
        """Returns a copy with another threshold and priors. It shares what is compiled."""
        settings = replace(self.settings, threshold=threshold, priors=priors)
        fitted = self.fitted.with_priors(settings.log_priors(self.task))
        if fitted is None:
            return Predictor(self.checkpoint, self.task, self.prompt, settings)
        other = copy.copy(self)
        other.settings, other.fitted = settings, fitted
        return other

    def self_check(self, names: Sequence[str]) -> SelfCheck | None:
        """Returns the leave-one-out results, if the learner has them, under these class names."""
        task, held_out = self.task, self.fitted.leave_one_out()
        if held_out is None:
            return None
        return self_check(
            held_out, task.label_table, names, multi_label=task.multi_label, numbers=task.numbers
        )

    def report(self) -> None:
        """Logs the self-check, if the learner has one."""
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

    def predict(self, items: Iterable[Item], explain: int = 0) -> Iterator[Prediction | None]:
        """Yields a prediction for each item, in order, or None where it has no text.

        Each is explained by the `explain` shots that counted most.
        """
        if explain:
            self.check_explains()
        tally, threshold = Tally(), self.settings.threshold
        ahead, behind = tee(self._query(item, tally) for item in items)
        examples = (query.example for query in ahead if query.example)
        results = self.fitted.score(examples, explain=bool(explain), find_outliers=bool(threshold))
        for query in behind:
            if query.example is None:
                yield None
                continue
            scores, shot_weights, is_outlier = next(results)
            yield Prediction(
                query.choices,
                scores[query.columns],
                self.task.multi_label,
                threshold,
                explanation=[] if shot_weights is None else self._top_shots(shot_weights, explain),
                fits_no_class=is_outlier,
            )
        next(results, None)  # lets the scorer end, which is when a user's is checked for extra rows
        tally.report("queries", self._prompter.text_limit)

    def warmup(self) -> None:
        """Compiles every program that a query with the task's classes can need."""
        self.fitted.warmup(self._prompter.longest(self.task.classes))
        self.is_warm = True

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
        tally.report("shots", self._prompter.text_limit)
        warn_of_repeats(self.task.shots, examples, self.checkpoint.tokenizer)
        return examples

    def _query(self, item: Item, tally: Tally) -> _Query:
        classes = self.task.classes
        if not item.choices and len(classes) < 2:
            raise InputError(f"{item.where}: the row has no choices, and the shots share none")
        choices = clean_choices(item.choices, item.where) if item.choices else classes
        if item.choices and self.learner.has_fixed_classes:
            columns = [place for place in map(self.task.find, choices) if place is not None]
            if len(set(columns)) == len(choices):
                # The learner knows only the prompt that its shots had, with all the classes.
                return _Query(self._prompter.example(item, classes, tally), choices, columns)
            if self.task.multi_label:
                raise InputError(f"{item.where}: with several labels a row, choices are classes")
            tally["unlearned"] += 1
        return _Query(self._prompter.example(item, choices, tally), choices, slice(None))
