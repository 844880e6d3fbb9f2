"""Makes seqio tasks and mixtures of text sources."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from fidicl_jax.data.episodes import capped_size
from fidicl_jax.model.checkpoint import load_tokenizer
from fidicl_jax.model.tokenizer import EOS, Tokenizer
from fidicl_jax.tasks.rows import Absent
from fidicl_jax.tasks.source import TextSource


class T5Vocabulary(seqio.Vocabulary):
    """The package's tokenizer, loaded on first use: seqio's usual T5 file is in a bucket."""

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(os.environ.get("FIDICL_TOKENIZER", "google/flan-t5-small"))

    @property
    def eos_id(self) -> int:
        return EOS

    @property
    def unk_id(self) -> int:
        return self.tokenizer.unk

    @property
    def _base_vocab_size(self) -> int:
        return self.tokenizer.size

    def _encode(self, s: str) -> list[int]:
        return self.tokenizer.encode(s)

    def _decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(index for index in ids if index > EOS)

    def _encode_tf(self, s: tf.Tensor) -> tf.Tensor:
        def encode(text: bytes) -> np.ndarray:
            return np.array(self._encode(text.decode()), np.int32)

        return tf.ensure_shape(tf.numpy_function(encode, [s], tf.int32, stateful=False), [None])

    def _decode_tf(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(tf.numpy_function(self._decode, [ids], tf.string), [])


_VOCABULARY = T5Vocabulary()
# As in P3: only targets end with EOS.
FEATURES = {
    "inputs": seqio.Feature(_VOCABULARY, add_eos=False),
    "targets": seqio.Feature(_VOCABULARY, add_eos=True),
}
BUILT_IN: set[str] = set()  # the names of the package's own tasks and mixtures


def find_task(name: str) -> seqio.Task | None:
    """Returns the task that is registered under `name`, if there is one."""
    return seqio.TaskRegistry.get(name) if name in seqio.TaskRegistry.names() else None


def add_task(name: str, source: TextSource) -> seqio.Task:
    """Registers a seqio task that tokenises the source's text."""
    steps = [seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim]
    task = seqio.Task(name, source, FEATURES, steps)
    seqio.TaskRegistry.add_provider(name, task)
    return task


def add_mixture(name: str, members: Sequence[Any], rate: Any = 1.0) -> seqio.Mixture:
    """Registers a mixture of tasks, mixtures or their names. `rate` may be `by_capped_size`."""
    return seqio.MixtureRegistry.add(name, members, default_rate=rate)


@contextmanager
def replacing_names() -> Iterator[None]:
    """Lets seqio register a user's name again, which it refuses, so that a module can run twice."""
    base = seqio.DatasetProviderRegistry
    original = vars(base)["add_provider"]

    def add_provider(registry: Any, name: str, provider: Any) -> None:
        if name not in BUILT_IN:
            registry.remove(name)
        original.__func__(registry, name, provider)

    base.add_provider = classmethod(add_provider)
    try:
        yield
    finally:
        base.add_provider = original


def by_capped_size(task: seqio.Task) -> float:
    """Returns the task's seqio rate under tasksource's sampling rule."""
    try:
        return capped_size((find_task(task.name) or task).num_input_examples("train"))
    except Absent:
        return 0.0
