"""A warm start: a new process, to its first prediction, with the model and programs on disk."""

import json
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import common, rte


def main() -> None:
    parser = common.arguments(__doc__)
    parser.add_argument("--model", default=rte.MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    task = rte.load(args.data_dir)
    with tempfile.TemporaryDirectory() as scratch:
        folder, commands = Path(scratch), {}
        support = common.write_rows(
            folder / "support.jsonl", [{"text": x, "label": y} for x, y in task.shots]
        )
        query = common.write_rows(folder / "query.jsonl", [{"text": task.queries[0]}])
        for fusion, shots in (("zero-shot", []), ("fid", task.shots)):
            job = {
                "model": args.model,
                "shots": shots,
                "choices": task.choices,
                "queries": task.queries[:1],
            }
            (folder / fusion).write_text(json.dumps(job))
            flags = {
                "model": args.model,
                "support": support,
                "queries": query,
                "fusion": fusion,
                "layout": "paper",
                "dtype": "float32",
            }
            ours = ["predict", *(f"--{k}={v}" for k, v in flags.items()), "--template={{ text }}"]
            commands[f"{fusion}, fidicl predict"] = ["-m", "fidicl_jax", *ours]
            commands[f"{fusion}, transformers"] = ["-m", "benchmarks.peers", folder / fusion]
        seconds = {name: [] for name in commands}
        for name in list(commands) * (args.rounds + 1):
            began = time.perf_counter()
            common.run_python(*commands[name])
            seconds[name].append(time.perf_counter() - began)
    for name, (_, *warm) in seconds.items():
        print(f"{name}: {statistics.median(warm):.1f} s")


if __name__ == "__main__":
    main()
