"""Sentence encoders against sentence-transformers, and the folders that are refused."""

import json
import shutil

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer

from fidicl_jax import InputError
from fidicl_jax.fusion.embedder import Embedder
from fidicl_jax.model.sentence_encoder import load_encoder, load_encoder_tokenizer
from tests import tiny

TEXTS = [
    "My card was charged twice.",
    "Où est mon colis ? Ça fait trois semaines…",
    "荷物はどこですか。",
    "",
    "  spaces\tand\nlines  ",
    "a long text, which is cut " * 120,
]


def vectors(encoder, texts=TEXTS):
    return Embedder(encoder)([encoder.tokenizer.encode(text)[0] for text in texts])


def edited(source, target, file, **changes):
    folder = shutil.copytree(source, target)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("name", "prefix"),
    [(tiny.MINILM, ""), (tiny.MULTILINGUAL, ""), ("intfloat/e5-small-v2", "query: ")],
)
def test_published_encoders_give_the_vectors_of_sentence_transformers(name, prefix):
    expected = SentenceTransformer(name, device="cpu").encode(TEXTS, prompt=prefix)
    found = vectors(load_encoder(name, devices=jax.devices()[:1]))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "pooling"),
    [
        ("mpnet", {}),
        ("xlm-roberta", {"multilingual": True, "pooling_mode": "cls"}),
        ("bert", {"pooling_mode": ("max", "mean_sqrt_len_tokens")}),
    ],
)
def test_each_architecture_and_pooling_matches_on_a_mesh(tmp_path, kind, pooling):
    folder = tiny.save_encoder(tmp_path, kind, **pooling)
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(vectors(load_encoder(folder)), expected, atol=1e-4)


def test_a_default_prompt_is_honoured_and_changes_the_fingerprint(encoder_folder, tmp_path):
    prompts = {"prompts": {"own": "classify: "}, "default_prompt_name": "own"}
    folder = edited(encoder_folder, tmp_path / "a", "config_sentence_transformers.json", **prompts)
    encoder = load_encoder(folder)
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(vectors(encoder), expected, atol=1e-4)
    assert encoder.fingerprint != load_encoder(encoder_folder).fingerprint


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_other_number_types_are_near_float32(encoder_folder, dtype):
    exact, rounded = load_encoder(encoder_folder), load_encoder(encoder_folder, dtype)
    assert 0 < np.abs(vectors(rounded) - vectors(exact)).max() < 0.05
    assert (rounded.dtype_name, rounded.fingerprint) == (dtype, exact.fingerprint)


@pytest.mark.parametrize("name", [tiny.MINILM, tiny.MULTILINGUAL])
def test_no_text_spells_a_control_token_or_passes_the_limit(name):
    tokenizer = load_encoder_tokenizer(name)
    first, last = tokenizer.encode("")[0]
    pieces = st.sampled_from(["[SEP]", "[CLS]", "</s>", "<s>", " ", "\ud800"]) | st.text()

    @settings(max_examples=60)
    @given(st.lists(pieces).map("".join), st.integers(1, 300), st.booleans())
    def check(text, most, keep_tail):
        ids, _ = tokenizer.encode(text, most, keep_tail=keep_tail)
        assert not {first, last} & set(ids[1:-1])
        assert len(ids) <= min(most + 2, tokenizer.limit)
        assert 0 <= tokenizer.unknown_share(text) <= 1

    check()


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"model_type": "nomic_bert"}, "'nomic_bert'.*bert, mpnet, roberta"),
        ("config.json", {"position_embedding_type": "alibi"}, "'alibi' positions"),
        ("config.json", {"hidden_size": 48}, "config.json implies"),
        ("config.json", {"num_attention_heads": 5}, "damaged"),
        ("config.json", {"num_hidden_layers": "many"}, "damaged"),
        ("1_Pooling/config.json", {"pooling_mode": "lasttoken"}, "pools by 'lasttoken'"),
        ("tokenizer.json", {"model": 1}, "damaged"),
    ],
)
def test_what_is_not_supported_is_named(encoder_folder, tmp_path, file, changes, message):
    with pytest.raises(InputError, match=message):
        load_encoder(edited(encoder_folder, tmp_path / "a", file, **changes))


def test_a_folder_needs_the_modules_that_are_supported(encoder_folder, tmp_path):
    folder = shutil.copytree(encoder_folder, tmp_path / "a")
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, {"type": "models.Dense"}]))
    with pytest.raises(InputError, match="Dense"):
        load_encoder(folder)
    (folder / "modules.json").unlink()
    with pytest.raises(InputError, match=r"no modules\.json"):
        load_encoder(folder)
