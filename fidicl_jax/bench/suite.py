"""Which trials make up a benchmark, and the record of their results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from fidicl_jax.bench.agreement import kernel_errors
from fidicl_jax.bench.rounds import Figures, Trial, alternate
from fidicl_jax.bench.scoring import ScoringTrials, break_even, relative_time
from fidicl_jax.bench.training import training_trial
from fidicl_jax.bench.workload import SHOTS, Workload
from fidicl_jax.errors import InputError, unknown, warn
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.methods import AUTO, FINETUNE, METHODS, ZERO_SHOT
from fidicl_jax.fusion.planner import MAX_SHOTS
from fidicl_jax.learners.causal import METHOD_NAMES
from fidicl_jax.model import kernels, runtime
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.hardware import Hardware
from fidicl_jax.model.runtime import Ceiling
from fidicl_jax.training.config import RunConfig

FORMAT_VERSION = 1
PARTS = SPEED, LATENCY, _, TRAINING, KERNELS = "speed", "latency", FINETUNE, "training", "kernels"
FID = "fid"
_LATENCY_QUERIES = 100


@dataclass(frozen=True, kw_only=True)
class Suite:
    """The parts, methods and numbers of shots to time. Figures are medians over `rounds`."""

    parts: Sequence[str] = PARTS
    fusion: Sequence[str] = ()  # all of them
    shots: Sequence[int] = (2, 4, 8, 16, 32, 64, 128, 256, 512)
    queries: int | None = None
    rounds: int = 3

    def __post_init__(self) -> None:
        if bad := set(self.parts) - set(PARTS):
            raise unknown("part", min(bad), PARTS)
        if bad := set(self.fusion) - {AUTO, *METHODS}:
            raise unknown("fusion method", min(bad), (AUTO, *METHODS))
        if not all(1 <= count <= MAX_SHOTS for count in self.shots):
            raise InputError(f"--shots takes whole numbers from 1 to {MAX_SHOTS:,}")

    def prediction(self, engine: Engine, workload: Workload, found: Figures) -> None:
        """Fills in `found` part by part, so that one that fails does not lose those before it."""
        model = engine.model
        usual = 48 if jax.default_backend() == "cpu" else 2048 * engine.mesh.size
        scoring = ScoringTrials(engine, workload, self.queries or usual)
        rows = self._run(self._speed_trials(scoring), model.dtype_name, engine.mesh)
        for row in rows:
            row["relative_time"] = relative_time(row, rows[0], len(workload.queries))
        found[SPEED] = rows
        if LATENCY in self.parts:
            names = list(self.fusion or (FID, AUTO))
            count = min(self.queries or _LATENCY_QUERIES, _LATENCY_QUERIES)
            found[LATENCY] = [scoring.latency(name, count) for name in names]
        if KERNELS in self.parts:
            found[KERNELS] = self._kernels(scoring)
        if FINETUNE in self.parts:
            (tuned,) = self._run([scoring.fine_tuning()], model.dtype_name, engine.mesh)
            # The tuned model is a plain T5, as fast as zero-shot.
            tuned["queries_per_second"] = rows[0]["queries_per_second"]
            tuned["relative_time"] = relative_time(tuned, rows[0], len(workload.queries))
            rivals = [row for row in rows if row["shots"] == SHOTS]
            found["break_even"] = {row["fusion"]: break_even(row, tuned) for row in rivals}
            rows.append(tuned)

    def training(
        self,
        run: RunConfig,
        model: T5Config,
        workload: Workload,
        devices: Hardware,
        dtype: jnp.dtype,
    ) -> list[Figures]:
        """Times the step with each kernel in turn, since a device has room for only one state."""
        mesh = devices.for_training(model)
        runs = [(run, devices.attention or kernels.name_chosen())]
        names = kernels.available(jax.default_backend(), dtype)
        if KERNELS in self.parts and names[1:]:
            steady = replace(run, model=replace(run.model, dropout_rate=0))
            runs += [(steady, name) for name in names]
        rows = []
        for each, name in runs:
            trial = training_trial(each, model, workload, mesh, dtype, name)
            rows += self._run([trial], dtype.name, mesh)
            del trial  # and its state with it
        return rows

    def _speed_trials(self, scoring: ScoringTrials) -> list[Trial]:
        """Zero-shot comes first. Only FiD goes past the paper's shots, unless others are named."""
        wanted = []
        if SPEED in self.parts:
            every = METHOD_NAMES if scoring.is_causal else METHODS
            names = [name for name in self.fusion or (*every, AUTO) if name != ZERO_SHOT.name]
            pairs = product(names, self.shots)
            wanted = [(name, n) for name, n in pairs if n <= SHOTS or self.fusion or name == FID]
        if FINETUNE in self.parts:
            wanted.append((FID, SHOTS))
        trials = [scoring.speed(ZERO_SHOT.name, 0)] if wanted or SPEED in self.parts else []
        for name, count in dict.fromkeys(wanted):
            try:
                trials.append(scoring.speed(name, count))
            except InputError as error:
                warn(f"leaving out {count} shots: {error}")
        return trials

    def _kernels(self, scoring: ScoringTrials) -> list[Figures]:
        model, mesh = scoring.engine.model, scoring.engine.mesh
        names = kernels.available(jax.default_backend(), model.dtype)
        if not names[1:]:
            return []
        trials = [
            replace(scoring, engine=Engine(model, attention=name)).speed(FID, SHOTS, attention=name)
            for name in names
        ]
        rows = self._run(trials, model.dtype_name, mesh)
        for row in rows[1:]:
            kernel = kernels.KERNELS[row["attention"]]
            row["errors"] = kernel_errors(kernel, model.config, model.dtype, mesh)
        return rows

    def _run(self, trials: Sequence[Trial], dtype: str, mesh: Mesh) -> list[Figures]:
        def ceiling() -> Ceiling:
            return Ceiling(*(rate * mesh.size for rate in runtime.matmul_ceiling(dtype)))

        return alternate(trials, self.rounds, ceiling)
