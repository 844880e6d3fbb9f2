"""Compiles a run's step for hardware that is absent, and reads off what it needs."""

import importlib.util
import math
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax.experimental import topologies

from fidicl_jax.data import p3_lengths
from fidicl_jax.data.examples import Episode
from fidicl_jax.data.p3_lengths import LONGEST
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.batch import Shape, build_batch
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.model import sharding
from fidicl_jax.training import roofline
from fidicl_jax.training.accelerators import Accelerator
from fidicl_jax.training.cost import Work
from fidicl_jax.training.step import device_bytes
from fidicl_jax.training.trainer import Trainer

# Only its lengths matter, and they are those of T5's tokenizer.
LAYOUT = Layout(input_marker=(0,) * 4, output_marker=(0,) * 4, query_start=(0,), query_end=())
_COUNTED = range(1000, 1200)  # updates, later than those that the shapes are fitted to

_COLLECTIVE = re.compile(
    r"= (.+?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)
_ARRAY = re.compile(r"\b[a-z]+(\d+)\[([\d,]*)\]")


@dataclass(frozen=True)
class Typical:
    """The cost of a run on P3's lengths. FLOPs are an update's mean, without recomputation."""

    programs: int
    needed_flops: int
    executed_flops: int
    updates: list[list[Shape]]  # a sample, as the shapes of their micro-batches


def compiler_for(accelerator: Accelerator) -> str:
    """Returns "tpu" if libtpu can compile for the accelerator, and otherwise "cpu"."""
    return "tpu" if accelerator.platform == "tpu" and importlib.util.find_spec("libtpu") else "cpu"


def configure_process(accelerator: Accelerator) -> None:
    """Gives this process over to planning for good, by changing JAX's settings and the environment.

    Only the `plan` command calls it, and before anything uses a device.
    """
    jax.config.update("jax_platforms", "cpu")
    if compiler_for(accelerator) == "tpu":
        # Without these, libtpu asks a metadata server what it is running on.
        os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost")
        # No chip is opened, so its lock against a second process is not needed.
        os.environ.update(TPU_ACCELERATOR_TYPE=accelerator.name, ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    elif jax.config.values["jax_num_cpu_devices"] < accelerator.devices:
        jax.config.update("jax_num_cpu_devices", accelerator.devices)


def absent_devices(accelerator: Accelerator) -> list[jax.Device]:
    """Returns a slice that libtpu describes, or as many simulated CPUs."""
    is_tpu = compiler_for(accelerator) == "tpu"
    if not is_tpu and len(devices := jax.devices("cpu")) >= accelerator.devices:
        return devices[: accelerator.devices]
    if not is_tpu or "TPU_SKIP_MDS_QUERY" not in os.environ:
        raise InputError("planning needs a process of its own; run fidicl plan")
    options: dict[str, Any] = {}
    if accelerator.chip.per_chip > 1:
        options["chip_config_name"] = "megacore"
    if accelerator.devices == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    return topologies.get_topology_desc(accelerator.topology, "tpu", **options).devices


def figures(trainer: Trainer, accelerator: Accelerator, *, fused: bool) -> dict[str, Any]:
    """Returns the whole plan. `fused` says that the encoder's attention will use a fused kernel."""
    episodes, shape, chip = trainer.run.episodes, trainer.batcher.largest, accelerator.chip
    typical, example = typical_run(trainer), p3_lengths.example(LONGEST, LONGEST)
    episode = Episode("", [example] * episodes.shots, [example] * episodes.queries)
    longest = trainer.pack([episode] * episodes.count)
    seconds = roofline.update_seconds(trainer, chip, typical.updates, fused=fused)
    return {
        "accelerator": accelerator.name,
        "devices": accelerator.devices,
        "compiler": compiler_for(accelerator),
        "compiler_is_native": compiler_for(accelerator) == accelerator.platform,
        "parameters": trainer.skeleton.size,
        "mesh": dict(trainer.mesh.shape),
        "dtype": trainer.dtype.name,
        "remat": bool(trainer.remat),
        "recomputes": trainer.remat.name.lower(),
        "largest_micro_batch": shape._asdict(),
        "most_micro_batches": len(longest.batches),
        "tokens_per_device": shape.rows * shape.length // sharding.batch_shards(trainer.mesh),
        "state_bytes": trainer.state_bytes,
        "limit_bytes": int(chip.memory),
        **_compile(trainer, chip.memory),
        "programs": typical.programs,
        "typical_flops": typical.needed_flops,
        "largest_flops": trainer.needed_flops(longest),
        "executed_over_needed_flops": typical.executed_flops / typical.needed_flops,
        "step_seconds_by": seconds._asdict(),
        "bound_by": seconds.binding,
        "least_step_seconds": max(seconds),
        "chip_hours": max(seconds) * trainer.run.training.steps * accelerator.devices / 3600,
    }


def fullest_shapes(trainer: Trainer) -> list[Shape]:
    """Returns the shapes with the most tokens or logits at each level of recomputation.

    The largest comes first. A small shape recomputes less, and so may need more memory.
    """
    shapes, fullest = [trainer.batcher.largest, *trainer.batcher.shapes], []
    for level in dict.fromkeys(trainer.remat_for(shape.places) for shape in shapes):
        alike = [shape for shape in shapes if trainer.remat_for(shape.places) == level]
        fullest.append(max(alike, key=lambda shape: (shape.places, shape.nodes)))
        fullest.append(max(alike, key=lambda shape: (shape.places * shape.length, shape.nodes)))
    return list(dict.fromkeys(fullest))


def _compile(trainer: Trainer, limit: float) -> dict[str, Any]:
    """Returns a device's peak memory and collectives, or the compiler's out-of-memory refusal."""
    try:
        traced = [trainer.step.trace(build_batch([], shape)) for shape in fullest_shapes(trainer)]
        programs, apply = [step.lower().compile() for step, _ in traced], traced[0][1].lower()
        accumulating, applying = max(map(_bytes, programs)), _bytes(apply.compile())
    except jax.errors.JaxRuntimeError as error:
        message = " ".join(str(error).split())
        if "RESOURCE_EXHAUSTED" not in message or "hbm" not in message[:300].lower():
            raise InputError(f"the step does not compile: {message[:200]}") from error
        return {"peak_bytes": None, "fits": False, "refusal": message[:300], "collectives": {}}
    _, frozen, opt_state = trainer.step.abstract
    # Each program leaves on the device the part of the state that it does not take.
    peak = max(accumulating + device_bytes(opt_state), applying + device_bytes(frozen))
    collectives = _collectives(programs[0].as_text() or "")
    return {"peak_bytes": peak, "fits": peak <= limit, "refusal": None, "collectives": collectives}


def _collectives(hlo: str) -> dict[str, dict[str, int]]:
    """Returns the count and the largest size of each kind of collective, the commonest first."""
    sizes = defaultdict(list)
    for result, kind in _COLLECTIVE.findall(hlo):
        arrays = [
            int(bits) // 8 * math.prod(map(int, filter(None, shape.split(","))))
            for bits, shape in _ARRAY.findall(result)
        ]
        sizes[kind].append(max(arrays, default=0))
    kinds = sorted(sizes, key=lambda kind: -len(sizes[kind]))
    return {kind: {"count": len(sizes[kind]), "largest_bytes": max(sizes[kind])} for kind in kinds}


def _bytes(program: jax.stages.Compiled) -> int:
    memory = program.memory_analysis()
    if not memory or not memory.argument_size_in_bytes:
        raise InputError("the compiler reports no memory figures for this accelerator")
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes


def typical_run(trainer: Trainer) -> Typical:
    """Fits the trainer's shapes as `train` would, and counts what later updates execute."""
    each = trainer.run.episodes
    draw = partial(p3_lengths.draw, count=each.count, shots=each.shots, queries=each.queries)
    programs, needed, updates = len(trainer.choose_shapes(draw)) + 1, 0, []
    for update in map(trainer.pack, map(draw, _COUNTED)):
        needed += trainer.needed_flops(update)
        updates.append(list(update.shapes))
    executed = trainer.flops(Work.total(Work.executed(s) for shapes in updates for s in shapes))
    return Typical(programs, needed // len(updates), executed // len(updates), updates)
