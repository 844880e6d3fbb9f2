import json
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fidicl_jax.errors import FidiclWarning, InputError
from fidicl_jax.model import hf_config, sharding, weights
from fidicl_jax.model.checkpoint import export_checkpoint, load_checkpoint
from fidicl_jax.model.files import locate
from fidicl_jax.model.record import Record
from fidicl_jax.model.tokenizer import EOS, Tokenizer
from fidicl_jax.model.torch_file import StoredTensor

Q = "decoder.block.1.layer.1.EncDecAttention.q.weight"
SAVERS = {
    "model.safetensors": save_file,
    "pytorch_model.bin": torch.save,
}
VERSION_4 = {"transformers_version": "4.21.0", "scale_decoder_outputs": None}


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return Path(shutil.copytree(tiny_folder, tmp_path / "model"))


@pytest.fixture(scope="module")
def loaded(tiny_folder):
    return load_checkpoint(tiny_folder)


def take_tensors(folder):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    return tensors


def edit(folder, config=(), tensors=()):
    """Sets keys and tensors. None removes one, and a name in place of a tensor copies that one."""
    path = folder / "config.json"
    saved = json.loads(path.read_text()) | dict(config)
    path.write_text(json.dumps({key: value for key, value in saved.items() if value is not None}))
    old = take_tensors(folder)
    new = {k: old[v].clone() if isinstance(v, str) else v for k, v in dict(tensors).items()}
    save_file({k: v for k, v in (old | new).items() if v is not None}, folder / "model.safetensors")


def save_shards(folder, tensors, file):
    where = {name: f"{number % 3}-{file}" for number, name in enumerate(tensors)}
    for shard in set(where.values()):
        SAVERS[file]({k: v for k, v in tensors.items() if where[k] == shard}, folder / shard)
    (folder / f"{file}.index.json").write_text(json.dumps({"weight_map": where}))


def assert_same(one, other):
    assert one.fingerprint == other.fingerprint
    jax.tree.map(np.testing.assert_array_equal, one.model, other.model)


def test_parameters_are_the_tensors_stacked(loaded, tiny_folder):
    tensors, model = load_file(tiny_folder / "model.safetensors"), loaded.model
    gate = tensors["encoder.block.1.layer.1.DenseReluDense.wi_0.weight"]
    np.testing.assert_array_equal(model.encoder.layers.feed_forward.wi[1].T, gate)
    np.testing.assert_array_equal(model.decoder.layers.cross_attention.q[1].T, tensors[Q])
    np.testing.assert_array_equal(model.head[...].T, tensors["lm_head.weight"])


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("file", SAVERS)
def test_every_format_gives_the_same_model(file, sharded, folder, loaded):
    tensors = take_tensors(folder)
    tensors["decoder.embed_tokens.weight"] = tensors["shared.weight"].clone()
    tensors["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"] = torch.ones(
        1
    )
    if sharded:
        save_shards(folder, tensors, file)
    else:
        SAVERS[file](tensors, folder / file)
    assert_same(load_checkpoint(folder), loaded)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_half_precision_files(stored, folder):
    tensors = {name: tensor.to(stored) for name, tensor in take_tensors(folder).items()}
    save_file(tensors, folder / "model.safetensors")
    half = load_checkpoint(folder)
    save_file({k: v.float() for k, v in tensors.items()}, folder / "model.safetensors")
    assert_same(half, load_checkpoint(folder))


def test_dtype_and_mesh(tiny_folder, loaded):
    devices = jax.devices()[-2:]
    half = load_checkpoint(tiny_folder, dtype=jnp.bfloat16, mesh=sharding.make_mesh(devices))
    stack = half.model.encoder
    assert half.model.dtype == stack.layers.self_attention.q.dtype == jnp.bfloat16
    assert stack.position_table.dtype == stack.final_norm.scale.dtype == jnp.float32
    assert all(leaf.devices() == set(devices) for leaf in jax.tree.leaves(half.model))
    assert half.fingerprint == loaded.fingerprint
    with pytest.raises(InputError, match="overflows"):
        load_checkpoint(tiny_folder, dtype=jnp.float16)


@pytest.mark.parametrize(
    ("config", "tensors"), [({"layer_norm_epsilon": 1e-5}, {}), ({}, {Q: torch.ones(24, 32)})]
)
def test_the_fingerprint_sees_a_change(config, tensors, folder, loaded):
    edit(folder, config, tensors)
    assert load_checkpoint(folder).fingerprint != loaded.fingerprint


@pytest.mark.parametrize(
    ("config", "tensors", "tied", "rescaled"),
    [
        ({}, {}, False, False),
        ({}, {"shared.weight": None, "encoder.embed_tokens.weight": "shared.weight"}, False, False),
        ({"scale_decoder_outputs": True}, {}, False, True),
        ({"scale_decoder_outputs": True}, {"lm_head.weight": None}, True, True),
        (VERSION_4 | {"tie_word_embeddings": False}, {}, False, False),
        (
            VERSION_4 | {"tie_word_embeddings": None},
            {"lm_head.weight": "shared.weight"},
            True,
            True,
        ),
        (VERSION_4 | {"model_type": "mt5", "tie_word_embeddings": None}, {}, False, False),
        ({"model_type": "mt5", "scale_decoder_outputs": None}, {}, False, False),
    ],
)
def test_tying_and_rescaling(config, tensors, tied, rescaled, folder):
    edit(folder, config, tensors)
    model = load_checkpoint(folder).model
    assert (model.head is None, model.config.rescale_output) == (tied, rescaled)


def test_a_head_that_may_be_lost_is_warned_of(folder):
    edit(folder, tensors={"lm_head.weight": None})
    with pytest.warns(FidiclWarning, match="no lm_head.weight"):
        assert load_checkpoint(folder).model.config.tied_head


@pytest.mark.parametrize("kind", ["t5", "mt5"])
def test_omitted_keys_get_the_defaults_of_transformers(kind, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    implied, _ = hf_config.read_config(locate(tmp_path))
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    spelled_out, _ = hf_config.read_config(locate(tmp_path))
    assert implied == replace(spelled_out, tied_head=kind == "t5")


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {Q: None}, f"lacks tensor '{Q}'$"),
        ({}, {"adapter.weight": Q}, "surplus tensor 'adapter.weight'"),
        ({}, {Q: torch.ones(32, 24)}, r"is \(32, 24\), but config.json implies \(24, 32\)"),
        ({}, {Q: torch.ones(24, 32, dtype=torch.int8)}, "as I8"),
        ({}, {"encoder.embed_tokens.weight": "lm_head.weight"}, "contradicts shared.weight"),
        ({"tie_word_embeddings": False}, {"lm_head.weight": None}, "lacks tensor 'lm_head"),
        (VERSION_4, {}, "ties lm_head.weight to shared.weight, but they differ"),
        ({"num_layers": 1}, {}, "surplus tensor 'encoder.block.1.* and 8 more"),
        ({"num_layers": 10**9}, {}, "num_layers cannot be"),
        ({"d_model": "32"}, {}, "d_model cannot be '32'"),
        ({"dense_act_fn": "mish"}, {}, "'mish' is not supported"),
        ({"model_type": "umt5"}, {}, "not a T5"),
        ({"model_type": "longt5"}, {}, "not a T5"),
        ({"architectures": ["T5EncoderModel"]}, {}, "only a T5's encoder"),
        ({"vocab_size": 32000}, {}, "tokenizer needs 32001 embedding rows"),
    ],
)
def test_bad_checkpoints(config, tensors, message, folder):
    edit(folder, config, tensors)
    with pytest.raises(InputError, match=message):
        load_checkpoint(folder)


@pytest.mark.parametrize("file", ["config.json", "spiece.model", "model.safetensors"])
def test_damaged_and_missing_files(file, folder):
    (folder / file).write_bytes((folder / file).read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{file} is damaged"):
        load_checkpoint(folder)
    (folder / file).unlink()
    with pytest.raises(InputError, match=f"has no .*{file}"):
        load_checkpoint(folder)


@pytest.mark.parametrize(
    ("shard", "message"),
    [("../outside", "outside its folder"), ("absent", "no shard"), ("copy", "in two shards")],
)
def test_bad_shards(shard, message, folder):
    (folder / "model.safetensors").rename(folder / "whole")
    for path in (folder / "copy", folder.parent / "outside"):
        path.symlink_to(folder / "whole")
    index = {"weight_map": {"shared.weight": "whole", Q: shard}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match=message):
        load_checkpoint(folder)


def test_xxl_maps_by_shapes_alone(tmp_path):
    sizes = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24}
    config = transformers.T5Config(**sizes, feed_forward_proj="gated-gelu")
    with torch.device("meta"):
        tensors = transformers.T5ForConditionalGeneration(config).state_dict()
    stored = {
        k: StoredTensor(tuple(v.shape), None) for k, v in tensors.items() if "embed_tok" not in k
    }
    saved = sizes | {"model_type": "t5", "feed_forward_proj": "gated-gelu"}
    (tmp_path / "config.json").write_text(json.dumps(saved | {"tie_word_embeddings": False}))
    model, _ = weights.match("xxl", *hf_config.read_config(locate(tmp_path)), stored)
    assert sum(leaf.size for leaf in jax.tree.leaves(model)) == 11_135_332_352


@pytest.mark.parametrize(
    ("source", "config"),
    [
        ("tiny_folder", {}),
        ("tiny_v10_folder", {}),
        ("tiny_folder", {"scale_decoder_outputs": True, "dense_act_fn": "gelu"}),
        ("tiny_folder", {"model_type": "mt5", "scale_decoder_outputs": None}),
    ],
)
def test_export_round_trip(source, config, request, tmp_path):
    source = Path(shutil.copytree(request.getfixturevalue(source), tmp_path / "source"))
    edit(source, config)
    checkpoint = replace(load_checkpoint(source), record=Record(fusion="fid", layout="paper"))
    out = tmp_path / "new" / "export"
    export_checkpoint(checkpoint, out)

    again = load_checkpoint(out)
    assert_same(again, checkpoint)
    assert again.record == checkpoint.record
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    ids = transformers.AutoTokenizer.from_pretrained(out)("A test.", return_tensors="pt").input_ids
    assert ids.tolist() == [[*checkpoint.tokenizer.encode("A test."), EOS]]
    before, after = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(path)(ids, labels=ids).logits
        for path in (source, out)
    )
    torch.testing.assert_close(after, before)


@pytest.mark.parametrize("step", ["write", "swap"])
def test_an_interrupted_export_keeps_the_earlier_one(step, loaded, tmp_path, monkeypatch):
    out, rename = tmp_path / "export", Path.rename
    export_checkpoint(loaded, out)
    newer = replace(loaded, record=Record(fusion="fid"))

    def interrupt(source, target):
        if step == "write" or source.name == "new":
            raise KeyboardInterrupt
        return rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*((Tokenizer, "save") if step == "write" else (Path, "rename")), interrupt)
        export_checkpoint(newer, out)
    assert load_checkpoint(out).record == loaded.record
    export_checkpoint(newer, out)
    assert load_checkpoint(out).record == newer.record
    assert list(tmp_path.iterdir()) == [out]


def test_export_deletes_nothing_else(loaded, folder, tmp_path):
    export_checkpoint(loaded, tmp_path / "export")
    (tmp_path / "export" / "notes.txt").touch()
    for target in (folder, tmp_path / "export"):
        with pytest.raises(InputError, match="would delete"):
            export_checkpoint(loaded, target)
    with pytest.raises(InputError, match="cannot export"):
        export_checkpoint(loaded, folder / "config.json")
