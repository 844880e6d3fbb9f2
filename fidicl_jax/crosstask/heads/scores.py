"""Scores a head's answers. In each result, the first score is the one that validation uses."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float


def of_classes(predicted: Sequence[int], gold: Sequence[int]) -> dict[str, float]:
    """Returns the accuracy, beside that of the commonest answer."""
    return {
        "accuracy": float(np.mean(np.equal(predicted, gold))),
        "majority": max(Counter(gold).values()) / len(gold),
    }


def of_numbers(
    predicted: Float[np.ndarray, " rows"], gold: Float[np.ndarray, " rows"]
) -> dict[str, float]:
    """Returns the correlation, and the error beside that of always answering the mean."""
    varies = np.ptp(predicted) and np.ptp(gold)
    return {
        "pearson": float(np.corrcoef(predicted, gold)[0, 1]) if varies else 0.0,
        "rmse": float(np.sqrt(np.mean((predicted - gold) ** 2))),
        "rmse_of_mean": float(gold.std()),
    }


def of_label_sets(
    predicted: Bool[np.ndarray, "rows labels"], gold: Bool[np.ndarray, "rows labels"]
) -> dict[str, float]:
    """Returns F1, and the share of rows that are wholly right beside the commonest set's share.

    A label that is neither given nor predicted in any row has no F1, and does not count.
    """
    hits, totals = 2 * (predicted & gold).sum(0), predicted.sum(0) + gold.sum(0)
    used = totals > 0
    return {
        "micro_f1": float(hits.sum() / totals.sum()) if used.any() else 1.0,
        "macro_f1": float(np.mean(hits[used] / totals[used])) if used.any() else 1.0,
        "accuracy": float((predicted == gold).all(1).mean()),
        "majority": float(np.unique(gold, axis=0, return_counts=True)[1].max() / len(gold)),
    }
