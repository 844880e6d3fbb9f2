import json

import jax.numpy as jnp
import pytest
import torch
from transformers.modeling_outputs import BaseModelOutput

from fidicl_jax.cli.main import main
from fidicl_jax.fusion.beams import Search
from fidicl_jax.fusion.generation import generate
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.fusion.methods import METHODS, Method, Scoring
from fidicl_jax.fusion.scorer import Fusion
from tests.fusion.cases import SHOTS, engine_for, examples
from tests.fusion.test_parity import both

TEXTS = [
    "Translate to German: The house by the river is old.",
    "Write a sentence about a dog, a ball and a park.",
    "Summarize: The council met on Monday and, after a long debate, voted to repair the bridge.",
    "Tell a long story about a fox.",
]


def generated(checkpoint, method, search, shots=SHOTS, texts=TEXTS, devices=1, **rule):
    layout = Layout.named("t5", checkpoint.tokenizer)
    fusion = Fusion(
        engine_for(checkpoint, devices), METHODS.get(method, method), layout, Scoring(**rule)
    )
    supports, queries = examples(checkpoint.tokenizer, shots, [(text, ["-"]) for text in texts])
    return [list(answer) for answer in generate(fusion(supports), queries, search)]


@pytest.mark.parametrize(
    ("method", "beams"),
    [
        ("zero-shot", 1),
        ("fid", 4),
        ("zero-shot", 4),
        ("fid", 1),
    ],
)
@torch.no_grad()
def test_flan_t5_small_writes_what_transformers_does(method, beams):
    ours, oracle = both("google/flan-t5-small")
    expected = []
    for text in TEXTS:
        (memory,) = oracle.memories(method, SHOTS, text, "t5")
        states = BaseModelOutput(last_hidden_state=memory)
        ids = oracle.model.generate(encoder_outputs=states, num_beams=beams, max_new_tokens=16)
        expected.append([token for token in ids[0, 1:].tolist() if token != 1])
    assert min(map(len, expected)) < 15 < max(map(len, expected))  # some end, and some are cut
    assert generated(ours, method, Search(beams, 16)) == expected


@pytest.mark.parametrize(
    ("method", "rule", "devices"),
    [
        ("ensemble", "sum-prob", 1),
        ("fid-ensemble", "mean-log-prob", 2),
        ("fid-pairwise", "mean-log-prob", 1),
    ],
)
@torch.no_grad()
def test_passes_advance_together(tiny_folder, method, rule, devices):
    ours, oracle = both(tiny_folder)
    expected = []
    for text in TEXTS[:2]:
        memories, ids = oracle.memories(method, SHOTS, text, "t5"), [0]
        totals = torch.zeros(len(memories), 1)
        for _ in range(4):
            outputs = (
                oracle.model(encoder_outputs=(m,), decoder_input_ids=torch.tensor([ids]))
                for m in memories
            )
            totals = totals + torch.stack([one.logits[0, -1].log_softmax(0) for one in outputs])
            ids.append(
                int((totals.logsumexp(0) if rule == "sum-prob" else totals.mean(0)).argmax())
            )
            totals = totals[:, ids[-1:]]
        expected.append(ids[1:])
    assert (
        generated(ours, method, Search(1, 4), texts=TEXTS[:2], devices=devices, ensemble_rule=rule)
        == expected
    )


def test_a_shot_bias_acts_on_what_is_written(checkpoint):
    hiding = Method("hiding", "cached", shot_bias=lambda *_: jnp.array([0, -1e9, -1e9]))
    search = Search(1, 4)
    alone = generated(checkpoint, "fid", search, SHOTS[:1])
    assert generated(checkpoint, hiding, search) == alone != generated(checkpoint, "fid", search)


def test_predict_writes_answers(tiny_folder, tmp_path, capsys):
    (tmp_path / "shots.csv").write_text("input,target\nOne and one,two\nTwo and one,three\n")
    (tmp_path / "rows.csv").write_text("id,input\n1,Two and two\n2,\n")
    command = ["predict", "--model", str(tiny_folder), "--generate", "--max-new-tokens", "3"]
    command += ["--support", str(tmp_path / "shots.csv"), "--queries", str(tmp_path / "rows.csv")]
    assert main([*command, "--fusion", "concat", "--output", str(tmp_path / "out.jsonl")]) == 0
    first, second = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (list(first), bool(first["prediction"]), second["prediction"]) == (
        ["id", "input", "prediction"],
        True,
        None,
    )
    for flags, cause in (
        ("--top 2", "does not go with"),
        ("--fusion readout", "needs a fusion method"),
        ("--beams 65", "less than or equal to 64"),
    ):
        assert main([*command, *flags.split()]) == 1
        assert cause in capsys.readouterr().err
