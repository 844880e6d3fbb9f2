"""Peak memory of building 100,000 and a million rows, and the rate of drawing episodes."""

import itertools
import json
import tempfile
import time
from pathlib import Path

from benchmarks import common

MODEL = "google/flan-t5-small"
GIN = """
Data.own_tasks = [@Task()]
Task.name = "news"
Task.template = "{{ text }} What is this about? ||| {{ answer_choices[label] }}"
Task.choices = ["World politics", "Sports", "Business", "Science and technology"]
"""


def episodes_a_second(root: Path) -> float:
    from fidicl_jax.data.episodes import Sampler
    from fidicl_jax.data.store import Store
    from fidicl_jax.model.checkpoint import load_tokenizer

    sampler = Sampler(Store(root, load_tokenizer(MODEL)), "news", shots=16, queries=16, seed=0)
    sampler.episode(0)  # verifies the file
    start, count = time.perf_counter(), 5000
    for step in range(count):
        sampler.episode(step)
    return count / (time.perf_counter() - start)


def main() -> None:
    args = common.arguments(__doc__).parse_args()
    news = common.read_rows(args.data_dir / "raw/ag_news/train.jsonl")
    with tempfile.TemporaryDirectory() as name:
        rows, config, store = (Path(name, part) for part in ("rows.jsonl", "task.gin", "store"))
        config.write_text(f"{GIN}Task.train = {str(rows)!r}\n")
        for count in (100_000, 1_000_000):
            with rows.open("w") as file:
                for n, row in zip(range(count), itertools.cycle(news)):
                    print(json.dumps(row | {"text": f"{n}. {row['text']}"}), file=file)
            flags = ["--tasks", "news", "--gin_file", config, "--store", store, "--model", MODEL]
            start = time.perf_counter()
            _, peak = common.run_python("-m", "fidicl_jax", "tasks", "build", *flags)
            took = time.perf_counter() - start
            print(f"{count:,} rows: {took:.0f} s, peak memory {peak:.2f} GB", flush=True)
        print(f"Episodes of 16 shots and 16 queries: {episodes_a_second(store):,.0f} a second")


if __name__ == "__main__":
    main()
