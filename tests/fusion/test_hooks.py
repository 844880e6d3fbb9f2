"""`memory`, `select`, `aux_loss` and nested parameters, in scoring and in training."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import fidicl_jax as fi
from fidicl_jax.data.examples import Episode, Example
from fidicl_jax.fusion.batch import lay_out
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.methods import METHODS
from fidicl_jax.learners.registry import make_learner
from fidicl_jax.training import hooked

CHOICES = ((5,), (6, 7), (8, 9, 10))


@pytest.fixture(autouse=True)
def forgotten():
    yield
    METHODS.pop("own", None)


def draw(count, seed):
    rng = np.random.default_rng(seed)
    texts = (rng.integers(20, 900, rng.integers(25, 60), np.int32) for _ in range(count))
    return [Example(ids, CHOICES[n % 3], CHOICES, n % 3) for n, ids in enumerate(texts)]


SHOTS, QUERIES = draw(5, 0), draw(4, 1)


def scores(checkpoint, fusion, shots=SHOTS):
    return np.array([*make_learner(fusion, checkpoint)(shots)(QUERIES)])


class FirstTwo(nnx.Module):
    def __init__(self, embed, rngs):
        self.scale = nnx.Param(jnp.ones(embed))

    def __call__(self, states, tokens):
        return states * self.scale[...], jnp.where(tokens.shot < 2, tokens.shot, -1)


class TargetMeans(linen.Module):
    @linen.compact
    def __call__(self, states, tokens):
        return linen.Dense(states.shape[1])((tokens.member & tokens.is_target) @ states)[:, None]


def by_score(params, shots, query):
    return jax.lax.top_k(shots.states @ (query * params["a"]["b"]), 2)[1]


def nested(embed):
    return {"a": {"b": np.ones(embed)}, "flat/name": [1.0, 2.0]}


@pytest.mark.parametrize(
    "hooks",
    [
        {"memory": FirstTwo},
        {"select": lambda *_: jnp.array([1, 0, 1, 99, -1])},
        {"memory": FirstTwo, "select": lambda *_: jnp.array([4, 1, 0])},
    ],
)
def test_keeping_two_shots_is_fid_on_those_two(checkpoint, hooks):
    fi.add_method("own", **hooks)
    np.testing.assert_allclose(
        scores(checkpoint, "own"), scores(checkpoint, "fid", SHOTS[:2]), atol=1e-4
    )


@pytest.mark.parametrize("name", ["fid-compressed", "own"])
def test_training_scores_as_the_cache_does(checkpoint, name):
    """The cache gathers the selected shots, and training hides the others."""
    fi.add_method(
        "own",
        memory=TargetMeans(),
        select=by_score,
        params=nested,
        aux_loss=lambda p, e: p["flat/name"][1] * e.tokens.is_target.sum(),
    )
    method = METHODS[name]
    laid = lay_out([Episode("", SHOTS, QUERIES)], method, Layout.named("t5", checkpoint.tokenizer))
    batch = hooked._stacked(laid, 2, len(SHOTS), len(QUERIES), 96, 4, 1, 1)
    model = checkpoint.model
    plain = jax.tree.map(lambda x: x, model)
    plain.config = type(model.config)(**vars(model.config) | {"dropout_rate": 0.0})
    loss, aux = jax.jit(hooked.losses, static_argnums=1)(
        plain, method, method.initial(32), batch, jax.random.key(0)
    )
    right = scores(checkpoint, name)[range(4), [query.gold for query in QUERIES]]
    assert loss.sum() == pytest.approx(-right.sum() / laid[0].nodes, abs=1e-4)
    marked = sum(len(checkpoint.tokenizer.encode("# Output #")) + len(s.target) + 1 for s in SHOTS)
    assert aux == (2 * marked if name == "own" else 0)


def test_hooks_are_checked_with_as_many_shots_as_they_will_get():
    fi.add_method("own", select=lambda _, shots, query: jax.lax.top_k(shots.states @ query, 8)[1])
    METHODS["own"].check(32, 16)
    with pytest.raises(fi.InputError, match="select of own"):
        METHODS["own"].check(32, 4)


def test_the_two_shipped_methods_do_not_grow_with_the_shots(checkpoint):
    many = draw(40, 2)
    full, small = (make_learner(n, checkpoint)(many).memories[0] for n in ("fid", "fid-compressed"))
    assert len(small.shot) == 160 and 8 * len(small.shot) < (full.shot >= 0).sum()
    np.testing.assert_allclose(
        scores(checkpoint, "fid-retrieved"), scores(checkpoint, "fid"), atol=1e-4
    )
    assert not np.allclose(
        scores(checkpoint, "fid-retrieved", many), scores(checkpoint, "fid", many), atol=1e-3
    )


@pytest.mark.filterwarnings("ignore:.*was not trained for")
def test_generation_reads_only_the_selected_shots(checkpoint):
    fi.add_method("own", select=lambda *_: jnp.array([1]))
    shots, options = (
        [("one two", "yes"), ("three", "no")],
        {"model": checkpoint, "max_new_tokens": 4},
    )
    found = fi.generate(["a text", "more"], shots=shots, fusion="own", **options)
    assert found == fi.generate(["a text", "more"], shots=shots[1:], fusion="fid", **options)


@pytest.mark.parametrize(
    ("hooks", "cause"),
    [
        ({"memory": lambda *_: linen.Dense(3)}, "memory or params of own cannot be traced"),
        (
            {"memory": type("M", (FirstTwo,), {"__call__": lambda _, x, t: x[:, :3]})},
            "memory of own gave the shape",
        ),
        ({"select": lambda _, shots, query: shots.states @ query}, "select of own gave float32"),
        (
            {"select": lambda _, shots, query: np.argsort(np.asarray(query))},
            "select of own cannot be traced",
        ),
        ({"aux_loss": lambda _, episode: episode.queries}, "aux_loss of own gave the shape"),
    ],
)
def test_a_bad_hook_is_named_before_any_data_is_read(tiny_folder, tmp_path, hooks, cause):
    fi.add_method("own", **hooks)
    nowhere = {"Data.data_dir": str(tmp_path / "absent")}
    with pytest.raises(fi.InputError, match=cause):
        fi.evaluate(tiny_folder, fusion="own", config=fi.load_config((), nowhere))
    config = fi.load_config("runs/smoke.gin", nowhere | {"Episodes.fusion": "own"})
    with pytest.raises(fi.InputError, match=cause):
        fi.train(config, tmp_path / "work")


@pytest.mark.filterwarnings("ignore::fidicl_jax.FidiclWarning")
@pytest.mark.parametrize("name", ["own", "fid-retrieved"])
def test_it_trains_on_a_mesh_exports_and_evaluates(data_dir, tmp_path, name):
    def pull(params, episode):
        return jnp.square(params["a"]["b"]).mean()

    fi.add_method("own", memory=METHODS["fid-compressed"].memory, params=nested, aux_loss=pull)
    settings = {"Episodes.fusion": name, "Training.steps": 3, "Data.data_dir": str(data_dir)}
    settings |= {"Episodes.max_input": 24, "Episodes.max_target": 6, "Batching.shapes": 1}
    steps = []
    run = fi.train(
        fi.load_config("runs/smoke.gin", settings), tmp_path / "work", on_step=steps.append
    )
    exported = fi.load_checkpoint(run.export)
    if name == "own":
        assert steps[0]["aux_loss"] == pytest.approx(1) and steps[-1]["aux_loss"] < 1
        start = METHODS[name].initial(exported.model.config.d_model)
        assert all(
            (exported.method_params[key] != start[key]).any() for key in ("a/b", "memory/queries")
        )
    found = fi.evaluate(
        exported, tasks="copa", templates="best_option", seeds=0, limit=4, data_dir=data_dir
    )
    assert found.to_pandas().fusion.tolist() == [name]
