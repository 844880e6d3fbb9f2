"""The fine-tuning baselines as `Learner`s, on the step that meta-training uses."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fidicl_jax.data.examples import Episode, Example
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.batch import Batch, Shape, build_batch, lay_out
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.loss import batch_log_probs
from fidicl_jax.fusion.methods import ZERO_SHOT, Scoring
from fidicl_jax.fusion.packing import bucket, place
from fidicl_jax.fusion.scorer import Fusion, FusionScorer
from fidicl_jax.io import hosts, progress
from fidicl_jax.learners import t_few
from fidicl_jax.learners.base import Fitted, Learner, Scorer, State, SupportSet
from fidicl_jax.learners.fusion import FittedFusion
from fidicl_jax.learners.tuning import FineTune, TFew
from fidicl_jax.model import runtime, sharding
from fidicl_jax.model.checkpoint import Checkpoint
from fidicl_jax.model.tokenizer import Tokenizer
from fidicl_jax.training import objectives, optimizers
from fidicl_jax.training.cost import Room
from fidicl_jax.training.params import Params, Skeleton, params_of
from fidicl_jax.training.step import Step, device_bytes

_LOSS_GROUP = 4  # the reference sums the means of micro-batches of this size
_MOST_WRONG = 15  # choices of one example in one update; the paper's tasks have three at most
_STORED = "tuned/"  # begins the name of each trained parameter in a saved classifier


@dataclass(frozen=True)
class FittedTuner(FittedFusion):
    """Scores zero-shot with the fine-tuned model. Its state is the trained parameters."""

    trained: Params

    def state(self) -> State:
        runtime.check_not_forked()  # since this reads from the device
        return {_STORED + name: sharding.download(value) for name, value in self.trained.items()}


class FineTuner(Learner):
    """Fine-tunes a copy of the model on the shots: all its weights, or T-Few's vectors.

    It holds one step, so all tasks, templates and seeds share each shape's program.
    """

    def __init__(self, engine: Engine, tokenizer: Tokenizer, settings: FineTune) -> None:
        runtime.check_dtype(engine.model.dtype_name, training=True)
        self.engine, self.settings = engine, settings
        self.is_t_few = self.pools_templates = isinstance(settings, TFew)
        self.can_generate = not self.is_t_few  # whose losses need wrong choices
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
            optimizers.make_optimizer(settings.optimizer, self._axes),
            {name: jax.ShapeDtypeStruct(s, jnp.float32) for name, s in self._shapes.items()},  # type: ignore[misc]
            self._weights if self.is_t_few else {},
            self._axes,
            mesh,
        )

    def __call__(self, supports: Sequence[Example]) -> FusionScorer:
        return self.scorer(self.train([[shot] for shot in supports]))

    def learn_pooled(self, shots: Sequence[Sequence[Example]]) -> Callable[[], Scorer]:
        """The result holds only the trained parameters, which are far smaller than a scorer."""
        return partial(self.scorer, self.train(shots))

    def fit(self, supports: SupportSet, state: State) -> Fitted:
        if state:
            trained = self._upload({name.removeprefix(_STORED): state[name] for name in state})
        else:
            trained = self.train([[shot] for shot in supports.tokenize()])
        return FittedTuner(self.scorer(trained), trained)

    def identity(self, checkpoint: Checkpoint) -> dict[str, str]:
        return {self.settings.name: self._changes() or "as in the paper"}

    def notes(self) -> list[str]:
        changes = self._changes()
        return [f"{self.settings.name} ran with {changes}, unlike the paper's."] if changes else []

    def train(self, shots: Sequence[Sequence[Example]]) -> Params:
        """Fine-tunes on `shots`, and returns the trained parameters.

        A shot has one or more wordings, and each draw takes one of them at random.
        """
        return deque(self.updates(shots), maxlen=1)[0]

    def updates(self, shots: Sequence[Sequence[Example]]) -> Iterator[Params]:
        """Yields the trained parameters after each update. The next update overwrites them."""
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
        """Returns the parameters to train, as float32 copies, since the step overwrites them."""
        if self.is_t_few:
            return self._upload({name: np.ones(shape) for name, shape in self._shapes.items()})
        return {name: jnp.array(w, jnp.float32, copy=True) for name, w in self._weights.items()}

    def _upload(self, params: dict[str, np.ndarray]) -> Params:
        if {name: value.shape for name, value in params.items()} != self._shapes:
            raise InputError("the fine-tuned parameters are damaged, or are another model's")
        mesh = self.engine.mesh
        return {
            name: sharding.upload(p.astype(np.float32), sharding.along(mesh, *self._axes[name]))
            for name, p in params.items()
        }

    def scorer(self, trained: Params) -> FusionScorer:
        """Returns a zero-shot scorer of the model with the `trained` parameters in it."""
        plain = t_few.merged(self._weights | trained)
        rounded = {name: value.astype(self._weights[name].dtype) for name, value in plain.items()}
        model = Skeleton(self.engine.model.config).model(rounded)
        engine = Engine(model, self.engine.mesh, self.engine.planner, self.engine.attention)
        scoring = Scoring(length_normalize=self.settings.length_normalize)
        return Fusion(engine, ZERO_SHOT, self.layout, scoring)([])

    def batches(self, shots: Sequence[Sequence[Example]]) -> Iterator[Batch]:
        """Yields each update's batch, going through the shots in a new order every epoch."""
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
        """Returns the gradient of the loss on one example's target."""
        batch = self.engine.upload(
            self._batch([replace(example, choices=())], len(example.input) + 1)
        )
        return self._gradient(trained, self._weights, batch)

    def _changes(self) -> str:
        """Lists the settings that differ from the paper's."""
        papers, ours = asdict(type(self.settings)()), asdict(self.settings)
        return ", ".join(f"{name}={value}" for name, value in ours.items() if value != papers[name])

    def _batch(self, examples: Sequence[Example], longest: int) -> Batch:
        shards = sharding.batch_shards(self.engine.mesh)
        length = bucket(min(longest, self.settings.max_input + 1), 128)
        episodes = [Episode("", [], [example]) for example in examples]
        laid = lay_out(
            episodes, ZERO_SHOT, self.layout, _LOSS_GROUP, with_wrong_choices=self.is_t_few
        )
        _, rows = place([episode.tokens for episode in laid], length)
        nodes = sum(episode.nodes for episode in laid)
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
    """Keeps a random sample of the wrong choices, if there are very many."""
    wrong = [choice for choice in shot.choices if choice != shot.target]
    if len(wrong) <= _MOST_WRONG:
        return shot
    kept = rng.choice(len(wrong), _MOST_WRONG, replace=False)
    return replace(shot, choices=tuple(wrong[index] for index in kept))
