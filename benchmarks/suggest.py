"""Accuracy by labels a class, for rows from `suggest` and for as many random rows.

Both start from no labels and no class names, and are scored on the first validation rows.
"""

import random
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.accuracy import memo, sets
from fidicl_jax import FewShotClassifier, FidiclWarning

SEEDS, LEAST_ROUND = 3, 16
INTENTS = {"banking77": (2000, 1600), "clinc_oos": (3000, 2400)}  # rows in all, and in each pool
USUAL_POOL = 600, 300

Rows = list[tuple[str, str]]
Fit = Callable[[Rows], FewShotClassifier]


def suggested(pool: Rows, fit: Fit, batch: int, total: int) -> Rows:
    chosen: list[int] = []
    while len(chosen) < total:
        classifier = fit([pool[place] for place in chosen])
        chosen += classifier.suggest([text for text, _ in pool], batch, skip=chosen)
    return [pool[place] for place in chosen]


def curve(mirror: Path, name: str, model: FewShotClassifier) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each count of labels a class, with every seed's two accuracies."""
    train, validation = (
        [row for row in sets.rows(mirror, name, split) if row[1] != sets.OUT_OF_SCOPE]
        for split in ("train", "validation")
    )
    texts, gold = zip(*validation[: sets.QUERIES], strict=True)
    classes, (most, size) = len({label for _, label in train}), INTENTS.get(name, USUAL_POOL)
    steps, draws = ((2, 4), 1) if name in INTENTS else ((4, 8), 4)

    def fit(shots: Rows) -> FewShotClassifier:
        fresh = model.__sklearn_clone__()
        return fresh.fit(*zip(*shots, strict=True)) if len({y for _, y in shots}) > 1 else fresh

    def accuracy(shots: Rows) -> float:
        found = fit(shots)
        given = found.predict(texts) if hasattr(found, "classes_") else shots[0][1]
        return 100 * float(np.mean(np.array(gold) == given))

    train = [row for row in train[:most] if row[0] not in texts]
    pools = [random.Random(seed).sample(train, min(size, len(train))) for seed in range(SEEDS)]
    ours = [suggested(p, fit, max(LEAST_ROUND, classes), steps[-1] * classes) for p in pools]
    for step in steps:
        count, found = step * classes, []
        for pool, chosen in zip(pools, ours, strict=True):
            others = [random.Random(n).sample(pool, steps[-1] * classes) for n in range(draws)]
            found.append([accuracy(chosen[:count]), np.mean([accuracy(o[:count]) for o in others])])
        yield step, np.array(found)


def main() -> None:
    parser = common.arguments(__doc__)
    parser.add_argument("--sets", nargs="+", choices=sets.SOURCES, default=[*sets.SIX, *INTENTS])
    args = parser.parse_args()
    warnings.simplefilter("ignore", FidiclWarning)
    model = FewShotClassifier.from_pretrained()
    print("| Set | Labels a class | Suggested | Random | Gain, by seed |\n|---|---|---|---|---|")
    for name in args.sets:
        with memo.remembering():
            for step, found in curve(args.data_dir, name, model):
                gains = ", ".join(f"{ours - other:+.1f}" for ours, other in found)
                ours, other = found.mean(0)
                print(f"| {name} | {step} | {ours:.1f} | {other:.1f} | {gains} |", flush=True)


if __name__ == "__main__":
    main()
