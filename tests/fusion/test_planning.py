"""The host's side: layouts, tries, packing and limits."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fidicl_jax import InputError
from fidicl_jax.data.examples import Example
from fidicl_jax.fusion.layout import Arrangement, Layout
from fidicl_jax.fusion.methods import METHODS
from fidicl_jax.fusion.packing import Packer, bucket
from fidicl_jax.fusion.planner import Planner
from fidicl_jax.fusion.trie import build_tries
from fidicl_jax.model.config import T5Config
from tests.fusion.cases import engine_for, score
from tests.oracle import EOS, IN, MARK, OUT

BASE = T5Config(
    vocab_size=32128,
    d_model=768,
    d_ff=2048,
    num_heads=12,
    head_size=64,
    encoder_layers=12,
    decoder_layers=12,
)
labels = st.lists(st.integers(2, 4), max_size=5).map(lambda ids: (*ids, 1))


@given(st.lists(labels, min_size=1, max_size=12), st.integers(1, 20))
def test_tries_spell_each_choice_once(choices, max_nodes):
    spelled = [[] for _ in choices]
    for trie in build_tries(tuple(choices), max_nodes):
        assert trie.size <= max(max_nodes, *(len(choices[i]) for i in trie.choice))
        assert len(trie.targets.id) <= 2 * trie.size
        for choice, target in zip(trie.choice, trie.target, strict=True):
            node, prefix = trie.targets.node[target], []
            assert trie.nodes.depth[node] == len(spelled[choice])
            while node > 0:
                prefix.insert(0, trie.nodes.id[node])
                node = trie.nodes.parent[node]
            assert prefix == spelled[choice]
            spelled[choice].append(trie.targets.id[target])
    assert [tuple(ids) for ids in spelled] == choices


def test_a_common_prefix_is_decoded_once():
    (trie,) = build_tries(((5, 6, 7, 1), (9, 1), (5, 6, 8, 1)), 256)
    assert trie.nodes.id.tolist() == [0, 5, 6, 7, 8, 9]


@given(st.lists(st.integers(1, 700), min_size=1, max_size=40), st.integers(1, 3))
def test_packing_loses_no_token(lengths, devices):
    segments = [np.arange(length) + 1000 * index for index, length in enumerate(lengths)]
    packer = Packer(segments)
    batches = list(Planner(BASE, devices, 128 << 20, 1 << 34).encoder_batches(packer))
    assert all(len(rows.ids) % devices == 0 for rows in batches)
    ids = np.concatenate([rows.ids.ravel() for rows in batches])
    owner = np.concatenate([rows.segment.ravel() for rows in batches])
    for index, tokens in enumerate(packer.tokens([[segment] for segment in segments])):
        assert ids[tokens].tolist() == segments[index].tolist()
        assert np.flatnonzero(owner == index).tolist() == tokens.tolist()


@given(st.integers(1, 100_000))
def test_buckets_waste_under_half(size):
    assert size <= bucket(size, 32) < max(1.5 * size, size + 32)


def test_training_limits_are_the_papers(checkpoint):
    layout = Layout.named("paper", checkpoint.tokenizer).for_training()
    long = Example(np.arange(10, 410), tuple(range(500, 600)))
    arrangement = Arrangement(METHODS["fid"], layout, [long])
    (one,) = arrangement.passes(long, [long.target])
    assert arrangement.cached[0][0].tolist() == [*IN, *range(10, 262), *OUT, *range(500, 560)]
    assert one.segments[0].tolist() == [*MARK, *range(10, 265)]
    assert one.answers == (tuple(range(500, 564)),)


def test_a_shot_can_lack_its_input_or_its_target(checkpoint):
    layout = Layout.named("paper", checkpoint.tokenizer)
    shot = Example(np.array([7]), (8,))
    assert layout.shot(replace(shot, target=())).tolist() == [*IN, 7]
    assert layout.shot(replace(shot, input=np.arange(0))).tolist() == [*OUT, 8, *EOS]


@pytest.mark.parametrize(
    ("method", "cause"), [("concat", "as one sequence"), ("fid", "GB for these shots")]
)
def test_shots_past_the_limits_are_refused(checkpoint, method, cause):
    engine = engine_for(checkpoint, device_bytes=16 << 20)
    with pytest.raises(InputError, match=cause):
        score(checkpoint, method, [("word " * 250, "yes")] * 200, engine=engine)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=9), st.integers(40, 90))
def test_a_row_is_filled_as_well_as_it_can_be(sizes, length):
    *rest, longest = sorted(sizes)
    sums = {longest + sum(some) for n in range(len(sizes)) for some in combinations(rest, n)}
    packer = Packer([np.ones(size, np.int32) for size in sizes])
    assert packer.trial(1, length) == [max(total for total in sums if total <= length)]
