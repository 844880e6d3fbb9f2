"""Loads a checkpoint for inference, in a float type and on the devices that were asked for."""

from dataclasses import replace

from fidicl_jax.errors import InputError, warn
from fidicl_jax.model import derived, runtime
from fidicl_jax.model.checkpoint import Checkpoint, load_checkpoint
from fidicl_jax.model.hardware import Hardware

DEFAULT_MODEL = "google/flan-t5-base"


def open_model(
    name: str, dtype: str = "auto", hardware: Hardware | None = None, *, whole: bool = False
) -> Checkpoint:
    """Loads the model `name`. `whole` says that the caller will use any experts or heads."""
    runtime.check_not_forked()
    mesh = hardware.for_inference() if hardware else None
    loaded = load_checkpoint(name, dtype=runtime.resolve_dtype(dtype), mesh=mesh)
    if loaded.record.system and not whole:
        kind = loaded.record.system.get("name")
        warn(f"{loaded.name} is used as a plain T5, without its {kind}; see fidicl {kind} --help")
    if loaded.is_causal and dtype == runtime.INT8:
        raise InputError("int8 is not offered for decoder-only models; use bfloat16 or float32")
    model = derived.quantized(loaded.model) if dtype == runtime.INT8 else loaded.model
    return replace(loaded, model=model, attention=hardware.attention if hardware else None)
