"""The fine-tuning baselines as `Learner`s, on the step that meta-training uses."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fidicl_jax.data.examples import Episode, Example
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.batch import Batch, Shape, build_batch, lay_out
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.learner import Fusion, FusionScorer
from fidicl_jax.fusion.loss import batch_log_probs
from fidicl_jax.fusion.methods import ZERO_SHOT, Scoring
from fidicl_jax.fusion.packing import bucket, place
from fidicl_jax.io import hosts, progress
from fidicl_jax.model import runtime, sharding
from fidicl_jax.model.tokenizer import Tokenizer
from fidicl_jax.training import objectives, optimizers, t_few
from fidicl_jax.training.cost import Room
from fidicl_jax.training.params import Params, Skeleton, params_of
from fidicl_jax.training.step import Step, device_bytes
from fidicl_jax.training.tuning import FineTune, TFew

_LOSS_GROUP = 4  # the reference sums the means of micro-batches of this size
_MOST_WRONG = 15  # choices of one example in one update; the paper's tasks have three at most


class FineTuner:
    """It holds one step, so all tasks, templates and seeds share each shape's program."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        settings: FineTune,
    ) -> None:
        runtime.check_dtype(engine.model.dtype_name, training=True)
        self.engine, self.settings = engine, settings
        self.is_t_few = isinstance(settings, TFew)
        self.layout = replace(
            Layout.named("t5", tokenizer),
            zero_shot_input=settings.max_input,
            zero_shot_answer=settings.max_target,
        )
        model, mesh = engine.model, engine.mesh
        self._skeleton = Skeleton(replace(model.config, dropout_rate=settings.dropout_rate))
        self._weights, self._axes = params_of(model), dict(self._skeleton.axes)
        self._shapes = {name: value.shape for name, value in self._weights.items()}
        if self.is_t_few:
            vectors = t_few.vectors(self._skeleton)
            self._axes |= {name: axes for name, (axes, _) in vectors.items()}
            self._shapes = {name: shape for name, (_, shape) in vectors.items()}
        memory = hosts.from_first(runtime.training_bytes)
        self._room = Room(model.config, mesh, memory, 3 * device_bytes(self._weights))
        self._gradient = jax.jit(jax.grad(lambda own, rest, batch: self._loss(rest | own, batch)))
        self.step = Step(
            objectives.from_loss(self._loss),
            optimizers.descent(settings.optimizer, self._axes),
            {name: jax.ShapeDtypeStruct(s, jnp.float32) for name, s in self._shapes.items()},  # type: ignore[misc]
            self._weights if self.is_t_few else {},
            self._axes,
            mesh,
        )

    def __call__(self, supports: Sequence[Example]) -> FusionScorer:
        return self.scorer(self.train([[shot] for shot in supports]))

    def train(self, shots: Sequence[Sequence[Example]]) -> Params:
        """What has learnt. A shot has one or more wordings, and each draw takes one at random."""
        return deque(self.updates(shots), maxlen=1)[0]

    def updates(self, shots: Sequence[Sequence[Example]]) -> Iterator[Params]:
        """What has learnt so far, after each. The next one overwrites it."""
        settings = self.settings
        state = self.step.start(self._weights | self.start())
        unread: deque[tuple[int, Array]] = deque()
        for step, batch in progress.track(enumerate(self.batches(shots)), settings.steps, "steps"):
            rate = optimizers.learning_rate(settings.optimizer, settings.steps, step)
            state, metrics = self.step(state, [batch], settings.seed, step, rate)
            unread.append((step + 1, metrics["weight_norm"]))
            # A step is checked once the next has begun, so that the device never waits.
            while len(unread) > (step + 1 < settings.steps):
                number, norm = unread.popleft()
                if not math.isfinite(norm):
                    raise InputError(f"fine-tuning diverged at step {number}; lower learning_rate")
            yield state.trainable

    def start(self) -> Params:
        """Fresh float32 copies, since the step overwrites them."""
        if self.is_t_few:
            return self.place({name: np.ones(shape) for name, shape in self._shapes.items()})
        return {name: jnp.array(one, jnp.float32, copy=True) for name, one in self._weights.items()}

    def place(self, params: dict[str, np.ndarray]) -> Params:
        if {name: value.shape for name, value in params.items()} != self._shapes:
            raise InputError("the fine-tuned parameters are damaged, or are another model's")
        mesh = self.engine.mesh
        return {
            name: sharding.upload(one.astype(np.float32), sharding.along(mesh, *self._axes[name]))
            for name, one in params.items()
        }

    def scorer(self, trained: Params) -> FusionScorer:
        plain = t_few.merged(self._weights | trained)
        rounded = {name: one.astype(self._weights[name].dtype) for name, one in plain.items()}
        model = Skeleton(self.engine.model.config).model(rounded)
        engine = Engine(model, self.engine.mesh, self.engine.planner)
        scoring = Scoring(length_normalize=self.settings.length_normalize)
        return Fusion(engine, ZERO_SHOT, self.layout, scoring)([])

    def batches(self, shots: Sequence[Sequence[Example]]) -> Iterator[Batch]:
        rng, size = np.random.default_rng(self.settings.seed), self.settings.batch
        longest = max(len(wording.input) + 1 for shot in shots for wording in shot)
        order: list[int] = []
        for _ in range(self.settings.steps):
            while len(order) < size:
                order += rng.permutation(len(shots)).tolist()
            drawn = [shots[index][int(rng.integers(len(shots[index])))] for index in order[:size]]
            del order[:size]
            yield self._batch([_with_few_choices(shot, rng) for shot in drawn], longest)

    def gradient(self, trained: Params, example: Example) -> Params:
        """Of the loss on one example's target."""
        batch = self.engine.split(
            self._batch([replace(example, choices=())], len(example.input) + 1)
        )
        return self._gradient(trained, self._weights, batch)

    def _batch(self, examples: Sequence[Example], longest: int) -> Batch:
        shards = sharding.batch_shards(self.engine.mesh)
        length = bucket(min(longest, self.settings.max_input + 1), 128)
        episodes = [Episode("", [], [example]) for example in examples]
        laid = lay_out(episodes, ZERO_SHOT, self.layout, _LOSS_GROUP, wrong=self.is_t_few)
        _, rows = place([one.tokens for one in laid], length)
        nodes = sum(one.nodes for one in laid)
        nodes = bucket(nodes, math.lcm(32, shards))
        return build_batch(laid, Shape(bucket(rows, shards), length, nodes, shards=shards))

    def _loss(
        self, params: Params, batch: Batch, key: Array | None = None, _: Array | None = None
    ) -> Array:
        skeleton = self._skeleton
        model = skeleton.model(skeleton.cast(t_few.merged(params), self.engine.model.dtype))
        log_probs = batch_log_probs(
            model,
            batch,
            key,
            remat=self._room.remat(batch.rows.ids.size),
            smoothing=self.settings.smoothing,
        )
        if self.is_t_few:
            return t_few.losses(log_probs, batch).sum()
        return -(log_probs * (batch.weights > 0 if self.settings.summed else batch.weights)).sum()


def _with_few_choices(shot: Example, rng: np.random.Generator) -> Example:
    wrong = [choice for choice in shot.choices if choice != shot.target]
    if len(wrong) <= _MOST_WRONG:
        return shot
    kept = rng.choice(len(wrong), _MOST_WRONG, replace=False)
    return replace(shot, choices=tuple(wrong[index] for index in kept))
