"""Hugging Face's tensors, to and from the stacked parameters of `T5`."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from fidicl_jax.errors import InputError, quote, warn
from fidicl_jax.model import sharding
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.t5 import T5, stays_float32
from fidicl_jax.model.torch_file import StoredTensor

_EMBEDDING, _HEAD = "shared.weight", "lm_head.weight"
_EMBEDDING_NAMES = (_EMBEDDING, "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
# Early T5 checkpoints carry this table, which no version of the model reads.
_UNUSED = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
_SAMPLE = 1024


class Slot(NamedTuple):
    """A parameter and its tensors: one for each layer, or a single one."""

    param: nnx.Param
    names: list[str]
    transposed: bool = False

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        shape = self.param.shape[1:] if "layer" in self.param.axes else self.param.shape
        return shape[::-1] if self.transposed else shape


def slots(model: T5) -> Iterator[Slot]:
    yield Slot(model.embedding, [_EMBEDDING])
    if model.head is not None:
        yield Slot(model.head, [_HEAD], transposed=True)
    for side, stack in (("encoder", model.encoder), ("decoder", model.decoder)):
        table = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        yield Slot(stack.position_table, [table])
        yield Slot(stack.final_norm.scale, [f"{side}.final_layer_norm.weight"])

        attentions = {"SelfAttention": stack.layers.self_attention}
        if side == "decoder":
            attentions["EncDecAttention"] = stack.layers.cross_attention
        blocks = [
            (module, block.norm, {"q": block.q, "k": block.k, "v": block.v, "o": block.o})
            for module, block in attentions.items()
        ]
        mlp = stack.layers.feed_forward
        first = {"wi": mlp.wi} if mlp.wi_linear is None else {"wi_0": mlp.wi, "wi_1": mlp.wi_linear}
        blocks.append(("DenseReluDense", mlp.norm, first | {"wo": mlp.wo}))

        for place, (module, norm, matrices) in enumerate(blocks):
            layers = [f"{side}.block.{n}.layer.{place}" for n in range(norm.scale.shape[0])]
            yield Slot(norm.scale, [f"{layer}.layer_norm.weight" for layer in layers])
            for name, param in matrices.items():
                names = [f"{layer}.{module}.{name}.weight" for layer in layers]
                yield Slot(param, names, transposed=True)


def match(
    name: str, config: T5Config, tying_certain: bool, stored: Mapping[str, StoredTensor]
) -> tuple[T5, dict[str, StoredTensor]]:
    """Returns a model with shapes but no values, and exactly the tensors that fill it."""
    tensors = {key: tensor for key, tensor in stored.items() if key != _UNUSED}

    # A file may hold the embedding under any or all of its names.
    copies = [key for key in _EMBEDDING_NAMES if key in tensors]
    for key in copies[1:]:
        if not _equal(tensors[copies[0]], tensors.pop(key)):
            raise InputError(f"{name}: tensor {key} contradicts {copies[0]}")
    if copies:
        tensors[_EMBEDDING] = tensors.pop(copies[0])

    if config.tied_head and _HEAD in tensors and _EMBEDDING in tensors:
        if _equal(tensors[_HEAD], tensors[_EMBEDDING]):
            del tensors[_HEAD]
        elif tying_certain:
            raise InputError(f"{name}: config.json ties {_HEAD} to {_EMBEDDING}, but they differ")
        else:
            config = replace(config, tied_head=False)

    model = nnx.eval_shape(lambda: T5(config, nnx.Rngs(0)))
    check_tensors(name, slots(model), tensors)
    if config.tied_head and not config.rescale_output:
        # Valid, but it is also how a T5 1.1 saved by transformers 5 looks if it loses its head.
        warn(f"{name} has no {_HEAD} of its own, unlike published T5 1.1s; using the embedding")
    return model, tensors


def check_tensors(
    name: str,
    wanted: Iterable[Slot],
    tensors: Mapping[str, StoredTensor],
    *,
    allow_surplus: bool = False,
) -> None:
    """Raises an `InputError` unless the model `name` has a tensor of the right shape for each."""
    shapes = {key: slot.tensor_shape for slot in wanted for key in slot.names}
    for fault, keys in (
        ("lacks", shapes.keys() - tensors.keys()),
        ("has the surplus", set() if allow_surplus else tensors.keys() - shapes.keys()),
    ):
        if keys:
            more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
            raise InputError(f"{name} {fault} tensor {quote(min(keys), 100)}{more}")
    for key, shape in shapes.items():
        if (found := tensors[key].shape) != shape:
            raise InputError(f"{name}: tensor {key} is {found}, but config.json implies {shape}")


def fill(
    wanted: Iterable[Slot], tensors: Mapping[str, StoredTensor], dtype: DTypeLike, mesh: Mesh
) -> bytes:
    """Sets every parameter, and returns a hash of a sample of each tensor as it was stored."""
    digest = hashlib.sha256()
    for slot in wanted:
        kind = np.float32 if stays_float32(slot.param) else dtype
        stacked = np.empty((len(slot.names), *slot.tensor_shape), kind)
        for layer, key in enumerate(slot.names):
            stacked[layer] = tensor = tensors[key].read()
            sample = np.linspace(0, tensor.size - 1, _SAMPLE, dtype=np.int64)
            digest.update(tensor.flat[sample].astype(np.float32).tobytes())
        # Only a view: the copy to the device does the transposing on its way.
        value = stacked.swapaxes(1, 2) if slot.transposed else stacked
        value = value if "layer" in slot.param.axes else value[0]
        # Waiting keeps a single parameter in flight.
        where = sharding.along(mesh, *slot.param.axes)
        slot.param.set_value(sharding.upload(value, where).block_until_ready())
    return digest.digest()


def unstack(model: T5) -> dict[str, np.ndarray]:
    """Returns the tensors in float32, under Hugging Face's names. Every process must call it."""
    tensors = {}
    for slot in slots(model):
        value = sharding.download(slot.param.get_value())
        layers = value if "layer" in slot.param.axes else value[None]
        for key, tensor in zip(slot.names, layers, strict=True):
            tensors[key] = np.ascontiguousarray(tensor.T if slot.transposed else tensor, np.float32)
    return tensors


def _equal(first: StoredTensor, second: StoredTensor) -> bool:
    return np.array_equal(first.read(), second.read())
