"""16-shot FiD on RTE, from text to scores: the rate in batches, and a single query beside it.

Everything runs once untimed, to compile. Run this file by its path, with another checkout on
PYTHONPATH, to measure that checkout.
"""

import time
from collections.abc import Sequence

import numpy as np

from benchmarks import common, rte
from fidicl_jax.bench.cost import scoring_flops
from fidicl_jax.data.examples import Example
from fidicl_jax.model import runtime
from fidicl_jax.model.loading import open_model


def spread(queries: Sequence[str], count: int) -> list[str]:
    """Those at evenly spaced quantiles of length, in their order."""
    by_length, count = np.argsort([len(query) for query in queries]), min(count, len(queries))
    places = ((np.arange(count) + 0.5) * len(queries) / count).astype(int)
    return [queries[index] for index in sorted(by_length[places])]


def main() -> None:
    parser = common.arguments(__doc__)
    parser.add_argument("--model", default=rte.MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--queries", type=int, default=277, help="in the batch")
    parser.add_argument("--singles", type=int, default=11)
    args = parser.parse_args()
    task, checkpoint = rte.load(args.data_dir), open_model(args.model, args.dtype)
    fitted = rte.predictor(checkpoint, task, "fid")
    batch, singles = spread(task.queries, args.queries), spread(task.queries, args.singles)

    def seconds(queries: Sequence[str]) -> np.ndarray:
        """By the clock, and of the CPU."""
        began = np.array([time.perf_counter(), time.process_time()])
        rte.scores(fitted, queries)
        return np.array([time.perf_counter(), time.process_time()]) - began

    for queries in (batch, *([query] for query in singles)):
        seconds(queries)
    before = runtime.matmul_ceiling(args.dtype, 1).sustained
    share = seconds(batch) / len(batch)
    sustained = (before + runtime.matmul_ceiling(args.dtype, 1).sustained) / 2
    alone = np.median([seconds([query]) for _ in range(2) for query in singles], axis=0)

    encode = checkpoint.tokenizer.encode
    choices = tuple(tuple(encode(choice)) for choice in task.choices)
    examples = [Example(np.array(encode(query)), choices=choices) for query in batch]
    flops = scoring_flops(checkpoint.model.config, rte.arrangement(fitted), examples) / len(batch)
    print(f"batch: {1 / share[0]:.2f} queries a second", end=", ")
    print(f"{flops / share[0] / sustained:.0%} of the sustained matmul rate")
    for name, each, one in zip(("by the clock", "in CPU time"), share, alone, strict=True):
        print(f"{name}: the median single query takes {1e3 * one:.0f} ms", end=", ")
        print(f"{one / each:.2f} times a query's {1e3 * each:.0f} ms in the batch")


if __name__ == "__main__":
    main()
