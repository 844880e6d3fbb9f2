"""The data sets, and the shots and queries that every method is given."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import common

QUERIES = 200
OUT_OF_SCOPE = "oos"
_WORDS = "anchor basket cactus dolphin engine feather guitar harbor island jacket kettle lemon"


class Source(NamedTuple):
    folder: str
    text: str = "text"
    label: str = "label"


SIX = {
    "emotion": Source("emotion"),
    "phrasebank": Source("financial_phrasebank/sentences_allagree", "sentence"),
    "sms_spam": Source("sms_spam", "sms"),
    "subj": Source("subj"),
    "tweet_emotion": Source("tweet_eval/emotion"),
    "tweet_irony": Source("tweet_eval/irony"),
}
LANGUAGES = {
    name: Source(f"sib200/{name}") for name in ("spa_Latn", "rus_Cyrl", "jpn_Jpan", "arb_Arab")
}
SOURCES = (
    SIX
    | LANGUAGES
    | {
        "ag_news": Source("ag_news"),
        "dbpedia_14": Source("dbpedia_14", "content"),
        "banking77": Source("banking77"),
        "clinc_oos": Source("clinc_oos/plus", label="intent"),
        "imdb": Source("imdb"),
    }
)


class Draw(NamedTuple):
    texts: list[str]
    labels: list[str]
    queries: list[str]
    gold: list[str]


def class_names(mirror: Path, dataset: str) -> list[str]:
    source = SOURCES[dataset]
    return json.loads((mirror / "raw" / source.folder / "labels.json").read_text())[source.label]


def rows(
    mirror: Path, dataset: str, split: str, names: Sequence[str] = ()
) -> list[tuple[str, str]]:
    """Returns each row's text and label, with the classes' own names unless others are given."""
    source, names = SOURCES[dataset], names or class_names(mirror, dataset)
    found = common.read_rows(mirror / "raw" / source.folder / f"{split}.jsonl")
    return [(row[source.text], names[row[source.label]]) for row in found]


def draw(mirror: Path, dataset: str, names: str, shots: int, seed: int) -> Draw:
    """Fewer shots are the first of more. Queries are the first validation rows, as they come.

    `names` is real, arbitrary (random words) or swapped (each class has the next one's name).
    """
    called = real = class_names(mirror, dataset)
    if names == "swapped":
        called = real[1:] + real[:1]
    elif names == "arbitrary":
        called = random.Random(dataset).sample(_WORDS.split(), len(real))
    train, validation = (rows(mirror, dataset, split, called) for split in ("train", "validation"))
    # Out-of-scope rows are never shots, and are so few that all of them are queries.
    queries = [row for row in validation if row[1] != OUT_OF_SCOPE][:QUERIES]
    queries += [row for row in validation + train if row[1] == OUT_OF_SCOPE]
    asked = {text for text, _ in queries}
    random.Random(seed).shuffle(train)
    fresh = [row for row in dict(train).items() if row[0] not in asked]
    chosen = [row for name in called for row in [r for r in fresh if r[1] == name][:shots]]
    return Draw(*(list(column) for some in (chosen, queries) for column in zip(*some, strict=True)))
