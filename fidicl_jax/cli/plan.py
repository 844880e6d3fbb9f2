"""Compile a training run's step for hardware that is absent, and say whether it fits."""

import argparse
import json
from typing import Any

import jax.numpy as jnp

from fidicl_jax.cli import gin_files, options, run_setup, terminal
from fidicl_jax.errors import InputError, warn
from fidicl_jax.model import attention, kernels, runtime, sharding
from fidicl_jax.training import accelerators, plan, roofline
from fidicl_jax.training.accelerators import Accelerator
from fidicl_jax.training.origin import Origin
from fidicl_jax.training.trainer import Trainer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--accelerator", required=True, metavar="NAME", help="such as v5litepod-32, v4-32 or h100-8"
    )
    add("--dtype", help="auto (default, which here is bfloat16), float32 or bfloat16")
    add("--json", action="store_true", help="print one JSON object")
    options.add_devices(parser, hosts=False)
    add("--module", dest="modules", action="append", help="adds a method: a module or .py file")
    options.add_gin(parser)


def run(args: argparse.Namespace) -> None:
    accelerator = accelerators.find(args.accelerator)
    gin_files.parse(args.gin_file, args.gin_bindings)
    config, layout = run_setup.make_run(args), run_setup.make_hardware(args)
    if run_setup.system(config):
        raise InputError(
            "plan does not cover CrossFit, experts or heads, whose steps depend on their data"
        )
    if layout.devices not in (None, accelerator.devices):
        raise InputError(
            f"Hardware.devices is {layout.devices}, "
            f"but {accelerator.name} has {accelerator.devices}"
        )
    name = config.training.dtype
    dtype = jnp.dtype("bfloat16") if name == "auto" else runtime.resolve_dtype(name, training=True)
    shape = config.model.shape or Origin.of(config).shape
    _, fsdp, tensor = layout.grid(shape, accelerator.devices)
    compiler = "tpu" if accelerator.platform == "tpu" and plan.has_tpu_compiler() else "cpu"
    if compiler != accelerator.platform == "tpu":
        warn("without the tpu extra, the CPU's compiler stands in: pip install '.[tpu]'")
    mesh = sharding.make_mesh(plan.absent_devices(accelerator, compiler), fsdp, tensor)
    kernel = kernels.chosen(accelerator.platform, dtype, layout.attention)
    drops = config.model.dropout_rate and config.model.encoder_attention_dropout
    chosen, memory = layout.attention, int(accelerator.chip.memory)
    if kernel and compiler != accelerator.platform:
        warn("the CPU's compiler has no fused attention, so the memory is plain attention's")
        chosen = kernels.PLAIN
    with attention.planned_for(accelerator.platform):
        trainer = Trainer(config, shape, plan.LAYOUT, mesh, dtype, memory, attention=chosen)
        terminal.say(f"Compiling for {accelerator.name}; a large model takes minutes.")
        found = _figures(trainer, accelerator, compiler, fused=bool(kernel and not drops))
    print(json.dumps(found) if args.json else "\n".join(_lines(found)))
    if not found["fits"]:
        raise InputError(
            f"the run does not fit {accelerator.name}; take more devices, lower "
            "Batching.tokens_per_device, or try --tensor or Adafactor"
        )


def _figures(
    trainer: Trainer, accelerator: Accelerator, compiler: str, *, fused: bool
) -> dict[str, Any]:
    typical, (largest, parts) = plan.typical_run(trainer), plan.longest_update(trainer)
    compiled, shape, chip = plan.compile_step(trainer), trainer.batcher.largest, accelerator.chip
    seconds = roofline.update_seconds(trainer, chip, typical.updates, fused=fused)
    return {
        "accelerator": accelerator.name,
        "devices": accelerator.devices,
        "compiler": compiler,
        "compiler_is_native": compiler == accelerator.platform,
        "parameters": trainer.skeleton.size,
        "mesh": dict(trainer.mesh.shape),
        "dtype": trainer.dtype.name,
        "remat": bool(trainer.remat),
        "recomputes": trainer.remat.name.lower(),
        "largest_micro_batch": shape._asdict(),
        "most_micro_batches": parts,
        "tokens_per_device": shape.rows * shape.length // sharding.batch_shards(trainer.mesh),
        "state_bytes": trainer.state_bytes,
        "peak_bytes": compiled.peak_bytes,
        "limit_bytes": int(chip.memory),
        "fits": compiled.peak_bytes is not None and compiled.peak_bytes <= chip.memory,
        "refusal": compiled.refusal,
        "collectives": {
            kind: {"count": count, "largest_bytes": size}
            for kind, (count, size) in compiled.collectives.items()
        },
        "programs": typical.programs,
        "typical_flops": typical.needed_flops,
        "largest_flops": largest,
        "executed_over_needed_flops": typical.executed_flops / typical.needed_flops,
        "step_seconds_by": seconds._asdict(),
        "bound_by": seconds.binding,
        "least_step_seconds": max(seconds),
        "chip_hours": max(seconds) * trainer.run.training.steps * accelerator.devices / 3600,
    }


def _lines(found: dict[str, Any]) -> list[str]:
    def size(name: str) -> str:
        return f"{found[name] / 2**30:.1f} GiB"

    batch, hours = found["largest_micro_batch"], found["chip_hours"]
    mesh = ", ".join(f"{axis} {count}" for axis, count in found["mesh"].items())
    peak = found["refusal"] or f"{size('peak_bytes')} of {size('limit_bytes')}"
    collectives = ", ".join(
        f"{one['count']} {kind} of up to {one['largest_bytes'] / 2**20:,.0f} MiB"
        for kind, one in found["collectives"].items()
    )
    bounds = ", ".join(f"{name} {1e3 * x:,.1f}" for name, x in found["step_seconds_by"].items())
    compiler = f"From the {found['compiler'].upper()} compiler"
    if not found["compiler_is_native"]:
        compiler = "Estimated by compiling for as many simulated CPUs"
    return [
        f"{found['accelerator']}: {'fits' if found['fits'] else 'DOES NOT FIT'}",
        "From the settings",
        f"  model          {found['parameters'] / 1e6:,.0f} million parameters, {found['dtype']}",
        f"  mesh           {mesh}",
        f"  micro-batch    up to {batch['rows']} rows of {batch['length']} tokens and "
        f"{batch['nodes']} target tokens; recomputes {found['recomputes']}",
        f"  accumulation   up to {found['most_micro_batches']} micro-batch(es) an update",
        f"  each device    {found['tokens_per_device']:,} tokens; "
        f"{size('state_bytes')} of weights and moments",
        compiler,
        f"  peak memory    {peak}",
        f"  collectives    {collectives or ('unknown' if found['refusal'] else 'none')}",
        "Counted on examples of P3's lengths",
        f"  programs       {found['programs']}, all compiled before step 1",
        f"  an update      needs {found['typical_flops'] / 1e12:,.1f} TFLOP "
        f"({found['largest_flops'] / 1e12:,.1f} at most), and executes "
        f"{found['executed_over_needed_flops']:.2f} times that, recomputation apart",
        "Lower bounds on time, from the maker's peak rates; no hardware has confirmed them",
        f"  an update      at least {1e3 * found['least_step_seconds']:,.1f} ms, "
        f"bound by {found['bound_by']} ({bounds})",
        f"  the run        at least {hours:,.1f} chip-hours, "
        f"or {hours / found['devices']:,.1f} hours",
    ]
