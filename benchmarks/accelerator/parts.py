"""What each part does, in a process that has the devices to itself."""

import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from benchmarks.accelerator import check
from benchmarks.accelerator.results import Row
from fidicl_jax.bench.rounds import Trial, alternate
from fidicl_jax.bench.scoring import ScoringTrials
from fidicl_jax.bench.workload import SHOTS, Workload
from fidicl_jax.config import gin_files
from fidicl_jax.data import p3_lengths
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.methods import METHODS
from fidicl_jax.fusion.scorer import Fusion
from fidicl_jax.model import kernels, runtime, sharding
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.meter import measured
from fidicl_jax.training.config import Batching, Episodes, Model, Optimizer, RunConfig
from fidicl_jax.training.params import Skeleton
from fidicl_jax.training.trainer import Trainer

_ROUNDS = 3
_QUERIES, _RECIPE_QUERIES = 2048, 32  # the first is for each device
_UPDATES = {"base": 20, "xl": 4}  # in a round
_ADAM_BYTES = 16  # for each weight: itself, its gradient and two moments


def device() -> Row:
    platform = jax.default_backend()
    return {
        "platform": platform,
        "device_kind": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "host_cores": runtime.cores(),
        "jax": jax.__version__,
        "kernels": kernels.available(platform, _dtype())[1:],
    }


def run(part: str, *, tiny: bool) -> Iterator[Row]:
    jax.config.update("jax_enable_compilation_cache", False)  # so that compiling is timed in full
    yield (found := device())
    size, _, fused = part.partition("-")
    if part == "check":
        yield from check.rows(_training_mesh(check.SHAPE))
    elif part == "queries":
        yield from _queries(tiny=tiny)
    else:
        for attention in found["kernels"] if fused else [kernels.PLAIN]:
            yield _training(size, attention, tiny=tiny)


def _dtype() -> jnp.dtype:
    return runtime.resolve_dtype("auto")


def _shape(size: str) -> T5Config:
    gin_files.register(Model, T5Config)  # `load_config` would import far more
    return gin_files.read([f"models/{size}.gin"], [])[0]["Model"]["shape"]


def _training_mesh(shape: T5Config) -> Mesh:
    return sharding.make_mesh(fsdp=sharding.widest_fsdp(shape, jax.device_count()))


def _timed(trial: Trial, *, tiny: bool) -> Row:
    def ceiling() -> runtime.Ceiling:
        return runtime.Ceiling(*(x * jax.device_count() for x in runtime.matmul_ceiling(_dtype())))

    return alternate([trial], 1 if tiny else _ROUNDS, ceiling)[0]


def _queries(*, tiny: bool) -> Iterator[Row]:
    """16-shot FiD on RTE's lengths: plain attention, the paper's recipe, then any kernel."""
    size, dtype, workload = "tiny" if tiny else "large", _dtype(), Workload.random()
    skeleton = Skeleton(_shape(size))
    mesh = runtime.mesh_for(skeleton.abstract, dtype)
    model = skeleton.model(skeleton.cast(skeleton.random(0, mesh), dtype))
    count = _RECIPE_QUERIES if tiny else _QUERIES * mesh.size
    for attention in kernels.available(jax.default_backend(), dtype):
        scoring = ScoringTrials(Engine(model, mesh, attention=attention), workload, count)
        trial = scoring.speed("fid", SHOTS, model=size, dtype=dtype.name, attention=attention)
        yield (row := _timed(trial, tiny=tiny))
        if attention == kernels.PLAIN:
            yield recipe_row(scoring.engine, workload, row["queries_per_second"] / mesh.size)


def recipe_row(
    engine: Engine, workload: Workload, ours: float, count: int = _RECIPE_QUERIES
) -> Row:
    """On one device. `ours` is the queries a second that one device gave us."""
    if absent := [name for name in ("torch", "transformers") if find_spec(name) is None]:
        return {"skipped": f"the paper's recipe needs {' and '.join(absent)}"}
    import torch

    from benchmarks.accelerator.recipe import Recipe

    if jax.default_backend() != "cpu" and not torch.cuda.is_available():
        return {"skipped": "the paper's recipe, since PyTorch cannot use this device"}
    layout, queries = Layout.named("paper", workload.tokenizer), workload.sample(count)
    scorer = Fusion(engine, METHODS["fid"], layout)(workload.shots(SHOTS))
    with torch.device("cpu" if jax.default_backend() == "cpu" else "cuda"):
        recipe, times = Recipe(engine.model, scorer.arrangement, queries[0]), []
        for _ in range(1 + _ROUNDS):
            began, scores = time.perf_counter(), recipe.recipe(queries)
            times.append(time.perf_counter() - began)
    rate = len(queries) / float(np.median(times[1:]))
    return {
        "peer": "the paper's recipe",
        "dtype": "float32",
        "queries_per_second": rate,
        "our_speed_up": ours / rate,
        "greatest_score_difference": float(np.abs(np.stack([*scorer(queries)]) - scores).max()),
    }


def _training(size: str, attention: str, *, tiny: bool) -> Row:
    """The paper's updates on P3's lengths, packed ahead as in `train`, and uploaded in turn."""
    shape, memory = _shape("tiny" if tiny else size), runtime.training_bytes()
    mesh = _training_mesh(shape)
    fits = _ADAM_BYTES * Skeleton(shape).size / mesh.size < memory / 2
    each = Episodes(count=2, shots=2, queries=2) if tiny else Episodes(loss_group=1)
    run = RunConfig(
        Model(shape=shape, encoder_attention_dropout=attention == kernels.PLAIN),
        each,
        Optimizer(name="adamw" if fits else "adafactor"),
        Batching(shapes=1 if tiny else None),
    )
    layout = Layout.named("paper", Workload.random().tokenizer)
    trainer = Trainer(run, shape, layout, mesh, _dtype(), memory, attention=attention)
    draw = partial(p3_lengths.draw, count=each.count, shots=each.shots, queries=each.queries)
    blanks = trainer.choose_shapes(draw)
    state = trainer.step.start(trainer.random_params())
    with measured() as compiling:
        programs = len(list(trainer.step.compile(blanks)))
    updates = [trainer.pack(draw(1000 + n)) for n in range(2 if tiny else _UPDATES[size])]
    flops = sum(map(trainer.needed_flops, updates))

    def steps() -> dict[str, float]:
        nonlocal state
        began = time.perf_counter()
        for step, update in enumerate(updates):
            state, metrics = trainer.step(state, update.batches, 0, step, 1e-5)
        jax.block_until_ready(state)
        seconds = time.perf_counter() - began
        if not np.isfinite(metrics["loss"]):
            raise FloatingPointError("the loss is not finite")
        return {"step_seconds": seconds / len(updates), "flops_per_second": flops / seconds}

    labels = {"parameters": trainer.skeleton.size, "dtype": _dtype().name, "attention": attention}
    labels |= {"optimizer": run.optimizer.name, "programs": programs}
    return _timed(Trial(labels, steps), tiny=tiny) | {"compile_seconds": compiling.seconds}
