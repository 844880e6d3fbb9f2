"""`fid-retrieved` and `fid-compressed` with a large pool, beside FiD with 16 shots, on RTE."""

import time
from statistics import median

import jax
import numpy as np

from benchmarks import common, rte
from fidicl_jax.model import runtime
from fidicl_jax.model.loading import open_model

POOL, QUERIES, ROUNDS = 512, 64, 3


def main() -> None:
    parser = common.arguments(__doc__)
    parser.add_argument("--model", default=rte.MODEL)
    args = parser.parse_args()
    data, train = rte.load(args.data_dir), rte.load(args.data_dir, "train")
    pool = [(x, train.choices[y]) for x, y in zip(train.queries[:POOL], train.gold, strict=False)]
    checkpoint, queries = open_model(args.model, "float32"), data.queries[:QUERIES]
    entries = {}
    for fusion, shots in (
        ("fid", data.shots),
        ("fid-compressed", data.shots),
        ("fid-retrieved", pool),
        ("fid-compressed", pool),
    ):
        entries[fusion, len(shots)] = rte.predictor(checkpoint, data._replace(shots=shots), fusion)
    seconds: dict[tuple[str, int], list[float]] = {key: [] for key in entries}
    for _ in range(1 + ROUNDS):
        for key, predictor in entries.items():
            began = time.perf_counter()
            rte.scores(predictor, queries)
            seconds[key].append(time.perf_counter() - began)
    for (fusion, shots), predictor in entries.items():
        memory = predictor.fitted.scorer.memories[0]
        size = sum(
            x.nbytes for x in jax.tree.leaves(getattr(memory, "pairs", None) or memory.states)
        )
        ratio = median(np.divide(seconds[fusion, shots], seconds["fid", 16])[1:])
        print(
            f"{fusion}, {shots} shots: {ratio:.2f} times FiD's time, a cache of {size / 1e6:.1f} MB"
        )


if __name__ == "__main__":
    with runtime.compile_cache():
        main()
