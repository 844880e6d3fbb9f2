"""Scores and a training step of a small random T5, on the accelerator and on one CPU device."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from benchmarks.accelerator.results import Row
from fidicl_jax.bench.workload import Workload
from fidicl_jax.data.examples import Episode
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.methods import METHODS
from fidicl_jax.fusion.scorer import Fusion
from fidicl_jax.model import derived, kernels, runtime, sharding
from fidicl_jax.model.config import T5Config
from fidicl_jax.training.config import Episodes, Model, RunConfig
from fidicl_jax.training.params import Params, Skeleton
from fidicl_jax.training.trainer import Trainer

# The heads have their real size, which the kernels depend on.
SHAPE = T5Config(
    vocab_size=128, d_model=128, d_ff=256, num_heads=2, head_size=64,
    encoder_layers=2, decoder_layers=2,
)  # fmt: skip
# The most relative error, which is several times what each type's rounding gives on a CPU.
TOLERANCES = {
    "float32": {"scores": 2e-5, "loss": 2e-5, "gradients": 2e-4},
    "bfloat16": {"scores": 0.005, "loss": 0.002, "gradients": 0.08},
    "int8": {"scores": 0.01},
}
_EPISODES = Episodes(count=2, shots=4, queries=4, max_input=100, max_target=8)

# For each quantity, the arrays of which the worst one counts.
Outputs = dict[str, list[np.ndarray]]


class Check:
    def __init__(self) -> None:
        self._workload, self._skeleton = Workload.random(), Skeleton(SHAPE)
        self._layout = Layout.named("paper", self._workload.tokenizer)
        cpu = jax.devices("cpu")[0]
        with jax.default_device(cpu):
            mesh = sharding.make_mesh([cpu])
            self._weights = jax.tree.map(np.array, self._skeleton.random(0, mesh))
            self._expected = self._outputs(mesh, "float32", kernels.PLAIN)

    def row(self, mesh: Mesh, dtype: str, attention: str) -> Row:
        errors = {
            name: float(np.max(list(map(_relative_error, found, self._expected[name]))))
            for name, found in self._outputs(mesh, dtype, attention).items()
        }
        row: Row = {"dtype": dtype, "attention": attention}
        row |= {f"{name}_error": error for name, error in errors.items()}
        if wrong := [name for name in errors if not errors[name] <= TOLERANCES[dtype][name]]:
            row["failed"] = f"{dtype} with {attention} attention differs in {', '.join(wrong)}"
        return row

    def _outputs(self, mesh: Mesh, dtype: str, attention: str) -> Outputs:
        float_type, skeleton = runtime.resolve_dtype(dtype), self._skeleton
        model = skeleton.model(skeleton.cast(self._placed(mesh), float_type))
        model = derived.quantized(model) if dtype == runtime.INT8 else model
        fusion = Fusion(Engine(model, mesh, attention=attention), METHODS["fid"], self._layout)
        scores = {"scores": list(fusion(self._workload.shots(4))(self._workload.sample(8)))}
        return scores if dtype == runtime.INT8 else scores | self._step(mesh, float_type, attention)

    def _step(self, mesh: Mesh, dtype: jnp.dtype, attention: str) -> Outputs:
        """With all the dropout that a kernel allows, which is the same on every device."""
        run = RunConfig(Model(shape=SHAPE, encoder_attention_dropout=False), _EPISODES)
        trainer = Trainer(run, SHAPE, self._layout, mesh, dtype, 1 << 33, attention=attention)
        rows = self._workload.queries
        update = trainer.pack([Episode("", rows[n : n + 4], rows[n + 4 : n + 8]) for n in (0, 8)])
        state = trainer.step.start(self._placed(mesh))
        state, metrics = trainer.step(state, update.batches, 0, 1, 1e-4)
        # After one step, Adam's first moment is a multiple of the clipped gradient.
        gradients = [*jax.tree.leaves(optax.tree.get(state.opt_state, "mu")), metrics["grad_norm"]]
        return jax.device_get({"loss": [metrics["loss"]], "gradients": gradients})

    def _placed(self, mesh: Mesh) -> Params:
        """A copy, since a step overwrites its weights."""
        return {
            name: sharding.upload(value.copy(), sharding.along(mesh, *self._skeleton.axes[name]))
            for name, value in self._weights.items()
        }


def _relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def rows(mesh: Mesh) -> Iterator[Row]:
    """One for each float type, and each kernel that it has here."""
    check = Check()
    for dtype in TOLERANCES:
        for attention in kernels.available(sharding.platform(mesh), runtime.resolve_dtype(dtype)):
            try:
                yield check.row(mesh, dtype, attention)
            except Exception as error:  # one kernel that does not compile says nothing of the rest
                yield {"failed": f"{dtype} with {attention} attention: {error!r}"[:2000]}
