"""Joins a result folder's scores to their queries' text, which only the token store holds."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa

from fidicl_jax.data.store import Store
from fidicl_jax.data.token_file import TokenFile
from fidicl_jax.errors import InputError
from fidicl_jax.io.identity import data_hash
from fidicl_jax.model.causal_tokenizer import tokenizer_of
from fidicl_jax.model.files import locate
from fidicl_jax.results.folder import Cell, EvaluationRecord, Result, ResultFolder

_SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "text": pa.string(),
        "choices": pa.list_(pa.string()),
        "gold": pa.int64(),
        "prediction": pa.int64(),
        "scores": pa.list_(pa.float64()),
        "target": pa.string(),
        "answer": pa.string(),
    }
)
_Name = str | os.PathLike[str] | None
# By source row, each query's text, and its choices or else its target.
_Texts = dict[int, list[tuple[str, list[str] | str]]]


def read(
    folder: ResultFolder, cells: Collection[Cell], store_root: _Name, model: _Name
) -> Iterator[tuple[Cell, pa.Table]]:
    """Yields a table of the queries of each of `cells`. None stands for the folder's own record."""
    record = folder.read_record()
    store = _open_store(record, store_root, model)
    split = record.identity.get("split", "validation")
    # A store may have been built again since, and other text must never stand beside old scores.
    tasks = {
        (task.dataset, task.template): task
        for name, recorded in record.data_hashes.items()
        if (task := store.task(name)) and data_hash(task, split) == recorded
    }
    missing = set(cells)
    results = (result for result in folder.results() if result.cell in cells)
    for key, group in groupby(results, lambda result: result.cell[:2]):
        if key not in tasks:
            raise InputError(
                f"the store {store.root} does not hold {', '.join(key)} as it was evaluated: its "
                "data has changed, or was never there; name the original store with store="
            )
        group_results = list(group)
        rows = {row for result in group_results for row in result.rows}
        texts = _decode(store, store.open(tasks[key], split), rows, bool(group_results[0].answers))
        for result in group_results:
            missing.discard(result.cell)
            yield result.cell, _table(result, texts)
    if missing:
        raise InputError(f"score files have gone from {folder.path} since it was read")


def _open_store(record: EvaluationRecord, root: _Name, model: _Name) -> Store:
    try:
        tokenizer = tokenizer_of(locate(str(model or record.model), cached=True))
    except InputError as error:
        raise InputError(
            f"the queries' text needs the model's tokenizer, but {error}; "
            "name a model with the same tokenizer with model="
        ) from None
    store = Store(Path(root or record.config.get("store", "")), tokenizer)
    if not store.folder.is_dir():
        raise InputError(
            f"the queries' text is in the token store, but {store.root} is gone, or has nothing "
            "built with this tokenizer; name its folder with store=, or evaluate again to build it"
        )
    return store


def _decode(store: Store, file: TokenFile, rows: set[int], generated: bool) -> _Texts:
    decode_choice = lru_cache(256)(store.tokenizer.decode)
    texts: _Texts = {}
    for query in file:
        if (generated or query.gold is not None) and (row := query.row or 0) in rows:
            rest = (
                decode_choice(query.target) if generated else [*map(decode_choice, query.choices)]
            )
            texts.setdefault(row, []).append((store.tokenizer.decode(query.input), rest))
    return texts


def _table(result: Result, texts: _Texts) -> pa.Table:
    # A row's queries were scored in the store's order. If some were left out, none can be told.
    whole = {
        row: iter(texts[row])
        for row, count in Counter(result.rows).items()
        if count == len(texts.get(row, ()))
    }
    queries = [next(whole[row]) if row in whole else (None, None) for row in result.rows]
    text, rest = zip(*queries, strict=True)
    columns: dict[str, Any] = {"row": result.rows, "text": text}
    if result.answers:
        columns |= {"target": rest, "answer": result.answers}
    else:
        columns |= {"choices": rest, "gold": result.gold, "prediction": result.predictions}
        columns["scores"] = result.scores
    return pa.Table.from_pydict(columns, pa.schema(map(_SCHEMA.field, columns)))
