"""The model and its loss as a Flax user calls them."""

import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from flax import nnx

import fidicl_jax as fi
from fidicl_jax.data.examples import Episode, Example
from fidicl_jax.fusion.batch import Shape, build_batch, lay_out
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.loss import batch_loss
from fidicl_jax.fusion.methods import get_method
from fidicl_jax.model import derived
from tests.oracle import Oracle

forward = jax.jit(fi.T5.__call__)


@pytest.mark.parametrize("folder", ["tiny_folder", "tiny_v10_folder"])
def test_logits_are_those_of_transformers(request, folder):
    folder, rng = request.getfixturevalue(folder), np.random.default_rng(0)
    model, oracle = fi.load_checkpoint(folder).model, Oracle(folder).model
    ids, decoder_ids = rng.integers(2, 500, (3, 40)), rng.integers(2, 500, (3, 20))
    mask = np.ones_like(ids)
    mask[1, 9:] = mask[2, :30] = 0
    for given in (mask, None):
        tensors = [None if x is None else torch.tensor(x) for x in (ids, given, decoder_ids)]
        theirs = oracle(*tensors).logits.detach()
        np.testing.assert_allclose(forward(model, ids, decoder_ids, given), theirs, atol=1e-4)


def test_a_new_model_and_a_rounded_one_give_logits(checkpoint):
    sizes = {"d_model": 8, "d_ff": 16, "num_heads": 2, "head_size": 4}
    config = fi.T5Config(vocab_size=50, encoder_layers=1, decoder_layers=1, **sizes)
    ids = np.array([[5, 6, 1]])
    assert fi.T5(config, nnx.Rngs(0))(ids, ids[:, :2]).shape == (1, 2, 50)
    exact, rounded = (
        forward(model, ids, ids)
        for model in (checkpoint.model, derived.quantized(checkpoint.model))
    )
    assert 0 < np.linalg.norm(rounded - exact) < 0.1 * np.linalg.norm(exact)


def padded(episodes, count, length):
    array = np.zeros((len(episodes), count, length), np.int32)
    for rows, sequences in zip(array, episodes, strict=True):
        for row, ids in zip(rows, sequences, strict=False):
            row[: len(ids)] = ids
    return array


def test_the_loss_and_its_gradients_are_those_of_training(checkpoint):
    rng = np.random.default_rng(0)

    def examples(count, least):
        texts = [rng.integers(least, least + 100, rng.integers(2, 12)) for _ in range(count)]
        return [Example(text, tuple(text[::3].tolist())) for text in texts]

    # Only shots have the tokens from 5000 to 5100. The second episode has fewer of each kind.
    episodes = [Episode("task", examples(n + 1, 5000), examples(n, 100)) for n in (2, 1)]
    laid = lay_out(episodes, get_method("fid"), Layout.named("paper", checkpoint.tokenizer))
    arrays = (
        padded([episode.groups[0] for episode in laid], 3, 28),
        padded([[query for (query,) in episode.groups[1:]] for episode in laid], 2, 14),
        padded([episode.answers for episode in laid], 2, 6),
    )
    ours = jax.jit(jax.value_and_grad(fi.fid_loss))(checkpoint.model, *arrays)
    batch = build_batch(laid, Shape(rows=4, length=64, nodes=16))
    theirs = jax.jit(jax.value_and_grad(batch_loss))(checkpoint.model, batch)
    for found, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    of_shots = np.concatenate([shot.input for episode in episodes for shot in episode.supports])
    assert np.asarray(ours[1].embedding[...])[of_shots].any(axis=1).all()


def test_with_no_shots_the_loss_is_plain_cross_entropy(checkpoint):
    queries, targets = np.array([[7, 8, 1], [9, 1, 0]]), np.array([[5, 1], [1, 0]])
    logits = forward(checkpoint.model, queries, np.array([[0, 5], [0, 1]]), queries != 0)
    expected = -jax.nn.log_softmax(logits)[[0, 0, 1], [0, 1, 0], [5, 1, 1]].mean()
    shots = np.zeros((1, 0, 4), int)
    loss = jax.jit(fi.fid_loss)(checkpoint.model, shots, queries[None], targets[None])
    assert loss == pytest.approx(float(expected), abs=1e-4)
    with pytest.raises(fi.InputError, match=r"not \(1, 0, 4\), \(2, 3\) and \(2, 2\)"):
        fi.fid_loss(checkpoint.model, shots, queries, targets)


def test_the_example_trains_and_exports(checkpoint, tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", str(tiny_folder), str(tmp_path / "export")])
    found = runpy.run_path(str(Path(__file__).parents[2] / "examples/train_with_flax.py"))
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert np.mean(losses[-3:]) < np.mean(losses[:3]) - 2

    exported = fi.load_checkpoint(tmp_path / "export")
    assert exported.record.fusion == "fid" and exported.fingerprint != checkpoint.fingerprint
    assert jax.tree.all(jax.tree.map(np.array_equal, exported.model, found["model"]))
    # The example's shots are laid out as prediction and evaluation will lay them out.
    encode, layout = exported.tokenizer.encode, Layout.named("t5", exported.tokenizer)
    shot = layout.shot(Example(np.array(encode("I loved it")), tuple(encode("good"))))
    assert np.trim_zeros(found["shots"][0]).tolist() == shot.tolist()
