"""A quick student that answers the easy queries, and sends the doubtful ones to its teacher.

The student is kernel ridge regression from a text's vector to the teacher's probabilities.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from fidicl_jax.data.examples import Answer, Example
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.scorer import Scores
from fidicl_jax.learners.base import Fitted, LeaveOneOut, Scored, State
from fidicl_jax.learners.readout import ridge
from fidicl_jax.learners.readout.features import Features, VectorSource, in_windows
from fidicl_jax.learners.readout.outliers import OutlierDetector

PREFIX = "student/"
_SHARPNESS, _PENALTY = 1.5, 0.15  # of the kernel exp(sharpness * (cosine - 1))
_LEAST_PROBABILITY = 1e-4

Probabilities = Float[np.ndarray, "texts classes"]


class Rule(NamedTuple):
    """How probabilities become labels, which is what the student must agree on."""

    multi_label: bool
    threshold: float | Float[np.ndarray, " classes"] | None

    def labels(self, probabilities: Probabilities) -> Bool[np.ndarray, "texts classes"]:
        is_enough = probabilities >= self._least
        best = np.arange(probabilities.shape[1]) == probabilities.argmax(1)[:, None]
        return is_enough if self.multi_label else is_enough & best

    def margins(self, probabilities: Probabilities) -> Float[np.ndarray, " texts"]:
        """Returns how far each text is from getting other labels."""
        if self.multi_label:
            return np.abs(probabilities - self._least).min(1)
        second, best = np.sort(probabilities, 1)[:, -2:].T
        if not np.any(self._least):
            return best - second
        least = np.broadcast_to(self._least, probabilities.shape[1])[probabilities.argmax(1)]
        return np.minimum(np.where(best < np.min(self._least), 1, best - second), abs(best - least))

    @property
    def _least(self) -> float | Float[np.ndarray, " classes"]:
        return 0.5 * self.multi_label if self.threshold is None else self.threshold


class Student(NamedTuple):
    """The field names are stored."""

    centre: Float[np.ndarray, " features"]
    points: Float[np.ndarray, "taught features"]
    weights: Float[np.ndarray, "taught classes"]
    intercept: Float[np.ndarray, " classes"]
    least_margin: Float[np.ndarray, "1"]  # a query with less goes to the teacher
    wanted: Float[np.ndarray, "1"]  # the agreement that was asked for
    # On the taught rows, each held out in turn:
    agreement: Float[np.ndarray, "1"]
    sent_back: Float[np.ndarray, "1"]

    def raw(self, vectors: Features) -> Probabilities:
        """Returns the regression's estimates of the teacher's probabilities."""
        return _kernel(_unit(vectors - self.centre), self.points) @ self.weights + self.intercept

    @classmethod
    def from_state(cls, state: State) -> "Student":
        try:
            return cls._make(state[PREFIX + name] for name in cls._fields)
        except KeyError:
            raise InputError("the saved classifier's student is damaged; fit it again") from None


def fit_student(vectors: Features, taught: Probabilities, rule: Rule, agreement: float) -> Student:
    """Fits to a teacher's probabilities, which are zeros for a text that it rejected.

    The margin is the least at which student and teacher together agree with the teacher alone on
    the share `agreement` of the texts, when the student predicts each from the others.
    """
    centre = vectors.mean(0)
    points = _unit(vectors - centre)
    solved = ridge.solve(_kernel(points, points).astype(np.float64), np.full(len(points), _PENALTY))
    held_out = _as_probabilities(solved.held_out(taught), rule)
    margins = rule.margins(held_out)
    order = np.argsort(-margins, kind="stable")
    is_wrong = (rule.labels(held_out) != rule.labels(taught)).any(1)[order]
    # Counting one more error than was seen allows for the choice of the margin on these rows.
    allowed = (1 - agreement) * (len(points) + 1) - 1
    kept = int(np.searchsorted(np.cumsum(is_wrong), allowed + 1e-9, "right"))
    least = margins[order[kept - 1]] if kept else np.inf
    is_kept = margins[order] >= least
    return Student(
        centre,
        points,
        (solved.inverse @ taught).astype(np.float32),
        solved.base @ taught,
        least_margin=np.array([least]),
        wanted=np.array([agreement]),
        agreement=np.array([1 - (is_wrong & is_kept).mean()]),
        sent_back=np.array([1 - is_kept.mean()]),
    )


@dataclass(frozen=True)
class Cascade(Fitted):
    """Besides the doubtful queries, the teacher gets any that the student was not taught for.

    Those are queries with other choices than all of `classes`, and queries to explain. Where
    outliers are to be found, it also gets those that lie far from the shots.
    """

    teacher: Fitted
    student: Student
    source: VectorSource
    classes: tuple[Answer, ...]
    rule: Rule
    shots: Callable[[], Sequence[Example]]

    def __call__(self, queries: Iterable[Example]) -> Iterator[Scores]:
        return (scored.scores for scored in self.score(queries))

    def score(
        self, queries: Iterable[Example], *, explain: bool = False, find_outliers: bool = False
    ) -> Iterator[Scored]:
        if explain:
            yield from self.teacher.score(queries, explain=True, find_outliers=find_outliers)
            return
        for window in in_windows(queries, 4096):
            vectors = self.source.vectors(window)
            found = _as_probabilities(self.student.raw(vectors), self.rule)
            is_sure = self.rule.margins(found) >= self.student.least_margin
            is_sure &= [q.choices == self.classes and not q.is_restricted for q in window]
            if find_outliers and self._outliers:
                is_sure &= ~self._outliers(vectors)
            doubtful = [query for query, sure in zip(window, is_sure, strict=True) if not sure]
            theirs = self.teacher.score(doubtful, find_outliers=find_outliers)
            for sure, scores in zip(is_sure, np.log(found, dtype=np.float64), strict=True):
                yield Scored(scores, by_student=True) if sure else next(theirs)

    def check_explains(self, name: str) -> None:
        self.teacher.check_explains(name)

    def notes(self) -> list[str]:
        student = self.student
        return [
            *self.teacher.notes(),
            f"The student learnt from {len(student.points):,} rows. With each held out in turn, "
            f"it sends {student.sent_back[0]:.0%} back to the full classifier, and the two "
            f"together agree with that one alone on {student.agreement[0]:.1%}.",
        ]

    def leave_one_out(self) -> LeaveOneOut | None:
        return self.teacher.leave_one_out()

    def state(self) -> State:
        own = {PREFIX + name: array for name, array in self.student._asdict().items()}
        return {**self.teacher.state(), **own}

    def warmup(self, longest: Example) -> None:
        self.teacher.warmup(longest)
        self.source.warmup(longest)

    @cached_property
    def _outliers(self) -> OutlierDetector | None:
        if not (shots := self.shots()):
            return None
        block = self.source.block
        return OutlierDetector(self.source.vectors(shots), [block], [block.source])


def _as_probabilities(raw: Probabilities, rule: Rule) -> Probabilities:
    clipped = np.clip(raw, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    if rule.multi_label:
        return clipped
    # What the teacher rejected is spread evenly, and so lowers the best class's probability.
    clipped += np.maximum(1 - clipped.sum(1, keepdims=True), 0) / clipped.shape[1]
    return clipped / clipped.sum(1, keepdims=True)


def _unit(vectors: Features) -> Features:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def _kernel(first: Features, second: Features) -> Float[np.ndarray, "first second"]:
    similarities = first @ second.T
    similarities -= 1
    similarities *= _SHARPNESS
    return np.exp(similarities, out=similarities)
