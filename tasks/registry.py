"""Makes seqio tasks and mixtures of text sources."""

import os
from collections.abc import Sequence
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


def add_task(name: str, source: TextSource) -> seqio.Task:
    steps = [seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim]
    task = seqio.Task(name, source, FEATURES, steps)
    seqio.TaskRegistry.add_provider(name, task)
    return task


def add_mixture(name: str, members: Sequence[Any], rate: Any = 1.0) -> seqio.Mixture:
    """`members` are tasks, mixtures or their names. `rate` may be `by_capped_size`."""
    return seqio.MixtureRegistry.add(name, members, default_rate=rate)


def by_capped_size(task: seqio.Task) -> float:
    """tasksource's sampling rule, as a seqio rate."""
    try:
        return capped_size(task.num_input_examples("train"))
    except Absent:
        return 0.0
