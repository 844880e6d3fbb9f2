"""Peak memory of `fidicl predict` for some queries and for ten times as many."""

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
    parser.add_argument("--model", help="default: a tiny T5")
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=list(WRITERS))
    parser.add_argument("--words", type=int, help="of each text (default: all)")
    args = parser.parse_args()
    news = common.read_rows(args.data_dir / "raw/ag_news/train.jsonl")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # In a child, since each later child's peak would count this process's PyTorch.
        if not args.model:
            common.run_python("-c", f"from tests import tiny; tiny.save_model({name!r} + '/model')")
        support = common.write_rows(scratch / "support.jsonl", news[:32])

        def peak(suffix: str, count: int) -> tuple[float, float]:
            rows = zip(range(count), itertools.cycle(news))
            queries = scratch / f"queries.{suffix}"
            texts = (" ".join([f"{n}.", *row["text"].split()[: args.words]]) for n, row in rows)
            table = pa.table({"text": list(texts)})
            WRITERS[suffix](table, queries)
            flags = [
                "--model",
                args.model or scratch / "model",
                "--support",
                support,
                "--queries",
                queries,
            ]
            flags += ["--output", scratch / f"out.{suffix}"]
            _, gigabytes = common.run_python("-m", "fidicl_jax", "predict", *flags)
            return 1000 * gigabytes, queries.stat().st_size / 1e6

        peak(args.formats[0], args.queries)  # fills the compilation cache
        for suffix, times in itertools.product(args.formats, (1, 10)):
            memory, size = peak(suffix, times * args.queries)
            print(f"{suffix}, {times * args.queries:,} queries ({size:.1f} MB): {memory:.0f} MB")


if __name__ == "__main__":
    main()
