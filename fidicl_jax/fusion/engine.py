"""Runs the planner's batches through the compiled core functions."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.tree_util import Partial
from jaxtyping import Float, Int

from fidicl_jax.data.examples import Ids
from fidicl_jax.errors import InputError
from fidicl_jax.fusion import core, hooks, lanes
from fidicl_jax.fusion.core import NONE, AnyArray, Memory, Rows
from fidicl_jax.fusion.lanes import R, T
from fidicl_jax.fusion.layout import Arrangement, Pass
from fidicl_jax.fusion.matched import Shots
from fidicl_jax.fusion.methods import Method
from fidicl_jax.fusion.packing import Packer, Queries, padded, shot_numbers, text_numbers
from fidicl_jax.fusion.planner import DecoderBatch, Planner
from fidicl_jax.fusion.selection import Pool
from fidicl_jax.fusion.trie import Trie
from fidicl_jax.model import derived, kernels, runtime, sharding
from fidicl_jax.model.t5 import T5


class Encoded(NamedTuple):
    """Encoder states on the device, and where each group of segments lies in them."""

    states: Float[Array, "tokens embed"]
    indices: list[Ids]  # of each group's tokens in `states`


class Outcome(NamedTuple):
    """What one pass gives."""

    log_probs: Float[np.ndarray, " choices"]
    text_state: Float[np.ndarray, " embed"]  # the encoder's mean over the query's text
    # Only for a pass with probes:
    word_state: Float[np.ndarray, " embed"]  # the mean direction of the text's embeddings
    probe_states: Float[np.ndarray, "probes embed"]  # the decoder's, as each is about to end
    # The tokens of each choice that were not the likeliest. A T5 counts them only if asked.
    misses: Int[np.ndarray, " choices"]

    @classmethod
    def blank(cls, pass_: Pass, embed: int) -> "Outcome":
        means, probes = (
            np.zeros((2, embed), np.float32),
            np.zeros((pass_.num_probes, embed), np.float32),
        )
        count = len(pass_.answers)
        return cls(np.zeros(count), means[0], means[1], probes, np.zeros(count, int))

    def add(
        self, trie: Trie, log_probs: Float[np.ndarray, " targets"], misses: np.ndarray | None
    ) -> None:
        """Adds the results of a trie's targets to those of its choices."""
        np.add.at(self.log_probs, trie.choice, log_probs[trie.target])
        if misses is not None:
            np.add.at(self.misses, trie.choice, misses[trie.target])


class _Probing(NamedTuple):
    """The text's token ids, and the node at which each probe ends."""

    words: Int[AnyArray, "queries tokens"]
    nodes: Int[AnyArray, "queries probes"]


_gather = jax.jit(core.gather)
_means = jax.jit(core.means, static_argnums=2)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _new_buffer(shape: tuple[int, int], dtype: jnp.dtype, where: NamedSharding) -> Array:
    return jax.lax.with_sharding_constraint(jnp.zeros(shape, dtype), where)


@partial(jax.jit, donate_argnums=0, static_argnums=3)
def _store(buffer: Array, states: Array, start: int, where: NamedSharding) -> Array:
    flat = states.reshape(-1, states.shape[-1]).astype(buffer.dtype)
    return jax.lax.with_sharding_constraint(
        jax.lax.dynamic_update_slice_in_dim(buffer, flat, start, 0), where
    )


@jax.jit
def _project(
    model: T5, buffer: Array, index: Int[AnyArray, " tokens"], shot: Int[AnyArray, " tokens"]
) -> Memory:
    return core.project(model, core.gather(buffer, index), shot)


@partial(jax.jit, static_argnums=0)
def _remember(
    method: Method, params: Mapping[str, Array], buffer: Array, index: Array, tokens: hooks.Tokens
) -> hooks.Slots:
    return method.memory_fn(params, core.gather(buffer, index), tokens)


def _score(
    model: T5,
    memory: Memory | None,
    states: Float[Array, "*queries tokens embed"],
    queries: Queries,
    spans: Int[Array, "queries 2"],
    probing: _Probing | None,
    where: NamedSharding,
    counts_misses: bool = False,
) -> list[Array]:
    """`states` are each query's own, or else the flat buffer of a whole window's."""
    states = core.gather(states, queries.tokens) if states.ndim == 2 else states
    mean = core.span_means(states, spans)
    bias = core.shot_biases(memory.shot_bias_fn, mean) if memory and memory.shot_bias_fn else None
    hidden = core.decode(model, memory, states, queries.tokens != NONE, queries.nodes, bias)
    outputs = [core.target_log_probs(model, hidden, queries.targets), mean]
    if probing:
        words = jax.vmap(model.embed)(probing.words)
        words *= jax.lax.rsqrt(jnp.square(words).mean(-1, keepdims=True) + 1e-6)
        outputs += [
            core.masked_means(words, probing.words != NONE),
            jax.vmap(core.gather)(hidden, probing.nodes),
        ]
    outputs += [core.misses(model, hidden, queries.targets)] if counts_misses else []
    return jax.lax.with_sharding_constraint(outputs, where)


def _spans_and_probing(
    batch: DecoderBatch, passes: Sequence[Pass]
) -> tuple[Int[np.ndarray, "queries 2"], _Probing | None]:
    """Returns each row's span of text and, if the passes have probes, where to read them."""
    own, (count, width) = [passes[index] for index in batch.passes], batch.queries.tokens.shape
    spans, num_probes = padded([pass_.span for pass_ in own], count, 2), own[0].num_probes
    if not num_probes:
        return spans, None
    ends = [
        [trie.last_node(choice) for choice in range(len(pass_.answers))[-num_probes:]]
        for pass_, trie in zip(own, batch.tries, strict=True)
    ]
    words = [pass_.segments[0][slice(*pass_.span)] for pass_ in own]
    return spans, _Probing(padded(words, count, width), padded(ends, count, num_probes))


@cache
def compiled(
    function: Callable[..., Any], static: str | tuple[str, ...], platform: str
) -> Callable[..., Any]:
    """Returns `function` jitted with the platform's options. All engines share its programs."""
    options = runtime.compiler_options(platform)
    return jax.jit(function, static_argnames=static, compiler_options=options)


def compiling_only(program: partial) -> partial:
    """Returns a stand-in that compiles `program` for its arguments, and gives zeros."""

    def stand_in(*arguments: Any) -> Any:
        outputs = program.func.lower(*arguments, **program.keywords).compile().out_info  # type: ignore[attr-defined]
        return jax.tree.map(
            lambda x: jax.device_put(np.zeros(x.shape, x.dtype), x.sharding), outputs
        )

    return partial(stand_in)


class Engine:
    """A model on a mesh. It holds no support set: a `Memory` is a value that callers pass in."""

    def __init__(
        self,
        model: T5,
        mesh: Mesh | None = None,
        planner: Planner | None = None,
        attention: str | None = None,
        *,
        counts_misses: bool = False,
    ) -> None:
        """Without `mesh`, the model stays on the one that it was loaded onto."""
        if not isinstance(model, T5):
            raise InputError("this needs a T5, and a decoder-only model can only score choices")
        self._place(model, mesh, planner)
        self.attention, self.counts_misses = attention, counts_misses
        platform, alone = sharding.platform(self.mesh), derived.is_one_cpu(self.mesh)
        self.inference_model: Any = derived.unrolled(self.model) if alone else self.model
        kernel = kernels.chosen(platform, model.dtype, attention)
        self._encode = partial(compiled(core.encode, "kernel", platform), kernel=kernel)
        score = compiled(_score, ("where", "counts_misses"), platform)
        self._score = partial(score, where=self._everywhere, counts_misses=counts_misses)

    def _place(self, model: Any, mesh: Mesh | None, planner: Planner | None) -> None:
        self.mesh = (
            mesh
            or getattr(model.embedding.get_value().sharding, "mesh", None)
            or sharding.make_mesh()
        )
        self.planner = planner or Planner.for_mesh(model.config, self.mesh)
        self._everywhere = sharding.along(self.mesh)
        self.model: T5 = jax.device_put(model, sharding.of_model(model, self.mesh))
        self.token_counts: Counter[str] = Counter()  # with and without padding
        # One batch's small operations leave cores idle, which a second batch can use.
        self.lanes = 2 if derived.is_one_cpu(self.mesh) else 1
        # A CPU has no idle core to tokenise on, and processes must keep to one order of work.
        self.reads_ahead = sharding.platform(self.mesh) != "cpu" and jax.process_count() == 1

    def compiling_only(self) -> "Engine":
        """Returns a copy that compiles what this one would run, but does not run it."""
        other = copy.copy(self)
        other._encode, other._score = compiling_only(self._encode), compiling_only(self._score)
        return other

    def map(self, work: Callable[[T], R], windows: Iterable[T]) -> Iterator[R]:
        """While an accelerator works on one window, the caller tokenises the next."""
        return lanes.on_threads(work, windows, 1) if self.reads_ahead else map(work, windows)

    def encode(self, groups: Sequence[Sequence[Ids]]) -> Encoded:
        """Encodes every segment of every group alone."""

        def encode_rows(rows: Rows) -> Array:
            return self._encode(self.inference_model, self.upload(rows))

        packer = Packer([segment for group in groups for segment in group])
        tokens, batches = packer.waiting_tokens, list(self.planner.encoder_batches(packer))
        self.token_counts.update(tokens=tokens, places=packer.packed_tokens)
        shape = (self.planner.pool_tokens(packer.packed_tokens), self.model.config.d_model)
        with lanes.DISPATCH:
            buffer, start = _new_buffer(shape, self.model.dtype, self._everywhere), 0
            for rows, states in lanes.run(encode_rows, batches, self.lanes):
                buffer = _store(buffer, states, start, self._everywhere)
                start += rows.ids.size
        return Encoded(buffer, packer.tokens(groups))

    def cache(self, arrangement: Arrangement, params: Mapping[str, np.ndarray]) -> list[Any]:
        """Returns a `Memory` or a `Pool` for each set of shots. `params` are the method's own."""
        if not arrangement.cached:
            return []
        encoded, method, memories = self.encode(arrangement.cached), arrangement.method, list[Any]()
        for shots, tokens in zip(arrangement.cached, encoded.indices, strict=True):
            width = self.planner.memory_tokens(len(tokens))
            index, shot = padded([tokens, shot_numbers(shots)], 2, width)
            states, known = encoded.states, None
            with lanes.DISPATCH:
                if method.weighs_shots:
                    (text,) = padded([text_numbers(shots, arrangement.shot_spans)], 1, width)
                    classes = np.array(arrangement.shot_classes)
                    means = _means(_gather(states, index), text, len(shots))
                    known = Shots(means, classes[:, None] == classes)
                if method.memory is not None:
                    pairs = zip(shots, arrangement.target_starts, strict=True)
                    is_target = np.concatenate([np.arange(len(ids)) >= at for ids, at in pairs])
                    about = hooks.Tokens(
                        shot, np.pad(is_target, (0, width - len(tokens))), len(shots)
                    )
                    states, shot = _remember(method, params, states, index, about)
                    index = np.arange(len(shot), dtype=np.int32)
                if known and method.select:
                    memories.append(
                        Pool.of(states, index, sharding.download(shot), method, params, known)
                    )
                    continue
                memory = _project(self.inference_model, states, index, shot)
            bias = known and Partial(method.shot_bias_fn, params, known)
            memories.append(memory._replace(shot_bias_fn=bias))
        return memories

    def decode(self, passes: Sequence[Pass], encoded: Encoded, memory: Any) -> list[Outcome]:
        """Scores each pass's answers. `encoded` has their segments, and may serve any memory."""
        outcomes = [Outcome.blank(pass_, self.model.config.d_model) for pass_ in passes]
        pool, indices = None, encoded.indices
        if isinstance(memory, Pool):
            pool, memory = memory, None
            indices = pool.with_selected(encoded.states, indices, [pass_.span for pass_ in passes])

        def score(
            job: tuple[DecoderBatch, Int[np.ndarray, "queries 2"], _Probing | None],
        ) -> list[Array]:
            queries, *more = self.upload((job[0].queries, *job[1:]))
            states = encoded.states
            if pool:
                states = pool.gather(states, queries.tokens)
            elif (
                not self.planner.has_fixed_pool
            ):  # or its sizes would multiply the decoder's shapes
                states = _gather(states, queries.tokens)
            return self._score(self.inference_model, memory, states, queries, *more)

        memory_tokens = 0 if memory is None else len(memory.shot)
        batches = self.planner.decoder_batches(passes, indices, memory_tokens)
        jobs = ((batch, *_spans_and_probing(batch, passes)) for batch in batches)
        for (batch, _, probing), outputs in lanes.run(score, jobs, self.lanes):
            log_probs, text, *rest = jax.device_get(outputs)
            if not np.isfinite(log_probs[: len(batch.passes)]).all():
                raise InputError("the model gave scores that are not finite; check its weights")
            for row, (index, trie) in enumerate(zip(batch.passes, batch.tries, strict=True)):
                outcome = outcomes[index]
                outcome.add(trie, log_probs[row], rest[-1][row] if self.counts_misses else None)
                outcome.text_state[:] = text[row]
                if probing:
                    here = probing.nodes[row] != NONE
                    outcome.word_state[:] = rest[0][row]
                    outcome.probe_states[here] = rest[1][row, here]
        return outcomes

    def upload(self, arrays: Any) -> Any:
        """Puts host arrays on the devices, split along their first axis."""
        return jax.tree.map(
            partial(sharding.upload, where=sharding.along(self.mesh, "batch")), arrays
        )
