"""Registers `six_sets`: classification sets of the mirror that no P3 training task comes from."""

import json
import os
from pathlib import Path

import seqio

from fidicl_jax.tasks import add_task

TEXT_COLUMNS = {
    "emotion": "text",
    "financial_phrasebank/sentences_allagree": "sentence",
    "sms_spam": "sms",
    "subj": "text",
    "tweet_eval/emotion": "text",
    "tweet_eval/irony": "text",
}
TEMPLATE = (
    "{{ %s }} Which describes this text: {{ answer_choices | join(', ') }}? "
    "||| {{ answer_choices[label | int] }}"
)

names = [
    f"six_{dataset.removesuffix('/sentences_allagree').replace('/', '_')}"
    for dataset in TEXT_COLUMNS
]
for name, (dataset, column) in zip(names, TEXT_COLUMNS.items(), strict=True):
    folder = Path(os.environ["FIDICL_DATA_DIR"], "raw", dataset)
    add_task(
        name,
        template=TEMPLATE % column,
        choices=json.loads((folder / "labels.json").read_text())["label"],
        train=str(folder / "train.jsonl"),
        validation=str(folder / "validation.jsonl"),
    )
seqio.MixtureRegistry.add("six_sets", names, default_rate=1.0)
