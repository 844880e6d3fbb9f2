"""`--fast` on each set's train rows: agreement, accuracy, and its time at 100,000 rows.

Agreement and accuracy come from `predict_file` on the rows that are not shots. The time is
extrapolated from the two classifiers' costs for a row, and from the share that a student sends
back once it has learnt from as many rows as a large file would give it, or from all that there are.
"""

import json
import warnings
from pathlib import Path
from statistics import fmean
from unittest import mock

from benchmarks import common
from benchmarks.accuracy import memo, sets
from fidicl_jax import FidiclWarning, predict_file
from fidicl_jax.model.loading import DEFAULT_MODEL, open_model
from fidicl_jax.predict import fast

LARGE = 100_000


def measure(mirror: Path, name: str, folder: Path, model: object) -> dict[str, float]:
    shots = sets.draw(mirror, name, "real", 8, 0)
    rows = [row for row in sets.rows(mirror, name, "train") if row[0] not in shots.texts]
    support, queries = (
        common.write_rows(folder / file, [{"text": text, "label": label} for text, label in some])
        for file, some in (("shots.jsonl", zip(*shots[:2], strict=True)), ("rows.jsonl", rows))
    )
    full, quick = [], []
    saved, large = folder / "full.safetensors", folder / "large.safetensors"
    with memo.remembering():  # so that the T5 reads each row once
        options = {"model": model, "classifier": saved}
        whole = predict_file(
            queries, support=support, model=model, save_classifier=saved, on_row=full.append
        )
        found = predict_file(queries, fast=True, on_row=quick.append, **options)
        with mock.patch.object(fast, "taught_rows", return_value=fast.taught_rows(LARGE)):
            predict_file(queries, fast=True, save_classifier=large, **options)
    pairs = zip(full, quick, strict=True)
    figures = {
        "accuracy": whole.accuracy,
        "fast accuracy": found.accuracy,
        "agreement": fmean(a.added["prediction"] == b.added["prediction"] for a, b in pairs),
        "sent back": 1 - found.by_student / found.rows,
    }
    costs = predict_file(queries, classifier=large, model=model, estimate=True).estimate
    if costs.fast_seconds is None:  # the T5 is not run, so there is no student
        return figures | {"ratio": 1.0}
    each, each_fast = costs.row_seconds, costs.fast_row_seconds
    ratio = (fast.taught_rows(LARGE) * each + LARGE * each_fast) / (LARGE * each)
    return figures | {"rate": 1 / each, "sent back when large": costs.sent_back, "ratio": ratio}


def main() -> None:
    parser = common.arguments(__doc__)
    parser.add_argument("--workdir", type=Path, required=True, help="finished sets are skipped")
    parser.add_argument("--sets", nargs="+", default=[*sets.SIX, "ag_news", "dbpedia_14"])
    args = parser.parse_args()
    warnings.simplefilter("ignore", FidiclWarning)
    model = open_model(DEFAULT_MODEL)
    for name in args.sets:
        (folder := args.workdir / name).mkdir(parents=True, exist_ok=True)
        if not (path := folder / "figures.json").exists():
            path.write_text(json.dumps(measure(args.data_dir, name, folder, model)))
        figures = json.loads(path.read_text())
        print(f"{name}: {', '.join(f'{k} {v:.3f}' for k, v in figures.items())}", flush=True)


if __name__ == "__main__":
    main()
