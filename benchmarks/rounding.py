"""Accuracy in bfloat16 and int8 against float32, on RTE's train rows, none of which is a shot."""

import numpy as np

from benchmarks import common, rte
from fidicl_jax.model.loading import open_model


def main() -> None:
    parser = common.arguments(__doc__)
    parser.add_argument("--model", default=rte.MODEL)
    parser.add_argument("--fusion", default="fid")
    parser.add_argument("--layout", default="paper")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "int8"])
    parser.add_argument("--queries", type=int, default=1000)
    args = parser.parse_args()
    task, picks = rte.load(args.data_dir, "train"), {}
    shown = {text for text, _ in task.shots}
    rows = [row for row in zip(task.queries, task.gold, strict=True) if row[0] not in shown]
    queries, gold = zip(*rows[: args.queries], strict=True)
    for dtype in ("float32", *args.dtypes):
        fitted = rte.predictor(open_model(args.model, dtype), task, args.fusion, args.layout)
        picks[dtype] = rte.scores(fitted, queries).argmax(1)
        changed = (picks[dtype] != picks["float32"]).sum()
        print(
            f"{dtype}: {np.mean(picks[dtype] == gold):.1%}, {changed} of {len(gold)} changed",
            flush=True,
        )


if __name__ == "__main__":
    main()
