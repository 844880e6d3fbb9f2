"""Time and peak memory of `fidicl forecast`, on made-up records of BIG-bench's size and columns."""

import argparse
import json
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks import common

FAMILIES = ("BIG-G T=0", "BIG-G T=1", "BIG-G sparse", "PaLM", "GPT", "Gopher")
COUNTS = ("non_embedding_params", "flop_matched_non_embedding_params", "total_params")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folds", type=int, default=10)
    folds, rng = parser.parse_args().folds, np.random.default_rng(0)
    settings = list(product(range(2000), FAMILIES, range(7, 12), range(3)))
    ease, rows = rng.normal(size=2000), []
    for place in rng.choice(len(settings), 56_000, replace=False):
        subtask, family, size, shots = settings[place]
        rows.append(
            {"task": f"t{subtask // 10}", "subtask": f"s{subtask}", "model_family": family}
            | {"model_name": f"1e{size}", **dict.fromkeys(COUNTS, 10**size), "n_shot": shots}
            | {"metric_name": "exact_str_match", "is_preferred_metric": True}
            | {"score": 1 / (1 + np.exp(9 - size - ease[subtask] - shots / 4))}
        )
    with tempfile.TemporaryDirectory() as scratch:
        records, began = common.write_rows(Path(scratch, "records.jsonl"), rows), time.monotonic()
        flags = "--records", records, "--folds", folds, "--json"
        output, peak = common.run_python("-m", "fidicl_jax", "forecast", *flags)
    seconds, count = time.monotonic() - began, json.loads(output)["records"]
    print(f"{count:,} records, {folds} folds: {seconds:.0f} s, peak memory {peak:.2f} GB")


if __name__ == "__main__":
    main()
