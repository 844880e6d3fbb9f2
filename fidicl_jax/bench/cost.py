"""The FLOPs that scoring needs: the products of the cheapest exact schedule, on real tokens."""

from collections.abc import Iterable

from fidicl_jax.data.examples import Example
from fidicl_jax.fusion.layout import Arrangement
from fidicl_jax.fusion.trie import build_tries
from fidicl_jax.model.config import T5Config


def scoring_flops(config: T5Config, arrangement: Arrangement, queries: Iterable[Example]) -> int:
    embed, inner, total = config.d_model, config.d_heads, 0
    memories = [sum(map(len, shots)) for shots in arrangement.cached] or [0]
    for one in (one for query in queries for one in arrangement.passes(query, query.choices)):
        (trie,) = build_tries(one.labels, sum(map(len, one.labels)))
        tokens, nodes = sum(map(len, one.segments)), trie.size * len(memories)
        pairs = sum(len(segment) ** 2 for segment in one.segments)
        total += config.encoder_layers * (tokens * config.layer_weights + 2 * inner * pairs)
        folded, projected = (
            nodes * embed * (inner + config.num_heads * tokens),
            tokens * inner * (embed + nodes),
        )
        read = int((trie.nodes.depth + 1).sum()) * len(memories) + trie.size * sum(memories)
        layer = nodes * (config.layer_weights + 2 * embed * inner) + 2 * inner * read
        total += config.decoder_layers * (layer + 2 * min(folded, projected))
        total += nodes * embed * config.vocab_size
    return 2 * total
