"""A fitted task: the one path from users' rows to predictions, for the command and the class."""

import copy
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import repeat, tee
from typing import Any, NamedTuple

import numpy as np

from fidicl_jax.data.examples import Example
from fidicl_jax.errors import InputError, quote, warn
from fidicl_jax.fusion import steady
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.learner import Fusion, FusionScorer, own_params
from fidicl_jax.fusion.methods import AUTO, METHODS, READOUT, ZERO_SHOT, Scoring
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.model.tokenizer import Tokenizer
from fidicl_jax.predict.prediction import Prediction
from fidicl_jax.predict.prompt import Prompt, Prompter, Tally
from fidicl_jax.predict.readout import linear
from fidicl_jax.predict.readout.check import SelfCheck, self_check
from fidicl_jax.predict.readout.fit import Evidence, Fit
from fidicl_jax.predict.readout.learner import Readout, ReadoutScorer, is_shortlisted
from fidicl_jax.predict.readout.linear import Linear, LinearScorer
from fidicl_jax.predict.settings import Settings
from fidicl_jax.predict.task import Item, Task, clean_choices
from fidicl_jax.training.finetuning import FineTuner
from fidicl_jax.training.tuning import BASELINES, tuning_for

log = logging.getLogger(__name__)

_EXPLAINED_CHARACTERS = 200


class Learnt(NamedTuple):
    """What fitting gave, as far as it would be slow to get again."""

    evidence: Evidence | None = None  # without `fit`, perhaps of only the first shots
    fit: Fit | None = None
    linear: Linear | None = None
    tuned: Mapping[str, Any] | None = None


class _Query(NamedTuple):
    example: Example | None
    choices: tuple[str, ...]
    columns: list[int] | slice  # where `choices` are among the example's


class Predictor:
    def __init__(
        self,
        checkpoint: Checkpoint,
        task: Task,
        prompt: Prompt,
        resolved: Settings,
        learnt: Learnt = Learnt(),  # noqa: B008
    ) -> None:
        """Learns from the shots, unless `learnt` holds the result of that already."""
        self.checkpoint, self.task, self.prompt, self.settings = checkpoint, task, prompt, resolved
        name, tokenizer, engine = (
            resolved.fusion,
            checkpoint.tokenizer,
            Engine(checkpoint.model, attention=checkpoint.attention),
        )
        if name not in (READOUT, *BASELINES, *METHODS):
            raise InputError(f"the method {quote(name)} is not built in; import its module first")
        method, layout = METHODS.get(name, ZERO_SHOT), Layout.named(str(resolved.layout), tokenizer)
        scoring = Scoring(str(resolved.ensemble_rule), bool(resolved.length_normalize))
        fusion = Fusion(engine, method, layout, scoring, own_params(checkpoint, method))
        tuner = None
        if name in BASELINES:
            changes = {**(resolved.tuning or {}), "length_normalize": scoring.length_normalize}
            tuner = FineTuner(engine, tokenizer, tuning_for(name, changes))
        self._prompter = Prompter(prompt, tokenizer, tuner.layout if tuner else layout, method)
        worded = (prompt.wording.get(name, name) for name in task.classes)
        if lost := [name for name in worded if tokenizer.unknown_share(name) > 0.5]:
            warn(f"the label {quote(lost[0])} is unknown to the tokenizer, and so to the model")
        log_priors, self.is_warm = resolved.log_priors(task), False

        self.scorer: FusionScorer | ReadoutScorer | LinearScorer
        if tuner:
            if learnt.tuned:
                tuned = tuner.place(dict(learnt.tuned))
            else:
                tuned = tuner.train([[shot] for shot in self._supports()])
            self.scorer, self.learnt = tuner.scorer(tuned), Learnt(tuned=tuned)
        elif name != READOUT:
            self.scorer = fusion([] if method is ZERO_SHOT else self._supports())
            self.learnt = Learnt()
        elif learnt.linear and log_priors is None:
            readout = Readout(fusion([]), tokenizer, linear.PROBES)
            self.scorer = LinearScorer(readout, self._prompter.answers(task.classes), learnt.linear)
            self.learnt = learnt
        else:
            scorer = self._readout(Readout(fusion([]), tokenizer), learnt)
            self.scorer = replace(scorer, log_priors=log_priors)
            self.learnt = Learnt(scorer.evidence, scorer.fit)

    @classmethod
    def fit(
        cls,
        checkpoint: Checkpoint,
        task: Task,
        prompt: Prompt,
        settings: Settings,
    ) -> "Predictor":
        resolved = settings.resolve(checkpoint, task)
        described = replace(prompt, wording={}).describing(task, prompt.wording)
        suited = described.suited(resolved.fusion, task.classes)
        return cls(checkpoint, task, suited, resolved)._announced()

    def extended(
        self,
        task: Task,
        descriptions: Mapping[str, str],
        priors: Mapping[str, float] | str | None,
    ) -> "Predictor":
        """For its own task, extended. The readout reads old shots again only if they change."""
        settings = replace(self.settings, priors=self.settings.priors if priors is None else priors)
        if not self.task.shots:
            settings = replace(settings, fusion=AUTO).resolve(self.checkpoint, task)
        prompt = self.prompt.describing(task, descriptions).suited(settings.fusion, task.classes)
        old, known = self._prompter, self.learnt.evidence
        new = Prompter(prompt, old.tokenizer, old.layout, old.method)

        def unchanged(shot: Item) -> bool:
            before = old.example(shot, self.task.classes, Tally())
            after = new.example(shot, task.classes, Tally())
            assert before and after
            # A shot keeps no score of a shortlisted name, so it needs none of a new one.
            count = len(before.choices) if is_shortlisted(before.choices) else None
            return before.choices == after.choices[:count] and np.array_equal(
                before.input, after.input
            )

        known = known if known and all(map(unchanged, self.task.shots)) else None
        return Predictor(self.checkpoint, task, prompt, settings, Learnt(known))._announced()

    def deciding(
        self, threshold: float | None, priors: Mapping[str, float] | str | None
    ) -> "Predictor":
        """A copy that decides otherwise from the same scores. It shares what is compiled."""
        settings = replace(self.settings, threshold=threshold, priors=priors)
        log_priors = settings.log_priors(self.task)
        if isinstance(self.scorer, LinearScorer) and log_priors is not None:
            return Predictor(self.checkpoint, self.task, self.prompt, settings)
        other = copy.copy(self)
        other.settings = settings
        if isinstance(self.scorer, ReadoutScorer):
            other.scorer = replace(self.scorer, log_priors=log_priors)
        return other

    @cached_property
    def self_check(self) -> SelfCheck | None:
        return self.self_check_with(self.task.classes)

    def self_check_with(self, names: Sequence[str]) -> SelfCheck | None:
        """The self-check, with these names for the classes."""
        task, fitted = self.task, self.learnt.fit
        if fitted is None:
            return None
        table, several = task.label_table, task.multi_label
        return self_check(fitted, table, names, multi_label=several, numbers=task.numbers)

    def report(self) -> None:
        """Logs the self-check, if the method has one."""
        if check := self.self_check:
            shots = zip(self.task.numbers, self.task.shots, strict=True)
            for line in check.lines({number: shot.where for number, shot in shots}):
                log.info("%s", line)
            if check.near_chance:
                warn(
                    "the self-check cannot tell this classifier from guessing; "
                    "add shots, or see that their labels follow from their text"
                )
        elif self.learnt.fit:
            log.info("No self-check: it needs a class with two or more different shots.")
        if self.learnt.fit and not self.learnt.fit.uses_names:
            log.info("The labels' names do not help here, so the readout goes by the shots alone.")

    def check(self, items: Iterable[Item]) -> None:
        """Raises now what `predict` would raise on reaching a bad row."""
        for item in items:
            self._query(item, Tally())

    def check_explains(self) -> None:
        if isinstance(self.scorer, LinearScorer):
            raise InputError("this classifier's format has no explanations; fit it again")
        if not isinstance(self.scorer, ReadoutScorer):
            raise InputError(f"only the readout explains itself, not {self.settings.fusion}")

    def predict(self, items: Iterable[Item], explain: int = 0) -> Iterator[Prediction | None]:
        """One result an item, in order: None where it has no text. `explain` counts shots."""
        tally, scorer = Tally(), self.scorer
        ahead, behind = tee(self._query(item, tally) for item in items)
        examples = (query.example for query in ahead if query.example)
        if explain:
            self.check_explains()
        readout = scorer if isinstance(scorer, ReadoutScorer) else None
        results = (
            readout.with_features(examples) if readout else zip(scorer(examples), repeat(None))
        )
        rule = self.task.multi_label, self.settings.threshold
        for query in behind:
            if query.example is None:
                yield None
                continue
            scores, seen = next(results)
            prediction = Prediction(query.choices, scores[query.columns], *rule)
            if readout and seen is not None:
                prediction = prediction._replace(
                    explanation=self._weightiest(readout.votes(seen), explain) if explain else [],
                    fits_no_class=bool(self.settings.threshold) and seen in readout.strangers,
                )
            yield prediction
        tally.report("queries", self._prompter.text_limit)

    def warmup(self) -> None:
        """Compiles every program that a query with the task's classes can need."""
        scorer, query = self.scorer, self._prompter.longest(self.task.classes)
        if isinstance(scorer, FusionScorer):
            passes = scorer.arrangement.passes(query, query.choices)
        elif isinstance(scorer, LinearScorer):
            passes = [scorer.readout.pass_for(query, query.choices)]
        else:
            passes = scorer.longest_passes(query)
        plain = scorer if isinstance(scorer, FusionScorer) else scorer.readout.zero_shot
        steady.warm(plain.fusion.engine, passes, plain.memories)
        self.is_warm = True

    def _announced(self) -> "Predictor":
        self.report()
        return self

    def _readout(self, readout: Readout, learnt: Learnt) -> ReadoutScorer:
        task = self.task
        if learnt.evidence and learnt.fit:
            classes = self._prompter.answers(task.classes)
            return ReadoutScorer(readout, classes, learnt.evidence, learnt.fit, task.multi_label)
        if task.unshown:
            warn(f"{quote(min(task.unshown))} has no shot, so the readout knows it by name alone")
        supports, labels = self._supports(), task.label_table
        return readout.learn(supports, labels, learnt.evidence, multi_label=task.multi_label)

    def _weightiest(self, votes: np.ndarray, count: int) -> list[dict[str, Any]]:
        shots = self.task.shots
        return [
            {
                "shot": self.task.numbers[index],
                "text": " | ".join(map(str, shots[index].fields.values()))[:_EXPLAINED_CHARACTERS],
                "label": shots[index].label or ", ".join(shots[index].labels),
                "weight": round(float(votes[index]), 4),
            }
            for index in np.argsort(-votes, kind="stable")[:count].tolist()
        ]

    def _supports(self) -> list[Example]:
        tally, supports = Tally(), []
        for shot in self.task.shots:
            example = self._query(shot, tally).example
            if example is None:
                raise InputError(f"{shot.where}: the shot has an empty text")
            supports.append(example)
        tally.report("shots", self._prompter.text_limit)
        _warn_of_repeats(self.task.shots, supports, self.checkpoint.tokenizer)
        return supports

    def _query(self, item: Item, tally: Tally) -> _Query:
        classes = self.task.classes
        if not item.choices and len(classes) < 2:
            raise InputError(f"{item.where}: the row has no choices, and the shots share none")
        choices = clean_choices(item.choices, item.where) if item.choices else classes
        if item.choices and self.settings.fusion == READOUT:
            columns = [place for place in map(self.task.find, choices) if place is not None]
            if len(set(columns)) == len(choices):
                # The readout knows only the prompt that its shots had, with all the classes.
                return _Query(self._prompter.example(item, classes, tally), choices, columns)
            if self.task.multi_label:
                raise InputError(f"{item.where}: with several labels a row, choices are classes")
            tally["unlearned"] += 1
        return _Query(self._prompter.example(item, choices, tally), choices, slice(None))


def _warn_of_repeats(
    shots: Sequence[Item], supports: Sequence[Example], tokenizer: Tokenizer
) -> None:
    """By their tokens, which is all that the model can tell them apart by."""
    first: dict[Any, Item] = {}
    pairs = [(first.setdefault(e.identity, s), s) for s, e in zip(shots, supports, strict=True)]
    clashes = [(a, b) for a, b in pairs if (a.label, {*a.labels}) != (b.label, {*b.labels})]
    if len(first) == 1 < len(shots):
        sameness, cause = _sameness(shots, tokenizer)
        warn(f"the shots all {sameness}, so nothing can be learnt from them{cause}")
    elif clashes:
        more = f" ({len(clashes):,} pairs do)" if clashes[1:] else ""
        one, other = clashes[0]
        sameness, cause = _sameness([one, other], tokenizer)
        warn(f"{one.where} and {other.where} {sameness} but different labels{more}{cause}")


def _sameness(shots: Sequence[Item], tokenizer: Tokenizer) -> tuple[str, str]:
    """What shots with the same tokens have in common, and why if their texts differ."""
    texts = {" ".join(" ".join(map(str, shot.fields.values())).split()) for shot in shots}
    tokens = {tuple(tokenizer.encode(text)) for text in texts}
    if len(texts) == 1:
        return "have the same text", ""
    if len(tokens) > 1:
        cause = "what differs is cut off, or is left out by the template"
    elif tokenizer.unk in tokens.pop():
        cause = (
            "the tokenizer cannot read the characters in which they differ; "
            "use a model whose tokenizer knows their language"
        )
    else:
        cause = "they differ only in forms of a character that the tokenizer merges"
    return "have the same tokens", f": {cause}"
