"""Token stores of made-up tasks, written without seqio."""

import numpy as np

from fidicl_jax.data.examples import Example
from fidicl_jax.data.store import Manifest, Receipt, Store, StoredTask, key_of


def examples(count, start=0, classes=2):
    choices = tuple((10 + n,) for n in range(classes))
    return [
        Example(
            np.arange(n, n + 3 + n % 5) + 100, choices[n % classes], choices, n % classes, row=n
        )
        for n in range(start, start + count)
    ]


def add_task(store, name, splits, *, dataset=None, **options):
    receipts = {}
    for split, rows in splits.items():
        key = key_of(name, split)
        receipts[split] = Receipt(key, store.write_tokens(key, rows), len(rows), 0, len(rows))
        store.write(key, receipts[split])
    store.write(name, StoredTask(name, dataset or name, f"{name} template", receipts, **options))
    store.write(name, Manifest({name: 1.0}))


def small_store(root, tokenizer):
    store = Store(root, tokenizer)
    add_task(store, "few", {"train": examples(40), "validation": examples(12, 38)})
    add_task(store, "many", {"train": examples(360, classes=3), "validation": examples(9, 400, 3)})
    store.write("both", Manifest({"few": 3.0, "many": 1.0}))
    return store
