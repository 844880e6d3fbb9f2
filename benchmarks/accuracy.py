"""`fidicl predict` with default settings beside zero-shot, on a data set in the mirror.

Shots are drawn from the train rows, and every validation row is a query.
"""

import json
import random
import tempfile
from pathlib import Path

from benchmarks import common


def main() -> None:
    parser = common.arguments(__doc__)
    parser.add_argument("--dataset", default="financial_phrasebank/sentences_allagree")
    parser.add_argument("--text-column", default="sentence")
    parser.add_argument("--shots", type=int, default=8, help="for each class")
    parser.add_argument("--draws", type=int, default=3)
    args = parser.parse_args()
    folder = args.data_dir / "raw" / args.dataset
    names = json.loads((folder / "labels.json").read_text())["label"]
    train, validation = (
        [
            {"text": row[args.text_column], "label": names[row["label"]]}
            for row in common.read_rows(folder / f"{split}.jsonl")
        ]
        for split in ("train", "validation")
    )
    by_class = [[row for row in train if row["label"] == name] for name in names]
    with tempfile.TemporaryDirectory() as scratch:
        queries = common.write_rows(Path(scratch, "queries.jsonl"), validation)
        for fusion, seed in [("zero-shot", 0), *(("auto", seed) for seed in range(args.draws))]:
            draw = random.Random(seed)
            shots = [row for rows in by_class for row in draw.sample(rows, args.shots)]
            support = common.write_rows(Path(scratch, "support.jsonl"), shots)
            flags = ["--support", support, "--queries", queries, "--fusion", fusion]
            output, _ = common.run_python("-m", "fidicl_jax", "predict", *flags)
            print(f"{fusion}, draw {seed}: {output.splitlines()[-1]}", flush=True)


if __name__ == "__main__":
    main()
