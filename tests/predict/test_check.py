"""Evaluating on held-out rows, and calibrating a threshold."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import fidicl_jax as fi
from fidicl_jax.cli.main import main
from fidicl_jax.predict import thresholds
from tests.predict.clusters import NAMES, classifier, draw, fitted, read, write


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fitted().save("c.safetensors")
    write("held.jsonl", *draw(600, 1))


@pytest.mark.parametrize("threshold", [None, 0.7])
def test_the_scores_are_scikit_learns(threshold):
    model, (X, y) = fitted(threshold=threshold, abstain_label="human"), draw(300, 1)
    found, given = model.evaluate(X, y, none_label=""), model.predict(X)
    assert found.accuracy == pytest.approx(metrics.accuracy_score(y, given))
    theirs = metrics.precision_recall_fscore_support(y, given, labels=NAMES)
    ours = [
        [found.classes[name][key] for name in NAMES]
        for key in ("precision", "recall", "f1", "rows")
    ]
    np.testing.assert_allclose(ours, theirs)
    assert found.macro_f1 == pytest.approx(theirs[2].mean())
    assert found.coverage == pytest.approx((given != "human").mean())
    assert {m["row"] - 1 for m in found.mistakes} == {*np.flatnonzero(given != y)}
    assert sum(pair["count"] for pair in found.confusions) == len(found.mistakes)
    for point in found.curve[::4]:
        given = model.set_params(threshold=point["threshold"] - 1e-6).predict(X)
        assert point["coverage"] == pytest.approx((given != "human").mean())
        assert point["precision"] == pytest.approx((given == y)[given != "human"].mean())


def test_the_intervals_hold_the_truth():
    model = fitted()
    truth = model.evaluate(*draw(6000, 99))
    found = [model.evaluate(*draw(90, seed)) for seed in range(1, 41)]
    for name in ("accuracy", "macro_f1"):
        intervals = np.array([getattr(one, f"{name}_interval") for one in found])
        assert (np.diff(np.sign(intervals - getattr(truth, name))) == 2).mean() >= 0.85
        assert np.diff(intervals).max() < 0.25
    assert model.evaluate(*draw(9, 1, noise=0.01)).macro_f1_interval[0] < 0.9


def test_a_right_rejection_is_right_and_shots_and_blanks_are_left_out(here, capsys):
    model, (X, y), (shots, labels) = fitted(threshold=0.01), draw(6, 1, noise=0.01), draw(30)
    X, y = [*X, {"vector": [50.0] * 12}, X[0], shots[0]], [*y, "Other", None, labels[0]]
    with pytest.warns(fi.FidiclWarning, match="--none-label"):
        assert model.evaluate(X, y).accuracy == pytest.approx(6 / 7)
    found = model.evaluate(X, y, none_label="other")
    assert (found.rows, found.accuracy, found.classes["other"]["recall"]) == (7, 1, 1)
    model.save("c.safetensors")
    summary = fi.predict_file(
        write("q.jsonl", X, y), classifier="c.safetensors", none_label="other"
    )
    assert (summary.scored, summary.correct, summary.answered, summary.rejected) == (7, 7, 6, 1)
    with pytest.raises(fi.InputError, match="no row can test"):
        model.evaluate(shots, labels)


@pytest.mark.parametrize("rows", [60, 300, 2000])
def test_the_promise_holds_in_simulation(rows):
    """A row is right with its probability less 0.03, so each threshold has a known precision."""
    rng, broken, given = np.random.default_rng(0), 0, 0
    for _ in range(500):
        sure = rng.uniform(0.6, 1, rows)
        found = thresholds.lowest_threshold(sure, rng.random(rows) < sure - 0.03, 0.85, 0.1)
        given += found is not None
        broken += found is not None and (max(found, 0.6) + 1) / 2 - 0.03 < 0.85
    assert broken <= 50 and given >= {60: 5, 300: 100, 2000: 495}[rows]


@given(st.lists(st.tuples(st.sampled_from([0.3, 0.5, 0.9, 1.0]), st.booleans()), max_size=40))
def test_a_threshold_keeps_its_precision_on_its_own_rows_despite_ties(rows):
    sure, right = np.array([row[0] for row in rows]), np.array([row[1] for row in rows], bool)
    found = thresholds.lowest_threshold(sure, right, 0.5, 0.1)
    assert found is None or (0 < found <= 1 and right[sure >= found].mean() > 0.5)


def test_too_few_rows_are_told_how_many_are_needed():
    model, (X, y) = fitted(), draw(200, 1, noise=0.05)
    with pytest.raises(fi.InputError, match="at least 45 answers") as error:
        model.calibrate(X[:44], y[:44])
    assert model.threshold is None
    needed = int(re.search(r"about (\d+)", str(error.value))[1])
    assert 45 <= needed <= 50
    assert model.calibrate(X[:45], y[:45]).calibration_.coverage == 1
    with pytest.raises(fi.InputError, match="too often wrong"):
        model.calibrate(X, y[::-1][1:] + y[:1], precision=0.99)
    for bad in (0, 1.0, 95, "0.9", float("nan")):
        with pytest.raises(fi.InputError, match="between 0 and 1"):
            model.calibrate(X, y, bad)


@pytest.mark.parametrize("per_class", [False, True])
def test_a_calibrated_classifier_keeps_its_promise_until_it_changes(tmp_path, per_class):
    model, (X, y) = fitted(), draw(1500, 1)
    model.calibrate(X, y, 0.85, per_class=per_class).save(tmp_path / "c.safetensors")
    assert isinstance(model.threshold, dict) == per_class
    assert model.evaluate(X, y).coverage == pytest.approx(model.calibration_.coverage)
    for copy in (
        fi.FewShotClassifier.load(tmp_path / "c.safetensors"),
        pickle.loads(pickle.dumps(model)),
    ):
        found = copy.evaluate(*draw(3000, 2))
        assert (copy.threshold, copy.calibration_) == (model.threshold, model.calibration_)
        assert found.precision >= 0.85 and 0.3 < found.coverage < 1
        assert not per_class or min(one["precision"] for one in found.classes.values()) >= 0.85
    assert model.partial_fit(*draw(30)).calibration_
    with pytest.warns(fi.FidiclWarning, match="no longer promised"):
        assert model.partial_fit(*draw(3, 5)).calibration_ is None


def test_several_labels_get_a_threshold_each_and_a_rare_one_is_never_given():
    def rows(count, seed):
        rng = np.random.default_rng(seed)
        has = rng.random((count, 3)) < [0.5, 0.5, 0.3 if seed == 0 else 0.01]
        return has + 0.25 * rng.normal(size=has.shape), has.astype(int)

    model = classifier(multi_label=True, choices=NAMES).fit(*rows(60, 0))
    with pytest.warns(fi.FidiclWarning, match="'cherry'.*never given"):
        model.calibrate(*rows(500, 1), precision=0.9)
    X, y = rows(1000, 2)
    given = model.predict(X)
    assert model.threshold["cherry"] is None and not given[:, 2].any()
    assert min(metrics.precision_score(y[:, :2], given[:, :2], average=None)) >= 0.9
    assert model.evaluate(X, y).macro_f1 == pytest.approx(
        metrics.f1_score(y, given, average="macro")
    )


def test_the_command_describes_scores_and_calibrates(here, capsys):
    def run(words, status=0):
        assert main(words.split()) == status
        return capsys.readouterr()

    described = json.loads(run("check --classifier c.safetensors --json").out)
    assert described["classes"] == dict.fromkeys(NAMES, 10) and len(described["shots"]) == 30
    assert described["self_check"]["accuracy"] == fitted().self_check_.accuracy
    assert "Self-check" in run("check --classifier c.safetensors").out
    assert "Self-check" not in run("predict --classifier c.safetensors --queries held.jsonl").err

    check, before = (
        "check --classifier c.safetensors --labelled held.jsonl",
        Path("c.safetensors").read_bytes(),
    )
    saving = "--save-classifier c.safetensors --errors wrong.csv"
    assert "cannot promise" in run(f"{check} --precision 0.999 {saving}", 1).err
    assert Path("c.safetensors").read_bytes() == before
    found = json.loads(run(f"{check} --precision 0.8 --per-class --json {saving}").out)
    assert [row["text"] for row in read("wrong.csv")] == [row["text"] for row in found["mistakes"]]
    assert fi.FewShotClassifier.load("c.safetensors").threshold == found["threshold"]
    assert "at least 80% of its labels are right" in run("check --classifier c.safetensors").out
    assert "Precision against coverage" in run(check).out
    for flags, cause in (
        ("--per-class", "needs --precision"),
        ("--errors held.jsonl", "named twice"),
        ("--report held.jsonl", ".html"),
    ):
        assert cause in run(f"{check} {flags}", 1).err


def test_users_text_stays_text_in_the_page_and_the_sheet(here):
    evil = "=1+1 </script><img src=x onerror=alert(1)> {{ 7 * 7 }}"
    X, y = draw(30, names=(evil, "$b$"))
    classifier().fit(X, y).save("c.safetensors")
    X, y = draw(20, 1, names=("$b$", evil))
    write("held.jsonl", [row | {"text": evil} for row in X], y)
    fi.check_file("c.safetensors", "held.jsonl", errors="wrong.csv", report="page.html")
    page = BeautifulSoup(Path("page.html").read_text(), "html.parser")
    assert not page.select("img") and page.select("figure svg")
    (script,) = page.select("script")  # the page's own
    assert "alert" not in script.text
    assert page.select_one("td.text").text == evil
    assert {row["text"] for row in read("wrong.csv")} == {f"'{evil}"}


@pytest.mark.filterwarnings("error")
def test_a_class_that_means_none_needs_no_threshold():
    model = fitted().calibrate(*draw(600, 1, noise=0.2), 0.8, per_class=True, none_label="cherry")
    assert [value is None for value in model.threshold.values()] == [False, False, True]


def test_a_calibrated_file_of_format_3_opens_whole():
    model = fi.FewShotClassifier.load(
        Path(__file__).with_name("classifier_v3_calibrated.safetensors")
    )
    assert (model.calibration_.rows, model.abstain_label) == (600, "human")
    assert [shot["weight"] for shot in model.shots_[:2]] == [1, 2] and (*model.threshold,) == NAMES
    assert model.evaluate(*draw(600, 1)).coverage == pytest.approx(model.calibration_.coverage)
