"""On a mesh or an accelerator, evaluation compiles few programs, and its batches fit in memory."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from benchmarks.programs import BASE, Tally, Template, planner_for
from fidicl_jax.data.examples import Example
from fidicl_jax.evaluation.validation import StoreValidator
from fidicl_jax.fusion import core, steady
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.methods import METHODS
from fidicl_jax.fusion.packing import Packer
from fidicl_jax.fusion.planner import FewShapesPlanner
from fidicl_jax.fusion.scorer import Fusion
from fidicl_jax.model import attention
from fidicl_jax.model.sharding import make_mesh
from fidicl_jax.model.t5 import T5
from fidicl_jax.training.config import Episodes, Model, RunConfig, Validation
from tests import stores
from tests.fusion.cases import assert_close

LAYOUT = Layout(input_marker=(2,) * 4, output_marker=(3,) * 4, query_start=(4,), query_end=())
# Like the held-out tasks: the queries, the range of their tokens, and each template's choices,
# as their number and the range of their tokens.
FEW = [
    (100, (18, 60), [(2, 3, 13)]),  # COPA
    (277, (30, 170), [(2, 1, 1), (2, 2, 2)]),  # RTE
]
OTHERS = [
    (1200, (70, 170), [(3, 1, 1), (3, 3, 3)]),  # ANLI
    (56, (40, 200), [(3, 1, 1), (3, 3, 3)]),  # CB
    (638, (15, 78), [(2, 1, 1), (2, 2, 2)]),  # WiC
    (104, (20, 150), [(2, 1, 1), (2, 2, 2)]),  # WSC
    (400, (30, 62), [(2, 1, 3)]),  # WinoGrande
    (400, (120, 300), [(4, 1, 12), (4, 20, 58)]),  # HellaSwag
]


def draw(rng, count, tokens, choices):
    def ids(least, most):
        return rng.integers(5, 30_000, rng.integers(least, most + 1), np.int32)

    answers = [tuple(tuple(ids(*choices[1:])) for _ in range(choices[0])) for _ in range(40)]
    return [Example(ids(*tokens), answers[n % 40][0], answers[n % 40]) for n in range(count)]


def templates(tasks):
    rng = np.random.default_rng(0)
    return [
        Template.of(LAYOUT, some(count), [some(16) for _ in range(5)])
        for count, tokens, kinds in tasks
        for choices in kinds
        for some in [partial(draw, rng, tokens=tokens, choices=choices)]
    ]


@contextmanager
def compilations():
    found = []

    def listen(event, _, **more):
        if event == "/jax/core/compile/backend_compile_duration":
            found.append(more.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="module")
def held_out():
    return templates(FEW), templates(OTHERS)


@pytest.mark.parametrize("devices", ["cpu-4", "h100-1", "h100-8", "v4-8"])
def test_the_held_out_tasks_need_few_programs_and_little_padding(held_out, devices):
    platform, planner = planner_for(devices, BASE)
    tally = Tally(planner)
    with attention.planned_for(platform):
        for part, most in zip(held_out, (20, 30), strict=True):
            for template in part:
                tally.add(template)
            assert len(tally.programs) <= most
    assert tally.executed["tokens"] < 1.6 * tally.needed["tokens"]
    assert tally.executed["nodes"] < 2.2 * tally.needed["nodes"]


def test_the_count_is_xlas_own_and_the_scores_are_one_devices(checkpoint):
    rng = np.random.default_rng(0)
    queries = draw(rng, 30, (10, 200), (2, 1, 4))
    seeds = [draw(rng, count, (20, 40), (2, 1, 1)) for count in (2, 5)]

    def scores(engine):
        fusion = Fusion(engine, METHODS["fid"], LAYOUT)
        held = fusion.hold(queries)
        return [row for shots in seeds for row in fusion(shots)(held)]

    # No other test has this mesh, so none of its programs is compiled yet.
    engine = Engine(checkpoint.model, make_mesh(jax.devices()[1:]))
    tally = Tally(engine.planner)
    tally.add(Template.of(LAYOUT, queries, seeds))
    with compilations() as compiled:
        found = scores(engine)
    assert len(compiled) == len(tally.programs), compiled
    assert_close(found, scores(Engine(checkpoint.model, make_mesh(jax.devices()[:1]))))


def test_a_second_validation_compiles_nothing(checkpoint, tmp_path):
    store = stores.small_store(tmp_path, checkpoint.tokenizer)
    validation = Validation(tasks=["both"], shots=2)
    run = RunConfig(Model(pretrained=checkpoint.name), Episodes(), validation=validation)
    validate = StoreValidator(store, run)
    before, after = (
        replace(checkpoint, model=jax.tree.map(partial(jnp.multiply, scale), checkpoint.model))
        for scale in (1.0, 0.5)
    )
    validate(before, lambda: None)
    with compilations() as compiled:
        assert validate(after, lambda: None).keys() == {"few", "many"}
    assert not compiled


def test_a_lone_query_gets_no_spare_rows():
    (template,) = templates([(1, (60, 60), [(2, 1, 1)])])
    for devices in ("cpu-1", "h100-1"):
        _, planner = planner_for(devices, BASE)
        (batch,) = planner.decoder_batches(template.passes, [np.arange(61)], 2048)
        assert len(batch.queries.tokens) == 1


def test_a_warmed_engine_has_batches_of_its_devices_size(checkpoint):
    engine = Engine(checkpoint.model, make_mesh(jax.devices()[:1]))
    engine.planner = FewShapesPlanner.for_accelerators(checkpoint.model.config, 1, 4 << 30)
    queries = draw(np.random.default_rng(0), 300, (10, 60), (2, 1, 1))
    queries.append(replace(queries[0], input=np.arange(63)))
    scorer = Fusion(engine, METHODS["zero-shot"], LAYOUT)([])
    steady.warm(engine, scorer.arrangement.passes(queries[-1], queries[-1].choices), [None])
    assert engine.planner.row_counts(64)[0] == max(engine.planner.query_counts(64, 3, 0)) == 256
    with compilations() as compiled:
        for count in (1, 20, len(queries)):
            assert len(list(scorer(queries[:count]))) == count
    assert not compiled


@pytest.mark.parametrize("length", [384, 1536, 4608])
def test_an_accelerators_batch_fits_its_bytes(length):
    """By the CPU's compiler, with an accelerator's blocks of attention."""
    platform, planner = planner_for("v4-8", BASE)
    planner = replace(planner, devices=1, batch_tokens=1 << 30)
    model = nnx.eval_shape(lambda: T5(BASE, nnx.Rngs(0)))
    with attention.planned_for(platform):
        rows = next(planner.encoder_batches(Packer([np.ones(length, np.int32)] * 200)))
        program = jax.jit(core.encode).lower(model, jax.tree.map(jnp.asarray, rows)).compile()
    used = program.memory_analysis().temp_size_in_bytes
    assert planner.batch_bytes / 8 < used < planner.batch_bytes
