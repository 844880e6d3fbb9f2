"""The pinned values came from the code of version 0.1.0. Users' folders hold them."""

import dataclasses
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from fidicl_jax import load_checkpoint
from fidicl_jax.crosstask.crossfit.upstream import CrossFit
from fidicl_jax.crosstask.experts.settings import Experts
from fidicl_jax.crosstask.heads.recipe import Heads
from fidicl_jax.data import store
from fidicl_jax.fusion.methods import METHODS, Method, identity_of
from fidicl_jax.io.identity import changed_settings, key_of, settings_of, text_of
from fidicl_jax.model import hf_config
from fidicl_jax.model.config import T5Config
from fidicl_jax.training.config import Episodes, Model, RunConfig

MODEL = Path(__file__).parent / "released/ff060b6/model"
SIZES = {"vocab_size": 64, "d_model": 8, "d_ff": 16, "num_heads": 2, "head_size": 4}
SIZES |= {"encoder_layers": 1, "decoder_layers": 1}


def grown(cls):
    """As a later release might have it."""
    new = [("novelty", list | tuple, dataclasses.field(default=(1,)))]
    return dataclasses.make_dataclass(cls.__name__, new, bases=(cls,), frozen=True, kw_only=True)


def test_a_key_does_not_follow_the_stores_version(monkeypatch):
    monkeypatch.setattr(store, "FORMAT_VERSION", 2)
    assert key_of("a", [1, 2.5, None], {"é": True}) == "57c427707b70220cba55e055f083f501"


@pytest.mark.parametrize("config", [T5Config, grown(T5Config)])
def test_a_checkpoints_fingerprint(config, monkeypatch):
    monkeypatch.setattr(hf_config, "T5Config", config)
    loaded = load_checkpoint(MODEL)
    assert type(loaded.model.config) is config
    assert loaded.fingerprint == "27d9d4c2d1c98902"
    assert loaded.tokenizer.fingerprint == "fd9111236dfeea4a"


@pytest.mark.parametrize("later", [lambda cls: cls, grown])
def test_a_runs_settings(later):
    fresh = RunConfig(later(Model)(shape=later(T5Config)(**SIZES)), later(Episodes)())
    assert key_of(fresh.resume_identity()) == "d3f979ecefc23c103f59ef7353bd1a43"
    assert (
        key_of(RunConfig(Model(pretrained="m")).resume_identity())
        == "6fc92c59addec4e05c06dc7b1f4cffc3"
    )
    assert [key_of(settings_of(later(cls)())) for cls in (CrossFit, Experts, Heads)] == [
        "ec79a88498198e26e8d66a4d3c7d4b8e",
        "671bc3e714722367cd3291553525ad11",
        "9aec6ec23f42431cb644c4f3ff8a1a94",
    ]


def test_the_versions_in_token_files_keys(tmp_path):
    from fidicl_jax.tasks.annotated import own_source
    from fidicl_jax.tasks.promptsource import PromptTemplate

    assert f"{PromptTemplate('{{a}} ||| é', 'x ||| y', strict=True)}" == (
        "PromptTemplate(jinja='{{a}} ||| é', answer_choices='x ||| y', strict=True)"
    )
    path = tmp_path / "t.jsonl"
    path.write_text('{"text": "a", "label": "x"}\n{"text": "b", "label": "y"}\n')
    annotation = {"type": "Classification", "sentence1": "text", "labels": "label"}
    assert own_source("pinned", annotation, files={"train": path}).version("train") == (
        "a1b2d3e4ac7eb3b5e192a2964b1455972f91796bc7989697f3dbb76907f69977"
    )


def test_a_new_field_counts_once_it_leaves_its_default():
    assert text_of(grown(T5Config)(**SIZES, novelty=(2,))) != text_of(T5Config(**SIZES))
    old, same, other = map(
        settings_of, (Heads(), grown(Heads)(novelty=[1]), grown(Heads)(novelty=[2]))
    )
    assert not changed_settings(old, same)
    assert changed_settings(old, other) == ["Heads.novelty was not set, and is [2]"]
    assert changed_settings(other, old) == ["Heads.novelty was [2], and is not set"]


IDEA = """
import dataclasses, functools, logging, threading
import jax, jax.numpy as jnp, numpy as np
import idea_helper

SCALE, TABLE, UNUSED = 2.0, np.arange(3000.0), 1
LOCK, LOG = threading.Lock(), logging.getLogger("idea")

@dataclasses.dataclass
class Options:
    floor: float = 0.25
    def clip(self, x):
        return jnp.maximum(x, self.floor)

OPTIONS = Options(0.75)

@jax.jit
def squash(x):
    return jnp.tanh(x)

def make(offset):
    def bias(params, shots, query, power=3, *, gain):
        # A comment.
        with LOCK:
            LOG.debug("tracing %s", "a" in {"a", "b", "c"})
        near = idea_helper.near(shots.states, query) ** power
        return OPTIONS.clip(squash(near)) * SCALE * gain + offset + TABLE[1500]
    return bias

shot_bias = functools.partial(make(0.125), gain=7)
params = lambda embed: {"w": np.full(embed, 11.0)}
"""
HELPER = "def near(states, query):\n    return states @ query\n"


@pytest.fixture
def identity(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def identity(old="", new=""):
        assert old in IDEA + HELPER
        (tmp_path / "idea.py").write_text(IDEA.replace(old, new))
        (tmp_path / "idea_helper.py").write_text(HELPER.replace(old, new))
        found = runpy.run_path(str(tmp_path / "idea.py"))
        del sys.modules["idea_helper"]
        return identity_of(Method("idea", "cached", False, found["shot_bias"], found["params"]))

    return identity


@pytest.mark.parametrize(
    "edit",
    [
        ("+ offset", "- offset"),
        ("= 2.0", "= 2.5"),
        ("np.arange(3000.0)", "np.where(np.arange(3000) == 1500, 0, np.arange(3000.0))"),
        ("0.75", "0.5"),
        ("maximum", "minimum"),
        ("tanh", "sin"),
        ("power=3", "power=4"),
        ("0.125", "0.375"),
        ("gain=7", "gain=8"),
        ("11.0", "12.0"),
        ("states @ query", "-states @ query"),
    ],
)
def test_an_edit_to_what_a_method_computes_changes_its_identity(identity, edit):
    assert identity(*edit) != identity()


@pytest.mark.parametrize(
    "edit",
    [("# A comment.", '"""Prose."""'), ("SCALE, T", "\n\nSCALE, T"), ("3000.0), 1", "3000.0), 2")],
)
def test_other_edits_do_not(identity, edit):
    assert identity(*edit) == identity()


def test_a_methods_identity_is_the_same_in_another_process(identity, tmp_path):
    here = identity()
    script = (
        "import runpy; from fidicl_jax.fusion.methods import *; m = runpy.run_path('idea.py');"
        "print(identity_of(Method('idea', 'cached', False, m['shot_bias'], m['params'])))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == (
        here + "\n"
    )


def test_only_the_built_in_methods_have_no_identity():
    assert identity_of(METHODS["fid"]) == identity_of(METHODS["fid-matched"]) == ""
    joined, paired = (identity_of(Method("fid", shots)) for shots in ("joined", "paired"))
    assert "" != joined != paired
