"""Compiles a run's step for hardware that is absent, and reads off what it needs."""

import importlib.util
import math
import os
import re
from collections import Counter
from dataclasses import dataclass
from functools import partial

import jax
from jax.experimental import topologies

from fidicl_jax.data import p3_lengths
from fidicl_jax.data.examples import Episode
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.batch import Shape, build_batch
from fidicl_jax.fusion.layout import Layout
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
class Compiled:
    """On each device. If the compiler itself runs out of memory, there is only its `refusal`."""

    peak_bytes: int | None
    collectives: dict[str, tuple[int, int]]  # kind -> places in the program, largest in bytes
    refusal: str | None = None


@dataclass(frozen=True)
class Typical:
    """Of a run on P3's lengths. FLOPs are an update's mean, without recomputation."""

    programs: int
    needed_flops: int
    executed_flops: int
    updates: list[list[Shape]]  # a sample, as the shapes of their micro-batches


def has_tpu_compiler() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def absent_devices(accelerator: Accelerator, compiler: str) -> list[jax.Device]:
    """A slice that libtpu describes, or simulated CPUs. It must come before any use of a device."""
    jax.config.update("jax_platforms", "cpu")
    if compiler == "tpu":
        # Without these, libtpu asks a metadata server what it is running on.
        os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost")
        # No chip is opened, so its lock against a second process is not needed.
        os.environ.update(TPU_ACCELERATOR_TYPE=accelerator.name, ALLOW_MULTIPLE_LIBTPU_LOAD="1")
        options: dict[str, object] = (
            {"chip_config_name": "megacore"} if accelerator.chip.per_chip > 1 else {}
        )
        if accelerator.devices == 1:
            options["chips_per_host_bounds"] = (1, 1, 1)
        return topologies.get_topology_desc(accelerator.topology, "tpu", **options).devices
    if jax.config.values["jax_num_cpu_devices"] < accelerator.devices:
        jax.config.update("jax_num_cpu_devices", accelerator.devices)
    return jax.devices()[: accelerator.devices]


def fullest_shapes(trainer: Trainer) -> list[Shape]:
    """Those with the most tokens or logits at each level of recomputation, the largest first.

    A small shape recomputes less, and so may need more memory than the largest.
    """
    shapes, fullest = [trainer.batcher.largest, *trainer.batcher.shapes], []
    for level in dict.fromkeys(trainer.remat_for(one.places) for one in shapes):
        alike = [one for one in shapes if trainer.remat_for(one.places) == level]
        fullest.append(max(alike, key=lambda one: (one.places, one.nodes)))
        fullest.append(max(alike, key=lambda one: (one.places * one.length, one.nodes)))
    return list(dict.fromkeys(fullest))


def compile_step(trainer: Trainer) -> Compiled:
    try:
        traced = [trainer.step.trace(build_batch([], one)) for one in fullest_shapes(trainer)]
        accumulates, apply = [one.lower().compile() for one, _ in traced], traced[0][1].lower()
        most, applying = max(map(_bytes, accumulates)), _bytes(apply.compile())
    except jax.errors.JaxRuntimeError as error:
        message = " ".join(str(error).split())
        if "RESOURCE_EXHAUSTED" not in message or "hbm" not in message[:300].lower():
            raise InputError(f"the step does not compile: {message[:200]}") from error
        return Compiled(None, {}, message[:300])
    _, frozen, moments = trainer.step.abstract
    # Each program leaves on the device the part of the state that it does not take.
    peak = max(most + device_bytes(moments), applying + device_bytes(frozen))
    places: Counter[str] = Counter()
    largest: dict[str, int] = {}
    for result, kind in _COLLECTIVE.findall(accumulates[0].as_text() or ""):
        sizes = [
            int(bits) // 8 * math.prod(map(int, filter(None, shape.split(","))))
            for bits, shape in _ARRAY.findall(result)
        ]
        places[kind] += 1
        largest[kind] = max(largest.get(kind, 0), *sizes, 0)
    return Compiled(peak, {kind: (count, largest[kind]) for kind, count in places.most_common()})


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
    for update in map(trainer.update, map(draw, _COUNTED)):
        needed += trainer.needed_flops(update)
        updates.append(list(update.shapes))
    executed = trainer.flops(Work.total(Work.executed(one) for some in updates for one in some))
    return Typical(programs, needed // len(updates), executed // len(updates), updates)


def longest_update(trainer: Trainer) -> tuple[int, int]:
    """The needed FLOPs and the micro-batches of an update of the longest examples."""
    example = p3_lengths.example(p3_lengths.LONGEST, p3_lengths.LONGEST)
    each = trainer.run.episodes
    episode = Episode("", [example] * each.shots, [example] * each.queries)
    update = trainer.update([episode] * each.count)
    return trainer.needed_flops(update), len(update.batches)
