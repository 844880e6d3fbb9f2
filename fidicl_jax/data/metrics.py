"""Metrics of answers against targets, both as text: the built-in ones, and users' functions."""

import math
import pkgutil
import re
import string
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from numbers import Real
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from fidicl_jax.errors import InputError, quote, unknown, warn
from fidicl_jax.io import modules

ACCURACY = "accuracy"
OF_GENERATION = ("exact-match", "rouge-l")  # for a task that has no choices and names no metric
Texts = Sequence[str]
Function = Callable[[Texts, Texts], float]  # of the targets and the answers, as in scikit-learn

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_GROUPS = 100  # of the jackknife
_functions: dict[str, Function] = {}  # the users', by task and name


@dataclass(frozen=True)
class _Mean:
    """A metric that is the mean of a score for each answer."""

    score: Callable[[str, str], float]

    def __call__(self, targets: Texts, answers: Texts) -> float:
        return fmean(map(self.score, targets, answers))


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _token_f1(target: str, answer: str) -> float:
    ours, theirs = _words(answer), _words(target)
    shared = (Counter(ours) & Counter(theirs)).total()
    return shared and 2 * shared / (len(ours) + len(theirs))


def _label_f1(target: str, answer: str) -> float:
    ours, theirs = ({one.strip().lower() for one in text.split(";")} for text in (answer, target))
    return 2 * len(ours & theirs) / (len(ours) + len(theirs))


# These libraries take seconds to import, which a run with no validation need not pay.
@cache
def _rouge() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rougeL"])


def _macro_f1(targets: Texts, answers: Texts) -> float:
    from sklearn.metrics import f1_score

    return f1_score(targets, answers, average="macro")


def _matthews(targets: Texts, answers: Texts) -> float:
    from sklearn.metrics import matthews_corrcoef

    return matthews_corrcoef(targets, answers)


def _pearson(targets: Texts, answers: Texts) -> float:
    """Correlates each text's first number, which is 0 if it has none. Constant answers score 0."""
    found = ([re.search(r"-?\d+(\.\d+)?", text) for text in texts] for texts in (answers, targets))
    numbers = [[float(match[0]) if match else 0.0 for match in side] for side in found]
    return np.nan_to_num(np.corrcoef(np.array(numbers[0]), np.array(numbers[1])).item(1))


METRICS: dict[str, Function] = {
    ACCURACY: _Mean(lambda target, answer: answer.strip().lower() == target.strip().lower()),
    "macro-f1": _macro_f1,
    "exact-match": _Mean(lambda target, answer: _words(answer) == _words(target)),
    "token-f1": _Mean(_token_f1),
    "label-f1": _Mean(_label_f1),
    "rouge-l": _Mean(lambda target, answer: _rouge().score(target, answer)["rougeL"].fmeasure),
    "matthews": _matthews,
    "pearson": _pearson,
}


class Metric(NamedTuple):
    name: str
    function: Function

    def __call__(self, targets: Texts, answers: Texts) -> float:
        try:
            with warnings.catch_warnings(action="ignore"):  # of answers that are all alike
                value = self.function(targets, answers)
        except Exception as error:  # a user's function can raise anything
            raise InputError(f"the metric {self.name} failed: {error!r}") from error
        if not isinstance(value, Real) or abs(float(value)) > 1 + 1e-9:
            raise InputError(
                f"the metric {self.name} must return a number from -1 to 1, not {quote(value)}"
            )
        return float(value)

    def by_query(self, targets: Texts, answers: Texts, rows: Sequence[int]) -> list[float]:
        """Returns a value for each query. Their mean is the metric, and their spread its error.

        For a metric that is no mean, such as macro-F1, these are the pseudo-values of a jackknife
        that leaves out groups of source `rows`. So the report needs neither function nor text.
        """
        if isinstance(self.function, _Mean):
            return [float(value) for value in map(self.function.score, targets, answers)]
        whole, count = self(targets, answers), len(rows)
        if math.isnan(whole):  # as a correlation is for constant answers, early in training
            warn(f"the metric {self.name} is undefined for some answers, and counts as 0 there")
            return [0.0] * count
        _, group, sizes = np.unique(np.mod(rows, _GROUPS), return_inverse=True, return_counts=True)
        effects = np.zeros(len(sizes))
        for number in range(len(sizes)) if len(sizes) > 1 else ():
            kept = np.flatnonzero(group != number).tolist()
            with suppress(InputError):  # a correlation, say, may be undefined without the group
                without = self([targets[i] for i in kept], [answers[i] for i in kept])
                effects[number] = len(kept) * (whole - without)
        # Divided so, the squares of a group's values add up to the square of its effect.
        spread = (np.nan_to_num(effects) / np.sqrt(sizes))[group]
        return (whole + spread - spread.sum() / count).tolist()


def measure(metric: str, answers: Texts, targets: Texts) -> float:
    """Returns a built-in metric."""
    return Metric(metric, METRICS[metric])(targets, answers)


def register(task: str, metrics: Sequence[str | Function]) -> tuple[str, ...]:
    """Checks a task's metrics, and returns the names by which `find` gives them."""
    if isinstance(metrics, str) or not isinstance(metrics, Sequence):
        raise InputError(f"the metrics of {task} must be a list, not {quote(metrics)}")
    names = []
    for metric in metrics:
        if callable(metric):
            name = getattr(metric, "__name__", "")
            name = name if name.isidentifier() and name not in METRICS else "custom"
            modules.register(_functions, f"{task} {name}", metric)
        elif ":" not in (name := str(metric)) and name not in METRICS:
            raise unknown("metric", name, METRICS)
        names.append(name)
    if len({name.rpartition(":")[2] for name in names}) < len(names):
        raise InputError(f"two metrics of {task} have the same name: {', '.join(names)}")
    return tuple(names)


def find(task: str, name: str) -> Metric:
    """Returns a built-in metric, a registered function, or the one that `module:name` names."""
    if function := METRICS.get(name) or _functions.get(f"{task} {name}"):
        return Metric(name, function)
    try:
        function = pkgutil.resolve_name(name) if ":" in name else None
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"the metric {name} of {task} cannot be imported ({error}); "
            "name its module with --module"
        ) from None
    if not callable(function):
        raise InputError(
            f"the metric {name} of {task} is no function that is known here; "
            "name the module that adds the task with --module"
        )
    return Metric(name.rpartition(":")[2], function)
