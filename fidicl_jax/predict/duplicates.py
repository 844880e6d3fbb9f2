"""Scores each distinct query once, however far apart its copies lie, in bounded memory."""

import hashlib
import pickle
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from typing import TypeVar

from fidicl_jax.data.examples import Example
from fidicl_jax.learners.base import Scored

T = TypeVar("T")

# A scorer reads ahead until it has enough work, which in a file of copies could be all of it.
_CHUNK_ROWS, _CHUNK_BYTES = 4096, 1 << 23
_LARGEST_KEPT = 2000  # bytes of a result; with so many choices, a file's would fill the disk


def score_once(
    score: Callable[[list[Example]], Iterator[Scored]],
    queries: Iterable[tuple[Example | None, T]],
) -> Iterator[tuple[Scored | None, T]]:
    """Yields each query's result with its tag, in order. A query of None has no result."""
    # SQLite keeps a nameless database in a temporary file, behind a cache of 2 MB.
    with closing(sqlite3.connect("", check_same_thread=False)) as store:
        store.execute("CREATE TABLE seen (key BLOB PRIMARY KEY, result BLOB)")
        for chunk in _chunks(queries):
            keys = [_key(example) if example else None for example, _ in chunk]
            known: dict[bytes, Scored] = {}
            new: dict[bytes, Example] = {}
            for key, (example, _) in zip(keys, chunk, strict=True):
                if key and example and key not in known and key not in new:
                    row = store.execute("SELECT result FROM seen WHERE key = ?", [key]).fetchone()
                    if row:
                        known[key] = pickle.loads(row[0])
                    else:
                        new[key] = example
            results = score(list(new.values())) if new else iter(())
            for key, (_, tag) in zip(keys, chunk, strict=True):
                if key and key not in known:
                    known[key] = next(results)
                    if len(pickled := pickle.dumps(known[key])) <= _LARGEST_KEPT:
                        with suppress(sqlite3.OperationalError):  # a full disk only costs time
                            store.execute("INSERT INTO seen VALUES (?, ?)", [key, pickled])
                yield known[key] if key else None, tag
            next(results, None)  # a user's scorer is checked for extra rows as it ends


def _key(example: Example) -> bytes:
    tokens, choices = example.identity
    about = hash(choices), len(example.input), example.is_restricted
    return hashlib.blake2b(b"%d %d %d %b" % (*about, tokens), digest_size=16).digest()


def _chunks(
    queries: Iterable[tuple[Example | None, T]],
) -> Iterator[list[tuple[Example | None, T]]]:
    chunk, size = [], 0
    for query in queries:
        chunk.append(query)
        size += len(query[0].identity[0]) + 64 * len(query[0].choices) if query[0] else 0
        if len(chunk) >= _CHUNK_ROWS or size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    yield chunk
