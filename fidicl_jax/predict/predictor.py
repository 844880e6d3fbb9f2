"""A fitted task: the one path from users' rows to predictions, for the command and the class."""

from collections.abc import Iterable, Iterator
from itertools import tee
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from fidicl_jax.data.examples import Example
from fidicl_jax.errors import InputError, quote, warn
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.learner import Fusion, Scorer, Scores
from fidicl_jax.fusion.methods import ZERO_SHOT, Scoring, get_method
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.predict.prompt import Prompt, Prompter, Tally
from fidicl_jax.predict.readout import Readout, ReadoutScorer, ReadoutState, Track
from fidicl_jax.predict.settings import READOUT, Settings
from fidicl_jax.predict.task import Item, Task, clean_choices, label_key


class Prediction(NamedTuple):
    choices: tuple[str, ...]
    scores: Scores

    @property
    def probabilities(self) -> Scores:
        return softmax(self.scores)

    @property
    def label(self) -> str:
        """A tie goes to the earliest choice."""
        return self.choices[int(np.argmax(self.probabilities))]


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
        readout: ReadoutState | None = None,
        track: Track = iter,
    ) -> None:
        """Fits the shots, unless `readout` holds the result of that already."""
        self.checkpoint, self.task, self.prompt, self.settings = checkpoint, task, prompt, resolved
        method = ZERO_SHOT if resolved.fusion == READOUT else get_method(resolved.fusion)
        layout = Layout.named(str(resolved.layout), checkpoint.tokenizer)
        scoring = Scoring(str(resolved.ensemble_rule), bool(resolved.length_normalize))
        fusion = Fusion(Engine(checkpoint.model), method, layout, scoring)
        self._prompter = Prompter(prompt, checkpoint.tokenizer, layout, method)
        self._class_index = {label_key(name): index for index, name in enumerate(task.classes)}
        if lost := [
            name for name in task.classes if checkpoint.tokenizer.unknown_share(name) > 0.5
        ]:
            warn(f"the label {quote(lost[0])} is unknown to the tokenizer, and so to the model")
        self.scorer: Scorer
        if readout is not None:
            self.scorer = ReadoutScorer(fusion([]), self._prompter.answers(task.classes), readout)
        elif resolved.fusion == READOUT:
            if task.unshown:
                warn(f"{quote(min(task.unshown))} has no shot, so the readout will seldom pick it")
            self.scorer = Readout(fusion([]), track)(self._supports())
        else:
            self.scorer = fusion([] if method is ZERO_SHOT else self._supports())

    @classmethod
    def fit(
        cls,
        checkpoint: Checkpoint,
        task: Task,
        prompt: Prompt,
        settings: Settings,
        track: Track = iter,
    ) -> "Predictor":
        return cls(checkpoint, task, prompt, settings.resolve(checkpoint, task), track=track)

    def check(self, items: Iterable[Item]) -> None:
        """Raises now what `predict` would raise on reaching a bad row."""
        for item in items:
            self._query(item, Tally())

    def predict(self, items: Iterable[Item]) -> Iterator[Prediction | None]:
        """One result an item, in order: None where it has no text."""
        tally = Tally()
        ahead, behind = tee(self._query(item, tally) for item in items)
        scores = self.scorer(query.example for query in ahead if query.example)
        for query in behind:
            yield Prediction(query.choices, next(scores)[query.columns]) if query.example else None
        tally.report("queries", self._prompter.limit)

    def _supports(self) -> list[Example]:
        tally, supports = Tally(), []
        for shot in self.task.shots:
            example = self._query(shot, tally).example
            if example is None:
                raise InputError(f"{shot.where}: the shot has an empty text")
            supports.append(example)
        tally.report("shots", self._prompter.limit)
        return supports

    def _query(self, item: Item, tally: Tally) -> _Query:
        classes = self.task.classes
        if not item.choices and len(classes) < 2:
            raise InputError(f"{item.where}: the row has no choices, and the shots share none")
        choices = clean_choices(item.choices, item.where) if item.choices else classes
        if item.choices and self.settings.fusion == READOUT:
            columns = [self._class_index.get(label_key(choice), -1) for choice in choices]
            if -1 not in columns and len(set(columns)) == len(columns):
                # The readout knows only the prompt that its shots had, with all the classes.
                return _Query(self._prompter.example(item, classes, tally), choices, columns)
            tally["unlearned"] += 1
        return _Query(self._prompter.example(item, choices, tally), choices, slice(None))
