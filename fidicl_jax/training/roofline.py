"""A lower bound on an update's time, from its arithmetic, memory traffic and collectives.

Each is counted for one device, at the maker's peak rate. The three can overlap, so the bound is the
greatest of them. Nothing is counted for latency, for the host, or for steps between the products.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fidicl_jax.fusion.batch import Shape
from fidicl_jax.model import kernels, sharding
from fidicl_jax.model.sharding import DATA, FSDP, TENSOR
from fidicl_jax.model.t5 import Remat
from fidicl_jax.training.accelerators import Chip
from fidicl_jax.training.cost import Work
from fidicl_jax.training.step import device_bytes
from fidicl_jax.training.trainer import Trainer

_PASSES = 3  # a product, and the two that give its operands' gradients


class Seconds(NamedTuple):
    arithmetic: float
    memory: float
    collectives: float

    @property
    def binding(self) -> str:
        return self._fields[self.index(max(self))]


def update_seconds(
    trainer: Trainer, chip: Chip, updates: Sequence[Sequence[Shape]], *, fused: bool = False
) -> Seconds:
    """The means over updates with these micro-batches. `fused` is for the encoder's attention."""
    parts = [_MicroBatch(trainer, shape, fused) for shapes in updates for shape in shapes]
    trainable, _, moments = trainer.step.abstract
    # Applying an update reads and writes the weights, their gradients and their moments.
    applied = 2 * device_bytes([trainable, trainable, moments])
    return Seconds(
        sum(part.flops() for part in parts) / len(updates) / chip.flops,
        (sum(part.traffic() for part in parts) / len(updates) + applied) / chip.memory_rate,
        sum(part.sent() for part in parts) / len(updates) / chip.link_rate,
    )


@dataclass
class _MicroBatch:
    trainer: Trainer
    shape: Shape
    fused: bool

    def __post_init__(self) -> None:
        trainer, work = self.trainer, Work.executed(self.shape)
        self.work, self.config, self.mesh = work, trainer.skeleton.config, trainer.mesh
        self.remat, self.size = trainer.remat_for(self.shape.places), trainer.dtype.itemsize
        # 3, or 1 if the encoder is frozen.
        token = Work(tokens=1)
        self.encoder_passes = _PASSES * trainer.flops(token) // token.flops(self.config)

    def flops(self) -> float:
        """With what the backward pass computes again."""
        config, work, learns = self.config, self.work, self.encoder_passes > 1
        again = Work(cross_logits=work.cross_logits)
        if self.remat:
            again = work._replace(tokens=0, projected=0, nodes=0)
        if self.remat == Remat.LAYERS:
            again = work
        layers = replace(config, vocab_size=0, encoder_layers=config.encoder_layers * learns)
        # No gradient needs the result of a layer's last product.
        last = again.tokens * layers.encoder_layers + again.nodes * layers.decoder_layers
        recomputed = again.flops(layers) / _PASSES - 2 * last * config.d_ff * config.d_model
        return (self.trainer.flops(work) + recomputed) / self.mesh.size

    def traffic(self) -> float:
        """Bytes, if each product reads its operands and writes its result once."""
        config, work, tensor = self.config, self.work, self.mesh.shape[TENSOR]
        model, inner = config.d_model, config.d_heads / tensor
        layer = 4 * (model + inner) + (2 + config.gated) * config.d_ff / tensor
        logit = 2 * config.num_heads / tensor  # one product writes it, and the next reads it
        kept_on_chip = self.fused and self.shape.length <= kernels.LONGEST_ROW
        encoder = work.tokens * layer + work.encoder_logits * logit * (not kept_on_chip)
        decoder = (
            work.nodes * (layer + 2 * (model + inner))
            + work.projected * (model + 2 * inner)
            + (work.cross_logits + work.decoder_logits) * logit
        )
        values = (
            self.encoder_passes * config.encoder_layers * encoder
            + _PASSES * config.decoder_layers * decoder
            + _PASSES * work.nodes * config.vocab_size / tensor
        ) / sharding.batch_shards(self.mesh)
        weights = (self.trainer.skeleton.size + 2 * self._trained) / tensor
        summed = 2 * device_bytes(self.trainer.step.abstract.trainable)
        return (values + weights) * self.size + summed

    def sent(self) -> float:
        """Bytes, if every collective takes the fewest that it can."""
        config, work = self.config, self.work
        data, fsdp, tensor = (self.mesh.shape[axis] for axis in (DATA, FSDP, TENSOR))
        # A backward pass that recomputes gathers the weights again.
        weights = (self.trainer.skeleton.size + self._trained * bool(self.remat)) * _others(fsdp)
        gradients = self._trained * (_others(fsdp) + 2 * _others(data) / fsdp)
        # In each layer and pass, every node's query goes out and its result comes back.
        visits = 4 * config.decoder_layers * work.nodes * config.d_heads * _others(data * fsdp)
        # Tensor parallelism sums each block's output, and its input's gradient.
        encoder = 2 * config.encoder_layers * work.tokens * min(2, self.encoder_passes)
        blocks = encoder + 6 * config.decoder_layers * work.nodes
        summed = blocks / (data * fsdp) * config.d_model * 2 * _others(tensor)
        return ((weights + gradients + visits) / tensor + summed) * self.size

    @property
    def _trained(self) -> int:
        return sum(leaf.size for leaf in self.trainer.step.abstract.trainable.values())


def _others(devices: int) -> float:
    """The share of an array that a device must send to gather it, or to scatter its sum."""
    return 1 - 1 / devices
