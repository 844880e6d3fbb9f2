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
from fidicl_jax.learners import t_few
from fidicl_jax.learners.finetuning import FineTuner
from fidicl_jax.learners.tuning import TFew
from fidicl_jax.model import kernels, sharding
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.t5 import T5
from fidicl_jax.model.tokenizer import EOS
from fidicl_jax.training.params import Skeleton

_TOKENS = 511
_TUNING_ROWS = 1024

TaskFeatures = Float[np.ndarray, "tasks features"]


def feature_count(experts: Experts, config: T5Config) -> int:
    if experts.vectors == TEXT:
        return config.d_model
    return sum(layers * size for _, (layers, size) in t_few.vectors(Skeleton(config)).values())


class TaskEmbedder:
    def __init__(self, model: T5, store: Store, experts: Experts) -> None:
        # The weights are float32, which no fused kernel takes.
        self._engine = Engine(model, attention=kernels.PLAIN)
        self._store, self._experts = store, experts

    def __call__(self, task: StoredTask) -> Float[np.ndarray, " features"]:
        """Returns the task's features at unit length, so that tasks differ in direction alone."""
        file = self._store.open(task, task.few_shot_split)
        rows = [file[i] for i in np.random.default_rng(0).permutation(len(file))[:_TUNING_ROWS]]
        subset = rows[: self._experts.vector_examples]
        is_text = self._experts.vectors == TEXT
        features = self._text(subset) if is_text else self._fisher(rows, subset)
        return features / (np.linalg.norm(features) or 1)

    def _text(self, rows: Sequence[Example]) -> Float[np.ndarray, " embed"]:
        encoded = self._engine.encode([[np.append(row.input[:_TOKENS], EOS)] for row in rows])
        states = np.asarray(encoded.states, np.float32)
        return np.mean([states[tokens].mean(0) for tokens in encoded.indices], 0)

    def _fisher(
        self, rows: Sequence[Example], subset: Sequence[Example]
    ) -> Float[np.ndarray, " features"]:
        """Tunes IA3's vectors on `rows`, and sums their squared gradients over `subset`."""
        tuned = self._tuner.train([[row] for row in rows])
        squares = (jax.tree.map(jnp.square, self._tuner.gradient(tuned, row)) for row in subset)
        leaves = map(jax.tree.leaves, squares)
        flat = (np.concatenate([sharding.download(x).ravel() for x in each]) for each in leaves)
        return np.asarray(sum(flat), np.float64)

    @cached_property
    def _tuner(self) -> FineTuner:
        settings = TFew(steps=self._experts.fisher_steps)
        return FineTuner(self._engine, self._store.tokenizer, settings)


def projection(features: TaskFeatures, width: int) -> dict[str, np.ndarray]:
    """Fits a PCA of the tasks' features, scaled so that the vectors' entries are about one."""
    mean = features.mean(0)
    basis = np.linalg.svd(features - mean, full_matrices=False)[2][:width].T
    spread = np.sqrt(np.mean(((features - mean) @ basis) ** 2)) or 1
    return {"projection/mean": mean, "projection/basis": basis / spread}


def projected(
    features: TaskFeatures, params: Mapping[str, np.ndarray]
) -> Float[np.ndarray, "tasks width"]:
    return (features - params["projection/mean"]) @ params["projection/basis"]
