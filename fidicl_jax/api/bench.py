"""Measures the paper's run-time table, and a training step, on this machine."""

import gc
import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from fidicl_jax.bench import display
from fidicl_jax.bench.rounds import Figures
from fidicl_jax.bench.suite import FORMAT_VERSION, LATENCY, PARTS, SPEED, TRAINING, Suite
from fidicl_jax.bench.workload import Workload
from fidicl_jax.config.experiment import Experiment, load_config
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.causal_engine import CausalEngine
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.methods import FINETUNE
from fidicl_jax.io import lock
from fidicl_jax.io.atomic import check_writable, replacing
from fidicl_jax.io.versioned import write_versioned
from fidicl_jax.model import derived, hardware, runtime
from fidicl_jax.model.causal_config import read_causal_config
from fidicl_jax.model.checkpoint import load_tokenizer
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.files import is_causal, locate
from fidicl_jax.model.hf_config import read_config
from fidicl_jax.model.loading import DEFAULT_MODEL, open_model
from fidicl_jax.model.t5 import T5
from fidicl_jax.training.config import RunConfig
from fidicl_jax.training.origin import Origin
from fidicl_jax.training.params import Skeleton

log = logging.getLogger(__name__)

RECORD, CHART = "bench.json", "bench.svg"


@runtime.compile_cache()
def benchmark(
    config: Experiment,
    *,
    model: str | None = None,
    shape: str | None = None,
    dtype: str = "auto",
    task: str | None = None,
    template: str | None = None,
    output: Path | None = None,
    on_end: Callable[[Figures], None] = lambda record: None,
    **trials: Any,
) -> Figures:
    """Times prediction and training, and returns the record that bench.json holds.

    Args:
        config: the devices, the data, and the training run whose step is timed.
        model: a Hub name, folder or URL.
        shape: a size such as "base", for random weights in place of `model`.
        dtype: "auto", "float32", "bfloat16" or "int8".
        task: a registered task, read in its `template`. The default is random tokens.
        output: a folder for the record and its chart.
        on_end: gets the record, even when a part fails and only those before it are there.
        trials: the fields of `Suite`, which choose what is timed.

    Raises:
        InputError: a name is unknown, the arguments conflict, or `output` is in use.
    """
    if shape and model:
        raise InputError("give --model or --shape, not both")
    if template and not task:
        raise InputError("--template needs --task")
    name, data, devices = model or DEFAULT_MODEL, config.data, config.hardware
    float_type = runtime.resolve_dtype(dtype)
    if dtype == runtime.INT8:
        trials.setdefault("parts", [part for part in PARTS if part not in (FINETUNE, TRAINING)])
    causal = not shape and is_causal(locate(name))
    if causal and {*trials.setdefault("parts", [SPEED, LATENCY])} - {SPEED, LATENCY}:
        raise InputError(f"{name} is a decoder-only model, which has the parts speed and latency")
    data.find_methods(trials.get("fusion", ()))
    suite = Suite(**trials)
    runtime.check_dtype(dtype, training=FINETUNE in suite.parts or TRAINING in suite.parts)
    with lock.holding(output) if output else nullcontext():
        if output:
            check_writable(output / RECORD)
        devices.announce()
        sizes = load_config(f"models/{shape}.gin").model.shape if shape else None
        sizes = sizes or (
            read_causal_config(locate(name)) if causal else read_config(locate(name))[0]
        )
        run, workload = None if causal else _training_run(config, sizes), Workload.random()
        workload = replace(workload, tokenizer=load_tokenizer(name)) if causal else workload
        if task:
            tokenizer = load_tokenizer(name)
            store = data.open_store(tokenizer, [task], build=data.can_build(), skip_absent=False)
            workload = Workload.stored(store, task, template)
        record: Figures = {
            "model": f"random weights of the {shape} shape" if shape else name,
            "dtype": dtype if dtype == runtime.INT8 else float_type.name,
            "hardware": hardware.describe(),
            "jax": jax.__version__,
            "workload": workload.name,
            "queries": len(workload.queries),
            "rounds": suite.rounds,
        }
        try:
            if set(suite.parts) != {TRAINING}:
                if shape:
                    t5 = _random(sizes, dtype, devices.for_inference())
                else:
                    t5 = open_model(name, dtype, devices).model
                kind: Any = CausalEngine if causal else partial(Engine, attention=devices.attention)
                suite.prediction(kind(t5), workload, record)
                del t5  # to make room for the training state
                gc.collect()
            if run and TRAINING in suite.parts:
                sizes = run.model.shape or Origin.of(run).shape
                record[TRAINING] = suite.training(run, sizes, workload, devices, float_type)
        finally:  # so that a training step too large for the device does not lose the rest
            on_end(record)
            if output and record.keys() & PARTS:
                _write(record, output)
    return record


def _training_run(config: Experiment, shape: T5Config) -> RunConfig:
    """Returns the gin files' run. If they name no model, it trains one of `shape`."""
    defaults: dict[str, Any] = {}
    if not config.bound & {"Model.pretrained", "Model.shape"}:
        defaults["Model.shape"] = shape
        if jax.default_backend() == "cpu" and "Episodes.count" not in config.bound:
            defaults["Episodes.count"] = 1
    return config.override(defaults).run_config()


def _random(shape: T5Config, dtype: str, mesh: Mesh | None) -> T5:
    skeleton, float_type = Skeleton(shape), runtime.resolve_dtype(dtype)
    params = skeleton.random(0, mesh or runtime.mesh_for(skeleton.abstract, float_type))
    model = skeleton.model(skeleton.cast(params, float_type))
    return derived.quantized(model) if dtype == runtime.INT8 else model


def _write(record: Figures, output: Path) -> None:
    write_versioned(output / RECORD, FORMAT_VERSION, record, indent=1)
    if chart := display.chart(record):
        with replacing(output / CHART) as temporary:
            temporary.write_text(chart, encoding="utf-8")
    elif (output / CHART).exists():  # of an earlier run
        (output / CHART).unlink()
    log.info("Wrote %s.", output)
