"""CrossFit's seven metrics, on generated text."""

import re
import string
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np

Texts = Sequence[str]
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _token_f1(answer: str, gold: str) -> float:
    ours, theirs = _words(answer), _words(gold)
    shared = (Counter(ours) & Counter(theirs)).total()
    return shared and 2 * shared / (len(ours) + len(theirs))


def _mean(score: Callable[[str, str], float]) -> Callable[[Texts, Texts], float]:
    return lambda answers, golds: fmean(map(score, answers, golds))


# These libraries take seconds to import, which a run with no validation need not pay.
def _rouge_l(answers: Texts, golds: Texts) -> float:
    from rouge_score.rouge_scorer import RougeScorer

    scores = map(RougeScorer(["rougeL"]).score, golds, answers)
    return fmean(score["rougeL"].fmeasure for score in scores)


def _macro_f1(answers: Texts, golds: Texts) -> float:
    from sklearn.metrics import f1_score

    return f1_score(golds, answers, average="macro")


def _matthews(answers: Texts, golds: Texts) -> float:
    from sklearn.metrics import matthews_corrcoef

    return matthews_corrcoef(golds, answers)


def _pearson(answers: Texts, golds: Texts) -> float:
    """Correlates each text's first number, which is 0 if it has none. Constant answers score 0."""
    found = ([re.search(r"-?\d+(\.\d+)?", text) for text in texts] for texts in (answers, golds))
    numbers = [[float(match[0]) if match else 0.0 for match in side] for side in found]
    return np.nan_to_num(np.corrcoef(np.array(numbers[0]), np.array(numbers[1])).item(1))


METRICS: dict[str, Callable[[Texts, Texts], float]] = {
    "accuracy": _mean(lambda answer, gold: answer.strip().lower() == gold.strip().lower()),
    "macro-f1": _macro_f1,
    "exact-match": _mean(lambda answer, gold: _words(answer) == _words(gold)),
    "token-f1": _mean(_token_f1),
    "rouge-l": _rouge_l,
    "matthews": _matthews,
    "pearson": _pearson,
}


def measure(metric: str, answers: Texts, golds: Texts) -> float:
    with warnings.catch_warnings(action="ignore"):  # of answers that are all alike
        return float(METRICS[metric](answers, golds))
