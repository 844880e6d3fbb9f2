"""The paper's predictor: a perceptron over one-hot settings and a few numbers."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float, Int

from fidicl_jax.crosstask.forecast.features import DesignMatrix, Mask, Problem
from fidicl_jax.errors import InputError
from fidicl_jax.io.checked import Checked, DropoutRate, within

_EPOCHS = 30
_LEAST_UPDATES = 3000  # the paper's epochs are a few updates on a small table


@dataclass(frozen=True, kw_only=True)
class Mlp(Checked):
    """The defaults are the paper's fixed setting."""

    widths: tuple[int, ...] = (128, 64, 32, 16)
    rate: Annotated[float, within(0, 10)] = 1e-3
    batch: Annotated[int, within(1, 100_000)] = 128
    dropout: DropoutRate = 0.0
    l2: Annotated[float, within(0, 10)] = 1e-5
    epochs: Annotated[int, within(1, 100_000)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.widths and all(1 <= width <= 4096 for width in self.widths)):
            raise InputError("--widths takes whole numbers from 1 to 4,096")

    def __call__(self, problem: Problem, train: Mask, dev: Mask) -> Float[np.ndarray, " records"]:
        """Trains on `train`, and predicts every record as of the epoch that is best on `dev`."""
        rng, places = np.random.default_rng(0), np.flatnonzero(train)
        # Counted from all the records, so that folds of slightly different sizes share one program.
        steps = math.ceil(0.8 * np.isfinite(problem.scores).sum() / self.batch)
        epochs = self.epochs or max(_EPOCHS, math.ceil(_LEAST_UPDATES / steps))
        order = [np.resize(rng.permutation(places), (steps, self.batch)) for _ in range(epochs)]
        mean, spread = problem.scores[train].mean(), problem.scores[train].std() or 1
        # Other records' scores stay on the host, so that none can leak.
        scores = np.where(train | dev, (problem.scores - mean) / spread, 0).astype(np.float32)
        values = int(problem.codes.max(initial=0)) + 1
        found = _fit(self, values, problem.features(train), scores, np.array(order, np.int32), dev)
        return mean + spread * np.asarray(found, float)


def _forward(
    params: Any, features: DesignMatrix, key: Array | None, dropout: float
) -> Float[Array, " records"]:
    table, ((weights, bias), *rest) = params
    categories = (table[features.codes] * features.seen[..., None]).sum(1)
    x = categories + features.numbers @ weights + bias
    for number, (weights, bias) in enumerate(rest):
        x = jax.nn.relu(x)
        if key is not None and dropout:
            kept = jax.random.bernoulli(jax.random.fold_in(key, number), 1 - dropout, x.shape)
            x *= kept / (1 - dropout)
        x = x @ weights + bias
    return x[:, 0]


@jax.jit(static_argnums=(0, 1))
def _fit(
    settings: Mlp,
    values: int,
    features: DesignMatrix,
    scores: Float[Array, " records"],
    order: Int[Array, "epochs steps batch"],
    dev: Array,
) -> Float[Array, " records"]:
    """Trains on the batches in `order`. `values` counts the categorical columns' values."""
    sizes = features.numbers.shape[1], *settings.widths, 1
    keys = iter(jax.random.split(jax.random.key(0), 2 * len(sizes) + 1))

    def new(fan_in: int, *shape: int) -> Array:
        return jax.random.uniform(next(keys), shape, minval=-1) * fan_in**-0.5

    fans = values + sizes[0], *settings.widths
    shapes = zip(fans, pairwise(sizes), strict=True)
    layers = [(new(fan, *shape), new(fan, shape[1])) for fan, shape in shapes]
    params, dropout_key = (new(fans[0], values, sizes[1]), layers), next(keys)
    optimizer = optax.chain(optax.add_decayed_weights(settings.l2), optax.adam(settings.rate))

    def loss(params: Any, rows: Array, key: Array) -> Array:
        batch = jax.tree.map(lambda part: part[rows], features)
        return jnp.mean((_forward(params, batch, key, settings.dropout) - scores[rows]) ** 2)

    def step(state: Any, rows: Array) -> tuple[Any, None]:
        params, opt_state, count = state
        grads = jax.grad(loss)(params, rows, jax.random.fold_in(dropout_key, count))
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state, count + 1), None

    def epoch(carry: Any, batches: Array) -> tuple[Any, None]:
        state, lowest, best = carry
        state, _ = jax.lax.scan(step, state, batches)
        found = _forward(state[0], features, None, 0)
        error = jnp.where(dev, (found - scores) ** 2, 0).sum()
        return (state, jnp.fmin(error, lowest), jnp.where(error <= lowest, found, best)), None

    state = params, optimizer.init(params), jnp.int32(0)
    return jax.lax.scan(epoch, (state, jnp.float32(jnp.inf), jnp.zeros_like(scores)), order)[0][2]
