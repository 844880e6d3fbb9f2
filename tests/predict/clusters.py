"""Rows with vectors of their own, for tests that need a classifier that works but no model."""

import csv
import json
from pathlib import Path

import numpy as np

from fidicl_jax import FewShotClassifier

NAMES = ("apple", "berry", "cherry")


def draw(count, seed=0, noise=0.45, names=NAMES):
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % len(names)
    vectors = np.eye(len(names), 12)[labels] + noise * rng.normal(size=(count, 12))
    rows = [{"text": f"row {seed}.{n}", "vector": v.tolist()} for n, v in enumerate(vectors)]
    return rows, [names[label] for label in labels]


def classifier(**options):
    return FewShotClassifier("none", embedding_column="vector", **options)


def fitted(**options):
    return classifier(**options).fit(*draw(30))


def write(path, rows, labels=None):
    rows = rows if labels is None else [r | {"label": y} for r, y in zip(rows, labels, strict=True)]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    if Path(path).suffix == ".jsonl":
        return [json.loads(line) for line in Path(path).read_text().splitlines()]
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
