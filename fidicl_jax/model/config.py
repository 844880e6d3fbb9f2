"""The shapes of a T5 and of a decoder-only model."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["relu", "gelu", "gelu_new", "silu"]
CAUSAL_TYPES = ("gpt2", "llama")
ENCODER_TYPES = ("bert", "mpnet", "roberta", "xlm-roberta")  # as `model_type` names them


@dataclass(frozen=True, kw_only=True)
class T5Config:
    """The sizes and variant of a T5. The defaults are T5 1.1's.

    T5 1.0 has `activation="relu"`, `gated=False`, `tied_head=True` and `rescale_output=True`.

    Attributes:
        head_size: the width of one attention head, which transformers calls `d_kv`.
        gated: whether the feed-forward layers multiply by a second, linear projection.
        tied_head: whether the output projection is the embedding table.
        rescale_output: whether the final states are divided by the root of `d_model`.
        position_buckets: how many relative positions the position bias tells apart.
        max_distance: the distance from which all positions share a bucket.
    """

    vocab_size: int
    d_model: int
    d_ff: int
    num_heads: int
    head_size: int
    encoder_layers: int
    decoder_layers: int
    activation: Activation = "gelu_new"
    gated: bool = True
    tied_head: bool = False
    rescale_output: bool = False
    position_buckets: int = 32
    max_distance: int = 128
    norm_epsilon: float = 1e-6
    dropout_rate: float = 0.1

    @property
    def d_heads(self) -> int:
        """The width of all the attention heads together."""
        return self.num_heads * self.head_size

    @property
    def layer_weights(self) -> int:
        """The number of weights in the matrices of one layer of the encoder."""
        return self.d_model * (4 * self.d_heads + (2 + self.gated) * self.d_ff)


@dataclass(frozen=True, kw_only=True)
class CausalConfig(T5Config):
    """Its one stack counts as a T5's encoder, so that the planner can size its batches."""

    kind: str
    context: int  # positions
    key_heads: int  # each serves a group of the queries' heads
    frequencies: tuple[float, ...] = ()  # of rotary positions; without them, there is a table

    @property
    def is_gpt2(self) -> bool:
        return self.kind == "gpt2"
