"""What a training step costs, by arithmetic on its shapes."""

from collections.abc import Iterable
from dataclasses import dataclass

from jax.sharding import Mesh

from fidicl_jax.fusion.batch import LaidOut
from fidicl_jax.fusion.loss import NODE_BLOCK
from fidicl_jax.model import sharding
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.sharding import FSDP, TENSOR
from fidicl_jax.model.t5 import Remat
from fidicl_jax.training.batching import TOKENS_PER_NODE


def needed_flops(
    config: T5Config, episodes: Iterable[LaidOut], *, frozen_encoder: bool = False
) -> int:
    """Of the matrix products, forward and backward, without padding or recomputation."""
    half_attention, total = 2 * config.d_model * config.d_heads, 0
    for episode in episodes:
        shots, *own = (sum(map(len, group)) for group in episode.groups)
        pairs = sum(len(segment) ** 2 for segment in episode.segments)
        read = sum(
            len(y) * (len(y) + shots + own[query])
            for query, y in zip(episode.readers, episode.labels, strict=True)
        )
        total += (
            (1 if frozen_encoder else 3)
            * config.encoder_layers
            * (episode.tokens * config.layer_weights + 2 * config.d_heads * pairs)
        )
        total += (
            3
            * config.decoder_layers
            * (
                episode.nodes * config.layer_weights
                + (episode.nodes + episode.tokens) * half_attention
                + 2 * config.d_heads * read
            )
        )
        total += 3 * episode.nodes * config.d_model * config.vocab_size
    return 2 * total


@dataclass(frozen=True)
class Room:
    """An estimate of how many tokens a device can train on at once."""

    config: T5Config
    mesh: Mesh
    device_bytes: int
    state_bytes: int  # on each device: weights and the optimiser's moments
    copies: int = 1  # of the activations that a plain step keeps

    def remat(self, tokens: int) -> Remat:
        """The least recomputation that leaves room for a batch of so many, over all devices."""
        each = tokens / sharding.batch_shards(self.mesh)
        return next((level for level in Remat if each <= self.tokens(level)), Remat.LAYERS)

    def tokens(self, remat: Remat) -> int:
        config, tensor = self.config, self.mesh.shape[TENSOR]
        layers = config.encoder_layers + config.decoder_layers * 1.5
        weights = 4 * (layers * config.layer_weights + 2 * config.d_model * config.vocab_size)
        # The sum of gradients, the newest gradient, and a copy in the compute type.
        free = 0.8 * self.device_bytes - self.state_bytes
        free -= 2.5 * weights / (self.mesh.shape[FSDP] * tensor)
        inner = 6 * config.d_heads + 6 * config.d_ff + 3 * config.num_heads * (512 + NODE_BLOCK)
        one_layer = 4 * (6 * config.d_model + inner / tensor)
        depth = config.encoder_layers + config.decoder_layers / TOKENS_PER_NODE
        kept = 4 * config.d_model * depth + 2 * one_layer if remat else one_layer * (depth + 1)
        if remat == Remat.ATTENTION:
            products = (
                config.d_model + (3 * config.d_heads + (1 + config.gated) * config.d_ff) / tensor
            )
            kept += 4 * (products * depth + 2 * config.d_heads / tensor * config.decoder_layers)
        logits = 12 * config.vocab_size / tensor / TOKENS_PER_NODE
        return max(0, int(free / (kept + logits) / self.copies))
