"""Describes a task by what the pre-trained model makes of its examples."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from fidicl_jax.crosstask.experts.settings import TEXT, Experts
from fidicl_jax.data.examples import Example
from fidicl_jax.data.store import Store, StoredTask
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.model import sharding
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.t5 import T5
from fidicl_jax.model.tokenizer import EOS
from fidicl_jax.training import t_few
from fidicl_jax.training.finetuning import FineTuner
from fidicl_jax.training.params import Skeleton
from fidicl_jax.training.tuning import TFew

_TOKENS = 511
_TUNING_ROWS = 1024

Features = Float[np.ndarray, "tasks features"]


def feature_count(experts: Experts, config: T5Config) -> int:
    if experts.vectors == TEXT:
        return config.d_model
    return sum(layers * size for _, (layers, size) in t_few.vectors(Skeleton(config)).values())


class Describer:
    def __init__(self, model: T5, store: Store, experts: Experts) -> None:
        self._engine, self._store, self._experts = Engine(model), store, experts

    def __call__(self, task: StoredTask) -> Float[np.ndarray, " features"]:
        """Of unit length, so that tasks differ in direction alone."""
        file = self._store.open(task, task.few_shot_split)
        rows = [file[i] for i in np.random.default_rng(0).permutation(len(file))[:_TUNING_ROWS]]
        some = rows[: self._experts.vector_examples]
        features = self._text(some) if self._experts.vectors == TEXT else self._fisher(rows, some)
        return features / (np.linalg.norm(features) or 1)

    def _text(self, rows: Sequence[Example]) -> Float[np.ndarray, " embed"]:
        encoded = self._engine.encode([[np.append(row.input[:_TOKENS], EOS)] for row in rows])
        states = np.asarray(encoded.states, np.float32)
        return np.mean([states[tokens].mean(0) for tokens in encoded.tokens], 0)

    def _fisher(
        self, rows: Sequence[Example], some: Sequence[Example]
    ) -> Float[np.ndarray, " features"]:
        """The mean squared gradient of IA3's vectors, once those have learnt the task."""
        tuned = self._tuner.train([[row] for row in rows])
        squares = (jax.tree.map(jnp.square, self._tuner.gradient(tuned, row)) for row in some)
        flat = (
            np.concatenate([sharding.download(x).ravel() for x in jax.tree.leaves(one)])
            for one in squares
        )
        return np.asarray(sum(flat), np.float64)

    @cached_property
    def _tuner(self) -> FineTuner:
        return FineTuner(
            self._engine, self._store.tokenizer, TFew(steps=self._experts.fisher_steps)
        )


def projection(features: Features, width: int) -> dict[str, np.ndarray]:
    """Onto the principal components, scaled so that the vectors' entries are about one."""
    mean = features.mean(0)
    basis = np.linalg.svd(features - mean, full_matrices=False)[2][:width].T
    spread = np.sqrt(np.mean(((features - mean) @ basis) ** 2)) or 1
    return {"projection/mean": mean, "projection/basis": basis / spread}


def projected(
    features: Features, own: Mapping[str, np.ndarray]
) -> Float[np.ndarray, "tasks width"]:
    return (features - own["projection/mean"]) @ own["projection/basis"]
