"""Episodes as one training batch.

A node is one decoder position, that is, one target token.

Both sides are packed, whatever episode they come from: segments into the encoder's rows, and
targets end to end as the decoder's nodes. Tiles say which tokens each node reads. So a batch's
shape does not depend on its episodes, and it splits over more devices than it has episodes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from fidicl_jax.data.examples import Answer, Episode, Ids
from fidicl_jax.errors import InputError
from fidicl_jax.fusion.core import NONE, AnyArray, Rows
from fidicl_jax.fusion.layout import Arrangement, Layout
from fidicl_jax.fusion.methods import Method
from fidicl_jax.fusion.packing import padded, place, runs, shot_numbers, text_numbers
from fidicl_jax.fusion.tiles import BLOCK, Reading, Tier, Tiles
from fidicl_jax.model.tokenizer import PAD


@dataclass
class LaidOut:
    """One episode as token sequences."""

    groups: list[Sequence[Ids]]  # the segments that all queries read, then each query's own
    answers: list[Answer]
    query_of_answer: Sequence[int]
    spans: Sequence[tuple[int, int]] = ()  # of the text in each segment, if a shot bias needs them
    classes: Sequence[int] = ()  # equal for shots with equal targets
    target_starts: Sequence[int] = ()  # within each shot, if a memory module needs them
    weight: float = 1.0  # of each answer token in the loss
    first_number: int = 0  # within the update, the base of its dropout numbers and group ids
    slot: int = 0  # its place among the update's episodes

    def __post_init__(self) -> None:
        self.segments = list(chain.from_iterable(self.groups))
        self.sizes = list(map(len, self.segments))
        self.group_sizes = [sum(map(len, group)) for group in self.groups]
        self.tokens, self.nodes = sum(self.sizes), sum(map(len, self.answers))


class Texts(NamedTuple):
    """The numbers of episodes, shots and queries that a batch has room for, for a shot bias."""

    episodes: int
    shots: int
    queries: int


class Shape(NamedTuple):
    """The sizes of a micro-batch's arrays. Each shape is compiled once."""

    rows: int
    length: int
    nodes: int
    texts: Texts | None = None
    tiers: tuple[Tier, ...] = ()  # by rising width; by default, every tile has all the nodes
    longest_target: int | None = None
    shards: int = 1  # that the batch is split into

    @property
    def places(self) -> int:
        return self.rows * self.length

    @property
    def tiling(self) -> tuple[Tier, ...]:
        blocks = -(-self.places // (BLOCK * self.shards)) * self.shards
        return self.tiers or (Tier(blocks, self.nodes),)

    @property
    def attention_window(self) -> tuple[int, int]:
        """How many nodes attend to each other at once, and how many before those they can see."""
        each = self.nodes // self.shards
        block = each if each <= 128 else math.gcd(each, 128)
        return block, min((self.longest_target or self.nodes) - 1, self.nodes - block)


class Matching(NamedTuple):
    """Where a shot bias finds its texts, which are numbered through the batch."""

    token_text: Int[AnyArray, "rows length"]
    token_shot: Int[AnyArray, "rows length"]  # within its episode
    shots: Int[AnyArray, "episodes shots"]
    queries: Int[AnyArray, "episodes queries"]
    classes: Int[AnyArray, "episodes shots"]
    node_query: Int[AnyArray, " nodes"]  # within the flattened `queries`


class DecoderInputs(NamedTuple):
    """The decoder's nodes: the targets, end to end."""

    id: Int[AnyArray, " nodes"]
    depth: Int[AnyArray, " nodes"]
    window: Int[AnyArray, "blocks keys"]  # the nodes that each block of them may attend to


class Batch(NamedTuple):
    """A micro-batch: the encoder's rows, the decoder's nodes, and which tokens each node reads."""

    rows: Rows
    token_group: Int[AnyArray, "rows length"]  # a group is an episode's shots, or one query
    token_number: Int[AnyArray, "rows length"]  # seeds the token's dropout mask
    nodes: DecoderInputs
    tiles: Tiles
    node_groups: Int[AnyArray, "nodes 2"]  # that it reads: its episode's shots, and its query
    node_number: Int[AnyArray, " nodes"]  # seeds the node's dropout mask
    node_slot: Int[AnyArray, " nodes"]  # its episode's place in the update
    targets: Int[AnyArray, " nodes"]  # the token that each node predicts
    weights: Float[AnyArray, " nodes"]  # in the loss
    matching: Matching | None = None


def lay_out(
    episodes: Sequence[Episode],
    method: Method,
    layout: Layout,
    loss_group: int | None = None,
    *,
    with_wrong_choices: bool = False,
) -> list[LaidOut]:
    """Returns each episode as token sequences, with its weight in the loss.

    The loss is a mean over all answer tokens, or a sum of means over `loss_group` episodes.
    `with_wrong_choices` puts each query's other choices after its target, for a loss of their own.
    """
    if method.pass_per_shot and any(len(episode.supports) != 1 for episode in episodes):
        raise InputError(f"{method.name} has a pass for each shot, so its episodes have one shot")
    laid: list[LaidOut] = []
    first = 0
    for episode in episodes:
        arrangement = Arrangement(method, layout, episode.supports)
        shots = [shot for cached in arrangement.cached for shot in cached]
        groups: list[Sequence[Ids]] = [shots]
        answers, readers = [], []
        for number, query in enumerate(episode.queries):
            groups.append(arrangement.segments(query)[0])
            choices = query.choices if with_wrong_choices else ()
            others = [choice for choice in choices if choice != query.target]
            for answer in (query.target, *others):
                answers.append(layout.answer_tokens(answer, method))
                readers.append(number)
        spans = []
        if method.weighs_shots or method.needs_whole_episodes:
            own = (arrangement.passes(query, ())[0].span for query in episode.queries)
            spans = [*arrangement.shot_spans, *own]
        classes = arrangement.shot_classes
        starts = arrangement.target_starts if method.needs_whole_episodes else ()
        laid.append(LaidOut(groups, answers, readers, spans, classes, starts, first_number=first))
        first += laid[-1].tokens + laid[-1].nodes
    size = loss_group or len(laid)
    counts = [
        sum(episode.nodes for episode in laid[at : at + size]) for at in range(0, len(laid), size)
    ]
    for slot, laid_out in enumerate(laid):
        laid_out.slot, laid_out.weight = slot, 1 / counts[slot // size]
    return laid


class EpisodeGroup:
    """The episodes of one micro-batch, end to end, before a shape is chosen and they are padded."""

    def __init__(self, episodes: Sequence[LaidOut]) -> None:
        self.episodes = episodes
        self.sizes = list(chain.from_iterable(episode.sizes for episode in episodes))
        self.tokens, self.nodes = sum(self.sizes), sum(episode.nodes for episode in episodes)
        groups: list[tuple[int, ...]] = []  # each one's number, tokens, first and last reader
        answers: list[tuple[int, ...]] = []  # each one's nodes, and the two groups that it reads
        start = 0
        for episode in episodes:
            nodes = [0] * len(episode.groups)
            for query, answer in zip(episode.query_of_answer, episode.answers, strict=True):
                answers.append(
                    (len(answer), episode.first_number, episode.first_number + 1 + query)
                )
                nodes[1 + query] += len(answer)
            for number, (size, own) in enumerate(zip(episode.group_sizes, nodes, strict=True)):
                end = start + (own if number else episode.nodes)
                groups.append((episode.first_number + number, size, start, end))
                start += own
        self._groups, self._answers = _table(groups, 4), _table(answers, 3)
        self.reading = Reading.of(*self._groups.T[1:])

    def demands(self, length: int, widths: Sequence[int]) -> Float[np.ndarray, "episodes needs"]:
        """Roughly what each episode adds to a batch: tokens, rows by two rules, nodes and tiles."""
        sizes = np.array(self.sizes)
        counts = _table([(len(x.segments), x.tokens, x.nodes) for x in self.episodes], 3).T
        segment, token, _ = np.cumsum(counts, 1) - counts
        # A row holds one segment of over half its length, and two of over a third.
        halves = np.where(sizes > length, 1e9, np.heaviside(2 * sizes - length, 0.5))
        rows = np.add.reduceat([halves, (3 * sizes > length) / 2], segment, 1)
        tiles = np.add.reduceat(self.reading.by_block(widths), token // BLOCK, 1)
        return np.vstack([counts[1], rows, counts[2], tiles]).T

    def batch(self, shape: Shape) -> Batch | None:
        """Returns the episodes as a batch of this shape, or None if they do not fit."""
        if self.tokens > shape.places or self.nodes > shape.nodes:
            return None
        if max(self.sizes, default=0) > shape.length or not self.reading.holds(shape.tiling):
            return None
        starts, rows = place(self.sizes, shape.length)
        if rows > shape.rows:
            return None
        episodes, sizes = self.episodes, np.array(self.sizes, int)
        places = runs(np.array(starts, int), sizes).astype(np.intp)
        first, tokens, nodes = _table(
            [(episode.first_number, episode.tokens, episode.nodes) for episode in episodes], 3
        ).T

        def in_rows(values: Ids, fill: int = NONE) -> Int[np.ndarray, "rows length"]:
            rows = np.full(shape.places, fill, np.int32)
            rows[places] = values
            return rows.reshape(shape.rows, shape.length)

        def in_nodes(values: np.ndarray, fill: int, dtype: type = np.int32) -> np.ndarray:
            table: np.ndarray = np.full((shape.nodes, *values.shape[1:]), fill, dtype)
            table[: self.nodes] = values
            return table

        ids = np.concatenate(
            [np.zeros(0, np.int32), *chain.from_iterable(x.segments for x in episodes)]
        )
        answers = chain.from_iterable(episode.answers for episode in episodes)
        targets, depth = (
            np.fromiter(chain.from_iterable(answers), int),
            runs(0, self._answers[:, 0]),
        )
        block, back = shape.attention_window
        window = np.arange(0, shape.nodes, block)[:, None] + np.arange(-back, block)
        return Batch(
            rows=Rows(
                in_rows(ids, PAD), in_rows(np.arange(len(sizes), dtype=np.int32).repeat(sizes))
            ),
            token_group=in_rows(np.repeat(*self._groups.T[:2].astype(np.int32))),
            token_number=in_rows(runs(first, tokens)),
            nodes=DecoderInputs(
                in_nodes(np.where(depth, np.roll(targets, 1), PAD), PAD),
                in_nodes(depth, 0),
                window.clip(NONE).astype(np.int32),
            ),
            tiles=self.reading.tiles(places, shape.tiling, shape.shards),
            node_groups=in_nodes(np.repeat(self._answers[:, 1:], self._answers[:, 0], 0), NONE),
            node_number=in_nodes(runs(first + tokens, nodes), NONE),
            node_slot=in_nodes(np.repeat([episode.slot for episode in episodes], nodes), NONE),
            targets=in_nodes(targets, PAD),
            weights=in_nodes(
                np.repeat([episode.weight for episode in episodes], nodes), 0, np.float32
            ),
            matching=shape.texts
            and _matching(
                episodes, np.split(places, np.cumsum(self._groups[:, 1])), shape, shape.texts
            ),
        )


def _table(lines: Sequence[tuple[int, ...]], width: int) -> Int[np.ndarray, "lines width"]:
    return np.fromiter(chain.from_iterable(lines), int).reshape(-1, width)


def build_batch(episodes: Sequence[LaidOut], shape: Shape) -> Batch:
    if (batch := EpisodeGroup(episodes).batch(shape)) is None:
        raise ValueError(f"the episodes do not fit {shape}")
    return batch


def _matching(
    episodes: Sequence[LaidOut], tokens: Sequence[Ids], shape: Shape, capacity: Texts
) -> Matching:
    token_text, token_shot = np.full((2, shape.rows * shape.length), NONE, np.int32)
    each, node_query = capacity.shots + capacity.queries, []
    for slot, episode in enumerate(episodes):
        own = tokens[slot * (1 + capacity.queries) :][: 1 + capacity.queries]
        numbers = text_numbers(episode.segments, episode.spans)
        token_text[np.concatenate(own)] = np.where(numbers == NONE, NONE, slot * each + numbers)
        token_shot[own[0]] = shot_numbers(episode.groups[0])
        for query, answers in zip(episode.query_of_answer, episode.answers, strict=True):
            node_query += [slot * capacity.queries + query] * len(answers)
    # Spare places repeat an episode, since a method need not give finite gradients on zeros.
    slots = np.arange(capacity.episodes, dtype=np.int32) % max(1, len(episodes))
    texts = slots[:, None] * each + np.arange(each, dtype=np.int32)
    classes = padded([episode.classes for episode in episodes], capacity.episodes, capacity.shots)
    return Matching(
        token_text.reshape(shape.rows, -1),
        token_shot.reshape(shape.rows, -1),
        texts[:, : capacity.shots],
        texts[:, capacity.shots :],
        classes[slots],
        padded([node_query], 1, shape.nodes, 0)[0],
    )
