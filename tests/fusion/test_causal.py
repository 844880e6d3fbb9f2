"""Decoder-only models, against transformers with no cache and a mask written out by hand."""

import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

import fidicl_jax as fi
from fidicl_jax.data.examples import Example
from fidicl_jax.fusion.causal_layout import layout_for
from fidicl_jax.learners import registry
from fidicl_jax.model.checkpoint import load_tokenizer
from fidicl_jax.model.sharding import make_mesh
from tests import tiny

CHOICES = ("good", "not good at all", "not bad")
SHOTS = [
    ("The soup was lovely. It was", "good"),
    ("Cold, late and rude.\nIt was", "not good at all"),
    ("Fine, I suppose. It was", "not bad"),
    ("Best pie in town! It was", "good"),
    ("A café with mice. It was", "not good at all"),
]
QUERIES = ["We would go again. It was", "Hm"]
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}


class Oracle:
    def __init__(self, name):
        self.model = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager"
        )
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def shot(self, text, label):
        return self.ids(f"{text} {label}") + 2 * self.ids("\n")

    def scores(self, windows, query):
        """Windows follow one first token, end at one position, and do not see each other."""
        windows = [[n for shot in window for n in self.shot(*shot)] for window in windows]
        start = 1 + max(map(len, windows)) if windows else 0
        found = []
        for choice in CHOICES:
            answer = self.ids(f" {choice}")
            own = self.ids(query) + answer
            first = [self.model.config.bos_token_id] * bool(windows)
            ids = [*first, *(token for window in windows for token in window), *own]
            positions = [0] * bool(windows) + [
                n for w in windows for n in range(start - len(w), start)
            ]
            part = torch.tensor(
                [-1] * bool(windows)
                + [n for n, w in enumerate(windows) for _ in w]
                + [-1] * len(own)
            )
            sees = torch.tril((part[:, None] == part) | (part[:, None] < 0) | (part < 0))
            with torch.no_grad():
                logits = self.model(
                    torch.tensor([ids[:-1]]),
                    position_ids=torch.tensor([[*positions, *range(start, start + len(own) - 1)]]),
                    attention_mask=torch.where(sees, 0.0, -1e30)[None, None, :-1, :-1],
                ).logits[0, -len(answer) :]
            found.append(logits.log_softmax(-1)[range(len(answer)), answer].sum().item())
        return np.array(found)


def examples(checkpoint, rows):
    def encode(text):
        return tuple(checkpoint.tokenizer.encode(text))

    choices = tuple(map(encode, CHOICES))
    return [Example(np.array(encode(x), np.int32), encode(y), choices) for x, y in rows]


def ours(checkpoint, fusion, shots=SHOTS, queries=QUERIES, **record):
    learner = registry.make_learner(
        fusion, replace(checkpoint, record=replace(checkpoint.record, **record))
    )
    return np.array(
        [*learner(examples(checkpoint, shots))(examples(checkpoint, [(q, "") for q in queries]))]
    )


@pytest.mark.parametrize(
    ("model", "devices"),
    [("gpt2", 4), ("llama", 1), ("llama, sharded", 4), (tiny.GPT2, 1), (tiny.SMOLLM, 1)],
)
def test_every_method_matches_transformers(model, devices, gpt2_folder, tmp_path):
    mesh = make_mesh(jax.devices()[:devices], *[2, 2] * model.endswith("sharded"))
    if model.startswith("llama"):
        model = tiny.save_causal(
            tmp_path, "llama", rope_parameters=dict(LLAMA3) if devices == 1 else None
        )
    name = gpt2_folder if model == "gpt2" else model
    checkpoint, oracle = fi.load_checkpoint(name, mesh=mesh), Oracle(name)
    dealt = [[SHOTS[n] for n in window] for window in ([0, 1, 2], [3, 4])]
    for fusion, windows, passes in (
        ("zero-shot", None, [[]]),
        ("concat", None, [[SHOTS]]),
        ("fid", 2, [dealt]),
        ("ensemble", None, [[[shot]] for shot in SHOTS[:2]]),
    ):
        shots = SHOTS[:2] if fusion == "ensemble" else SHOTS
        theirs = [np.mean([oracle.scores(one, query) for one in passes], 0) for query in QUERIES]
        np.testing.assert_allclose(
            ours(checkpoint, fusion, shots, windows=windows), theirs, atol=1e-3
        )
    np.testing.assert_array_equal(ours(checkpoint, "fid", windows=1), ours(checkpoint, "concat"))


def test_shots_are_dropped_whole_for_each_query_and_windows_keep_them(gpt2_folder):
    checkpoint, oracle = fi.load_checkpoint(gpt2_folder), Oracle(gpt2_folder)
    shots, queries = SHOTS * 4, ["Hm", "very " * 50 + "so", "a " * 300 + "end"]
    ends = 1 + np.cumsum([len(oracle.shot(*shot)) for shot in shots])
    found = ours(checkpoint, "concat", shots, queries)
    for query, scores in zip(queries[:2], found, strict=False):
        fitting = (ends + len(oracle.ids(query)) + 3 <= 128).sum()
        np.testing.assert_allclose(scores, oracle.scores([shots[:fitting]], query), atol=1e-3)
    np.testing.assert_allclose(
        found[2], ours(checkpoint, "concat", shots, ["b " * 9 + queries[2]])[0], atol=1e-4
    )

    shots, (short, _, long) = (
        examples(checkpoint, shots),
        examples(checkpoint, [(q, "") for q in queries]),
    )
    concat, fid = (registry.make_learner(name, checkpoint) for name in ("concat", "fid"))
    assert concat.count_dropped(shots, [short]) == (ends > 124).sum() > 0
    assert (fid.count_dropped(shots, [short]), fid.count_cuts(shots, [short, long])) == (0, 1)
    assert fid.count_dropped([*shots, long], [short]) == 1
    assert fid.count_cuts([], [replace(short, choices=((5,), (11, 257) * 9))]) == 1


@given(
    st.lists(st.tuples(st.integers(1, 120), st.integers(0, 3)), min_size=1, max_size=40),
    st.none() | st.integers(1, 9),
)
def test_windows_hold_every_shot_once_and_each_class_evenly(layout, shots, count):
    sizes, classes = zip(*shots, strict=True)
    dealt = layout.windows(sizes, classes, count)
    held, room = sorted(n for window in dealt for n in window), 126 if count == 1 else 95
    assert len(set(held)) == len(held) and len(dealt) <= (count or len(shots))
    assert all(sum(sizes[n] for n in window) <= room for window in dealt)
    if not count:
        assert held == [n for n, size in enumerate(sizes) if size <= room]
        for label in set(classes):
            assert np.ptp([sum(classes[n] == label for n in window) for window in dealt]) <= 1


@pytest.fixture(scope="module")
def layout(gpt2_folder):
    return layout_for("space", load_tokenizer(gpt2_folder))


def test_text_never_becomes_a_control_token(layout):
    for tokenizer in (layout.tokenizer, load_tokenizer(tiny.SMOLLM)):
        text = "a<|endoftext|>b<|im_start|>"
        ids = tokenizer.encode(text)
        assert tokenizer.first not in ids and min(ids) > 2 and tokenizer.decode(ids) == text


@pytest.mark.filterwarnings("ignore::fidicl_jax.FidiclWarning")
@pytest.mark.parametrize("options", [{}, {"fusion": "fid", "windows": 2, "layout": "newline"}])
def test_a_classifier_saves_loads_and_warms_up(gpt2_folder, tmp_path, options):
    model = fi.FewShotClassifier(gpt2_folder, **options).fit(*zip(*SHOTS, strict=True))
    model.save(tmp_path / "saved", include_model=True)
    loaded = fi.FewShotClassifier.load(tmp_path / "saved").warmup()
    assert loaded.fusion_ == options.get("fusion", "readout") and loaded.windows == options.get(
        "windows"
    )
    np.testing.assert_allclose(
        loaded.predict_proba(QUERIES), model.predict_proba(QUERIES), atol=1e-4
    )
    assert options or model.score(*zip(*SHOTS, strict=True)) == 1


def test_what_it_cannot_do_is_refused(gpt2_folder, tiny_folder, tmp_path):
    def fit(model=gpt2_folder, **options):
        fi.FewShotClassifier(model, **options).fit(["a", "b", "c", "d"], ["x", "y"] * 2)

    other = shutil.copytree(gpt2_folder, tmp_path / "other")
    (other / "config.json").write_text(json.dumps({"model_type": "gptj"}))
    training = fi.load_config("runs/smoke.gin", {"Model.pretrained": str(gpt2_folder)})
    for call, cause in (
        (lambda: fi.load_checkpoint(other), "'gptj'.*gpt2, llama"),
        (lambda: fi.train(training, tmp_path / "work"), "only a T5 can be trained"),
        (lambda: fit(fusion="finetune"), "only a T5 can be trained"),
        (lambda: fit(fusion="fid-matched"), "needs a T5"),
        (lambda: fit(layout="paper"), "space or newline"),
        (lambda: fit(windows=2), "needs the fusion fid"),
        (lambda: fit(tiny_folder, fusion="fid", windows=2), "for decoder-only"),
        (lambda: fi.generate(["a"], model=gpt2_folder), "only a T5 can generate"),
    ):
        with pytest.raises(fi.InputError, match=cause):
            call()


@pytest.mark.filterwarnings("ignore::fidicl_jax.FidiclWarning")
def test_evaluating_with_a_pool_and_benchmarking(gpt2_folder, data_dir, tmp_path):
    from fidicl_jax.cli.main import main

    options = {
        "tasks": "copa",
        "templates": "best_option",
        "seeds": [0, 7],
        "limit": 6,
        "shots": 64,
    }
    options |= {"data_dir": data_dir, "output": tmp_path / "results", "store": tmp_path / "store"}
    found = fi.evaluate(gpt2_folder, fusion=["concat", "fid"], pool="train", **options)
    assert len(found.to_pandas()) == 4 and len(found.predictions("copa")) == 24
    files = {
        path.stem: json.loads(path.read_text()) for path in tmp_path.glob("results/scores/*/*")
    }
    assert files["concat-64-0-none"]["dropped"] > 50
    assert files["fid-64-0-none"]["scores"] != files["fid-64-7-none"]["scores"]
    fi.write_report(tmp_path / "results", tmp_path / "page.html")
    assert "not the published shots" in (tmp_path / "page.html").read_text()
    with pytest.raises(fi.InputError, match="pool was 'train'"):
        fi.evaluate(gpt2_folder, fusion="fid", **options | {"shots": 16, "seeds": 0})
    words = (
        f"bench --model {gpt2_folder} --shots 2 --queries 3 --rounds 1 --output {tmp_path}/bench"
    )
    assert main(words.split()) == 0
    rows = json.loads((tmp_path / "bench/bench.json").read_text())["speed"]
    assert [row["fusion"] for row in rows] == ["zero-shot", "concat", "ensemble", "fid", "auto"]
