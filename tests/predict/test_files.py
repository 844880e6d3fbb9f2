"""`predict_file` and `generate`, as a Python program calls them."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import fidicl_jax as fi
from fidicl_jax.fusion.methods import METHODS

pytestmark = pytest.mark.filterwarnings("ignore::fidicl_jax.FidiclWarning")
SHOTS = [("I love it", "good"), ("Great", "good"), ("I hate it", "bad"), ("Awful", "bad")]
TEXTS = ["I love it!", "", "Awful."]


@pytest.fixture(scope="module")
def model(tiny_folder):
    return fi.load_checkpoint(str(tiny_folder))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s.csv").write_text("text,label\n" + "".join(f"{x},{y}\n" for x, y in SHOTS))
    Path("q.csv").write_text("id,text,label\n" + "".join(f"7,{x},good\n" for x in TEXTS))


def written():
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def test_a_call_in_a_thread_prints_nothing_and_reports_what_it_wrote(model, capsys):
    rows = []
    options = {"support": Path("s.csv"), "model": model, "on_row": rows.append}
    with ThreadPoolExecutor() as pool:
        summary = pool.submit(fi.predict_file, "q.csv", "out.jsonl", **options).result()
    assert summary == fi.PredictionSummary(rows=3, empty=1, scored=2, answered=2, correct=1)
    assert summary.accuracy == 0.5
    assert [row.values | row.added for row in rows] == written()
    assert (rows[0].text, rows[0].label, rows[0].classes) == (TEXTS[0], "good", ("bad", "good"))
    assert capsys.readouterr() == ("", "")


def test_a_saved_classifier_takes_a_threshold_from_numpy(model):
    assert fi.predict_file(support="s.csv", save_classifier="saved", model=model).accuracy is None
    summary = fi.predict_file("q.csv", classifier="saved", model=model, threshold=np.float32(1))
    assert (summary.abstained, summary.answered, summary.accuracy) == (2, 0, 0)


@pytest.mark.parametrize("generate", [False, True])
def test_a_call_resumes_unless_its_method_was_edited(model, monkeypatch, caplog, generate):
    def fail(row):
        raise KeyboardInterrupt

    def resumed(method, on_row=None):
        monkeypatch.setitem(METHODS, "idea", replace(METHODS[method], name="idea"))
        options = {"generate": True, "max_new_tokens": 2} if generate else {}
        caplog.clear()
        with caplog.at_level(logging.INFO, "fidicl_jax"):
            options |= {"support": "s.csv", "model": model, "fusion": "idea", "on_row": on_row}
            fi.predict_file("q.csv", "out.jsonl", **options)
        return "Resuming: 3 of 3" in caplog.text

    for later, expected in (("fid", True), ("zero-shot", False)):
        with pytest.raises(KeyboardInterrupt):
            resumed("fid", fail)
        assert resumed(later) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"limit": 0}, "limit must be greater than 0"),
        ({"explain": True}, "explain must be a whole number"),
        ({"columns": "text,label"}, "columns must be a list"),
        ({"choices": "good,bad"}, "expected a list of choices"),
        ({"descriptions": {"good": "praise"}}, "descriptions must be text"),
        ({"beams": 2}, "needs --generate"),
        ({"generate": True, "length_normalize": False}, "does not go with --generate"),
        ({"save_classifier": "s.csv"}, "named twice"),
    ],
)
def test_bad_arguments_are_refused_before_a_model_is_loaded(options, cause):
    with pytest.raises(fi.InputError, match=cause):
        fi.predict_file("q.csv", support="s.csv", model="./absent", **options)


def test_generate_gives_the_answers_of_a_file(model):
    options = {"model": model, "fusion": "fid", "max_new_tokens": 2}
    answers = fi.generate(TEXTS, shots=SHOTS, **options)
    summary = fi.predict_file("q.csv", "out.jsonl", support="s.csv", generate=True, **options)
    assert answers == [row["prediction"] for row in written()]
    assert answers[0] and answers[1] is None
    assert summary == fi.PredictionSummary(rows=3, empty=1)


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        ("one text", {}, "expected a list of texts"),
        (TEXTS, {"shots": ["ab"]}, "shot 1 is 'ab', not a pair"),
        (TEXTS, {"fusion": "readout"}, "needs a fusion method"),
        (TEXTS, {"beams": 0}, "beams must be"),
    ],
)
def test_generate_refuses_bad_input_before_a_model_is_loaded(texts, options, cause):
    with pytest.raises(fi.InputError, match=cause):
        fi.generate(texts, model="./absent", **options)
