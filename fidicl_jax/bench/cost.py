"""The FLOPs that scoring needs: the products of the cheapest exact schedule, on real tokens."""

from collections.abc import Iterable, Sequence

from fidicl_jax.data.examples import Example
from fidicl_jax.fusion.layout import Arrangement, Pass
from fidicl_jax.fusion.trie import build_tries
from fidicl_jax.model.config import T5Config


def encoder_flops(config: T5Config, tokens: int) -> int:
    """Returns the FLOPs of encoding one sequence."""
    return 2 * config.encoder_layers * tokens * (config.layer_weights + 2 * config.d_heads * tokens)


def decoder_flops(config: T5Config, nodes: int, tokens: int, logits: int) -> int:
    """Returns the FLOPs of decoding `nodes` target tokens against a query of `tokens` states.

    `logits` counts one head's attention logits on other target tokens and on the shots.
    """
    embed, inner = config.d_model, config.d_heads
    folded = nodes * embed * (inner + config.num_heads * tokens)
    projected = tokens * inner * (embed + nodes)
    layer = nodes * (config.layer_weights + 2 * embed * inner) + 2 * inner * logits
    layers = config.decoder_layers * (layer + 2 * min(folded, projected))
    return 2 * (layers + nodes * embed * config.vocab_size)


def passes_flops(config: T5Config, passes: Iterable[Pass], memories: Sequence[int]) -> int:
    """Returns the FLOPs of encoding each pass once, and decoding it against each memory size."""
    total = 0
    for model_pass in passes:
        (trie,) = build_tries(model_pass.answers, sum(map(len, model_pass.answers)))
        logits = int((trie.nodes.depth + 1).sum()) * len(memories) + trie.size * sum(memories)
        total += sum(encoder_flops(config, len(segment)) for segment in model_pass.segments)
        tokens = sum(map(len, model_pass.segments))
        total += decoder_flops(config, trie.size * len(memories), tokens, logits)
    return total


def scoring_flops(config: T5Config, arrangement: Arrangement, queries: Iterable[Example]) -> int:
    memories = [sum(map(len, shots)) for shots in arrangement.cached] or [0]
    passes = (p for query in queries for p in arrangement.passes(query, query.choices))
    return passes_flops(config, passes, memories)
