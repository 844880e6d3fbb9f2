"""Runs a decoder-only model behind `Engine`'s interface, with the same packing and planning."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from fidicl_jax.data.examples import Ids
from fidicl_jax.errors import InputError
from fidicl_jax.fusion import causal_core, lanes, steady
from fidicl_jax.fusion.causal_core import Prefix, Trees
from fidicl_jax.fusion.causal_layout import CausalLayout
from fidicl_jax.fusion.engine import Encoded, Engine, Outcome, compiled, compiling_only
from fidicl_jax.fusion.layout import Arrangement, Pass
from fidicl_jax.fusion.packing import Packer, bucket
from fidicl_jax.fusion.trie import Trie, build_tries
from fidicl_jax.io.progress import track
from fidicl_jax.model import derived, sharding
from fidicl_jax.model.causal import CausalLM

_NEVER = np.iinfo(np.int32).max
_MOST_NODES = 256  # of a trie; further choices read the query again


class Windows(NamedTuple):
    """Shots side by side, all of whose windows end at one position."""

    trees: list[Trees]
    ends: list[Ids]  # for each tree's tokens, the position that follows their shot
    shot_ends: Ids  # for each shot; `_NEVER` if it has no place in the context


class Cache(NamedTuple):
    prefix: Prefix
    starts: Ids  # the positions at which a query may begin, in order


def lay_out_windows(arrangement: Arrangement, number: int) -> Windows:
    """Lays out one of the arrangement's sets of shots. Each window follows the first token."""
    layout, shots = arrangement.layout, arrangement.cached[number]
    assert isinstance(layout, CausalLayout)
    classes = [0] if arrangement.method.pass_per_shot else arrangement.shot_classes
    sizes = np.array([len(shot) for shot in shots])
    dealt = layout.windows(sizes.tolist(), classes, arrangement.method.windows)
    kept = [np.array(one, int) for one in dealt]
    last = 1 + max(sizes[one].sum() for one in kept)
    found = Windows([], [], np.full(len(shots), _NEVER))
    for one in kept:
        first = last - sizes[one].sum()
        found.shot_ends[one] = first + np.cumsum(sizes[one])
        ids = np.concatenate([[layout.tokenizer.first], *(shots[shot] for shot in one)])
        positions, below = np.append(0, np.arange(first, last)), np.arange(len(ids), 0, -1)
        found.trees.append(Trees(ids, positions, below, np.zeros(len(ids), int)))
        # Every window computes the same first token, and queries read it once.
        found.ends.append(
            np.append(_NEVER if found.ends else 1, found.shot_ends[one].repeat(sizes[one]))
        )
    return found


def latest_start(pass_: Pass, context: int) -> int:
    """Returns the last position at which the query and its answers still fit."""
    return context - len(pass_.segments[0]) - max(map(len, pass_.answers)) + 1


class CausalEngine(Engine):
    """A query and the trie of its choices are one tree of tokens, which the model reads once."""

    model: Any

    def __init__(self, model: CausalLM, mesh: Mesh | None = None) -> None:
        self._place(model, mesh, None)
        alone, platform = derived.is_one_cpu(self.mesh), sharding.platform(self.mesh)
        self.inference_model = derived.unrolled_causal(self.model) if alone else self.model
        self._states, self._keys_values, self._normalisers = (
            partial(compiled(function, (), platform))
            for function in (causal_core.states, causal_core.keys_values, causal_core.normalisers)
        )
        self._logit_rows = self.planner.devices * (64 if platform == "cpu" else 1024)

    def encode(self, groups: Sequence[Sequence[Ids]]) -> Encoded:
        """Does nothing, since a query's states depend on the shots."""
        return Encoded(np.zeros((0, 0)), [])  # type: ignore[arg-type]

    def cache(self, arrangement: Arrangement, params: Mapping[str, np.ndarray]) -> list[Any]:
        laid = [lay_out_windows(arrangement, number) for number in range(len(arrangement.cached))]
        config, tokens = self.model.config, sum(len(end) for one in laid for end in one.ends)
        needed = 2 * tokens * config.encoder_layers * config.key_heads * config.head_size
        if (needed := needed * self.model.dtype.itemsize) > self.planner.device_bytes // 4:
            raise InputError(
                f"these shots need {needed / 1e9:.1f} GB, and the limit is a quarter of the "
                f"device's {self.planner.device_bytes / 1e9:.1f} GB; use fewer shots"
            )
        trees = [tree for one in laid for tree in one.trees]
        run = partial(self._keys_values, self.inference_model)
        pairs = iter([part for _, part in sorted(self._run(run, trees), key=lambda x: x[0])])
        return [self._cache(one, [next(pairs) for _ in one.trees]) for one in laid]

    def decode(self, passes: Sequence[Pass], encoded: Encoded, memory: Any) -> list[Outcome]:
        embed, context = self.model.config.d_model, self.model.config.context
        rows = [
            (n, trie)
            for n, one in enumerate(passes)
            for trie in build_tries(one.answers, _MOST_NODES)
        ]
        starts = memory.starts if memory else np.zeros(1, int)
        first = np.searchsorted(starts, [latest_start(one, context) for one in passes], "right") - 1
        trees = [_tree(passes[n].segments[0], trie, starts[first[n]]) for n, trie in rows]
        outcomes = [Outcome.blank(one, embed) for one in passes]
        predicting: dict[int, np.ndarray] = {}

        def run(batch: Trees) -> Any:
            return self._states(self.inference_model, batch, memory and memory.prefix)

        for row, states in self._run(run, trees):
            number, trie = rows[row]
            predicting[row] = states[-trie.size :].copy()
            self._describe(passes[number], trie, states, outcomes[number])
        hidden = np.concatenate([predicting[row] for row in range(len(rows))])
        totals, best = self._normalised(hidden)
        rounded, at = hidden.astype(self.model.dtype).astype(np.float32), 0
        for number, trie in rows:
            nodes, ids = at + trie.targets.node, trie.targets.id
            logits = np.einsum("te,te->t", rounded[nodes], self._table[ids].astype(np.float32))
            outcomes[number].add(trie, logits - totals[nodes], best[nodes] != ids)
            at += trie.size
        if not np.isfinite(totals).all():
            raise InputError("the model gave scores that are not finite; check its weights")
        return outcomes

    def warm(self, longest: Sequence[Pass], memories: Sequence[Any]) -> None:
        nodes = max(min(sum(map(len, one.answers)), _MOST_NODES) for one in longest)
        most = max(len(one.segments[0]) for one in longest) + nodes
        self.planner = planner = steady.planner_for(self.planner, most, most, {})
        prefixes = {
            memory and len(memory.prefix.end): memory and memory.prefix for memory in memories
        }
        shapes = [(shape, one) for shape in planner.encoder_shapes for one in prefixes.values()]
        for shape, prefix in track(shapes, len(shapes), "programs"):
            blank = self.upload(Trees(*np.ones((4, *shape), np.int32)))
            compiling_only(self._states)(self.inference_model, blank, prefix)
        self._normalised(np.zeros((1, self.model.config.d_model), np.float32))

    def _run(self, program: Any, trees: Sequence[Trees]) -> Iterator[tuple[int, Any]]:
        """Packs the trees, and yields each one's number with its part of the program's output."""
        if not trees:
            return
        # The packer deals out indices into this table, whose first column stands for padding.
        table = np.hstack([[[0], [0], [1], [0]], *map(np.array, trees)]).astype(np.int32)
        sizes = [len(tree.id) for tree in trees]
        packer = Packer(np.split(np.arange(1, table.shape[1]), np.cumsum(sizes)[:-1]))
        batches = self.planner.encoder_batches(packer)
        for rows, found in lanes.run(
            lambda rows: program(self.upload(Trees(*table[:, rows.ids]))), batches, self.lanes
        ):
            found = jax.tree.map(sharding.download, found)
            for index, start in zip(*np.unique(rows.segment, return_index=True), strict=True):
                if index >= 0:
                    part = np.s_[..., start : start + sizes[index], :]
                    yield int(index), jax.tree.map(lambda x, part=part: x[part], found)
        self.token_counts.update(tokens=sum(sizes), places=packer.packed_tokens)

    def _cache(self, windows: Windows, pairs: Sequence[Any]) -> Cache:
        ends = np.concatenate(windows.ends)
        # An ensemble's many short caches should share a few shapes.
        spare = bucket(len(ends), 128 if len(ends) <= 512 else 64, 4) - len(ends)

        def joined(*parts: np.ndarray) -> Any:
            zeros = np.zeros_like(parts[0], shape=(*parts[0].shape[:-2], spare, parts[0].shape[-1]))
            return sharding.upload(np.concatenate([*parts, zeros], -2), self._everywhere)

        padded = np.pad(ends, (0, spare), constant_values=_NEVER).astype(np.int32)
        prefix = Prefix(jax.tree.map(joined, *pairs), sharding.upload(padded, self._everywhere))
        return Cache(prefix, np.unique(ends[ends != _NEVER]))

    def _normalised(self, hidden: Float[np.ndarray, "nodes embed"]) -> list[np.ndarray]:
        padded = np.pad(hidden, [(0, -len(hidden) % self._logit_rows), (0, 0)])
        parts = np.split(padded, len(padded) // self._logit_rows)
        run = lanes.run(
            lambda x: self._normalisers(self.inference_model, self.upload(x)), parts, self.lanes
        )
        columns = zip(*(map(sharding.download, found) for _, found in run), strict=True)
        return [np.concatenate(column)[: len(hidden)] for column in columns]

    def _describe(self, pass_: Pass, trie: Trie, states: np.ndarray, outcome: Outcome) -> None:
        """Fills in the readout's features."""
        if not pass_.num_probes:
            return
        if len(text := pass_.segments[0][slice(*pass_.span)]):
            words = self._words[text].astype(np.float32)
            outcome.text_state[:] = states[slice(*pass_.span)].mean(0)
            outcome.word_state[:] = (
                words / np.sqrt(np.square(words).mean(1, keepdims=True) + 1e-6)
            ).mean(0)
        for place, choice in enumerate(range(len(pass_.answers))[-pass_.num_probes :]):
            if (node := trie.last_node(choice)) >= 0:
                outcome.probe_states[place] = states[node - trie.size]

    @cached_property
    def _words(self) -> np.ndarray:
        return sharding.download(self.model.embedding.get_value())

    @cached_property
    def _table(self) -> np.ndarray:
        head = self.model.head
        return self._words if head is None else sharding.download(head.get_value())


def _tree(query: Ids, trie: Trie, start: int) -> Trees:
    """The query's last token is the trie's root."""
    count, below = len(query) - 1, np.ones(trie.size, int)
    for node in range(trie.size - 1, 0, -1):
        below[trie.nodes.parent[node]] += below[node]
    return Trees(
        np.concatenate([query, trie.nodes.id[1:]]),
        start + np.concatenate([np.arange(count), count + trie.nodes.depth]),
        np.concatenate([np.arange(count, 0, -1) + trie.size, below]),
        np.full(count + trie.size, start),
    )
