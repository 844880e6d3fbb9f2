"""How often a calibrated threshold keeps its precision on other rows, beside the naive choice.

The naive threshold is the lowest that reaches the precision on the rows that it is chosen on.
"""

import warnings
from collections import defaultdict
from statistics import fmean

import numpy as np

from benchmarks import common
from benchmarks.accuracy import sets
from fidicl_jax import FewShotClassifier, FidiclWarning
from fidicl_jax.predict import thresholds

SPLITS, PRECISIONS = 200, (0.8, 0.9, 0.95)
SHOTS = dict.fromkeys(sets.SIX, 8) | {"banking77": 4, "clinc_oos": 4}


def naive(sure: np.ndarray, right: np.ndarray, precision: float, _: float) -> float | None:
    order = np.argsort(-sure)
    enough = np.flatnonzero(np.cumsum(right[order]) >= precision * np.arange(1, len(order) + 1))
    return float(sure[order[enough[-1]]]) if len(enough) else None


RULES = {"calibrated": thresholds.lowest_threshold, "naive": naive}


def line(title: str, precision: float, found: dict[str, list[tuple[bool, float]]]) -> None:
    cells = [
        f"{len(one)} | {fmean(o[0] for o in one):.1%} | {fmean(o[1] for o in one):.0%}"
        if one
        else "0 | |"
        for one in (found[rule] for rule in RULES)
    ]
    print(f"| {title} | {precision} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    args = common.arguments(__doc__).parse_args()
    warnings.simplefilter("ignore", FidiclWarning)
    classifier = FewShotClassifier(threshold=thresholds.LOWEST)
    print(
        "| Set | Precision | Calibrated: splits with one | kept | coverage | Naive: the same | | |"
    )
    pooled: dict = defaultdict(lambda: defaultdict(list))
    for name, shots in SHOTS.items():
        drawn = sets.draw(args.data_dir, name, "real", shots, 0)
        rows = [
            row for row in sets.rows(args.data_dir, name, "validation") if row[0] not in drawn.texts
        ]
        decisions = classifier.fit(drawn.texts, drawn.labels).decide([text for text, _ in rows])
        sure = np.array([-1 if one["reason"] else one["confidence"] for one in decisions])
        right = np.array([one["label"] == row[1] for one, row in zip(decisions, rows, strict=True)])
        for precision in PRECISIONS:
            found = defaultdict(list)
            for seed in range(SPLITS):
                first, rest = np.array_split(np.random.default_rng(seed).permutation(len(rows)), 2)
                first = first[sure[first] > 0]
                for title, rule in RULES.items():
                    least = rule(sure[first], right[first], precision, 1 - thresholds.CONFIDENCE)
                    if least is not None:
                        answers = right[rest][sure[rest] >= least]
                        outcome = (
                            answers.sum() >= precision * len(answers),
                            len(answers) / len(rest),
                        )
                        found[title].append(outcome)
                        pooled[precision][title].append(outcome)
            line(name, precision, found)
    for precision, found in pooled.items():
        line("all", precision, found)


if __name__ == "__main__":
    main()
