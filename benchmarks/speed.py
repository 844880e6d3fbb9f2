"""16-shot FiD on RTE: this package against its peers, in turn, from text to scores.

Rates leave out loading, compiling and encoding the shots. Slow peers get the first 32 queries.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from benchmarks import common, peers, rte
from fidicl_jax.bench.cost import scoring_flops
from fidicl_jax.bench.rounds import Trial, alternate
from fidicl_jax.data.examples import Example
from fidicl_jax.model import runtime
from fidicl_jax.model.loading import open_model

FEW = 32
Score = Callable[[Sequence[str]], np.ndarray]


def main() -> None:
    parser = common.arguments(__doc__)
    parser.add_argument("--model", default=rte.MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    task, found = rte.load(args.data_dir), {}

    def trial(name: str, score: Score, count: int | None = None, flops: int = 0) -> Trial:
        def run() -> dict[str, float]:
            # Only this package compiles, so a short first round is enough for a peer.
            queries = task.queries[: count if name in found or name.startswith("fidicl") else 2]
            began = time.perf_counter()
            found[name] = score(queries)
            seconds = time.perf_counter() - began
            return {"rate": len(queries) / seconds} | (
                {"flops_per_second": flops / seconds} if flops else {}
            )

        return Trial({"name": name}, run)

    trials, floats = [], ["float32", *["bfloat16"] * (runtime.resolve_dtype("auto") != "float32")]
    for dtype in (*floats, "int8"):
        checkpoint = open_model(args.model, dtype)
        encode, config = checkpoint.tokenizer.encode, checkpoint.model.config
        choices = tuple(tuple(encode(choice)) for choice in task.choices)
        examples = [Example(np.array(encode(query)), choices=choices) for query in task.queries]
        for fusion in ("zero-shot", "fid"):
            fitted = rte.predictor(checkpoint, task, fusion)
            flops = scoring_flops(config, rte.arrangement(fitted), examples) * (dtype == "float32")
            trials.append(
                trial(f"fidicl-jax {fusion} {dtype}", partial(rte.scores, fitted), None, flops)
            )
        if dtype in floats:
            trials.append(
                trial(f"fidicl-jax fid {dtype}, first {FEW}", partial(rte.scores, fitted), FEW)
            )
            theirs = peers.Transformers(args.model, task.shots, task.choices, dtype)
            trials.append(trial(f"tuned PyTorch fid {dtype}, first {FEW}", theirs.tuned, FEW))
        if dtype == "float32":
            trials.append(trial(f"the paper's recipe fid, first {FEW}", theirs.recipe, FEW))
    converted = peers.CTranslate2(args.model, task.choices, runtime.cores())
    trials.append(trial("CTranslate2 zero-shot int8", converted))

    ceiling = partial(runtime.matmul_ceiling, "float32", 0.5)
    for row in alternate(trials, args.rounds, ceiling):
        name, scores = row["name"], found[row["name"]]
        exact = found[f"fidicl-jax {'fid' if ' fid' in name else 'zero-shot'} float32"]
        line = f"{name:<42}{row['rate']:6.2f} queries/s, scores within "
        line += f"{np.abs(scores - exact[: len(scores)]).max():.0e}"
        if "ceiling" in row:
            line += f", {row['flops_per_second'] / 1e9:.0f} GFLOP/s"
            line += f", {row['share_of_ceiling']:.0%} of {row['ceiling'] / 1e9:.0f}"
            line += f", {row['share_of_sustained']:.0%} of the mean"
        print(line)


if __name__ == "__main__":
    main()
