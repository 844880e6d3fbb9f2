"""Accuracy and cost of every method on the same shots and queries. Run it again to resume.

Each result is a line of WORKDIR/results.jsonl. The tables are printed at the end.
"""

import argparse
import json
import time
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from functools import lru_cache, partial
from itertools import groupby, product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks import common
from benchmarks.accuracy import memo, peers, report, sets
from fidicl_jax import FewShotClassifier, FidiclWarning

SMALL = "google/flan-t5-small"
# Matched FiD's default prompt. Plain FiD had the same training, and gets the same prompt.
UNLISTED = "Text: {{ text }} Which category does this text belong to?"
NAMES = ("real", "arbitrary", "swapped")
TRAINED = ("finetune-small", "t-few-small", "setfit")
THREE = ("emotion", "subj", "tweet_irony")  # the shortest texts
INTENTS = ("banking77", "clinc_oos")
TIMED_SET, TIMED_QUERIES = "subj", 96
THRESHOLD = 0.5


class Cell(NamedTuple):
    method: str
    dataset: str
    names: str = "real"
    shots: int = 8
    draw: int = 0


def cells(method: str) -> Iterator[Cell]:
    usual = [("real", 8, draw) for draw in range(3)]
    grid: Any = [*product(NAMES, [8], range(3)), *product(["real"], (1, 4, 16), range(3))]
    if method in TRAINED:
        grid = usual[:1]
    elif method.startswith("zero-shot"):
        grid = [("real", 0, 0)]
    elif method == "fid":
        grid = product(NAMES, [8], [0])
    elif method.endswith("-small"):  # FiD must decode every query again for each set of shots
        grid = [*product(NAMES[:2], [8], range(3)), *product(NAMES[:2], (1, 4, 16), [0])]
        grid.append(("swapped", 8, 0))
    elif method in ("auto-unlabelled", "encoder", "minilm", "gpt2", "smollm"):
        grid = usual
    if method not in ("auto-short", "multilingual"):
        chosen = THREE if method in TRAINED[:2] else sets.SIX
        yield from (Cell(method, name, *rest) for name, rest in product(chosen, list(grid)))
    if method in ("auto", "auto-unlabelled", "auto-t5", "encoder", "mpnet", "minilm"):
        yield from (Cell(method, name, shots=4, draw=n) for name in INTENTS for n in range(3))
    if method in ("auto", "auto-unlabelled", "multilingual"):
        yield from (Cell(method, name, *rest) for name, rest in product(sets.LANGUAGES, usual))
    if method in ("auto", "auto-short", "mpnet"):
        yield Cell(method, "imdb")


def make(method: str, args: argparse.Namespace, *, timed: bool = False) -> Any:
    if method in peers.FROZEN:
        return peers.Frozen(peers.FROZEN[method], remember=not timed)
    if method == "setfit":
        return peers.SetFit(args.setfit_steps)
    options: dict[str, dict[str, Any]] = {
        "zero-shot": {"fusion": "zero-shot"},
        "fid": {"fusion": "fid"},
        "auto": {"threshold": THRESHOLD},
        "auto-unlabelled": {"threshold": THRESHOLD},
        "auto-t5": {"threshold": THRESHOLD, "encoder": "none"},
        "auto-short": {"max_tokens": 128, "keep_tail": True},
        "encoder": {"threshold": THRESHOLD, "model": peers.FROZEN["minilm"]},
        "gpt2": {"model": "openai-community/gpt2"},
        "smollm": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "zero-shot-small": {"model": SMALL, "fusion": "zero-shot"},
        "matched-small": {"model": args.matched},
        "fid-small": {"model": args.plain, "template": UNLISTED},
        "finetune-small": {"fusion": "finetune", "tuning": {"steps": args.finetune_steps}},
        "t-few-small": {"fusion": "t-few", "tuning": {"steps": args.t_few_steps}},
    }
    small = {"model": SMALL} if method in TRAINED else {}
    dtype = "float32" if timed or method in TRAINED else args.dtype
    return FewShotClassifier.from_pretrained(dtype=dtype, **small, **options[method])


def seconds(function: Any, *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def measure(classifier: Any, cell: Cell, mirror: Path) -> dict[str, Any]:
    # Zero-shot takes only its classes from the shots.
    data = sets.draw(mirror, cell.dataset, cell.names, cell.shots or 2, cell.draw)
    more = {"unlabelled": data.queries} if cell.method == "auto-unlabelled" else {}
    fitting = seconds(partial(classifier.fit, **more), data.texts, data.labels)
    odds, gold = classifier.predict_proba(data.queries), np.array(data.gold)
    sure, right = odds.max(1), classifier.classes_[odds.argmax(1)] == gold
    known = gold != sets.OUT_OF_SCOPE
    gaps = np.bincount(np.minimum(sure * 10, 9).astype(int)[known], (sure - right)[known])
    found = {"accuracy": right[known].mean(), "ece": np.abs(gaps).sum() / known.sum()}
    found["chance"] = 1 / len(classifier.classes_)
    if check := getattr(classifier, "self_check_", None):
        found["in_interval"] = bool(check.interval[0] <= found["accuracy"] <= check.interval[1])
    if not known.all():
        answered = sure >= THRESHOLD
        if isinstance(classifier, FewShotClassifier):
            answered = np.not_equal(classifier.predict(data.queries), None)
        found["auroc"], found["rejected"] = roc_auc_score(known, sure), 1 - answered[~known].mean()
        found["answered"] = answered[known].mean()
        found["answered_accuracy"] = right[known & answered].mean() if answered.any() else None
    if cell.method in TRAINED:
        found["fit_seconds"] = fitting
        found["rate"] = len(gold) / seconds(classifier.predict_proba, data.queries)
    return found


def costs(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Of the methods with no gradient step: once compiled, and in alternating rounds."""
    usual = sets.draw(args.data_dir, TIMED_SET, "real", 8, 0)
    many = sets.draw(args.data_dir, "banking77", "real", 4, 0)
    two = many._replace(texts=many.texts[:8], labels=many.labels[:8])
    entries = {
        name: (make(name, args, timed=True), usual) for name in report.TIMED if name in args.methods
    }
    if "auto-t5" in entries:
        for name, data in (("77 classes", many), ("2 classes", two)):
            entries[name] = make("auto-t5", args, timed=True), data
    if args.matched:
        entries["matched-small"] = make("matched-small", args, timed=True), usual
        for name in ("fid", "fid-matched"):
            same = {"fusion": name, "template": "{{ text }}", "dtype": "float32"}
            entries[f"{name}, same tokens"] = FewShotClassifier(args.matched, **same), usual
    fitting, rounds = {}, {name: [] for name in entries}
    for name, (classifier, data) in entries.items():
        for _ in range(1 if data is many else 2):
            fitting[name] = seconds(classifier.fit, data.texts, data.labels)
    for _, (name, (classifier, data)) in product(range(6), entries.items()):
        rounds[name].append(seconds(classifier.predict_proba, data.queries[:TIMED_QUERIES]))
    for name in entries:
        rate = TIMED_QUERIES / median(rounds[name][1:])
        yield {"cost_of": name, "fit_seconds": fitting[name], "rate": rate}


def main() -> None:
    parser = common.arguments(__doc__)
    add, every = parser.add_argument, [*report.METHODS, "auto-short", "costs"]
    add("--workdir", type=Path, required=True)
    add("--methods", nargs="*", choices=every, default=every, help="none: only report")
    add("--matched", help="the export of runs/matched/small.gin")
    add("--plain", help="the export of runs/matched/small_plain.gin")
    add("--finetune-steps", type=int, default=300)
    add("--t-few-steps", type=int, default=1000)
    add("--setfit-steps", type=int, default=-1, help="default: its own schedule")
    add("--sets", nargs="+", choices=sets.SOURCES, default=sets.SOURCES)
    add("--brief", action="store_true", help="leave out swapped names and other counts of shots")
    add("--dtype", default="float32", help="of our untimed runs")
    args = parser.parse_args()
    warnings.simplefilter("ignore", FidiclWarning)
    args.workdir.mkdir(parents=True, exist_ok=True)
    path = args.workdir / "results.jsonl"
    path.touch()
    variant = {
        "matched-small": args.matched,
        "fid-small": args.plain,
        "finetune-small": args.finetune_steps,
        "t-few-small": args.t_few_steps,
        "setfit": args.setfit_steps,
    }

    def current() -> list[dict[str, Any]]:
        """Lines made with other steps or checkpoints stay in the file, and are not used."""
        rows = common.read_rows(path)
        return [row for row in rows if row.get("variant") == variant.get(row.get("method"))]

    def write(*rows: dict[str, Any]) -> None:
        with path.open("a") as file:
            file.write("".join(json.dumps(row) + "\n" for row in rows))

    done = {Cell(*map(row.get, Cell._fields)) for row in current()}
    methods = [m for m in args.methods if m != "costs" and variant.get(m, True) is not None]
    left = [c for m in methods for c in cells(m) if c not in done and c.dataset in args.sets]
    if args.brief:
        left = [c for c in left if c.names != "swapped" and (c.shots == 8 or c.dataset in INTENTS)]

    def work(cell: Cell) -> tuple[str, str]:
        """Cells with the same value read the same texts with the same T5."""
        return "auto" if cell.method.startswith("auto") else cell.method, cell.dataset

    made = lru_cache(maxsize=4)(lambda method: make(method, args))
    for (family, dataset), group in groupby(sorted(left, key=work), work):
        print(f"{time.strftime('%X')} {family}, {dataset}", flush=True)
        with nullcontext() if family in TRAINED else memo.remembering():
            for cell in group:
                classifier = make(family, args) if family == "setfit" else made(cell.method)
                found = measure(classifier, cell, args.data_dir)
                write(cell._asdict() | {"variant": variant.get(cell.method)} | found)
    if "costs" in args.methods and not any("cost_of" in row for row in current()):
        write(*costs(args))
    report.show(current(), TIMED_SET, THREE, args.workdir / "accuracy.svg")


if __name__ == "__main__":
    main()
