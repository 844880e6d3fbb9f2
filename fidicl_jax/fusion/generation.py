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
from fidicl_jax.fusion.learner import FusionScorer
from fidicl_jax.fusion.packing import padded
from fidicl_jax.model import attention, sharding
from fidicl_jax.model.attention import KeysValues
from fidicl_jax.model.dropout import NO_DROPOUT, Dropout
from fidicl_jax.model.t5 import T5, Layer, States
from fidicl_jax.model.tokenizer import EOS


def _decode_step(
    model: T5,
    step: Int[Array, ""],
    last: Int[Array, " beams"],
    seen: Bool[Array, "beams places"],
    past: Any,
    own: tuple[Any, Array],
    cached: Any,
    cached_bias: Array | None,
) -> tuple[Float[Array, "beams vocab"], Any]:
    """For one view of one query. Its beams are the decoder's positions."""
    beams, places = seen.shape
    position = model.decoder.position_bias(step[None], jnp.arange(places) // beams)
    bias = position + attention.mask(seen)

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
    hidden, present = model.decoder.scan(layer_fn, model.embed(last), NO_DROPOUT, per_layer)
    return jax.nn.log_softmax(model.logits(hidden)), present


def _stacked(memories: Sequence[Memory]) -> Memory:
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
    where: NamedSharding,
) -> tuple[Int[Array, "queries length"], Float[Array, " queries"]]:
    """Each query's answer, and a number that is finite if all its scores were."""
    states, decoder, count = core.gather(pool, tokens), model.decoder, len(memories) or 1

    def project(states: States, tokens: Array) -> tuple[Any, Array]:
        return core.project(model, states, tokens).pairs, attention.mask(tokens != NONE)[None, None]

    own, cached, cached_bias = jax.vmap(jax.vmap(project))(states, tokens), None, None
    if memories:
        (cached, shot, _), lift = _stacked(memories), memories[0].lift
        lifts = lift and core.shot_biases(lift, core.span_means(states[:, 0], spans))
        of_query = partial(jax.vmap(core.token_bias, (0, None)), shot)
        cached_bias = jax.vmap(of_query, axis_size=len(tokens))(lifts)
    places = jnp.zeros((search.beams * search.max_new_tokens, model.config.d_model))
    past = jax.tree.map(
        lambda x: jnp.zeros((*tokens.shape[:2], count, *x.shape), x.dtype),
        decoder.map(lambda layer: layer.self_attention.keys_values(places)),
    )

    def advance(step: Array, beams: Beams, past: Any, own: Any, bias: Any) -> tuple[Beams, Any]:
        view = partial(_decode_step, model, step, beams.last, beams.seen)
        views = jax.vmap(jax.vmap(view, (0, None, 0, 0)), (0, 0, None, None))
        log_probs, present = views(past, own, cached, bias)
        return beams.advance(log_probs.reshape(-1, *log_probs.shape[2:]), step, rule), present

    def turn(carry: tuple[Array, Beams, Any]) -> tuple[Array, Beams, Any]:
        step, beams, past = carry
        return step + 1, *jax.vmap(partial(advance, step))(beams, past, own, cached_bias)

    start = jax.vmap(partial(Beams.start, search, tokens.shape[1] * count))(spans[:, 0] != NONE)
    _, beams, _ = jax.lax.while_loop(
        lambda carry: carry[1].open.any(), turn, (jnp.int32(0), start, past)
    )
    return jax.lax.with_sharding_constraint((beams.best, beams.totals.sum((1, 2))), where)


def generate(scorer: FusionScorer, queries: Iterable[Example], search: Search) -> Iterator[Answer]:
    """Each query's answer, in order and without EOS."""
    engine, memories = scorer.fusion.engine, [memory for memory in scorer.memories if memory]
    program = partial(
        compiled(_generate, ("search", "rule", "where"), sharding.platform(engine.mesh)),
        engine.running,
        memories,
        search=search,
        rule=scorer.fusion.scoring.ensemble_rule,
        where=sharding.along(engine.mesh),
    )

    def answer(window: list[list[Pass]]) -> list[Answer]:
        encoded, each = engine.encode([one.segments for one in chain(*window)]), len(window[0])
        tokens = [encoded.tokens[at : at + each] for at in range(0, len(encoded.tokens), each)]

        def run(batch: tuple[list[int], int, int]) -> tuple[Array, Array]:
            indices, count, width = batch
            table = padded(
                [line for index in indices for line in tokens[index]], count * each, width
            )
            spans = padded([window[index][0].span for index in indices], count, 2)
            return program(encoded.states, *engine.split((table.reshape(count, each, -1), spans)))

        widths, found = [max(map(len, lines)) for lines in tokens], {}
        batches = engine.planner.generation_batches(
            widths, each, len(scorer.memories), search.beams, search.max_new_tokens
        )
        for (indices, _, _), (ids, scores) in lanes.run(run, batches, engine.lanes):
            if not np.isfinite(np.asarray(scores)[: len(indices)]).all():
                raise InputError("the model gave scores that are not finite; check its weights")
            for index, line in zip(indices, np.asarray(ids).tolist(), strict=False):
                found[index] = tuple(takewhile(lambda token: token != EOS, line))
        return [found[index] for index in range(len(window))]

    return chain.from_iterable(engine.map(answer, _windows(scorer, queries)))


def _windows(scorer: FusionScorer, queries: Iterable[Example]) -> Iterator[list[list[Pass]]]:
    """A query's passes stay together, since they advance in step."""
    waiting: deque[list[Pass]] = deque()

    def merged() -> Iterator[Pass]:
        for query in queries:
            waiting.append(passes := scorer.arrangement.passes(query, [()]))
            yield passes[0]._replace(segments=tuple(chain(*(one.segments for one in passes))))

    for window in scorer.fusion.engine.planner.windows(merged(), 1):
        yield [waiting.popleft() for _ in window]
