"""Hugging Face's `config.json`, to and from `T5Config`."""

from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, Field, ValidationError

from fidicl_jax.errors import InputError, quote
from fidicl_jax.model.config import CAUSAL_TYPES, ENCODER_TYPES, Activation, T5Config
from fidicl_jax.model.files import CONFIG, CheckpointFiles, read_json, write_json
from fidicl_jax.model.tokenizer import EOS, PAD


def _size(key: str, default: int, most: int) -> Any:
    """Returns a size's field. The bound keeps a damaged value from stalling the load."""
    return Field(default, alias=key, gt=0, le=most)


class _Numbers(BaseModel, strict=True):
    """`T5Config`'s numbers, with transformers' keys and with what it assumes for a missing key."""

    vocab_size: int = _size("vocab_size", 32128, 2**24)
    d_model: int = _size("d_model", 512, 2**20)
    d_ff: int = _size("d_ff", 2048, 2**20)
    num_heads: int = _size("num_heads", 8, 2**12)
    head_size: int = _size("d_kv", 64, 2**12)
    encoder_layers: int = _size("num_layers", 6, 2**12)
    decoder_layers: int = _size("num_decoder_layers", 6, 2**12)
    position_buckets: int = _size("relative_attention_num_buckets", 32, 2**12)
    max_distance: int = _size("relative_attention_max_distance", 128, 2**20)
    norm_epsilon: float = Field(1e-6, alias="layer_norm_epsilon", ge=0, lt=1)
    dropout_rate: float = Field(0.1, alias="dropout_rate", ge=0, lt=1)
    tied_head: bool = Field(True, alias="tie_word_embeddings")


# Where mT5's defaults differ from T5's.
_MT5: dict[str, Any] = {
    "vocab_size": 250112,
    "d_ff": 1024,
    "num_heads": 6,
    "num_layers": 8,
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
}


def read_config(files: CheckpointFiles) -> tuple[T5Config, bool]:
    """Returns the checkpoint's config, and whether its `tied_head` is certain.

    transformers 5 calls every T5 tied, so in its files only the tensors can tell.
    """
    path = files.find(CONFIG)
    if path is None:
        raise files.lacks_model(CONFIG)
    saved = {key: value for key, value in read_json(path).items() if value is not None}
    kind = saved.get("model_type")
    if kind in CAUSAL_TYPES:  # which only inference loads, and not through here
        raise InputError(f"{files.name} is a decoder-only model, and only a T5 can be trained")
    if kind not in ("t5", "mt5"):
        raise InputError(
            f"{files.name} is not a T5 or mT5: its model_type is {quote(kind)}. Besides those, "
            f"inference takes decoder-only models ({', '.join(CAUSAL_TYPES)}), and prediction "
            f"takes sentence encoders of these types: {', '.join(ENCODER_TYPES)}"
        )
    if "EncoderModel" in str(saved.get("architectures")):
        raise InputError(f"{files.name} is only a T5's encoder; scoring needs the decoder too")
    saved = _MT5 | saved if kind == "mt5" else saved
    saved.setdefault("num_decoder_layers", saved.get("num_layers", 6))
    try:
        numbers = _Numbers.model_validate(saved)
    except ValidationError as error:
        problem = error.errors()[0]
        key, value = problem["loc"][0], problem["input"]
        raise InputError(f"{path}: {key} cannot be {quote(value)}") from None

    projection = str(saved.get("feed_forward_proj", "relu"))
    implied = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    activation = saved.get("dense_act_fn", implied)
    if activation not in get_args(Activation):
        raise InputError(f"{path}: the activation {quote(activation)} is not supported")

    # transformers 4 rescales exactly when it ties. Version 5 has a key for T5, and never
    # rescales mT5.
    old = str(saved.get("transformers_version", "4")).startswith(("2", "3", "4"))
    if kind == "mt5" and not old:
        saved["scale_decoder_outputs"] = False
    config = T5Config(
        **numbers.model_dump(),
        activation=activation,
        gated=bool(saved.get("is_gated_act", projection.startswith("gated-"))),
        rescale_output=bool(saved.get("scale_decoder_outputs", numbers.tied_head)),
    )
    return config, not numbers.tied_head or "scale_decoder_outputs" not in saved


def write_config(config: T5Config, folder: Path) -> None:
    """Writes `config.json`. mT5 is written as a T5, since only their defaults differ."""
    projection = f"gated-{config.activation}" if config.gated else config.activation
    saved: dict[Any, Any] = {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        **{field.alias: getattr(config, name) for name, field in _Numbers.model_fields.items()},
        "feed_forward_proj": "gated-gelu" if projection == "gated-gelu_new" else projection,
        "dense_act_fn": config.activation,
        "scale_decoder_outputs": config.rescale_output,
        "is_encoder_decoder": True,
        "pad_token_id": PAD,
        "eos_token_id": EOS,
        "decoder_start_token_id": PAD,
    }
    write_json(folder / CONFIG, saved)
