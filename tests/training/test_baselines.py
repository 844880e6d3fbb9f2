"""Simple fine-tuning and T-Few, against transformers on PyTorch, and as learners."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
import transformers

from fidicl_jax import FewShotClassifier, InputError, load_config
from fidicl_jax.data.examples import Example
from fidicl_jax.data.store import Manifest, Store
from fidicl_jax.evaluation.evaluate import evaluate_learners
from fidicl_jax.evaluation.protocol import Protocol
from fidicl_jax.fusion.loss import batch_log_probs
from fidicl_jax.learners import t_few
from fidicl_jax.learners.finetuning import FineTuner
from fidicl_jax.learners.registry import make_learners
from fidicl_jax.learners.tuning import BASELINES, FineTune, TFew
from fidicl_jax.model import sharding, weights
from fidicl_jax.results.folder import ResultFolder
from fidicl_jax.training.params import Skeleton, params_of
from tests import stores
from tests.fusion.cases import engine_for
from tests.oracle import EOS, Oracle

ONE_STEP = {"steps": 1, "dropout_rate": 0.0, "warmup": 0.0}


def shots():
    """A batch of them, with unequal numbers and lengths of choices, and one past the limit."""
    rng, found = np.random.default_rng(0), []
    for size in (300, 5, 9, 2, 17, 30, 4, 11):
        choices = tuple(tuple(rng.integers(3, 500, n).tolist()) for n in (2, 1, 3)[: 2 + size % 2])
        gold = int(rng.integers(len(choices)))
        found.append(Example(rng.integers(3, 500, size), choices[gold], choices, gold))
    return found


def token_log_probs(model, shot, answer):
    labels = torch.tensor([[*answer, *EOS]])
    logits = model(torch.tensor([[*shot.input[:255], *EOS]]), labels=labels).logits
    return logits.log_softmax(-1).gather(-1, labels[..., None]).flatten()


def assert_moved_alike(ours, theirs, before):
    for name, tensor in theirs.items():
        change, error = (tensor - other for other in (before[name], torch.tensor(ours[name])))
        assert error.norm() < 0.01 * change.norm(), name


def test_simple_fine_tuning(checkpoint, tiny_folder):
    settings, model = FineTune(**ONE_STEP), Oracle(tiny_folder).model
    tuner = FineTuner(engine_for(checkpoint), checkpoint.tokenizer, settings)
    drawn = [shots()[i] for i in np.random.default_rng(settings.seed).permutation(8)]
    loss = -sum(
        torch.cat([token_log_probs(model, shot, shot.target) for shot in half]).mean()
        for half in (drawn[:4], drawn[4:])
    )
    named = dict(model.named_parameters())
    before = {name: value.detach().clone() for name, value in named.items()}
    loss.backward()
    transformers.Adafactor(named.values(), lr=3e-4, relative_step=False).step()

    worded = [[shot] for shot in shots()]
    _, metrics = tuner.step(tuner.step.start(tuner.start()), tuner.batches(worded), 0, 0, 0.0)
    assert float(metrics["loss"]) == pytest.approx(loss.item(), abs=1e-4)
    trained = tuner.train(worded)
    ours = weights.unstack(Skeleton(checkpoint.model.config).model(trained))
    assert_moved_alike(ours, named, before)
    (scores,) = tuner.scorer(trained)(drawn[:1])
    expected = [token_log_probs(model, drawn[0], c).mean().item() for c in drawn[0].choices]
    np.testing.assert_allclose(scores, expected, atol=1e-3)


def test_t_few(checkpoint, tiny_folder):
    model, vectors = Oracle(tiny_folder).model.requires_grad_(False), {}
    for name, module in model.named_modules():
        if name.endswith((".k", ".v", ".wi_1")):
            vectors[name] = vector = torch.ones(module.out_features, requires_grad=True)
            module.register_forward_hook(lambda _, __, out, vector=vector: out * vector)
    steps = [[token_log_probs(model, shot, c) for c in shot.choices] for shot in shots()]
    pairs = list(zip(shots(), steps, strict=True))
    right = torch.cat([own[shot.gold] for shot, own in pairs])
    wrong = torch.cat([p for shot, own in pairs for i, p in enumerate(own) if i != shot.gold])
    ranked = [torch.stack([p.mean() for p in own]).log_softmax(0)[s.gold] for s, own in pairs]
    losses = -right.mean(), -(1.01 - wrong.exp()).log().mean(), -torch.stack(ranked).mean()
    sum(losses).backward()
    norm = torch.nn.utils.clip_grad_norm_(vectors.values(), 1.0)
    transformers.Adafactor(vectors.values(), lr=3e-3, relative_step=False).step()

    tuner = FineTuner(engine_for(checkpoint, 4), checkpoint.tokenizer, TFew(**ONE_STEP))
    worded = [[shot] for shot in shots()]
    (batch,) = tuner.batches(worded)
    found = t_few.losses(jax.jit(batch_log_probs)(checkpoint.model, batch), batch)
    np.testing.assert_allclose(found, [one.item() for one in losses], atol=2e-6, rtol=1e-5)
    start = tuner.step.start(params_of(tuner.engine.model) | tuner.start())
    _, metrics = tuner.step(start, [batch], 0, 0, 0.0)
    assert float(metrics["grad_norm"]) == pytest.approx(norm.item(), rel=1e-4)

    trained, ours = tuner.train(worded), {}
    sites = {"SelfAttention": "self_attention", "EncDecAttention": "cross_attention"}
    for name in vectors:
        stack, _, layer, *_, block, matrix = name.split(".")
        site = f"{sites[block]}/{matrix}" if block in sites else "feed_forward/wo"
        ours[name] = np.array(trained[f"ia3/{stack}/layers/{site}"])[int(layer)]
    assert sum(map(np.size, trained.values())) == sum(map(np.size, ours.values()))
    assert_moved_alike(ours, vectors, dict.fromkeys(vectors, 1))
    query = shots()[1]
    expected = [token_log_probs(model, query, choice).mean().item() for choice in query.choices]
    np.testing.assert_allclose(next(tuner.scorer(trained)([query])), expected, atol=1e-3)


def test_an_evaluation_compiles_once_and_resumes_by_row(checkpoint, tmp_path, monkeypatch):
    store, rows = Store(tmp_path / "store", checkpoint.tokenizer), stores.examples(30)
    for name, shift in (("one", 0), ("two", 50)):
        worded = [replace(row, input=row.input + shift) for row in rows]
        stores.add_task(
            store, name, {"train": worded[:20], "validation": worded[20:]}, dataset="set"
        )
    store.write("set", Manifest({"one": 1.0, "two": 1.0}))
    wordings, train = [], FineTuner.train
    monkeypatch.setattr(FineTuner, "train", lambda t, s: wordings.append(len(s[0])) or train(t, s))
    tunings = {"finetune": FineTune(steps=2), "t-few": TFew(steps=2)}
    mesh = sharding.make_mesh(jax.devices()[:1])
    learners = make_learners(checkpoint, list(tunings), mesh, tunings)

    def run(seeds, learners=learners):
        protocol = Protocol(tasks=["set"], shots=[4], seeds=seeds)
        evaluate_learners(checkpoint, learners, store, protocol, tmp_path / "out")
        return ResultFolder(tmp_path / "out")

    run([0])
    assert wordings == [1, 2, 1]  # T-Few learns once, from both templates
    folder = run([0, 1])
    assert wordings == [1, 2, 1] * 2 and len(list(folder.results())) == 8
    assert [one.step._compiled_accumulate._cache_size() for one in learners.values()] == [1, 1]
    assert "t-few ran with steps=2, unlike the paper's." in folder.read_record().notes
    with pytest.raises(InputError, match="t-few was 'steps=2', and is 'as in the paper'"):
        run([0], make_learners(checkpoint, ["t-few"], mesh))


@pytest.mark.filterwarnings("ignore::fidicl_jax.FidiclWarning")
def test_a_tuned_classifier_learns_and_loads_without_training(tiny_folder, tmp_path, monkeypatch):
    texts, labels = ["red red", "red one", "blue blue", "blue one"], ["x", "x", "y", "y"]
    tuning = {"steps": 25, "learning_rate": 0.03, "dropout_rate": 0}
    classifier = FewShotClassifier(tiny_folder, fusion="finetune", tuning=tuning, dtype="float32")
    assert classifier.fit(texts, labels).score(texts, labels) == 1
    classifier.save(tmp_path)
    monkeypatch.delattr(FineTuner, "train")
    loaded = FewShotClassifier.load(tmp_path, dtype="float32")
    np.testing.assert_array_equal(loaded.predict_proba(texts), classifier.predict_proba(texts))


@pytest.mark.parametrize("name", BASELINES)
def test_the_gin_files_hold_the_defaults(name):
    config = load_config(f"methods/{name.replace('-', '_')}.gin")
    assert config.tunings() == {name: BASELINES[name]()}
