"""The models' vectors of users' rows, which do not depend on the shots, and a cache of them."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from fidicl_jax.data.examples import Example
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.methods import READOUT
from fidicl_jax.io import progress
from fidicl_jax.io.paths import cache_dir
from fidicl_jax.learners.readout.features import Features, split
from fidicl_jax.learners.readout.learner import REVISION
from fidicl_jax.learners.registry import make_readout
from fidicl_jax.predict.examples import ExampleMaker
from fidicl_jax.predict.models import Models
from fidicl_jax.predict.prompt import Prompt, Tally
from fidicl_jax.predict.task import FewShotTask, Item

CACHED_ROWS = 20_000


class TextVectors:
    """Gives the readout's features under a prompt that names no class.

    So a row's vector stays the same as shots and classes are added. Each block has unit length.
    """

    def __init__(self, models: Models, prompt: Prompt, task: FewShotTask) -> None:
        self._readout = make_readout(models.t5, models.sources(task.vector_width))
        unlisted = replace(prompt.for_learner(READOUT, task.classes), listing="")
        self._maker, self._task = ExampleMaker(unlisted, models, self._readout), task
        self.blocks = self._readout.blocks
        self._width = sum(block.width for block in self.blocks)
        used = (one and one.fingerprint for one in (models.t5, models.encoder))
        layout = models.t5 and models.t5.record.layout
        self._identity = repr((*used, layout, models.dtype_name, REVISION)).encode()

    def __call__(
        self, items: Iterable[Item], *, cached: bool = False
    ) -> Float[np.ndarray, "rows features"]:
        """Returns a vector for each item, which is all NaN if the item is empty."""
        task = self._task
        examples = [self._maker.example(task.check_vector(i), task.classes, Tally()) for i in items]
        vectors = np.full((len(examples), self._width), np.nan, np.float32)
        places = [place for place, example in enumerate(examples) if example]
        read = self._through_cache if cached else self._read
        for place, vector in zip(places, read([*filter(None, examples)]), strict=True):
            vectors[place] = vector
        return vectors

    def _read(self, examples: Sequence[Example]) -> Iterator[Features]:
        def rows() -> Iterator[Features]:
            for _, features, _ in self._readout.read(examples, lambda _: ()):
                for block in split(features, self.blocks):
                    block /= np.maximum(np.linalg.norm(block, axis=1, keepdims=True), 1e-12)
                yield from features.astype(np.float32)

        return progress.track(rows(), len(examples), "texts")

    def _through_cache(self, examples: Sequence[Example]) -> list[Features]:
        """Each vector is stored as it is made, so an interrupted call loses little."""
        keys = [self._key(example) for example in examples]
        path = cache_dir() / "vectors.sqlite"
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as store:
                store.execute("PRAGMA synchronous = OFF")
                store.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB UNIQUE, vector BLOB)")
                known = {
                    key: np.frombuffer(vector, np.float32)
                    for key in set(keys)
                    for (vector,) in store.execute("SELECT vector FROM vectors WHERE key=?", [key])
                }
                new = {k: e for k, e in zip(keys, examples, strict=True) if k not in known}
                for vector, key in zip(self._read([*new.values()]), new, strict=True):
                    known[key] = vector
                    store.execute("REPLACE INTO vectors VALUES (?, ?)", [key, vector.tobytes()])
                oldest = "(SELECT max(rowid) FROM vectors) - ?"
                store.execute(f"DELETE FROM vectors WHERE rowid <= {oldest}", [CACHED_ROWS])
        except sqlite3.Error as error:
            raise InputError(f"the cache {path} cannot be used ({error}); delete it") from None
        return [known[key] for key in keys]

    def _key(self, example: Example) -> bytes:
        about = repr((len(example.input), example.span, self._width)).encode()
        return hashlib.blake2b(self._identity + about + example.identity[0]).digest()[:16]
