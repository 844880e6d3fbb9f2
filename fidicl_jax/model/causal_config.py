"""Reads a decoder-only model's `config.json`."""

import math
from typing import Any

import numpy as np
from pydantic import AliasChoices, BaseModel, Field

from fidicl_jax.errors import InputError, quote
from fidicl_jax.model.config import Activation, CausalConfig
from fidicl_jax.model.files import CONFIG, CheckpointFiles, read_json, reading

# Settings that would change the computation, with the one value of each that is implemented.
_FIXED = {
    "add_cross_attention": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "attention_bias": False,
    "mlp_bias": False,
}
_DEFAULTS = {
    "gpt2": {
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    },
    "llama": {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False},
}


def _either(*keys: str, **bounds: Any) -> Any:
    return Field(validation_alias=AliasChoices(*keys), **bounds)


class _Numbers(BaseModel):
    """By GPT-2's keys or Llama's. The bounds refuse a damaged file quickly."""

    vocab_size: int = Field(gt=0, le=2**24)
    d_model: int = _either("n_embd", "hidden_size", gt=0, le=2**16)
    d_ff: int = _either("n_inner", "intermediate_size", default=0, ge=0, le=2**20)
    num_heads: int = _either("n_head", "num_attention_heads", gt=0, le=2**12)
    key_heads: int = _either("num_key_value_heads", default=0, ge=0, le=2**12)
    head_size: int = _either("head_dim", default=0, ge=0, le=2**12)
    encoder_layers: int = _either("n_layer", "num_hidden_layers", gt=0, le=2**12)
    context: int = _either("n_positions", "max_position_embeddings", ge=32, le=2**24)
    norm_epsilon: float = _either("layer_norm_epsilon", "rms_norm_eps", ge=0, lt=1)
    activation: Activation = _either("activation_function", "hidden_act")
    tied_head: bool = _either("tie_word_embeddings")


def read_causal_config(files: CheckpointFiles) -> CausalConfig:
    path = files.find(CONFIG)
    assert path
    saved = {key: value for key, value in read_json(path).items() if value is not None}
    kind = saved["model_type"]
    for key, value in _FIXED.items():
        if saved.get(key, value) != value:
            raise InputError(f"{path}: {key} is {quote(saved[key])}, which is not supported")
    with reading(path):
        numbers = _Numbers.model_validate(_DEFAULTS[kind] | saved)
        numbers.d_ff = numbers.d_ff or 4 * numbers.d_model
        numbers.key_heads = numbers.key_heads or numbers.num_heads
        numbers.head_size = numbers.head_size or numbers.d_model // numbers.num_heads
        if numbers.num_heads % numbers.key_heads:
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        rotary = () if kind == "gpt2" else _frequencies(saved, numbers.head_size, files.name)
    return CausalConfig(
        **numbers.model_dump(), kind=kind, frequencies=rotary, decoder_layers=0, gated=bool(rotary)
    )


def _frequencies(saved: dict[str, Any], head_size: int, name: str) -> tuple[float, ...]:
    rope = saved.get("rope_parameters") or saved.get("rope_scaling") or {}
    base = rope.get("rope_theta", saved.get("rope_theta", 10_000))
    found = float(base) ** -(np.arange(0, head_size, 2) / head_size)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3":  # long waves are stretched, short ones are kept, and the rest are blended
        turns = rope["original_max_position_embeddings"] * found / (2 * math.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        found *= kept + (1 - kept) / rope["factor"]
    elif kind != "default":
        raise InputError(f"{name} has {quote(kind)} rotary positions; default and llama3 work")
    return tuple(found.tolist())
