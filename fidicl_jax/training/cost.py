"""What a training step costs, by arithmetic on its shapes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax.sharding import Mesh

from fidicl_jax.fusion.batch import LaidOut, Shape
from fidicl_jax.fusion.tiles import BLOCK
from fidicl_jax.model import sharding
from fidicl_jax.model.attention import block_size
from fidicl_jax.model.config import T5Config
from fidicl_jax.model.sharding import FSDP, TENSOR
from fidicl_jax.model.t5 import Remat

TOKENS_PER_NODE = 16  # in a full micro-batch; P3's inputs are longer still, on average
USUAL_ROW = 512  # tokens; a micro-batch with longer rows has fewer of them


class Work(NamedTuple):
    """What a forward pass does in each layer. Logits are for one head. Arrays do for counts."""

    tokens: Any = 0
    encoder_logits: Any = 0
    projected: Any = 0  # tokens, to cross-attention's keys and values
    cross_logits: Any = 0
    nodes: Any = 0
    decoder_logits: Any = 0

    @classmethod
    def total(cls, parts: Iterable["Work"]) -> "Work":
        return cls(*map(sum, zip(*parts, strict=True)))

    @classmethod
    def of(cls, episodes: Iterable[LaidOut]) -> "Work":
        return cls.total(map(cls.needed, episodes))

    @classmethod
    def needed(cls, episode: LaidOut) -> "Work":
        """With no padding, and no logit that a mask hides from another example."""
        shots, *own = episode.group_sizes
        nodes = list(map(len, episode.answers))
        return cls(
            episode.tokens,
            sum([size * size for size in episode.sizes]),
            episode.tokens,
            sum(
                [n * (shots + own[q]) for q, n in zip(episode.query_of_answer, nodes, strict=True)]
            ),
            episode.nodes,
            sum([n * n for n in nodes]),
        )

    @classmethod
    def executed(cls, shape: Shape) -> "Work":
        return cls(
            shape.places,
            shape.places * shape.length,
            BLOCK * sum(tier.tiles for tier in shape.tiling),
            BLOCK * sum(tier.tiles * tier.width for tier in shape.tiling),
            shape.nodes,
            shape.nodes * sum(shape.attention_window),
        )

    def flops(self, config: T5Config, *, frozen_encoder: bool = False) -> Any:
        """Of the matrix products, forward and backward, without recomputation."""
        half_attention, logit = 2 * config.d_model * config.d_heads, 2 * config.d_heads
        encoder = self.tokens * config.layer_weights + self.encoder_logits * logit
        decoder = (
            self.nodes * config.layer_weights
            + (self.nodes + self.projected) * half_attention
            + (self.cross_logits + self.decoder_logits) * logit
        )
        return 2 * (
            (1 if frozen_encoder else 3) * config.encoder_layers * encoder
            + 3 * config.decoder_layers * decoder
            + 3 * self.nodes * config.d_model * config.vocab_size
        )


@dataclass(frozen=True)
class Room:
    """An estimate of how many tokens a device can train on at once."""

    config: T5Config
    mesh: Mesh
    device_bytes: int
    state_bytes: int  # on each device: weights and the optimiser's moments
    copies: int = 1  # of the activations that a plain step keeps
    row: int = USUAL_ROW  # the longest that a full micro-batch has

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
        if not remat and self.mesh.shape[FSDP] > 1:  # the backward pass keeps the gathered weights
            free -= weights / tensor
        # Attention that works through blocks keeps none of their logits.
        keys = self.row if block_size(self.row, self.row) == self.row else USUAL_ROW
        inner = 6 * config.d_heads + 6 * config.d_ff + 3 * config.num_heads * max(keys, USUAL_ROW)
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
