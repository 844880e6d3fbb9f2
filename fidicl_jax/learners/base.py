"""The interface of everything that learns from shots.

A learner maps shots to a scorer, and a scorer maps queries to the scores of their choices. That is
all that a learner must do. The other methods here serve evaluation and prediction, and each has a
default.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from fidicl_jax.data.examples import Answer, Example, Ids
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.methods import ZERO_SHOT, Method
from fidicl_jax.fusion.scorer import Scores
from fidicl_jax.model.checkpoint import Checkpoint

# It scores each query's choices, in order, and reads only a bounded way ahead.
Scorer = Callable[[Iterable[Example]], Iterator[Scores]]
# The arrays that a saved classifier holds besides its shots, by their names in its file.
State = Mapping[str, np.ndarray]


class SupportSet(NamedTuple):
    """A user's labelled rows. Fields after `tokenize` are filled only if `has_fixed_classes`."""

    tokenize: Callable[[], Sequence[Example]]  # gives the shots; a restored fit need not call it
    classes: tuple[Answer, ...] = ()  # the tokens of each class's name
    labels: Bool[np.ndarray, "shots classes"] = np.zeros((0, 0), bool)
    multi_label: bool = False
    log_priors: Float[np.ndarray, " classes"] | None = None  # in place of the shots' shares
    name_sentences: Sequence[Ids] = ()  # each class's name, in a sentence encoder's tokens
    tokenize_unlabelled: Callable[[], Sequence[Example]] = tuple  # rows that may refine the fit
    weights: Float[np.ndarray, " shots"] | None = None  # with a mean of one


class Kept(NamedTuple):
    """What a new task has of an old one. The old shots and classes come first in it."""

    shots: list[int]  # their places in the old task
    classes: list[int]
    unlabelled: bool  # whether the unlabelled rows stay as they were


class Scored(NamedTuple):
    """A query's scores, with what the learner can add to them."""

    scores: Scores
    shot_weights: Float[np.ndarray, " shots"] | None = None  # how much each shot counted
    is_outlier: bool = False  # whether the query is unlike every shot
    by_student: bool = False


class LeaveOneOut(NamedTuple):
    """Each shot's logits, as predicted from the other shots."""

    logits: Float[np.ndarray, "shots classes"]
    checked: Bool[np.ndarray, " shots"]  # the shots for which that is a fair test
    uses_names: bool  # whether the classes' names were found to help


class Fitted:
    """A learner after it has seen a user's shots: a scorer, with what a classifier adds to it."""

    def __call__(self, queries: Iterable[Example], /) -> Iterator[Scores]:
        """Scores each query's choices, in order."""
        raise NotImplementedError

    @property
    def runs_t5(self) -> bool:
        """Whether a query takes a pass of the T5, which a student could spare it."""
        return True

    def notes(self) -> list[str]:
        """Returns sentences that tell the user what the fit has decided."""
        return []

    def score(
        self, queries: Iterable[Example], *, explain: bool = False, find_outliers: bool = False
    ) -> Iterator[Scored]:
        """Scores the queries. A learner that cannot explain or find outliers leaves those out."""
        return map(Scored, self(queries))

    def check_explains(self, name: str) -> None:
        """Raises an `InputError` unless `score` can explain. `name` is the learner's."""
        raise InputError(f"only the readout explains itself, not {name}")

    def leave_one_out(self) -> LeaveOneOut | None:
        """Returns the data for a self-check, if fitting gave it."""
        return None

    def state(self) -> State:
        """Returns what would be slow to learn again. `Learner.fit` takes it back."""
        return {}

    def state_to_keep(self, kept: Kept, shots: Iterable[tuple[Example, Example]]) -> State:
        """Returns the part of the state that still holds once shots or classes change.

        `shots` pairs each kept shot, as it was, with the same shot in the new prompt.
        """
        return {}

    def with_priors(self, log_priors: Float[np.ndarray, " classes"] | None) -> "Fitted | None":
        """Returns this fit under other class priors, or None if that takes a new fit."""
        return self

    def warmup(self, longest: Example) -> None:
        """Compiles every program needed for queries up to this length, with these choices."""


@dataclass(frozen=True)
class FittedScorer(Fitted):
    """A plain scorer, with every default."""

    scorer: Scorer

    def __call__(self, queries: Iterable[Example], /) -> Iterator[Scores]:
        return self.scorer(queries)


class Learner:
    """A way to learn from shots. `registry.make_learner` makes one from its name."""

    # These two set the length limits to which prediction cuts a user's text.
    layout: Layout
    method: Method = ZERO_SHOT
    # Whether it learns weights for the shots' classes, and so must see them all in every prompt.
    has_fixed_classes = False
    # Whether the fit depends on how choices are scored, so that a change to that needs a new fit.
    learns_from_scores = True
    # Whether evaluation calls `learn_pooled` once for a data set, and not once for each template.
    pools_templates = False
    # Whether, from shots with no choices, it makes a T5's `FusionScorer`, which can generate.
    can_generate = False

    def __call__(self, supports: Sequence[Example], /) -> Scorer:
        """Does all the work that depends on the shots alone, and returns the scorer."""
        raise NotImplementedError

    def learn_pooled(self, shots: Sequence[Sequence[Example]]) -> Callable[[], Scorer]:
        """Learns from each shot in all its templates, and returns a maker of the scorer."""
        raise NotImplementedError

    def fit(self, supports: SupportSet, state: State) -> Fitted:
        """Learns from a user's shots, or restores the result of that from a saved `state`."""
        return FittedScorer(self(supports.tokenize()))

    def hold(self, queries: Sequence[Example]) -> Sequence[Example]:
        """Returns the queries, prepared for scoring against many sets of shots."""
        return queries

    def count_cuts(self, shots: Sequence[Example], queries: Sequence[Example]) -> int:
        """Counts the shots and queries that it cuts to a length limit."""
        limit = self.layout.input_limit(self.method)
        return sum(len(example.input) > limit for example in (*shots, *queries))

    def count_dropped(self, shots: Sequence[Example], queries: Sequence[Example]) -> int:
        """Counts the shots that some query does not see, for lack of room."""
        return 0

    def identity(self, checkpoint: Checkpoint) -> dict[str, str]:
        """Returns what decides its scores beyond `checkpoint`, as a result folder records it."""
        return {}

    def notes(self) -> list[str]:
        """Returns remarks for the reader of its results."""
        return []
