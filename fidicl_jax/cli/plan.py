"""Compile a training run's step for hardware that is absent, and say whether it fits."""

import argparse
import json
from typing import Any

from fidicl_jax.api.plan import plan_run
from fidicl_jax.cli import options
from fidicl_jax.errors import InputError
from fidicl_jax.training import accelerators, plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--accelerator", required=True, metavar="NAME", help="such as v5litepod-32 or h100-8")
    add("--dtype", help="auto (default, which here is bfloat16), float32 or bfloat16")
    add("--json", action="store_true", help="print one JSON object")
    options.add_devices(parser, hosts=False)
    add("--module", dest="modules", action="append", help="adds a method: a module or .py file")
    options.add_gin(parser)


def run(args: argparse.Namespace) -> None:
    accelerator = accelerators.find(args.accelerator)
    plan.configure_process(accelerator)
    found = plan_run(options.config(args, "data", "hardware", "training"), accelerator)
    print(json.dumps(found) if args.json else "\n".join(_lines(found)))
    if not found["fits"]:
        raise InputError(
            f"the run does not fit {accelerator.name}; take more devices, lower "
            "Batching.tokens_per_device, or try --tensor or Adafactor"
        )


def _lines(found: dict[str, Any]) -> list[str]:
    def size(name: str) -> str:
        return f"{found[name] / 2**30:.1f} GiB"

    batch, hours = found["largest_micro_batch"], found["chip_hours"]
    mesh = ", ".join(f"{axis} {count}" for axis, count in found["mesh"].items())
    peak = found["refusal"] or f"{size('peak_bytes')} of {size('limit_bytes')}"
    collectives = ", ".join(
        f"{ops['count']} {kind} of up to {ops['largest_bytes'] / 2**20:,.0f} MiB"
        for kind, ops in found["collectives"].items()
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
