"""Compiles a training run's step for hardware that is absent, to see whether it fits."""

import logging
from typing import Any

from fidicl_jax.config.experiment import Experiment
from fidicl_jax.errors import InputError, warn
from fidicl_jax.model import attention, kernels, runtime, sharding
from fidicl_jax.training import plan
from fidicl_jax.training.accelerators import Accelerator
from fidicl_jax.training.origin import Origin
from fidicl_jax.training.trainer import Trainer

log = logging.getLogger(__name__)


def plan_run(config: Experiment, accelerator: Accelerator) -> dict[str, Any]:
    """Returns the run's memory, FLOPs and least time, as `fidicl plan --json` prints them.

    The process must have been given over to planning, by `plan.configure_process`.

    Raises:
        InputError: the run is a cross-task system's, or its settings do not suit `accelerator`.
    """
    run, hardware, platform = config.run_config(), config.hardware, accelerator.platform
    if config.crosstask_sections():
        raise InputError("plan does not cover CrossFit, experts or heads, whose steps need data")
    if hardware.devices not in (None, count := accelerator.devices):
        raise InputError(f"Hardware.devices is {hardware.devices}; {accelerator.name} has {count}")
    dtype = runtime.resolve_dtype(run.training.dtype.replace("auto", "bfloat16"), training=True)
    shape = run.model.shape or Origin.of(run).shape
    _, fsdp, tensor = hardware.grid(shape, count)
    is_native = plan.compiler_for(accelerator) == platform
    if platform == "tpu" and not is_native:
        warn("without the tpu extra, the CPU's compiler stands in: pip install '.[tpu]'")
    mesh = sharding.make_mesh(plan.absent_devices(accelerator), fsdp, tensor)
    kernel_name = hardware.attention
    kernel = kernels.chosen(platform, dtype, kernel_name)
    if kernel and not is_native:
        warn("the CPU's compiler has no fused attention, so the memory is plain attention's")
        kernel_name = kernels.PLAIN
    has_dropout = run.model.dropout_rate and run.model.encoder_attention_dropout
    with attention.planned_for(platform):
        memory = int(accelerator.chip.memory)
        trainer = Trainer(run, shape, plan.LAYOUT, mesh, dtype, memory, attention=kernel_name)
        log.info("Compiling for %s; a large model takes minutes.", accelerator.name)
        return plan.figures(trainer, accelerator, fused=bool(kernel and not has_dropout))
