"""lm-evaluation-harness, on a local task."""

import json

import lm_eval
import numpy as np
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForSeq2SeqLM

import fidicl_jax as fi
import fidicl_jax.harness
from fidicl_jax.fusion.engine import Engine
from tests import tiny

ROWS = [
    {"question": question, "options": options.split("|"), "gold": gold}
    for question, options, gold in (
        ("What is the capital of France?", "Paris|a large dog|Rome", 0),
        ("What colour is grass?", "red|green", 1),
        ("Is fire hot? Yes or no?", "yes|no", 0),
        ("What do cows drink?\n\nThink first.", "petrol|plain water|plain sand", 1),
        ("How many legs has a cat?", "two|four|ninety nine", 1),
        ("Which is an animal?", "a table|a horse", 1),
    )
]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    files = dict.fromkeys(["train", "test"], str(tmp_path / "rows.jsonl"))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(tmp_path / "cache")},
        "output_type": "multiple_choice",
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "options",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "quiz.yaml").write_text(json.dumps(task))

    def run(model, arguments, **options):
        tasks = TaskManager(include_path=str(tmp_path), include_defaults=False)
        found = lm_eval.simple_evaluate(
            model,
            arguments,
            ["quiz"],
            task_manager=tasks,
            device="cpu",
            bootstrap_iters=0,
            **options,
        )
        answers = [one for row in found["samples"]["quiz"] for one in row["filtered_resps"]]
        return found["results"]["quiz"]["acc,none"], *zip(*answers, strict=True)

    return run


@pytest.mark.parametrize("name", [tiny.GPT2, "google/flan-t5-small"])
def test_it_answers_as_the_harnesss_own_model_does(run, name):
    peer = "hf", f"pretrained={name},dtype=float32"
    if name != tiny.GPT2:
        # The harness calls tie_weights(), which in transformers 5 replaces FLAN-T5's last layer.
        model = AutoModelForSeq2SeqLM.from_pretrained(name)
        model.config.tie_word_embeddings = False
        peer = HFLM(model), None
    ours, theirs = run("fidicl", f"pretrained={name},dtype=float32"), run(*peer)
    assert (ours[0], ours[2]) == (theirs[0], theirs[2])
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-3)
    assert name == tiny.GPT2 or any(ours[2])


@pytest.mark.filterwarnings("ignore::fidicl_jax.FidiclWarning")
def test_its_shots_are_cached_once_and_fused(run, tiny_folder, tmp_path, monkeypatch):
    calls, cache = [], Engine.cache
    monkeypatch.setattr(Engine, "cache", lambda *a: calls.append(len(a[1].cached[0])) or cache(*a))
    _, found, _ = run(
        "fidicl", f"pretrained={tiny_folder}", num_fewshot=2, apply_chat_template=True
    )
    assert calls == [2]

    rows = [
        {
            "text": f"Question: {row['question']}\nAnswer:",
            "choices": row["options"],
            "label": row["options"][row["gold"]],
        }
        for row in ROWS
    ]
    for name, some in (("shots", rows[:2]), ("queries", rows)):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))
    wanted, options = [], {"model": tiny_folder, "fusion": "fid", "template": "{{ text }}"}
    options["on_row"] = lambda row: wanted.extend(row.added["scores"].values())
    fi.predict_file(tmp_path / "queries.jsonl", support=tmp_path / "shots.jsonl", **options)
    np.testing.assert_allclose(found, wanted, atol=1e-4)
