"""Generates answers under any fusion method, with the support cache and a decoder cache."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, takewhile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jaxtyping import Bool, Float, Int

from fidicl_jax.data.examples import Answer, Example
from fidicl_jax.errors import InputError
from fidicl_jax.fusion import core, lanes
from fidicl_jax.fusion.beams import Beams, Search
from fidicl_jax.fusion.core import NONE, Memory
from fidicl_jax.fusion.engine import compiled
from fidicl_jax.fusion.layout import Pass
from fidicl_jax.fusion.packing import padded
from fidicl_jax.fusion.scorer import FusionScorer
from fidicl_jax.fusion.selection import Pool
from fidicl_jax.model import attention, sharding
from fidicl_jax.model.attention import KeysValues
from fidicl_jax.model.dropout import NO_DROPOUT, Dropout
from fidicl_jax.model.t5 import T5, Layer, States
from fidicl_jax.model.tokenizer import EOS


def _decode_step(
    model: T5,
    step: Int[Array, ""],
    last_token: Int[Array, " beams"],
    cache_mask: Bool[Array, "beams slots"],
    past: Any,
    own: tuple[Any, Array],
    cached: Any,
    cached_bias: Array | None,
) -> tuple[Float[Array, "beams vocab"], Any]:
    """Returns the next token's log-probabilities and the new cache, for one view of one query.

    The beams are the decoder's positions. `past` holds the self-attention keys and values so far,
    `own` the query's cross-attention ones with their mask, and `cached` the shots'.
    """
    beams, slots = cache_mask.shape
    position = model.decoder.position_bias(step[None], jnp.arange(slots) // beams)
    bias = position + attention.mask(cache_mask)

    def layer_fn(
        layer: Layer, x: States, dropout: Dropout, extra: Any
    ) -> tuple[States, KeysValues]:
        past, own_pairs, cached_pairs = extra
        write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=step * beams, axis=1)
        block = layer.self_attention
        present = jax.tree.map(write, past, block.keys_values(block.norm(x)))
        sources = [attention.projected(own_pairs, lambda _: own[1])]
        if cached_bias is not None:
            sources.append(attention.projected(cached_pairs, lambda _: cached_bias))
        earlier = attention.projected(present, lambda rows: bias[:, rows])
        return layer(
            x,
            dropout,
            lambda normed, _: block(normed, earlier),
            lambda normed, _: layer.cross_attention(normed, *sources),
        ), present

    per_layer = model.decoder.zip(past, own[0], cached)
    hidden, present = model.decoder.scan(layer_fn, model.embed(last_token), NO_DROPOUT, per_layer)
    return jax.nn.log_softmax(model.logits(hidden)), present


def _stacked(memories: Sequence[Memory]) -> Memory:
    """Pads the memories to one width, and stacks them along a new first axis."""
    width = max(len(memory.shot) for memory in memories)

    def widened(memory: Memory) -> Memory:
        spare = width - len(memory.shot)
        pairs = jax.tree.map(
            lambda x: jnp.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, spare), (0, 0)]), memory.pairs
        )
        return Memory(pairs, jnp.pad(memory.shot, (0, spare), constant_values=NONE))

    return jax.tree.map(lambda *parts: jnp.stack(parts), *map(widened, memories))


def _generate(
    model: T5,
    memories: Sequence[Memory],
    pool: Float[Array, "pooled embed"],
    tokens: Int[Array, "queries passes tokens"],
    spans: Int[Array, "queries 2"],
    *,
    search: Search,
    rule: str,
    out_sharding: NamedSharding,
) -> tuple[Int[Array, "queries length"], Float[Array, " queries"]]:
    """Returns each query's answer, and a number that is finite if all its scores were."""
    states, decoder, count = core.gather(pool, tokens), model.decoder, len(memories) or 1

    def project(states: States, tokens: Array) -> tuple[Any, Array]:
        return core.project(model, states, tokens).pairs, attention.mask(tokens != NONE)[None, None]

    own, cached, cached_bias = jax.vmap(jax.vmap(project))(states, tokens), None, None
    if memories:
        (cached, shot, _), bias_fn = _stacked(memories), memories[0].shot_bias_fn
        biases = bias_fn and core.shot_biases(bias_fn, core.span_means(states[:, 0], spans))
        of_query = partial(jax.vmap(core.token_bias, (0, None)), shot)
        cached_bias = jax.vmap(of_query, axis_size=len(tokens))(biases)
    slots = jnp.zeros((search.beams * search.max_new_tokens, model.config.d_model))
    past = jax.tree.map(
        lambda x: jnp.zeros((*tokens.shape[:2], count, *x.shape), x.dtype),
        decoder.map(lambda layer: layer.self_attention.keys_values(slots)),
    )

    def advance(step: Array, beams: Beams, past: Any, own: Any, bias: Any) -> tuple[Beams, Any]:
        view = partial(_decode_step, model, step, beams.last_token, beams.cache_mask)
        views = jax.vmap(jax.vmap(view, (0, None, 0, 0)), (0, 0, None, None))
        log_probs, present = views(past, own, cached, bias)
        return beams.advance(log_probs.reshape(-1, *log_probs.shape[2:]), step, rule), present

    def body(carry: tuple[Array, Beams, Any]) -> tuple[Array, Beams, Any]:
        step, beams, past = carry
        return step + 1, *jax.vmap(partial(advance, step))(beams, past, own, cached_bias)

    start = jax.vmap(partial(Beams.start, search, tokens.shape[1] * count))(spans[:, 0] != NONE)
    _, beams, _ = jax.lax.while_loop(
        lambda carry: carry[1].searching.any(), body, (jnp.int32(0), start, past)
    )
    return jax.lax.with_sharding_constraint((beams.best, beams.log_probs.sum((1, 2))), out_sharding)


def generate(scorer: FusionScorer, queries: Iterable[Example], search: Search) -> Iterator[Answer]:
    """Yields each query's answer, in order and without EOS."""
    engine, memories = scorer.fusion.engine, [memory for memory in scorer.memories if memory]
    memories = [m.as_memory(engine.inference_model) if isinstance(m, Pool) else m for m in memories]
    program = partial(
        compiled(_generate, ("search", "rule", "out_sharding"), sharding.platform(engine.mesh)),
        engine.inference_model,
        memories,
        search=search,
        rule=scorer.fusion.scoring.ensemble_rule,
        out_sharding=sharding.along(engine.mesh),
    )

    def answer(window: list[list[Pass]]) -> list[Answer]:
        encoded = engine.encode([pass_.segments for pass_ in chain(*window)])
        passes = len(window[0])  # for each query
        tokens = [
            encoded.indices[at : at + passes] for at in range(0, len(encoded.indices), passes)
        ]

        def run(batch: tuple[list[int], int, int]) -> tuple[Array, Array]:
            indices, count, width = batch
            table = padded(
                [line for index in indices for line in tokens[index]], count * passes, width
            )
            spans = padded([window[index][0].span for index in indices], count, 2)
            return program(
                encoded.states, *engine.upload((table.reshape(count, passes, -1), spans))
            )

        widths, found = [max(map(len, lines)) for lines in tokens], {}
        batches = engine.planner.generation_batches(
            widths, passes, len(scorer.memories), search.beams, search.max_new_tokens
        )
        for (indices, _, _), (ids, scores) in lanes.run(run, batches, engine.lanes):
            if not np.isfinite(np.asarray(scores)[: len(indices)]).all():
                raise InputError("the model gave scores that are not finite; check its weights")
            for index, line in zip(indices, np.asarray(ids).tolist(), strict=False):
                found[index] = tuple(takewhile(lambda token: token != EOS, line))
        return [found[index] for index in range(len(window))]

    return chain.from_iterable(engine.map(answer, _windows(scorer, queries)))


def _windows(scorer: FusionScorer, queries: Iterable[Example]) -> Iterator[list[list[Pass]]]:
    """Groups the queries into windows. A query's passes stay together, as they decode in step."""
    waiting: deque[list[Pass]] = deque()

    def merged() -> Iterator[Pass]:
        for query in queries:
            waiting.append(passes := scorer.arrangement.passes(query, [()]))
            yield passes[0]._replace(segments=tuple(chain(*(p.segments for p in passes))))

    for window in scorer.fusion.engine.planner.windows(merged(), 1):
        yield [waiting.popleft() for _ in window]
