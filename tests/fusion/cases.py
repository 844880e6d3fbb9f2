"""A small model-written task, and short ways to score it."""

from dataclasses import replace

import jax
import numpy as np

from fidicl_jax.data.examples import Example
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.methods import METHODS, Scoring
from fidicl_jax.fusion.scorer import Fusion
from fidicl_jax.model.sharding import make_mesh

SHOTS = [
    ("The soup was cold and the waiter rude.", "very bad"),
    ("Lovely.", "very good"),
    ("We ate, paid and left.\nNothing more to say  about it, really.", "neither good nor bad"),
]
# With shared prefixes, and one choice that is a prefix of others.
CHOICES = ["very good", "neither good nor bad", "very", "very bad"]
QUERIES = [
    ("Best bread in town!", CHOICES),
    ("I waited an hour for a table, and then another hour for a plate of burnt rice.", CHOICES),
    ("The capital of Norway is", ["Oslo", "a city on the coast, called Bergen"]),
]


PAPERS = ["zero-shot", "concat", "fid", "ensemble", "fid-pairwise", "fid-ensemble"]


def examples(tokenizer, shots, queries):
    def ids(text):
        return np.array(tokenizer.encode(text), np.int32)

    return (
        [Example(ids(text), tuple(ids(target))) for text, target in shots],
        [
            Example(ids(text), tuple(ids(choices[0])), tuple(tuple(ids(c)) for c in choices))
            for text, choices in queries
        ],
    )


def engine_for(checkpoint, devices=1, **planner):
    engine = Engine(checkpoint.model, make_mesh(jax.devices()[:devices]))
    engine.planner = replace(engine.planner, **{"batch_bytes": 8 << 20, **planner})
    return engine


def score(checkpoint, method, shots=SHOTS, queries=QUERIES, *, layout="paper", engine=None, **rule):
    fusion = Fusion(
        engine or engine_for(checkpoint),
        METHODS[method],
        Layout.named(layout, checkpoint.tokenizer),
        Scoring(**rule),
    )
    supports, queries = examples(checkpoint.tokenizer, shots, queries)
    return list(fusion(supports)(queries))


def assert_close(ours, theirs, atol=1e-4):
    assert [len(row) for row in ours] == [len(row) for row in theirs]
    np.testing.assert_allclose(np.concatenate(ours), np.concatenate(theirs), atol=atol, rtol=0)
