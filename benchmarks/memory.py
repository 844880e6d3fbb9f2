"""Peak memory of `fidicl predict` with a tiny model, for some queries and for ten times as many."""

import itertools
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks import common

WRITERS = {
    "jsonl": lambda table, path: common.write_rows(path, table.to_pylist()),
    "parquet": pyarrow.parquet.write_table,
    "csv": pyarrow.csv.write_csv,
}


def main() -> None:
    parser = common.arguments(__doc__)
    parser.add_argument("--queries", type=int, default=5_000)
    args = parser.parse_args()
    news = common.read_rows(args.data_dir / "raw/ag_news/train.jsonl")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # In a child, since each later child's peak would count this process's PyTorch.
        common.run_python("-c", f"from tests import tiny; tiny.save_model({name!r} + '/model')")
        support = common.write_rows(scratch / "support.jsonl", news[:32])

        def peak(suffix: str, count: int) -> tuple[float, float]:
            rows = zip(range(count), itertools.cycle(news))
            queries = scratch / f"queries.{suffix}"
            table = pa.table({"text": [f"{n}. {row['text']}" for n, row in rows]})
            WRITERS[suffix](table, queries)
            flags = ["--model", scratch / "model", "--support", support, "--queries", queries]
            flags += ["--output", scratch / f"out.{suffix}"]
            _, gigabytes = common.run_python("-m", "fidicl_jax", "predict", *flags)
            return 1000 * gigabytes, queries.stat().st_size / 1e6

        peak("jsonl", args.queries)  # fills the compilation cache
        for suffix, times in itertools.product(WRITERS, (1, 10)):
            memory, size = peak(suffix, times * args.queries)
            print(f"{suffix}, {times * args.queries:,} queries ({size:.1f} MB): {memory:.0f} MB")


if __name__ == "__main__":
    main()
