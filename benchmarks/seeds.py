"""The time of evaluating FiD on RTE with five seeds, against one seed."""

import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import common
from fidicl_jax.config.data import Data
from fidicl_jax.data.paper import SEEDS
from fidicl_jax.evaluation.evaluate import evaluate_learners
from fidicl_jax.evaluation.protocol import Protocol
from fidicl_jax.learners.registry import make_learners
from fidicl_jax.model.loading import open_model

TASK = "super_glue_rte_GPT_3_style"


def main() -> None:
    parser = common.arguments(__doc__)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    checkpoint = open_model(args.model, "float32")
    learners = make_learners(checkpoint, ["fid"])
    data = Data(data_dir=str(args.data_dir))
    store = data.open_store(checkpoint.tokenizer, [TASK], build=True, skip_absent=False)

    def seconds(count: int) -> float:
        with tempfile.TemporaryDirectory() as output:
            start = time.perf_counter()
            protocol = Protocol(tasks=[TASK], seeds=SEEDS[:count])
            evaluate_learners(checkpoint, learners, store, protocol, Path(output))
            return time.perf_counter() - start

    seconds(5)  # compiles
    rounds = [(seconds(1), seconds(5)) for _ in range(args.rounds)]
    one, five = map(statistics.median, zip(*rounds, strict=True))
    print(f"One seed: {one:.1f} s. Five seeds: {five:.1f} s. Ratio: {five / one:.2f}.")


if __name__ == "__main__":
    main()
